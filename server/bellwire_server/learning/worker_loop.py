"""The loop that takes a server's learners in turn, a gradient step at a time."""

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
from collections.abc import Callable, Generator
from typing import Any

import grpc
import torch

from bellwire.errors import Error
from bellwire_server import devices
from bellwire_server.export import onnx
from bellwire_server.learning.learner import Learner
from bellwire_server.learning.workers import HEADER, Order, framed
from bellwire_server.options import start_log

Reply = Callable[[int, object], None]


def work(inbox: "queue.SimpleQueue[Order | None]", reply: Reply, device: torch.device) -> None:
    """Carries out orders until it gets None. Each run's orders are done in the order they came."""
    devices.enter(device)
    learners: dict[str, Learner] = {}
    jobs: dict[str, deque[tuple[int, Generator[None, None, None]]]] = {}

    def job(order: Order) -> Generator[None, None, None]:
        try:
            if order.method == "open":
                spec, *arguments = order.arguments
                learners[order.run] = Learner(spec, device)
                result: Any = learners[order.run].start(*arguments)
            elif order.method == "export":
                result = onnx.export(*order.arguments)
            else:
                result = getattr(learners[order.run], order.method)(*order.arguments)
            if inspect.isgenerator(result):
                result = yield from result
        except Error as error:
            result = error
        except Exception as error:
            logging.getLogger(__name__).exception("A learner failed")
            result = Error(grpc.StatusCode.INTERNAL, f"the learner failed: {error}")
        reply(order.number, result)

    while True:
        while not (jobs and inbox.empty()):
            order = inbox.get()
            if order is None:
                return
            if order.method == "close":
                learners.pop(order.run, None)
                jobs.pop(order.run, None)
            elif order.method == "cancel":
                for number, doomed in jobs.get(order.run, ()):
                    if number == order.number:
                        doomed.close()
                        reply(number, Error(grpc.StatusCode.CANCELLED, "the caller has gone"))
            else:
                jobs.setdefault(order.run, deque()).append((order.number, job(order)))
        for run, waiting in list(jobs.items()):
            if next(waiting[0][1], "done"):
                waiting.popleft()
                if not waiting:
                    del jobs[run]


def main() -> None:
    """The learner process. It talks over the socket that is its stdin, and ends when that closes."""
    # The server needs a last checkpoint from this process, so only the server ends it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start_log(os.environ.get("BELLWIRE_LOG_FORMAT", "text"))
    # A full collection over what has been imported would hold up an update.
    gc.freeze()
    link = socket.socket(fileno=sys.stdin.fileno())
    inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()

    def listen() -> None:
        with (
            contextlib.suppress(OSError, struct.error, pickle.UnpicklingError),
            link.makefile("rb") as stream,
        ):
            while True:
                (size,) = HEADER.unpack(stream.read(HEADER.size))
                inbox.put(pickle.loads(stream.read(size)))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        work(inbox, lambda *answer: link.sendall(framed(answer)), torch.device("cpu"))


if __name__ == "__main__":
    main()
