"""The schedule of ε, intrinsic rewards for novelty, and the bandit that picks each episode's arm."""
