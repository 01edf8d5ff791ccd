"""Writes a version as an ONNX model."""
