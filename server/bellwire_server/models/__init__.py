"""Policies and critics, and the scaling around them."""
