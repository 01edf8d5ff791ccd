"""Curiosity, and the choice of how much of it an episode gets."""
