"""A run's life: pacing, uploads, checkpoints, statistics and the registry of runs."""
