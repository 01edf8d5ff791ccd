"""A run on which an answer depends on the history, the arm and the checkpoint."""

import uuid

import pytest

from bellwire import Box, Discrete
from helpers import scramble

HISTORY = [[1, 0], [0, 1], [1, 1]]


def remembering(client):
    """Returns the run, the version that is named "old", and what its arm 1 makes of the history."""
    settings = {"preset": "agent57", "learning": "manual", "seed": 0}
    run = client.create_run(uuid.uuid4().hex, Box(shape=(2,)), Discrete(2), **settings)
    scramble(run, seed=0)
    run.checkpoint("old")
    scramble(run, seed=1)
    answer = run.at("old").values(HISTORY, lengths=[3], arm=1)
    value = pytest.approx(answer.v[0], rel=1e-4)
    assert run.values(HISTORY, lengths=[3], arm=1).v[0] != value
    assert run.at("old").values(HISTORY, lengths=[3]).v[0] != value
    assert run.at("old").values(HISTORY[-1:], arm=1).v[0] != value
    return run, answer.version, value
