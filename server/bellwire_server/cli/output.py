"""Prints results as tables for people, or as JSON for scripts."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click
import numpy as np
from google.protobuf.json_format import MessageToDict

from bellwire import spaces

AS_JSON = click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(_plain(value)))


def print_result(as_json: bool, result: Any, message: str) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo(message)


def print_table(rows: Iterable[Sequence[Any]], headers: Sequence[str] = ()) -> None:
    from tabulate import tabulate

    rows = list(rows)
    numeric = [
        all(isinstance(cell, int | float | None) for cell in column) for column in zip(*rows, strict=True)
    ]
    sides = ["right" if each and headers else "left" for each in numeric]
    cells = [list(map(shown, row)) for row in rows]
    click.echo(
        tabulate(cells, headers, "simple" if headers else "plain", colalign=sides, disable_numparse=True)
    )


def shown(value: Any) -> str:
    """Formats a value for a table's cell."""
    match value.tolist() if isinstance(value, np.ndarray | np.generic) else value:
        case None:
            return "-"
        case bool(flag):
            return str(flag).lower()
        case int(whole):
            return f"{whole:,}"
        case float(number):
            return f"{number:,.0f}" if 1e4 <= abs(number) < 1e15 else f"{number:.4g}"
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
        case list(items) | tuple(items):
            return f"[{' '.join(map(shown, items))}]"
        case dict(members):
            return ", ".join(f"{key}: {shown(member)}" for key, member in members.items())
    return str(value)


def _plain(value: Any) -> Any:
    """Converts a value to JSON's types. Numbers that are not finite, such as a masked Q, become null."""
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case float():
            return value if math.isfinite(value) else None
        case datetime():
            return value.isoformat()
        case dict():
            return {key: _plain(member) for key, member in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
    if isinstance(value, spaces.Space):
        return MessageToDict(spaces.to_message(value))
    return _plain(vars(value)) if dataclasses.is_dataclass(value) else value
