"""The plain values that go into storage and come out of it."""

import math
import uuid
from datetime import UTC, datetime
from typing import Any, NamedTuple

from numpy.typing import NDArray

type Tensors = dict[str, NDArray[Any]]

# The name of the best version so far, unless a user has given that name to a checkpoint.
PEAK = "peak"
# This many version numbers are reserved in SQL ahead of the current one. So no number is reused after a
# crash, and making a version never waits for SQL.
RESERVED_VERSIONS = 10**9


class StorageError(Exception):
    """The database or the disk failed. It may work again later."""


class DiskFull(StorageError):
    """The disk, or the database's, has no room."""


class Gone(StorageError):
    """What was asked for has just been removed."""


class InUse(StorageError):
    """What was to be removed is still needed."""


class Superseded(StorageError):
    """Another server has resumed the run, so this one may no longer write to it."""

    def __init__(self) -> None:
        super().__init__("another server has taken the run up")


class Unreadable(StorageError):
    """What was stored is damaged, is missing, or is in a newer format."""


class Contents(NamedTuple):
    """What is written to a file: named arrays, and metadata that JSON can hold."""

    tensors: Tensors
    metadata: dict[str, Any]


class Stored(NamedTuple):
    """What is read from a file. An old `format` must be upgraded before the contents are used."""

    tensors: Tensors
    metadata: dict[str, Any]
    format: int


def under(group: str, tensors: Tensors) -> Tensors:
    """Returns the tensors with "group/" before each name."""
    return {f"{group}/{name}": array for name, array in tensors.items()}


def within(group: str, tensors: Tensors) -> Tensors:
    """Returns the tensors whose names begin with "group/", without that prefix."""
    return {name.partition("/")[2]: array for name, array in tensors.items() if name.startswith(f"{group}/")}


class Saved(NamedTuple):
    """A run's whole state. Its experience is kept in segments, so that no row is written twice.

    Rows of experience are numbered from the first that the run ever had.
    """

    checkpoint: Contents
    segments: list[Tensors]  # Consecutive rows of experience. The last is the last row of `span`.
    span: tuple[int, int]  # The first row that the run holds, and the one after its last.
    gaps: tuple[tuple[int, int], ...] = ()  # The parts of the span whose segments are lost.

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes for each in (self.checkpoint.tensors, *self.segments) for array in each.values()
        )


class Identity(NamedTuple):
    """A run's name, spaces and settings. Its folder is named after its id."""

    id: str
    name: str
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    settings: dict[str, Any]
    created_at: datetime
    paused: bool = False
    damage: str = ""  # Why its spaces and settings could not be read, if they could not.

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
    """How far a run has got."""

    steps: int = 0
    episodes: int = 0
    updates: int = 0
    version: int = 0
    evaluations: int = 0


class Score(NamedTuple):
    """A summary of the returns of the training episodes that are credited to one version."""

    mean: float
    deviation: float
    episodes: int
    baseline: float  # The mean return in the run's first score, which shows how much it has gained since.

    @property
    def low(self) -> float:
        """A lower confidence bound: the mean less two standard errors."""
        return self.mean - 2 * self.deviation / math.sqrt(self.episodes)


class Checkpoint(NamedTuple):
    """An entry in the list of a run's checkpoints."""

    version: int
    steps: int
    created_at: datetime
    kept: bool  # A user asked for it, so it is not thinned out.
    names: list[str]
    score: Score | None = None  # Only the peak and former peaks have one.


class Experience(NamedTuple):
    """What could be read of a checkpoint's experience. The fields are those of `Saved`."""

    segments: list[Tensors]
    span: tuple[int, int]
    gaps: tuple[tuple[int, int], ...] = ()


class Resumed(NamedTuple):
    """All that a run is started again from."""

    identity: Identity
    checkpoints: list[Checkpoint]
    counts: Counts  # Its `version` is the number under which the checkpoint's weights are published.
    checkpoint: Stored
    experience: Experience
    weights_only: bool  # True if no checkpoint with the run's whole state was intact.
    uploads: list[Stored]  # The uploads that came after the checkpoint.
    last_upload: int  # The number of the latest upload, whether or not it could be read.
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
