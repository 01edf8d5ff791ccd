"""The results of calls. Each has the fields of a message in the contract, which documents them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime, timezone
from typing import Any, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from bellwire import settings, spaces, tensors
from bellwire.batches import Batch
from bellwire.tensors import Array
from bellwire.v1.settings_pb2 import Settings
from bellwire.v1.space_pb2 import Space
from bellwire.v1.tensor_pb2 import Tensor

Self = TypeVar("Self", bound="Result")


@dataclass(frozen=True)
class Result:
    @classmethod
    def from_message(cls: type[Self], message: Any) -> Self:
        return cls(**{field.name: _plain(message, field.name) for field in fields(cls)})


def _plain(message: Any, name: str) -> Any:
    """Returns a message's field as a Python or NumPy value, or None if it is absent."""
    if message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name):
        return None
    value = getattr(message, name)
    match value:
        case Tensor():
            return tensors.read(value, name).copy()
        case Space():
            return spaces.from_message(value)
        case Settings():
            return settings.from_message(value)
        case Timestamp():
            return value.ToDatetime(timezone.utc)
        case int() | float() | str():
            return value
    if isinstance(value, Mapping):
        return dict(sorted(value.items()))
    return list(map(Arm.from_message, value) if name == "arms" else value)


@dataclass(frozen=True)
class Arm(Result):
    beta: float
    gamma: float
    episodes: int
    mean_return: float | None


@dataclass(frozen=True)
class RunInfo(Result):
    name: str
    observation_space: spaces.Space
    action_space: spaces.Space
    settings: dict[str, Any]
    create_time: datetime
    device: str
    node: str
    paused: bool
    version: int
    updates: int
    episodes: int
    steps: int
    learned: int
    waiting: int
    dropped: int
    mean_return: float | None
    metrics: dict[str, float]
    problem: str
    cut_episodes: int
    evaluations: int
    evaluation_return: float | None
    arms: list[Arm]
    steps_per_second: float
    outliers: int


@dataclass(frozen=True)
class Values(Result):
    """The critic's estimates for a batch of observations. Those that this critic cannot give are None."""

    version: int
    v: Array
    q: Array | None
    advantages: Array | None
    extrinsic_v: Array | None
    intrinsic_v: Array | None
    extrinsic_q: Array | None
    intrinsic_q: Array | None
    states: Array | None


@dataclass(frozen=True)
class Targets(Result):
    """What an update would learn from. Each array has one number for each transition, in the order sent."""

    version: int
    values: Array
    targets: Array
    returns: Array
    td_errors: Array
    advantages: Array
    traces: Array
    extrinsic_targets: Array | None
    intrinsic_targets: Array | None


@dataclass(frozen=True)
class Policy:
    """The greedy actions and the action distribution for a batch of observations.

    Each batch is nested as the action space is. Discrete actions have `probs`, and continuous ones have
    `mean` and `std`. The others are None.
    """

    version: int
    actions: Batch
    probs: Batch
    mean: Batch
    std: Batch
    states: Array | None


@dataclass(frozen=True)
class Update(Result):
    version: int
    metrics: dict[str, float]
    td_errors: Array | None


@dataclass(frozen=True)
class Checkpoint(Result):
    version: int
    steps: int
    create_time: datetime
    names: list[str]
    kept: bool


@dataclass(frozen=True)
class Episode(Result):
    number: int
    total_reward: float
    length: float
    steps: int
    merged: int


@dataclass(frozen=True)
class Metric(Result):
    name: str
    value: float
    steps: int
    version: int
