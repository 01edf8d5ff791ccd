"""Work that goes on whether or not anyone waits for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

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


async def finish_all(works: Iterable[Awaitable[object]]) -> None:
    """Lets each come to its end, and only then raises the first failure."""
    for outcome in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


class Shared(Generic[T]):
    """Work that many wait for. It begins at once, and again whenever it is asked for and has failed."""

    def __init__(self, begin: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._begin, self._task = begin, start(begin())

    def __call__(self) -> Awaitable[T]:
        if self._task.done() and self._task.exception():
            self._task = start(self._begin())
        return asyncio.shield(self._task)


def _done(task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if not task.cancelled() and not isinstance(task.exception(), Error | None):
        logging.getLogger(__name__).error("Background work failed", exc_info=task.exception())
