"""The learner, the workers that run learners, and the calls to them."""
