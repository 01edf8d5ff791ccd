"""Checks the names of runs and checkpoints."""

import difflib
from collections.abc import Iterable

import grpc

from bellwire.errors import Error, invalid, too_much

MAX_RUNS = 1000


def check_new_run(name: str, existing_runs: int) -> None:
    """Refuses a new run whose name is not valid, or that would be one too many."""
    _check_name("run", name)
    if existing_runs >= MAX_RUNS:
        raise too_much(f"a server may have {MAX_RUNS:,} runs; delete some")


def check_checkpoint_name(name: str) -> None:
    _check_name("checkpoint", name)
    if name.isdecimal():
        raise invalid(f"a checkpoint's name is text and not all digits, as {name} would mean a version")


def no_such_run(name: str, known: Iterable[str] = ()) -> Error:
    """Returns the error for an unknown run. It suggests the closest of the `known` names."""
    close = difflib.get_close_matches(name[:140], known, n=1)
    hint = f'; did you mean "{close[0]}"?' if close else ""
    return Error(grpc.StatusCode.NOT_FOUND, f'there is no run "{name:.140}"{hint}')


def _check_name(kind: str, name: str) -> None:
    if not (0 < len(name) <= 128 and name.isprintable()):
        raise invalid(f"a {kind}'s name must be 1 to 128 printable characters, not {name!r:.140}")
