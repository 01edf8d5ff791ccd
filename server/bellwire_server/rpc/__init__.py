"""Serves the contract over gRPC and HTTP. Each call decodes its request, does one thing and encodes."""
