"""The worker's side: a loop that gives a server's learners turns, one gradient step at a time."""

import asyncio
import contextlib
import gc
import inspect
import logging
import os
import pickle
import queue
import signal
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import NamedTuple

import grpc
import torch

from bellwire.errors import Error
from bellwire_server import devices
from bellwire_server.learning.learner import Learner
from bellwire_server.learning.workers import (
    HEADER,
    Call,
    Cancel,
    Channel,
    Close,
    Connect,
    Open,
    Reply,
    Request,
    framed,
)
from bellwire_server.options import start_log

# The requests that the worker has yet to read. None tells it to stop.
type Inbox = queue.SimpleQueue[Request | None]


class Job(NamedTuple):
    """A request that is waiting or under way. Each `next` on its `turns` does a little more of it."""

    number: int
    turns: Generator[None, None, None]


type Learners = dict[str, Learner]
type Jobs = dict[str, deque[Job]]


def work(inbox: Inbox, reply: Reply, device: torch.device) -> None:
    """Carries out requests until it is told to stop. Runs take turns, so a long update stalls no other."""
    devices.enter(device)
    learners: Learners = {}
    jobs: Jobs = {}
    while True:
        if jobs and inbox.empty():
            _take_turns(jobs)
            continue
        match inbox.get():
            case None:
                for run_id in list(learners):
                    _close(run_id, learners, jobs)
                return
            case Close(run_id):
                _close(run_id, learners, jobs)
            case Cancel(number, run_id):
                _cancel(number, jobs.get(run_id, deque()), reply)
            case request:
                turns = _carry_out(request, learners, device, reply)
                jobs.setdefault(request.run_id, deque()).append(Job(request.number, turns))
                # Or else an idle worker would hold on to the last request's arrays.
                del request, turns


def _take_turns(jobs: Jobs) -> None:
    """Gives one turn to the oldest job of each run."""
    for run_id, waiting in list(jobs.items()):
        try:
            next(waiting[0].turns)
        except StopIteration:
            waiting.popleft()
            if not waiting:
                del jobs[run_id]


def _carry_out(
    request: Open | Call, learners: Learners, device: torch.device, reply: Reply
) -> Generator[None, None, None]:
    result = None
    try:
        if isinstance(request, Open):
            learners[request.run_id] = Learner(request.spec, device)
        else:
            result = request.method(learners[request.run_id], *request.arguments, **request.named)
            if inspect.isgenerator(result):
                result = yield from result
    except Error as error:
        # The original's traceback would keep the learner alive.
        result = Error(error.code, error.message, error.fields)
    except Exception as error:
        logging.getLogger(__name__).exception("A learner failed")
        result = Error(grpc.StatusCode.INTERNAL, f"the learner failed: {error}")
    reply(request.number, result)


def _cancel(number: int, waiting: deque[Job], reply: Reply) -> None:
    for job in waiting:
        if job.number == number:
            # A learner undoes the work of a generator that is closed early.
            job.turns.close()
            reply(number, Error(grpc.StatusCode.CANCELLED, "the caller has gone"))


def _close(run_id: str, learners: Learners, jobs: Jobs) -> None:
    """Drops a run's jobs and its learner. A failure here must not stop the other runs' learners."""
    try:
        for job in jobs.pop(run_id, ()):
            job.turns.close()
    except Exception:
        logging.getLogger(__name__).exception("A learner failed to undo its work")
    try:
        if run_id in learners:
            learners.pop(run_id).close()
    except Exception:
        logging.getLogger(__name__).exception("A learner failed to close")


def in_thread(device: torch.device) -> Connect:
    """Returns a way to run the loop in a thread of this process.

    This suits a GPU, where graphs need little of the GIL and two processes would take turns on the device.
    """

    async def connect(reply: Reply, on_death: Callable[[], Awaitable[None]]) -> Channel:
        loop = asyncio.get_running_loop()
        inbox: Inbox = queue.SimpleQueue()

        def reply_on_loop(number: int, result: object) -> None:
            loop.call_soon_threadsafe(reply, number, result)

        def stop() -> None:
            inbox.put(None)
            thread.join()

        thread = threading.Thread(
            target=work, args=(inbox, reply_on_loop, device), name="learner", daemon=True
        )
        thread.start()
        return Channel(inbox.put, stop)

    return connect


def main() -> None:
    """Runs the loop as the worker process, until the socket to the server, which is stdin, closes."""
    # The server needs a last checkpoint from this process, so only the server ends it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start_log(os.environ.get("BELLWIRE_LOG_FORMAT", "text"))
    # Where the cores are all busy, steps and simulators go first.
    os.nice(5)
    # A full collection over what has been imported would hold up an update.
    gc.freeze()
    server = socket.socket(fileno=sys.stdin.fileno())
    inbox: Inbox = queue.SimpleQueue()

    def listen() -> None:
        with (
            contextlib.suppress(OSError, struct.error, pickle.UnpicklingError),
            server.makefile("rb") as stream,
        ):
            while True:
                (size,) = HEADER.unpack(stream.read(HEADER.size))
                inbox.put(pickle.loads(stream.read(size)))
        os._exit(0)

    def reply(number: int, result: object) -> None:
        server.sendall(framed((number, result)))

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        work(inbox, reply, torch.device("cpu"))


if __name__ == "__main__":
    main()
