"""Runs ONNX exports in a child process, as tracing a model takes seconds and much memory."""

import asyncio
import multiprocessing
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import NamedTuple

from bellwire.errors import Error, unavailable
from bellwire.tensors import Array
from bellwire_server.settings.spec import RunSpec

IDLE_SECONDS = 60


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


class Exporter:
    """Starts the process for the first export, and ends it once it has been idle for a while."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._one_at_a_time = asyncio.Lock()

    async def export(self, spec: RunSpec, weights: Array, version: int) -> bytes:
        """Returns the ONNX file of those weights. If the caller gives up, the export is stopped."""
        async with self._one_at_a_time:
            if self._idle_timer:
                self._idle_timer.cancel()
            if self._child is None or self._child.process.poll() is not None:
                self._child = _spawn()
            try:
                return await asyncio.to_thread(_export, self._child.connection, spec, weights, version)
            except asyncio.CancelledError:
                self.stop()
                raise
            except (EOFError, OSError):
                self.stop()
                raise unavailable("the process that writes ONNX files died; try again") from None
            finally:
                self._idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.stop)

    def stop(self) -> None:
        if self._child:
            self._child.process.kill()
            self._child.process.wait()
        self._child = None


def _spawn() -> Child:
    """Starts the process. One from a `ProcessPoolExecutor` could not be stopped in mid-export."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        # In a session of its own, the process does not get the terminal's Ctrl-C.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "bellwire_server.export.process"],
            stdin=theirs.fileno(),
            start_new_session=True,
        )
    return Child(process, ours)


def _export(connection: Connection, spec: RunSpec, weights: Array, version: int) -> bytes:
    connection.send((spec, weights, version))
    result: bytes | Error = connection.recv()
    if isinstance(result, Error):
        raise result
    return result
