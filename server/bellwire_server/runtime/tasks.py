"""Work that goes on whether or not anyone waits for it."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from bellwire.errors import Error

T = TypeVar("T")

# The event loop itself holds a task only weakly.
_running: set[asyncio.Task[Any]] = set()


def start(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_done)
    return task


def finish(work: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """For a change that must not be left halfway when its caller gives up."""
    return asyncio.shield(start(work))


def _done(task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if not task.cancelled() and not isinstance(task.exception(), Error | None):
        logging.getLogger(__name__).error("Background work failed", exc_info=task.exception())
