"""Experience that was gathered elsewhere, for `Run.send`, `Run.update` and `Run.targets`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bellwire import tensors
from bellwire.agents import MID, TERMINATED, TRUNCATED
from bellwire.errors import invalid
from bellwire.spaces import Space, as_batch
from bellwire.tensors import Array, as_array
from bellwire.v1 import experience_pb2


@dataclass
class Trajectory:
    """T steps of one agent: T + 1 observations and masks, and T of everything else.

    Unless it `terminated`, learning bootstraps from its last observation. `log_probs` are the logs of
    the probabilities with which the actions were chosen.

    To send an episode in parts, give each the same `episode` name, which no other client may be using,
    and mark all but the last as `partial`. A part begins with the last observation of the one before.
    """

    observations: ArrayLike
    actions: ArrayLike
    rewards: ArrayLike
    terminated: bool = False
    log_probs: ArrayLike | None = None
    _: KW_ONLY
    masks: ArrayLike | None = None
    intrinsic_rewards: ArrayLike | None = None
    episode: str = ""
    partial: bool = False


@dataclass
class Transitions:
    """N steps in no order. Each field has N rows."""

    observations: ArrayLike
    actions: ArrayLike
    rewards: ArrayLike
    next_observations: ArrayLike
    terminated: ArrayLike
    log_probs: ArrayLike | None = None
    _: KW_ONLY
    masks: ArrayLike | None = None
    next_masks: ArrayLike | None = None
    intrinsic_rewards: ArrayLike | None = None


Data: TypeAlias = Trajectory | Iterable[Trajectory] | Transitions


def write(message: experience_pb2.Experience, data: Data, space: Space) -> None:
    items = list(data) if isinstance(data, Iterable) else [data]
    if len(items) == 1 and isinstance(items[0], Transitions):
        for field in fields(Transitions):
            column = getattr(items[0], field.name)
            if field.name.endswith("observations"):
                column = as_batch(space, column, field.name)
            tensors.write(getattr(message.transitions, field.name), column, field.name)
        return
    trajectories = [item for item in items if isinstance(item, Trajectory)]
    if not items or len(trajectories) < len(items):
        raise invalid(f"expected a list of one Trajectory or more, or one Transitions, but got {data!r:.80}")
    _write_trajectories(message.trajectories, trajectories, space)


def _write_trajectories(
    message: experience_pb2.Trajectories, trajectories: list[Trajectory], space: Space
) -> None:
    observations = [as_batch(space, trajectory.observations, "observations") for trajectory in trajectories]
    lengths = [len(array) - 1 if array.ndim else 0 for array in observations]
    tensors.write(message.lengths, lengths, "lengths")
    tensors.write(message.endings, [_ending(trajectory) for trajectory in trajectories], "endings")
    tensors.write(message.observations, _joined("observations", observations, lengths, 1), "observations")
    for name, extra, default in (
        ("actions", 0, None),
        ("rewards", 0, None),
        ("log_probs", 0, None),
        ("masks", 1, True),
        ("intrinsic_rewards", 0, 0.0),
    ):
        given = [getattr(trajectory, name) for trajectory in trajectories]
        if all(column is None for column in given):
            continue
        arrays = [None if column is None else as_array(column, name) for column in given]
        row = next(array for array in arrays if array is not None).shape[1:]
        for index, length in enumerate(lengths):
            if arrays[index] is None:
                if default is None:
                    raise invalid(f"trajectory {index} has no {name}, but others have")
                arrays[index] = np.full((length + extra, *row), default)
        tensors.write(getattr(message, name), _joined(name, arrays, lengths, extra), name)
    if any(trajectory.episode != "" for trajectory in trajectories):
        message.episodes.extend(str(trajectory.episode) for trajectory in trajectories)


def _ending(trajectory: Trajectory) -> int:
    if np.ndim(trajectory.terminated):
        raise invalid("a trajectory's terminated is one flag, for its last step")
    if trajectory.terminated and trajectory.partial:
        raise invalid("a trajectory that terminated is the last of its episode, and so is not partial")
    return TERMINATED if trajectory.terminated else MID if trajectory.partial else TRUNCATED


def _joined(name: str, arrays: list[Any], lengths: list[int], extra: int) -> Array:
    for index, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
        if length < 1:
            raise invalid(f"trajectory {index} has no step; T steps need T + 1 observations")
        if array.shape != (length + extra, *arrays[0].shape[1:]):
            raise invalid(
                f"{name} of trajectory {index} have shape {array.shape}, but its {length + 1} observations "
                f"call for {(length + extra, *arrays[0].shape[1:])}; T steps need T + 1 observations"
            )
    return np.concatenate(arrays)
