"""A run is an Actor and a Learner. This package has both, and decides where they live."""
