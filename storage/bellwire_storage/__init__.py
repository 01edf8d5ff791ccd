"""Stores runs in SQL, and their checkpoints in files. It knows neither models nor gRPC."""
