"""Where the learners live, as the server's event loop sees it.

This module leaves torch unimported, so that the learner process can be started first, and import it
while the server does.
"""

import asyncio
import contextlib
import itertools
import pickle
import queue
import socket
import struct
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from bellwire.errors import Error, unavailable

HEADER = struct.Struct("<Q")


class Order(NamedTuple):
    """A method of a run's Learner, or else "open" or "close" for it, "cancel" for an order, or "export"."""

    number: int
    run: str
    method: str
    arguments: tuple[Any, ...]


def framed(message: object) -> bytes:
    """For the private socket between a server and its own child. Nothing else is ever unpickled."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Host(ABC):
    def __init__(self) -> None:
        self.deaths = 0
        self.on_death: Callable[[], None] = lambda: None
        self._numbers = itertools.count()
        self._open: dict[int, tuple[str, asyncio.Future[Any]]] = {}

    def call(self, run: str, method: str, *arguments: Any) -> "asyncio.Future[Any]":
        """Sends an order at once. A run's orders are carried out, and answered, in the order of the calls."""
        future = asyncio.get_running_loop().create_future()
        order = Order(next(self._numbers), run, method, arguments)
        self._open[order.number] = run, future
        self._send(order)
        return future

    def has_orders(self, run: str) -> bool:
        return any(owner == run for owner, _ in self._open.values())

    def cancel(self, future: "asyncio.Future[Any]") -> None:
        """Asks that an order be undone. If it is too late, it is answered as usual."""
        for number, (run, waiting) in list(self._open.items()):
            if waiting is future:
                self._send(Order(number, run, "cancel", ()))

    def dismiss(self, run: str, error: Error) -> None:
        """Drops a run's Learner, and fails what it had yet to do with `error`."""
        self._send(Order(next(self._numbers), run, "close", ()))
        for number in [number for number, (owner, _) in self._open.items() if owner == run]:
            self._answer(number, error)

    def _answer(self, number: int, result: object) -> None:
        _, future = self._open.pop(number, (None, None))
        if future is None or future.done():
            return
        if isinstance(result, Error):
            future.set_exception(result)
        else:
            future.set_result(result)

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    def _send(self, order: Order) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...


class ThreadHost(Host):
    """For a GPU. Graphs need little of the GIL, and two processes would take turns on the device."""

    def __init__(self, work: Callable[["queue.SimpleQueue[Order | None]", Any], None]) -> None:
        super().__init__()
        self._work = work
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()

        def reply(number: int, result: object) -> None:
            loop.call_soon_threadsafe(self._answer, number, result)

        self._thread = threading.Thread(
            target=self._work, args=(self._inbox, reply), name="learner", daemon=True
        )
        self._thread.start()

    def _send(self, order: Order) -> None:
        self._inbox.put(order)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()


class ProcessHost(Host):
    """For a CPU, where a learner thread would fight the steps for the GIL."""

    def __init__(self) -> None:
        super().__init__()
        self._stopped = False
        self._spawn()

    def _spawn(self) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            # In a session of its own it does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bellwire_server.learning.worker_loop"],
                stdin=theirs.fileno(),
                start_new_session=True,
            )

    async def start(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._link, limit=2**24)
        self._listener = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._answer(*pickle.loads(await reader.readexactly(size)))
        if not self._stopped:
            self._writer.close()
            self._process.kill()
            self._process.wait()
            self._spawn()
            await self.start()
            self.deaths += 1
            self.on_death()
            for number in list(self._open):
                self._answer(number, unavailable("the learner died, and is being restarted"))

    def _send(self, order: Order) -> None:
        # What is sent to a process that has died is failed once the next one has started.
        if not self._writer.is_closing():
            self._writer.write(framed(order))

    def stop(self) -> None:
        self._stopped = True
        self._process.kill()
        self._process.wait()
