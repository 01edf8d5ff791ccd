"""Reads a run's settings from a TOML file and from the command line."""

import contextlib
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from bellwire import Error
from bellwire import settings as wire_settings
from bellwire.errors import invalid
from bellwire_server.cli.remote import Command
from bellwire_server.cli.serve import FILE

SETTINGS_FILE = click.option(
    "--settings", "file", type=FILE, help="A TOML file of settings, such as gamma = 0.9."
)


def settings_options(command: Command) -> Command:
    one = click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A setting. It overrides the file's."
    )
    return SETTINGS_FILE(one(command))


@contextlib.contextmanager
def given(file: Path | None, assignments: Sequence[str], **options: Any) -> Iterator[dict[str, Any]]:
    """Yields the settings from the file, the `options` and the KEY=VALUE `assignments`. Later ones win.

    If a setting from the file is refused within the block, the error gives its line in the file.
    """
    text, from_file = _read(file) if file else ("", {})
    from_command = {key: value for key, value in options.items() if value is not None}
    from_command.update(map(_parse, assignments))
    try:
        yield wire_settings.from_message(wire_settings.to_message(from_file | from_command))
    except Error as error:
        at_fault = {
            wire_settings.python_name(field.removeprefix("settings."))
            for field in error.fields
            if field.startswith("settings.")
        }
        lines = sorted(_line_of(key, text) for key in at_fault & (from_file.keys() - from_command.keys()))
        if not lines:
            raise
        where = f"{file}, line {' and '.join(map(str, lines))}"
        raise Error(error.code, f"{where}: {error}", error.fields) from None


def _read(file: Path) -> tuple[str, dict[str, Any]]:
    try:
        text = file.read_text("utf-8-sig")
        table = tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise invalid(f"{file}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        cause = str(error).replace("end of document", f"line {text.count(chr(10)) + 1}")
        raise invalid(f'{file}: {cause}; lines are like gamma = 0.9, rule = "td" or vtrace = true') from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise invalid(
                f"{file}, line {_line_of(key, text)}: settings stand alone, with no [{key}] over them"
            )
        name = wire_settings.python_name(key)
        if name in settings:
            raise invalid(f"{file}, line {_line_of(key, text)}: {key} is set twice")
        settings[name] = value
    return text, settings


def _line_of(key: str, text: str) -> int:
    """Returns the number of the last line that sets `key`, with or without a trailing underscore."""
    found = list(
        re.finditer(rf"""^[ \t\["']*{re.escape(key.rstrip("_"))}_?[ \t"']*[=.\]]""", text, re.MULTILINE)
    )
    return text.count("\n", 0, found[-1].start() if found else 0) + 1


def _parse(assignment: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise click.BadParameter(f"{assignment!r} is not KEY=VALUE")
    key = wire_settings.python_name(key)
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return key, parse(text)
    return key, {"true": True, "false": False}.get(text.lower(), text)
