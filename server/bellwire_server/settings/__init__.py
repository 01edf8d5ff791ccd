"""The table of settings, how a run's settings are resolved and changed, and a run's spec."""
