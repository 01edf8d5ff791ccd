"""A run's home: the Ray actor in which it learns. It is a whole server of that one run, with no sockets."""

import contextlib
import os

import ray
from google.protobuf.message import Message

from bellwire.v1.learning_service_pb2 import SendTrajectoriesRequest, UpdateRequest
from bellwire.v1.run_service_pb2 import ExportRunRequest, Run
from bellwire_server import tasks
from bellwire_server.cluster.feed import Feed, Joined, Report, Revision
from bellwire_server.cluster.remote import RayActor
from bellwire_server.experience.tape import Tape
from bellwire_server.learning import worker_loop
from bellwire_server.learning.workers import Worker
from bellwire_server.options import Options, start_log
from bellwire_server.rpc import routes, server
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.registry import Runs
from bellwire_storage.records import Tensors


class Home(RayActor):
    def __init__(self, options: Options, name: str, on_gpu: bool) -> None:
        start_log(options.log_format, options.log_level)
        self._name = name
        self._feed: Feed | None = None
        self._stack = contextlib.AsyncExitStack()
        self._runs = tasks.Shared(lambda: self._open(options, options.device if on_gpu else "cpu"))

    async def answer(self, request: Message) -> Message:
        """Answers a call of the contract.

        First the replicas report their counts, unless the call is an upload. For an update or an export they
        also deliver their steps. The reply is held until they have applied any change to the run.
        """
        await self._runs.result()
        if self._feed and not isinstance(request, SendTrajectoriesRequest):
            await self._feed.gather(steps=isinstance(request, UpdateRequest | ExportRunRequest))
        reply: Message = await self._methods[type(request)](request)
        if self._feed:
            await self._feed.synchronize()
        _fill_in_node(reply)
        return reply

    async def has_run(self) -> bool:
        return bool((await self._runs.result()).all())

    async def stop(self) -> None:
        """Saves the run, and stops serving it."""
        await self._runs.result()
        await self._stack.aclose()

    # Replicas make the calls below. `Feed` describes them.

    async def join(self) -> Joined:
        return (await self._current_feed()).join()

    async def poll(self, report: Report, known_revision: int, known_version: int) -> Revision:
        return await (await self._current_feed()).poll(report, known_revision, known_version)

    async def deliver(self, report: Report, tape: Tape, may_learn: bool) -> int:
        return await (await self._current_feed()).deliver(report, tape, may_learn)

    async def leave(self, report: Report) -> None:
        await (await self._current_feed()).leave(report)

    async def weights(self, version: int) -> Tensors:
        return await (await self._current_feed()).weights(version)

    async def refresh_peak(self) -> None:
        await (await self._current_feed()).refresh_peak()

    async def _current_feed(self) -> Feed:
        """Returns the run's feed. A run that has been restored or made anew gets a new one."""
        run = (await self._runs.result())[self._name]
        if self._feed is None or self._feed.run is not run:
            self._feed = Feed(run)
        return self._feed

    async def _open(self, options: Options, device_name: str) -> Runs:
        device = server.prepare(device_name)
        # This process exits if another has taken over its run. If it is still the run's home, Ray restarts
        # it, and it takes the run back.
        archive = Archive(
            options.data_dir, options.database, options.tensorboard, on_superseded=lambda: os._exit(1)
        )
        runs = Runs(
            archive,
            device,
            Worker(worker_loop.in_thread(device)),
            checkpoint_interval=options.checkpoint_interval,
            idle_timeout=options.idle_timeout,
        )
        await self._stack.enter_async_context(runs.opened(only=self._name))
        self._methods = dict(routes.everything(runs))
        return runs


def _fill_in_node(reply: Message) -> None:
    """Sets `node` to this machine's address in each run that the reply describes."""
    for field, value in reply.ListFields():
        if field.message_type is Run.DESCRIPTOR:
            for run in [value] if isinstance(value, Run) else value:
                run.node = ray.util.get_node_ip_address()
