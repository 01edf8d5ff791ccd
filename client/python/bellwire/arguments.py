"""Checks plain arguments, because protobuf would misread bad ones or raise errors of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bellwire.errors import Error, invalid
from bellwire.tensors import Array, as_array

OLD_GYM = (
    "That looks like the info of an old Gym step, which returns (observation, reward, done, info). "
    'Pass truncated=info.get("TimeLimit.truncated", False) and terminated=done and not truncated'
)


def flags(value: object, name: str) -> Array:
    """Converts booleans, or zeros and ones, to a boolean array.

    Anything else is refused, because Python would take most values as true, and that would end episodes.
    """
    try:
        array = as_array(value, name)
    except Error:
        raise _not_flags_error(value, name) from None
    if array.dtype.kind == "b":
        return array
    booleans = array.astype(bool)
    if not array.size or np.count_nonzero(array != booleans):
        raise _not_flags_error(value, name)
    return booleans


def flag(value: object, name: str) -> bool:
    """Converts one flag to a bool. None is false, because `info.get` returns it for an unset flag."""
    if value is None or isinstance(value, (bool, np.bool_)):
        return bool(value)
    array = flags(value, name)
    if array.size != 1:
        raise invalid(f"{name} must be one flag, but has shape {array.shape}; for many agents, use agents()")
    return bool(array.item())


def whole(value: Any, name: str, least: int = 1, bits: int = 32) -> int:
    """Returns `value` as an int, after checking that it is at least `least` and fits in `bits` bits."""
    if not (hasattr(value, "__index__") and least <= value < 2**bits):
        raise invalid(f"{name} must be a whole number from {least} to 2^{bits}, not {value!r:.60}")
    return int(value)


def text(value: object, what: str = "a run's name") -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise invalid(f"{what} must be printable text, not {value!r:.60}")
    return value


def checkpoint_of(value: object) -> str:
    """Converts a name, a version or a Checkpoint to the text by which a request refers to it."""
    value = getattr(value, "version", value)
    if hasattr(value, "__index__"):
        return str(whole(value, "a version", least=0, bits=64))
    if not text(value, "a checkpoint's name"):
        raise invalid("a checkpoint's name must not be empty")
    return str(value)


def _not_flags_error(value: Any, name: str) -> Error:
    parts = value if isinstance(value, list | tuple | np.ndarray) and np.iterable(value) else [value]
    advice = OLD_GYM if any(isinstance(part, Mapping) for part in parts) else "Check the order of arguments"
    return invalid(f"{name} must be true or false, or 1 or 0, not {value!r:.60}. {advice}")
