"""Generated from proto/bellwire/v1 by `make generate`."""
