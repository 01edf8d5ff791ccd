"""Steps agents and answers queries, from a published version of a run's model."""
