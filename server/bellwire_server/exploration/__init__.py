"""Intrinsic rewards for novelty, and the bandit that picks each episode's arm."""
