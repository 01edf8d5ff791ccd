"""A step message and its reply, as the actor sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bellwire.tensors import Array
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.experience.collector import Overrides


@dataclass(slots=True, kw_only=True)
class Step:
    """One message from a simulator, decoded and checked. Each array has a row for each observation.

    Training draws its actions and is recorded. Evaluation is greedy and is not recorded.
    """

    simulator: str
    sequence: int
    ids: Array
    kinds: Array
    observations: Array
    rewards: Array  # A column for each head.
    masks: Array | None = None
    overrides: Overrides | None = None
    extra_columns: Mapping[str, Array] | None = None  # More columns to record on the tape, by name.
    realtime: bool = False  # The simulator never waits for the learner.
    greedy: bool = False  # Take the best action instead of drawing one.
    record: bool = True  # Count the step, and pass it to the learner.
    arm: int = 0  # The arm whose best action a greedy step takes.
    snapshot: Snapshot | None = None  # A checkpoint that acts in place of the live version.


class Actions(NamedTuple):
    """The reply to a step message."""

    actions: Array
    log_probs: Array
    version: int
