"""Checks a message's tensors against a run's spaces, and turns them into the columns used inside."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from bellwire import settings, tensors
from bellwire.agents import FIRST, TRUNCATED
from bellwire.errors import invalid, too_much
from bellwire.spaces import Box, Discrete, MultiDiscrete, Space
from bellwire.tensors import Array
from bellwire.v1.settings_pb2 import Settings
from bellwire.v1.tensor_pb2 import Tensor
from bellwire_server.runtime.run import Run

MAX_INTEGER = 2**53
# The square of a sum of such rewards still fits float32.
MAX_REWARD = 1e15
KINDS = bytes(range(FIRST, TRUNCATED + 1))


class Reader:
    """Reads columns of equal length. `label` says in an error whose row is at fault."""

    def __init__(
        self, run: Run, rows: int | None = None, label: Callable[[int], str] = "row {}".format
    ) -> None:
        self._run = run
        self.rows = rows
        self.label = label

    def numbers(self, tensor: Tensor, field: str) -> Array:
        return self._finite(self._shaped(tensor, field, ()), field)

    def integers(self, tensor: Tensor, field: str, low: int = -MAX_INTEGER, high: int = MAX_INTEGER) -> Array:
        return self._whole(self._shaped(tensor, field, ()), field, low, high)

    def kinds(self, tensor: Tensor, field: str) -> Array:
        """StepKind numbers, as bytes."""
        array = self._shaped(tensor, field, ())
        if array.dtype == np.uint8 and not array.tobytes().strip(KINDS):
            return array
        return self._whole(array, field, FIRST, TRUNCATED).astype(np.uint8)

    def points(self, tensor: Tensor, field: str, space: Space) -> Array:
        """Members of a space: flat float32 for a Box, and counted from 0 for a Discrete."""
        if isinstance(space, Discrete):
            return self.integers(tensor, field, space.start, space.start + space.n - 1)[:, None] - space.start
        array = self._shaped(tensor, field, space.shape)
        if isinstance(space, MultiDiscrete):
            whole = self._whole(array, field, space.start, space.start + space.nvec - 1)
            return np.reshape(whole - space.start, (len(array), -1))
        if space.dtype.kind != "f" and array.dtype != space.dtype:
            limits = (
                (0, 1) if space.dtype.kind == "b" else (np.iinfo(space.dtype).min, np.iinfo(space.dtype).max)
            )
            self._whole(array, field, max(limits[0], -MAX_INTEGER), min(limits[1], MAX_INTEGER))
        return self._finite(array, field).reshape(len(array), -1)

    def actions(self, tensor: Tensor) -> Array:
        space = self._run.blueprint.action_space
        actions = self.points(tensor, "action", space)
        if isinstance(space, Box):
            low, high = (bound.ravel().astype(np.float32) for bound in (space.low, space.high))
            self.require(
                actions, (actions >= low) & (actions <= high), "action", "a number within its bounds"
            )
        return actions

    def rewards(self, message: Any) -> Array:
        """A column for each head, from the message's `rewards` and `intrinsic_rewards`."""
        rewards, given = (
            self._reward(message.rewards, "reward")[:, None],
            message.HasField("intrinsic_rewards"),
        )
        if self._run.blueprint.model.heads == 2:
            intrinsic = self._reward(message.intrinsic_rewards, "intrinsic reward") if given else 0 * rewards
            return np.column_stack([rewards, intrinsic])
        if given:
            raise invalid(f'run "{self._run.identity.name}" has no intrinsic_weight for intrinsic rewards')
        return rewards

    def require(self, array: Array, fits: Array, field: str, expected: str) -> None:
        """Refuses the first element of `array` that does not fit."""
        if np.count_nonzero(fits) != fits.size:
            index = np.unravel_index(fits.argmin(), fits.shape)
            where = f" at {[int(i) for i in index[1:]]}" if fits[0].size > 1 else ""
            raise invalid(
                f"{field} of {self.label(int(index[0]))} is {array[index]}{where}; expected {expected}"
            )

    def masks(self, tensor: Tensor, live: Array | None = None) -> Array:
        """All rows, or those that are `live`, must allow an action."""
        space = self._run.blueprint.action_space
        if not isinstance(space, Discrete):
            raise invalid(f'masks are for Discrete actions, but run "{self._run.identity.name}" has {space}')
        masks = self._shaped(tensor, "mask", (space.n,))
        if masks.dtype != bool:
            masks = self._whole(masks, "mask", 0, 1).astype(bool)
        stuck = ~masks.any(1) if live is None else ~masks.any(1) & live
        if stuck.any():
            raise invalid(f"mask of {self.label(int(stuck.argmax()))} allows no action; true means allowed")
        return masks

    def _shaped(self, tensor: Tensor, field: str, shape: tuple[int, ...]) -> Array:
        array = tensors.read(tensor, field)
        if array.shape[1:] != shape or not array.size:
            if not array.size:
                raise invalid(f"{field} is missing")
            size = math.prod(shape)
            if tensor.shape or array.size % size:
                expected = f'run "{self._run.identity.name}" expects {shape}'
                if array.shape == shape or not tensor.shape:
                    raise invalid(
                        f"{field} has shape {array.shape}, but {expected} for each of a batch of rows"
                    )
                raise invalid(f"{field} of {self.label(0)} has shape {array.shape[1:]}, but {expected}")
            array = array.reshape(-1, *shape)
        if self.rows is None:
            self.rows = len(array)
        elif len(array) != self.rows:
            raise invalid(f"{field} has {len(array)} rows, but {self.rows} were expected")
        if self.rows > (limit := self._run.actor.model.max_rows):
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
        if not fits.all():
            self.require(array, fits, field, f"a whole number from {low} to {high}")
        return array.astype(np.int64, copy=False)


def read_settings(message: Settings) -> dict[str, Any]:
    if len(unknown := UnknownFieldSet(message)):
        raise invalid(
            f"setting number {unknown[0].field_number} is unknown to this server, which may be too old"
        )
    return settings.from_message(message)


def read_id(text: str, field: str) -> str:
    if not 0 < len(text) <= 128:
        raise invalid(f"{field} must be 1 to 128 characters that no one else uses, such as a UUID")
    return text


def write_all(message: Any, columns: dict[str, Array]) -> None:
    for name, column in columns.items():
        tensors.write(getattr(message, name), column, name)


def write_actions(tensor: Tensor, actions: Array, space: Box | Discrete) -> None:
    """The inverse of `Reader.points`."""
    if isinstance(space, Box):
        actions = actions.reshape(-1, *space.shape)
        if space.dtype != np.float32:
            actions = actions.clip(space.low, space.high).astype(space.dtype)
    else:
        actions = actions.ravel() + space.start if space.start else actions.ravel()
    tensors.write(tensor, actions, "actions")
