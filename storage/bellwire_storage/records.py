"""The plain values that go into storage and come out of it."""

import math
import uuid
from datetime import UTC, datetime
from typing import Any, NamedTuple

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

# The name of the best version so far, unless a user has given that name to a checkpoint.
PEAK = "peak"
# Versions are reserved this far ahead, so that making one never waits for SQL.
RESERVED_VERSIONS = 10**9


class StorageError(Exception):
    """The database or the disk failed. It may work again later."""


class DiskFull(StorageError):
    pass


class Gone(StorageError):
    """What was asked for has just been removed."""


class InUse(StorageError):
    """What was to be removed is still needed."""


class Superseded(StorageError):
    def __init__(self) -> None:
        super().__init__("another server has taken the run up")


class Unreadable(StorageError):
    """What was stored is damaged, is missing, or is in a newer format."""


class Contents(NamedTuple):
    """What a file holds. The facts are anything that JSON can."""

    tensors: Tensors
    facts: dict[str, Any]


def under(group: str, tensors: Tensors) -> Tensors:
    return {f"{group}/{name}": array for name, array in tensors.items()}


def within(group: str, tensors: Tensors) -> Tensors:
    """The inverse of `under`."""
    return {name.partition("/")[2]: array for name, array in tensors.items() if name.startswith(f"{group}/")}


class Saved(NamedTuple):
    """A run's state. Its experience is kept in segments, so that no checkpoint writes any of it twice."""

    checkpoint: Contents
    segments: list[Tensors]  # Rows, of which the last is the last of the span.
    span: tuple[int, int]  # Of all rows that the run has ever had, those that it holds.
    gaps: tuple[tuple[int, int], ...] = ()  # The parts of the span whose segments are lost.

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes for each in (self.checkpoint.tensors, *self.segments) for array in each.values()
        )


class Identity(NamedTuple):
    """What a run is, apart from what it has learned. Its id, not its name, names its folder."""

    id: str
    name: str
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    settings: dict[str, Any]
    created_at: datetime
    paused: bool = False
    damage: str = ""  # Why its spaces and settings could not be read.

    @classmethod
    def new(
        cls,
        name: str,
        observation_space: dict[str, Any],
        action_space: dict[str, Any],
        settings: dict[str, Any],
    ) -> "Identity":
        return cls(uuid.uuid4().hex, name, observation_space, action_space, settings, datetime.now(UTC))


class Counts(NamedTuple):
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    version: int = 0
    evaluations: int = 0


class Score(NamedTuple):
    """The returns of the training episodes by which a version was judged."""

    mean: float
    deviation: float
    episodes: int
    baseline: float  # The mean of the first version that the run judged.

    @property
    def low(self) -> float:
        """A lower confidence bound: the mean less two standard errors."""
        return self.mean - 2 * self.deviation / math.sqrt(self.episodes)


class Checkpoint(NamedTuple):
    version: int
    steps: int
    created_at: datetime
    kept: bool
    names: list[str]
    score: Score | None = None  # If it is the peak, or has been.


class Resumed(NamedTuple):
    identity: Identity
    checkpoints: list[Checkpoint]
    counts: Counts  # Their version is what to call the saved weights.
    saved: Saved
    weights_only: bool  # No checkpoint with the run's state was intact.
    uploads: list[Contents]  # That came after the checkpoint.
    last_upload: int  # Its number, whether or not it could be read.
    damage: list[str]  # What was wrong with the database or the files.


class Episode(NamedTuple):
    """One episode, or the means of the `merged` episodes up to and including `number`."""

    number: int
    merged: int
    total_reward: float
    length: float
    steps: int
    evaluation: bool = False


class Metric(NamedTuple):
    name: str
    value: float
    steps: int
    version: int
