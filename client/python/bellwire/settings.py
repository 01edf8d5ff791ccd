"""Settings as keyword arguments, to and from the contract's message."""

import difflib
import keyword
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellwire.errors import Error, invalid
from bellwire.v1.settings_pb2 import Settings


def python_name(field: str) -> str:
    """`lambda` is `lambda_` in Python."""
    return f"{field}_" if keyword.iskeyword(field) else field


FIELDS = {python_name(field.name): field for field in Settings.DESCRIPTOR.fields}


def bad_settings(message: str, *names: str) -> Error:
    """An error that is about these settings. Their fields are named as in the contract: `settings.lambda`."""
    return invalid(message, *(f"settings.{FIELDS[name].name if name in FIELDS else name}" for name in names))


def to_message(settings: Mapping[str, Any]) -> Settings:
    """A value of None leaves the setting to its default."""
    message = Settings()
    for name, value in settings.items():
        field = FIELDS.get(python_name(name))
        if field is None:
            close = difflib.get_close_matches(name, FIELDS, n=1)
            hint = f'did you mean "{close[0]}"?' if close else f"the settings are {', '.join(FIELDS)}"
            raise bad_settings(f'there is no setting "{name}"; {hint}', name)
        if value is not None:
            setattr(message, field.name, _typed(name, field, value))
    return message


def from_message(message: Settings) -> dict[str, Any]:
    return {python_name(field.name): value for field, value in message.ListFields()}


def _typed(name: str, field: Any, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if field.type == field.TYPE_STRING:
        fits, expected = isinstance(value, str) and value.isprintable(), "a name"
    elif field.type == field.TYPE_BOOL:
        fits, expected = isinstance(value, bool), "true or false"
    elif field.type == field.TYPE_DOUBLE:
        fits, expected = number and not abs(value) > 1e308, "a finite number"
    else:
        bits = 32 if field.type == field.TYPE_UINT32 else 64
        fits = number and 0 <= value < 2**bits and value == int(value)
        value, expected = int(value) if fits else value, f"a whole number from 0 to 2^{bits}"
    if not fits:
        raise bad_settings(f"setting {name} must be {expected}, not {value!r:.60}", name)
    return value
