"""Checks of plain arguments, which protobuf would refuse with errors of its own."""

from typing import Any

from bellwire.errors import invalid


def whole(value: Any, name: str, least: int = 1, bits: int = 32) -> int:
    if not (hasattr(value, "__index__") and least <= value < 2**bits):
        raise invalid(f"{name} must be a whole number from {least} to 2^{bits}, not {value!r:.60}")
    return int(value)


def text(value: object, what: str = "a run's name") -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise invalid(f"{what} must be printable text, not {value!r:.60}")
    return value


def checkpoint_of(value: object) -> str:
    """From a name, a version or a Checkpoint."""
    value = getattr(value, "version", value)
    if hasattr(value, "__index__"):
        return str(whole(value, "a version", least=0, bits=64))
    if not text(value, "a checkpoint's name"):
        raise invalid("a checkpoint's name must not be empty")
    return str(value)
