"""The Bellwire server. docs/architecture.md is the map."""
