"""The process in which ONNX files are made."""

import asyncio

from bellwire.tensors import Array
from bellwire_server.learning.workers import ProcessHost
from bellwire_server.settings.spec import RunSpec

IDLE_SECONDS = 60


class Exporter:
    """Tracing takes seconds and much memory, so it has a process of its own, which ends when it is idle."""

    def __init__(self) -> None:
        self._host: ProcessHost | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()

    async def export(self, spec: RunSpec, weights: Array, version: int) -> bytes:
        async with self._turn:
            if self._timer:
                self._timer.cancel()
            try:
                if self._host is None:
                    self._host = ProcessHost()
                    await self._host.start()
                content: bytes = await self._host.call("", "export", spec, weights, version)
            except asyncio.CancelledError:
                self.stop()
                raise
            finally:
                self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.stop)
            return content

    def stop(self) -> None:
        if self._host:
            self._host.stop()
        self._host = None
