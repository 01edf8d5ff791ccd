"""Converts settings between keyword arguments and the contract's message."""

import difflib
import keyword
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellwire.errors import Error, invalid
from bellwire.v1.settings_pb2 import Settings


def python_name(field: str) -> str:
    """Returns a field's name as a keyword argument: `lambda` becomes `lambda_`."""
    return f"{field}_" if keyword.iskeyword(field) else field


FIELDS = {python_name(field.name): field for field in Settings.DESCRIPTOR.fields}


def bad_settings(message: str, *names: str) -> Error:
    """Returns an error about these settings, whose fields have the contract's names: `settings.lambda`."""
    return invalid(message, *(f"settings.{FIELDS[name].name if name in FIELDS else name}" for name in names))


def to_message(settings: Mapping[str, Any]) -> Settings:
    """Checks the settings' names and types, and encodes them. None leaves a setting to its default."""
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
    """Returns `value` as the type that its field has, or raises if it does not fit."""
    value = value.item() if isinstance(value, np.generic) else value
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if field.type == field.TYPE_STRING:
        fits = isinstance(value, str) and value.isprintable()
        expected = "a name"
    elif field.type == field.TYPE_BOOL:
        fits = isinstance(value, bool)
        expected = "true or false"
    elif field.type == field.TYPE_DOUBLE:
        fits = number and not abs(value) > 1e308
        expected = "a finite number"
    else:
        bits = 32 if field.type == field.TYPE_UINT32 else 64
        fits = number and 0 <= value < 2**bits and value == int(value)
        value = int(value) if fits else value
        expected = f"a whole number from 0 to 2^{bits}"
    if not fits:
        raise bad_settings(f"setting {name} must be {expected}, not {value!r:.60}", name)
    return value
