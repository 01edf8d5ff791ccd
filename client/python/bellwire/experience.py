"""Experience that was gathered elsewhere, for `Run.send`, `Run.update` and `Run.targets`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bellwire import batches, tensors
from bellwire.agents import MID, TERMINATED, TRUNCATED
from bellwire.arguments import flag, flags
from bellwire.batches import Batch
from bellwire.errors import invalid
from bellwire.spaces import Space
from bellwire.tensors import as_array
from bellwire.v1 import experience_pb2

# For each field of a trajectory: how many more rows than steps it has, and the value that fills it in a
# trajectory that lacks the field when others have it. None means that this is an error.
COLUMNS: dict[str, tuple[int, float | None]] = {
    "observations": (1, None),
    "actions": (0, None),
    "rewards": (0, None),
    "log_probs": (0, None),
    "masks": (1, True),
    "intrinsic_rewards": (0, 0.0),
}


@dataclass
class Trajectory:
    """T steps of one agent: T + 1 observations and masks, and T of everything else.

    Unless it `terminated`, learning bootstraps from its last observation. `log_probs` are the logs of
    the probabilities with which the actions were chosen.

    To send an episode in parts, give each the same `episode` name, which no other client may be using,
    and mark all but the last as `partial`. A part begins with the last observation of the one before.
    In a run with memory each part needs the `state` from before that observation, which is zeros at first.
    """

    observations: Batch
    actions: Batch
    rewards: ArrayLike
    terminated: bool = False
    log_probs: ArrayLike | None = None
    _: KW_ONLY
    masks: Batch = None
    intrinsic_rewards: ArrayLike | None = None
    episode: str = ""
    partial: bool = False
    state: ArrayLike | None = None


@dataclass
class Transitions:
    """N separate steps, in any order. Each field has N rows."""

    observations: Batch
    actions: Batch
    rewards: ArrayLike
    next_observations: Batch
    terminated: ArrayLike
    log_probs: ArrayLike | None = None
    _: KW_ONLY
    masks: Batch = None
    next_masks: Batch = None
    intrinsic_rewards: ArrayLike | None = None


Data: TypeAlias = Trajectory | Iterable[Trajectory] | Transitions


def write(
    message: experience_pb2.Experience, data: Data, observation_space: Space, action_space: Space
) -> None:
    """Checks `data`, and writes it into the message."""

    def column(item: Trajectory | Transitions, name: str) -> Batch:
        given = getattr(item, name)
        if name.endswith("masks"):
            return batches.gather_masks(action_space, given)
        if name.endswith(("observations", "actions")):
            return batches.gather(action_space if name == "actions" else observation_space, given, name)
        if given is None:
            return None
        return flags(given, name) if name == "terminated" else as_array(given, name)

    items = list(data) if isinstance(data, Iterable) else [data]
    if len(items) == 1 and isinstance(items[0], Transitions):
        for field in fields(Transitions):
            batches.write(getattr(message.transitions, field.name), column(items[0], field.name), field.name)
        return
    trajectories = [item for item in items if isinstance(item, Trajectory)]
    if not items or len(trajectories) < len(items):
        raise invalid(f"expected a list of one Trajectory or more, or one Transitions, but got {data!r:.80}")
    columns = {name: [column(trajectory, name) for trajectory in trajectories] for name in COLUMNS}
    lengths = [batches.count(observations) - 1 for observations in columns["observations"]]
    if min(lengths) < 1:
        raise invalid(f"trajectory {np.argmin(lengths)} has no step; T steps need T + 1 observations")
    whole = message.trajectories
    tensors.write(whole.lengths, lengths, "lengths")
    tensors.write(whole.endings, [_ending(trajectory) for trajectory in trajectories], "endings")
    for name, parts in columns.items():
        batches.write(getattr(whole, name), _joined(name, parts, lengths), name)
    tensors.write(whole.states, _states(trajectories), "states")
    if any(trajectory.episode != "" for trajectory in trajectories):
        whole.episodes.extend(str(trajectory.episode) for trajectory in trajectories)


def _states(trajectories: list[Trajectory]) -> list[Any] | None:
    """Returns each trajectory's first recurrent state, which is zeros for an unnamed one that gives none.

    This returns None if no trajectory gives a state. It also returns None if a part of a named episode lacks
    its state, so that a run with memory refuses the upload.
    """
    given = [each.state for each in trajectories if each.state is not None]
    if not given or any(each.state is None and each.episode != "" for each in trajectories):
        return None
    blank = np.zeros_like(as_array(given[0], "state"))
    return [blank if each.state is None else each.state for each in trajectories]


def _ending(trajectory: Trajectory) -> int:
    if trajectory.terminated is not None and flags(trajectory.terminated, "terminated").ndim:
        raise invalid("a trajectory's terminated is one flag, for its last step")
    terminated = flag(trajectory.terminated, "terminated")
    partial = flag(trajectory.partial, "partial")
    if terminated and partial:
        raise invalid("a trajectory that terminated is the last of its episode, and so is not partial")
    return TERMINATED if terminated else MID if partial else TRUNCATED


def _joined(name: str, parts: list[Batch], lengths: list[int], member: str = "") -> Batch:
    """Concatenates one field of all trajectories. `member` is the path within it, such as ".speed"."""
    first = next((part for part in parts if part is not None), None)
    if isinstance(first, dict | tuple):
        return {
            key: _joined(
                name, [None if part is None else part[key] for part in parts], lengths, f"{member}.{key}"
            )
            for key in (first if isinstance(first, dict) else range(len(first)))
        }
    if first is None:
        return None
    extra, default = COLUMNS[name]
    for index, (array, length) in enumerate(zip(parts, lengths, strict=True)):
        shape = (length + extra, *first.shape[1:])
        if array is None:
            if default is None:
                raise invalid(f"trajectory {index} has no {name}{member}, but others have")
            parts[index] = np.full(shape, default)
        elif array.shape != shape:
            raise invalid(
                f"{name}{member} of trajectory {index} have shape {array.shape}, but its {length + 1} "
                f"observations call for {shape}; T steps need T + 1 observations"
            )
    return np.concatenate(parts)
