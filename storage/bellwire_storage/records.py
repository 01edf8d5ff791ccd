"""The plain values that go into storage and come out of it."""

import uuid
from datetime import UTC, datetime
from typing import Any, NamedTuple


class StorageError(Exception):
    """The database or the disk failed, or holds what cannot be read."""


class Identity(NamedTuple):
    """What never changes about a run. Its id, not its name, names its folder."""

    id: str
    name: str
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    settings: dict[str, Any]
    created_at: datetime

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


class Checkpoint(NamedTuple):
    version: int
    steps: int
    created_at: datetime


class Episode(NamedTuple):
    """One episode, or the means of the `merged` episodes up to and including `number`."""

    number: int
    merged: int
    total_reward: float
    length: float
    steps: int


class Metric(NamedTuple):
    name: str
    value: float
    steps: int
    version: int
