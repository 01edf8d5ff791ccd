"""A run's life: pacing, uploads, checkpoints, housekeeping and the registry of runs.

`Run` holds a run's parts and calls its learner. Most other modules are functions that do one job on a `Run`.
"""
