"""The event loop's side of the worker: the thread or process in which a server's learners run.

This module does not import torch, so the worker process can be started first, and can import torch while
the server does.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, overload

from bellwire.errors import Error, unavailable

if TYPE_CHECKING:
    from bellwire_server.learning.learner import Learner
    from bellwire_server.settings.spec import RunSpec


# A message between the processes is its length and then its pickle. A `multiprocessing` connection would
# do this too, but it can only block, so each message would have to pass through another thread.
HEADER = struct.Struct("<Q")


class Open(NamedTuple):
    """Asks the worker to make a run's learner."""

    number: int
    run_id: str
    spec: RunSpec


class Call(NamedTuple):
    """Asks the worker to call a method of a run's learner."""

    number: int
    run_id: str
    method: Callable[..., object]
    arguments: tuple[object, ...]
    named: dict[str, object]


class Cancel(NamedTuple):
    """Asks the worker to undo the call of that number, unless it has finished."""

    number: int
    run_id: str


class Close(NamedTuple):
    """Asks the worker to drop a run's learner, with the calls that it has not finished."""

    run_id: str


type Request = Open | Call | Cancel | Close
# Takes a request's number, and its result or the Error with which it failed.
type Reply = Callable[[int, object], None]


class Channel(NamedTuple):
    """The connection to a worker thread or process that is running."""

    send: Callable[[Request], None]
    stop: Callable[[], None]


# Starts a worker. It takes a function for the replies, and one to await if the worker dies.
type Connect = Callable[[Reply, Callable[[], Awaitable[None]]], Awaitable[Channel]]


class Worker:
    """Sends calls to the runs' learners. Each run's calls are made, and answered, in the order given."""

    def __init__(self, connect: Connect) -> None:
        self.deaths = 0
        self._connect = connect
        self._numbers = itertools.count()
        # For each request that has no reply yet, its run's id and its future.
        self._pending: dict[int, tuple[str, asyncio.Future[Any]]] = {}

    async def start(self, on_death: Callable[[], None]) -> None:
        """Starts the worker. If it dies, another is started with no learners, and `on_death` is called."""

        async def restart() -> None:
            await self.start(on_death)
            self.deaths += 1
            on_death()
            for number in list(self._pending):
                self._resolve(number, unavailable("the learner died, and is being restarted"))

        self._channel = await self._connect(self._resolve, restart)

    def stop(self) -> None:
        self._channel.stop()

    def open(self, run_id: str, spec: RunSpec) -> asyncio.Future[None]:
        """Makes a learner for the run."""
        return self._request(Open(next(self._numbers), run_id, spec))

    @overload
    def call[**P, T](
        self,
        run_id: str,
        method: Callable[Concatenate[Learner, P], Generator[None, None, T]],
        /,
        *arguments: P.args,
        **named: P.kwargs,
    ) -> asyncio.Future[T]: ...

    @overload
    def call[**P, T](
        self,
        run_id: str,
        method: Callable[Concatenate[Learner, P], T],
        /,
        *arguments: P.args,
        **named: P.kwargs,
    ) -> asyncio.Future[T]: ...

    def call(
        self, run_id: str, method: Callable[..., object], /, *arguments: object, **named: object
    ) -> asyncio.Future[Any]:
        """Sends a call to the run's learner at once. A method that is a generator is run to its end."""
        return self._request(Call(next(self._numbers), run_id, method, arguments, named))

    def is_busy(self, run_id: str) -> bool:
        """Returns whether the run's learner has a call to finish."""
        return any(owner == run_id for owner, _ in self._pending.values())

    def cancel(self, future: asyncio.Future[Any]) -> None:
        """Asks that a call be undone. If it is too late for that, the call is answered as usual."""
        for number, (run_id, pending) in self._pending.items():
            if pending is future:
                self._channel.send(Cancel(number, run_id))

    def close(self, run_id: str, error: Error) -> None:
        """Drops the run's learner, and fails its unfinished calls with `error`."""
        self._channel.send(Close(run_id))
        for number, (owner, _) in list(self._pending.items()):
            if owner == run_id:
                # Each gets a copy, as raising an error attaches the caller's frames to it.
                self._resolve(number, Error(error.code, error.message))

    def _request(self, request: Open | Call) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self._pending[request.number] = request.run_id, future
        self._channel.send(request)
        return future

    def _resolve(self, number: int, result: object) -> None:
        if number not in self._pending:
            return
        _, future = self._pending.pop(number)
        if future.cancelled():
            return
        if isinstance(result, Error):
            future.set_exception(result)
        else:
            future.set_result(result)


class WorkerProcess:
    """A child process for the learners on a CPU, where a thread would compete with steps for the GIL.

    The process starts as soon as this object is made.
    """

    def __init__(self) -> None:
        self._stopped = False
        self._spawn()

    async def connect(self, reply: Reply, on_death: Callable[[], Awaitable[None]]) -> Channel:
        reader, writer = await asyncio.open_unix_connection(sock=self._socket, limit=2**24)
        listener = asyncio.create_task(_read_replies(reader, reply))

        async def restart_if_it_dies() -> None:
            await listener
            if not self._stopped:
                writer.close()
                self._kill()
                self._spawn()
                await on_death()

        self._supervisor = asyncio.create_task(restart_if_it_dies())
        return Channel(functools.partial(_write_request, writer), self.stop)

    def stop(self) -> None:
        self._stopped = True
        self._kill()

    def _spawn(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, the process does not get the terminal's Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bellwire_server.learning.worker_loop"],
                stdin=theirs.fileno(),
                start_new_session=True,
            )

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()


async def _read_replies(reader: asyncio.StreamReader, reply: Reply) -> None:
    """Passes on the process's replies until its socket closes."""
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
            reply(*pickle.loads(await reader.readexactly(size)))


def _write_request(writer: asyncio.StreamWriter, request: Request) -> None:
    # A request to a process that has died is failed once the next process has started.
    if not writer.is_closing():
        writer.write(framed(request))


def framed(message: object) -> bytes:
    """Encodes a message for the private socket between a server and its own child."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
