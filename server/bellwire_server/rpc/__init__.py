"""Serves the protobuf API (the contract) over gRPC and HTTP.

Each call's function decodes the request, acts on it, and encodes the reply.
"""
