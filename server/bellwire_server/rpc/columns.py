"""Checks a message's tensors against a run's spaces, and turns them into the columns used inside."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from bellwire import settings, tensors
from bellwire.agents import FIRST, TRUNCATED
from bellwire.errors import invalid, too_much
from bellwire.spaces import Box, Nest, Path, Space
from bellwire.tensors import Array
from bellwire.v1.settings_pb2 import Settings
from bellwire.v1.tensor_pb2 import Tensor
from bellwire_server.models.layout import MAX_INTEGER, Layout, Part, pack, range_of
from bellwire_server.runs.stepping import ServedRun

# The largest magnitude of a reward. The square of a sum of such rewards still fits float32.
MAX_REWARD = 1e15
KINDS = bytes(range(FIRST, TRUNCATED + 1))


class Reader:
    """Reads and checks tensors that must all have the same number of rows.

    `label` names a row in an error. If the tensors are `experience` rather than a query, their observations
    are also watched for values that float32 cannot resolve.
    """

    def __init__(
        self,
        run: ServedRun,
        rows: int | None = None,
        label: Callable[[int], str] = "row {}".format,
        experience: bool = False,
    ) -> None:
        self._run = run
        self._experience = experience
        self.rows = rows
        self.label = label

    def integers(self, tensor: Tensor, field: str, low: int = -MAX_INTEGER, high: int = MAX_INTEGER) -> Array:
        return self._whole(self._shaped(tensor, field, ()), field, low, high)

    def kinds(self, tensor: Tensor, field: str) -> Array:
        """Reads StepKind numbers, and returns them as a uint8 array."""
        array = self._shaped(tensor, field, ())
        if array.dtype == np.uint8 and not array.tobytes().strip(KINDS):
            return array
        return self._whole(array, field, FIRST, TRUNCATED).astype(np.uint8)

    def observations(self, tensor: Tensor, field: str = "observation") -> Array:
        return self._points(tensor, field, self._run.spec.observations, bounded=False)

    def actions(self, tensor: Tensor, field: str = "action") -> Array:
        return self._points(tensor, field, self._run.spec.actions, bounded=True)

    def states(self, tensor: Tensor) -> Array:
        size = self._run.spec.settings.state_size
        if not size:
            raise invalid(f'run "{self._run.identity.name}" has no memory, and so no states')
        states = self._finite(self._shaped(tensor, "state", (size,)), "state")
        self.require(states, abs(states) <= 1.001, "state", "a number from -1 to 1, as the run gave it")
        return states

    def log_probs(self, tensor: Tensor, field: str) -> Array:
        log_probs = self._finite(self._shaped(tensor, field, ()), field)
        if not self._run.spec.actions.numbers:
            self.require(log_probs, log_probs <= 1e-5, field, "the log of a probability, so 0 or less")
        return log_probs

    def rewards(self, message: Any) -> Array:
        """Reads the message's `rewards` and `intrinsic_rewards`, and returns a column for each head."""
        rewards = self._reward(message.rewards, "reward")[:, None]
        given = message.HasField("intrinsic_rewards")
        if self._run.spec.settings.heads == 2:
            intrinsic = self._reward(message.intrinsic_rewards, "intrinsic reward") if given else 0 * rewards
            return np.column_stack([rewards, intrinsic])
        if given:
            raise invalid(f'run "{self._run.identity.name}" has no intrinsic_weight for intrinsic rewards')
        return rewards

    def require(self, array: Array, fits: Array, field: str, expected: str) -> None:
        """Raises unless `fits` is all true. The error names the first element of `array` at fault."""
        if np.count_nonzero(fits) != fits.size:
            index = np.unravel_index(fits.argmin(), fits.shape)
            where = f" at {[int(i) for i in index[1:]]}" if fits[0].size > 1 else ""
            raise invalid(
                f"{field} of {self.label(int(index[0]))} is {array[index]}{where}; expected {expected}"
            )

    def masks(self, tensor: Tensor, live: Array | None = None) -> Array:
        """Reads action masks, and returns them as booleans with a column for each choice.

        A row that allows no action is an error. If `live` is given, that holds only for the rows where it is
        true, and in the other rows such a mask is changed to allow every action.
        """
        layout = self._run.spec.actions
        given = _arrays(tensor, layout.space, "mask", optional=True)
        if not layout.indexed or any(part.path in given for part in layout.numeric):
            raise invalid(
                f"masks are for Discrete actions and other integers, not the floats of {layout.space!r:.200}"
            )
        columns = []
        for part in layout.indexed:
            field = "mask" + part.suffix
            width = part.choices.stop - part.choices.start
            if part.path not in given:
                columns.append(np.ones((self.rows or 0, width), bool))
                continue
            # If all elements have the same number of values, the mask may be [*elements, values].
            unflattened = (*part.space.shape, width // part.space.size)
            shape = (
                unflattened if tuple(given[part.path].shape[1:]) == unflattened and part.even else (width,)
            )
            mask = self._shaped(given[part.path], field, shape).reshape(-1, width)
            columns.append(mask if mask.dtype == bool else self._whole(mask, field, 0, 1).astype(bool))
        masks = columns[0] if len(columns) == 1 else np.concatenate(columns, 1)
        stuck = ~np.logical_or.reduceat(masks, layout.offsets, 1)
        if not stuck.any():
            return masks
        wrong = np.flatnonzero(stuck.any(1) if live is None else stuck.any(1) & live)
        if len(wrong):
            raise invalid(f"mask of {self.label(int(wrong[0]))} allows no action; true means allowed")
        return masks | stuck.repeat(layout.sizes, 1)

    def _points(self, tensor: Tensor, field: str, layout: Layout, bounded: bool) -> Array:
        """Reads an observation or an action for each row, and packs them as `layout` says.

        If `bounded`, the numbers must lie within the space's bounds.
        """
        given = _arrays(tensor, layout.space, field, optional=False)
        return pack(
            layout,
            [self._part(given[part.path], field + part.suffix, part, bounded) for part in layout.parts],
        )

    def _part(self, tensor: Tensor, field: str, part: Part, bounded: bool) -> Array:
        """Reads one of a space's arrays. If `bounded`, its numbers must lie within the space's bounds."""
        space = part.space
        array = self._shaped(tensor, field, space.shape)
        if part.indexed:
            array = self._whole(array, field, part.low, part.high) - part.low
        else:
            if space.dtype.kind != "f" and (array.dtype != space.dtype or not isinstance(space, Box)):
                self._whole(array, field, *range_of(space))
            if part.dtype != np.uint8:
                given = array
                array = self._finite(given, field)
                if self._experience and not bounded and given.itemsize == space.dtype.itemsize == 8:
                    self._run.statistics.precision["the observation" + part.suffix].add(given)
            if bounded:
                fits = (array >= part.low.astype(np.float32)) & (array <= part.high.astype(np.float32))
                self.require(array, fits, field, "a number within its bounds")
        return array.reshape(len(array), -1).astype(part.dtype, copy=False)

    def _shaped(self, tensor: Tensor, field: str, shape: tuple[int, ...]) -> Array:
        """Reads a tensor as [rows, *shape]. The first one that is read fixes the number of rows."""
        array = tensors.read(tensor, field)
        if array.shape[1:] != shape or not array.size:
            if not array.size:
                raise invalid(f"{field} is missing")
            size = math.prod(shape)
            if tensor.shape or array.size % size:
                expected = f'run "{self._run.identity.name}" expects {shape}'
                if array.shape == shape or not tensor.shape:
                    raise invalid(
                        f"{field} has shape {array.shape}, but {expected} for each of a batch of rows, "
                        f"so {(1, *shape)} for one"
                    )
                raise invalid(f"{field} of {self.label(0)} has shape {array.shape[1:]}, but {expected}")
            array = array.reshape(-1, *shape)
        if self.rows is None:
            self.rows = len(array)
        elif len(array) != self.rows:
            raise invalid(f"{field} has {len(array)} rows, but {self.rows} were expected")
        limit = self._run.actor.model.max_rows
        if self.rows > limit:
            raise too_much(f"the message has {self.rows:,} rows, and this run's limit is {limit:,}")
        return array

    def _reward(self, tensor: Tensor, field: str) -> Array:
        array = self._shaped(tensor, field, ()).astype(np.float64, copy=False)
        self.require(array, np.abs(array) <= MAX_REWARD, field, "a number from -1e15 to 1e15")
        return array

    def _finite(self, array: Array, field: str) -> Array:
        floats = array.astype(np.float32, copy=False)
        self.require(array, np.isfinite(floats), field, "a finite number that fits float32")
        return floats

    def _whole(self, array: Array, field: str, low: int | Array, high: int | Array) -> Array:
        fits = (array >= low) & (array <= high)
        if array.dtype.kind == "f":
            fits &= (array == np.floor(array)) & np.isfinite(array)
        if np.count_nonzero(fits) != fits.size:
            self.require(array, fits, field, f"a whole number from {low} to {high}")
        return array.astype(np.int64, copy=False)


def read_settings(message: Settings) -> dict[str, Any]:
    unknown = UnknownFieldSet(message)
    if len(unknown):
        raise invalid(
            f"setting number {unknown[0].field_number} is unknown to this server, which may be too old"
        )
    return settings.from_message(message)


def read_arm(run: ServedRun, arm: int) -> int:
    arms = run.spec.settings.arms
    if arm >= arms:
        raise invalid(f'arm is {arm}, but those of run "{run.identity.name}" are 0 to {arms - 1}')
    return arm


def read_id(text: str, field: str) -> str:
    if not 0 < len(text) <= 128:
        raise invalid(f"{field} must be 1 to 128 characters that no one else uses, such as a UUID")
    return text


def write_all(message: Any, columns: dict[str, Array]) -> None:
    """Writes each column into the message's field of the same name."""
    for name, column in columns.items():
        tensors.write(getattr(message, name), column, name)


def write_nested(tensor: Tensor, arrays: Iterable[tuple[Path, Array]]) -> None:
    """Writes each array into the member of `tensor` that its path leads to."""
    for path, array in arrays:
        member = tensor
        for key in path:
            member = member.members[key]
        tensors.write(member, array, "the reply")


def _arrays(tensor: Tensor, space: Space, field: str, optional: bool) -> dict[Path, Tensor]:
    """Returns the member of `tensor` for each array in `space`, by path.

    With `optional`, members may be missing, and the result leaves them out.
    """
    members = tensor.members
    if not isinstance(space, Nest):
        if members:
            raise invalid(f"{field} has members, but its space is {space!r:.200}")
        return {(): tensor}
    keys = space.members.keys()
    if len(members) > len(keys) or not (set(members) <= keys if optional else set(members) == keys):
        found = sorted(itertools.islice(members, len(keys) + 1))
        raise invalid(f"{field} has the members {found!r:.200}, but its space has {list(keys)!r:.200}")
    if tensor.dtype or tensor.values:
        raise invalid(f"{field} must have only members, as its space has {list(keys)!r:.200}")
    return {
        (key, *path): found
        for key in members
        for path, found in _arrays(members[key], space.members[key], f"{field}.{key}", optional).items()
    }
