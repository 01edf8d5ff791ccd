"""The Ray actor in which one run learns: a server of that one run, with no sockets."""

import contextlib
import os
from typing import Any

import ray

from bellwire.v1.run_service_pb2 import Run
from bellwire_server.cluster.remote import answering
from bellwire_server.options import Options, start_log
from bellwire_server.rpc import server
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.feed import Feed
from bellwire_server.runs.registry import Runs
from bellwire_server.tasks import Shared


class Home:
    def __init__(self, options: Options, name: str, on_gpu: bool) -> None:
        start_log(options.log_format, options.log_level)
        self._name = name
        self._feed: Feed | None = None
        self._stack = contextlib.AsyncExitStack()
        self._runs = Shared(lambda: self._open(options, options.device if on_gpu else "cpu"))

    @answering
    async def call(self, path: str, content: bytes) -> bytes:
        """Answers a call of the contract, once every front end will answer in keeping with it."""
        await self._runs()
        call = self._table[path]
        if self._feed and call.name != "SendTrajectories":
            await self._feed.gather(steps=call.name in ("Update", "ExportRun"))
        reply = await call.method(call.parse(content))
        if self._feed:
            await self._feed.settle()
        for field, value in reply.ListFields():
            if field.message_type is Run.DESCRIPTOR:
                for run in [value] if isinstance(value, Run) else value:
                    run.node = ray.util.get_node_ip_address()
        return bytes(reply.SerializeToString())

    @answering
    async def feed(self, method: str, *arguments: Any) -> Any:
        run = (await self._runs())[self._name].run
        if self._feed is None or self._feed.run is not run:
            self._feed = Feed(run)
        return await getattr(self._feed, method)(*arguments)

    @answering
    async def occupied(self) -> bool:
        return bool((await self._runs()).all())

    @answering
    async def stop(self) -> None:
        await self._runs()
        await self._stack.aclose()

    async def _open(self, options: Options, device: str) -> Runs:
        archive = Archive(options.data_dir, options.database, options.tensorboard)
        # If Ray still counts on this actor it starts it again, and so takes the run back. Otherwise not.
        archive.on_superseded = lambda: os._exit(1)
        runs = await self._stack.enter_async_context(
            server.opened(options, archive, server.enter(device), None, self._name)
        )
        self._table = server.table_of(runs)
        return runs
