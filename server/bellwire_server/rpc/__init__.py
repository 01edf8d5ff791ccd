"""The gRPC edge. A servicer method decodes and checks, makes one call and encodes."""
