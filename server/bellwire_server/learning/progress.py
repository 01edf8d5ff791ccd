"""What a learner tells the rest of its run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bellwire.tensors import Array
from bellwire_server.learning.symptoms import Symptoms


@dataclass
class Progress:
    """Where a learner stands after a piece of work."""

    version: int = 0
    updates: int = 0
    # Transitions.
    learned: int = 0
    waiting: int = 0
    dropped: int = 0
    outliers: int = 0  # Those of the run's own experience are among the dropped.
    cut_episodes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    problem: str = ""
    # What was wrong with the latest outlier, and how many transitions had come by then.
    outlier: str = ""
    outlier_steps: int = 0
    symptoms: Symptoms = field(default_factory=Symptoms)
    held_bytes: int = 0
    due: bool = False  # It has enough experience for another update.
    weights: Array | None = None  # Only if they are new.


class UpdateResult(NamedTuple):
    """What an explicit update tells its caller."""

    version: int
    metrics: dict[str, float]
    td_errors: Array | None  # A repeated request has none.


class Updated(NamedTuple):
    progress: Progress
    result: UpdateResult | None  # None if the update was undone, and then `progress.problem` says why.


class Targets(NamedTuple):
    version: int
    columns: dict[str, Array]
