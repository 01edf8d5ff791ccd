"""Turns step messages and uploads into the tapes that rules learn from, and keeps those tapes in buffers."""
