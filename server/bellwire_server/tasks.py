"""Background tasks, which go on whether or not anyone waits for them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from bellwire.errors import Error

# Keeps running tasks from being garbage collected, as the event loop holds them only weakly.
_running: set[asyncio.Task[Any]] = set()


def start[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs `work` in the background. If it fails with anything but an `Error`, that is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_done)
    return task


def shield[T](work: Awaitable[T]) -> asyncio.Future[T]:
    """Like `asyncio.shield`, which since Python 3.14 also logs any failure after its caller has given up.

    Here such a failure is usually an `Error` for that caller alone, and no fault of the server.
    """
    inner = asyncio.ensure_future(work)
    if inner.done():
        return inner
    outer: asyncio.Future[T] = inner.get_loop().create_future()

    def relay(done: asyncio.Future[T]) -> None:
        if outer.cancelled():
            return
        if done.cancelled():
            outer.cancel()
        elif (error := done.exception()) is not None:
            outer.set_exception(error)
        else:
            outer.set_result(done.result())

    inner.add_done_callback(relay)
    outer.add_done_callback(lambda _: inner.remove_done_callback(relay))
    return outer


def finish[T](work: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """Runs `work` to its end even if the caller is cancelled, so that no change is left half made."""
    return shield(start(work))


async def finish_all(works: Iterable[Awaitable[object]]) -> None:
    """Waits until all have ended, and only then raises the first failure."""
    for outcome in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


class Shared[T]:
    """A task that starts at once, and that many can await. If it has failed, the next caller restarts it."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._task = start(work())

    def result(self) -> Awaitable[T]:
        if self._task.done() and self._task.exception():
            self._task = start(self._work())
        return shield(self._task)


def _done(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and not isinstance(task.exception(), Error | None):
        logging.getLogger(__name__).error("Background work failed", exc_info=task.exception())
