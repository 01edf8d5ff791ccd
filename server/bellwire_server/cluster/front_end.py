"""The Ray actor that listens on a node. It answers steps and queries, and forwards all other calls."""

import asyncio
import contextlib
from typing import Any

import ray
from google.protobuf.message import Message

from bellwire.errors import Error, unavailable
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server import devices, tasks
from bellwire_server.cluster.home import Home
from bellwire_server.cluster.registry import Registry
from bellwire_server.cluster.remote import Handle, RayActor
from bellwire_server.cluster.replica import Replica
from bellwire_server.options import Options, start_log
from bellwire_server.rpc import calls, listener, routes, server
from bellwire_server.rpc.runs import read_spec
from bellwire_server.runs.names import no_such_run
from bellwire_storage.records import PEAK

# How long a call waits for a home that Ray is starting, before its caller is told to try again.
JOIN_SECONDS = 20


class FrontEnd(RayActor):
    def __init__(self, options: Options, registry: Handle[Registry], on_gpu: bool) -> None:
        start_log(options.log_format, options.log_level)
        self._options = options
        self._registry = registry
        self._replicas: dict[str, Replica] = {}
        self._joining: dict[str, asyncio.Task[Replica]] = {}
        self._stack = contextlib.AsyncExitStack()
        self._listening = tasks.Shared(lambda: self._listen(options.device if on_gpu else "cpu"))

    async def lines(self) -> list[str]:
        """Returns the lines that say where this front end listens."""
        listening = await self._listening.result()
        return [line.replace("0.0.0.0", ray.util.get_node_ip_address()) for line in listening.lines]

    async def stop(self) -> None:
        """Stops listening, and sends all steps to their runs' homes."""
        await self._stack.aclose()
        await asyncio.gather(*(replica.stop() for replica in self._replicas.values()), return_exceptions=True)

    async def _listen(self, device_name: str) -> listener.Listening:
        self._device = server.prepare(device_name)
        own_routes = [
            *routes.acting(self._find_replica),
            calls.route(pb.ListRunsRequest, FrontEnd._list_runs, self),
            calls.route(pb.CreateRunRequest, FrontEnd._create_run, self),
            calls.route(pb.ImportRunRequest, FrontEnd._import_run, self),
            calls.route(pb.ForkRunRequest, FrontEnd._fork_run, self),
            calls.route(pb.DeleteRunRequest, FrontEnd._delete_run, self),
        ]
        table = calls.by_path(own_routes, otherwise=self._forward)
        health = listener.Health()
        listening = await self._stack.enter_async_context(listener.listening(self._options, table, health))
        self._stack.callback(tasks.start(self._check_device(health)).cancel)
        return listening

    async def _check_device(self, health: listener.Health) -> None:
        while True:
            await health.report(healthy=not devices.failure(self._device))
            await asyncio.sleep(1)

    async def _find_replica(self, name: str) -> Replica:
        """Returns the replica of a run, which is made when it is first needed."""
        replica = self._replicas.get(name)
        if replica and not replica.pacing.closed:
            return replica
        if name not in self._joining:
            self._joining[name] = tasks.start(self._join(name))
        return await tasks.shield(self._joining[name])

    async def _join(self, name: str) -> Replica:
        self._replicas = {key: each for key, each in self._replicas.items() if not each.pacing.closed}
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                home = await self._registry.call(Registry.find, name)
                joined = await home.call(Home.join)
        except TimeoutError:
            raise unavailable("the run's learner does not answer; Ray may be placing it") from None
        finally:
            del self._joining[name]
        self._replicas[name] = Replica(home, joined, self._device, self._options.idle_timeout)
        return self._replicas[name]

    async def _forward(self, request: Any) -> Message:
        """Passes a request to the home of the run that it names."""
        home = await self._registry.call(Registry.find, request.run)
        return await home.call(Home.answer, request)

    async def _list_runs(self, request: pb.ListRunsRequest) -> Message:
        return await self._registry.call(Registry.list_runs)

    async def _create_run(self, request: pb.CreateRunRequest) -> Message:
        return await self._registry.call(Registry.create, request, wants_gpu=read_spec(request).wants_gpu)

    async def _import_run(self, request: pb.ImportRunRequest) -> Message:
        # The file's model is unknown until its home has unpacked it.
        return await self._registry.call(Registry.create, request, wants_gpu=True)

    async def _delete_run(self, request: pb.DeleteRunRequest) -> Message:
        reply = await self._registry.call(Registry.delete, request)
        if request.run in self._replicas:
            self._replicas.pop(request.run).close(no_such_run(request.run))
        return reply

    async def _fork_run(self, request: pb.ForkRunRequest) -> Message:
        return await tasks.finish(self._save_and_fork(request))

    async def _save_and_fork(self, request: pb.ForkRunRequest) -> Message:
        """Forks a run. If the fork is of the live version or the peak, the source's home saves that first.

        The fork's home reads the version from storage, so it must be there.
        """
        if request.checkpoint not in ("", PEAK):
            return await self._fork_stored(request)
        # Listing the checkpoints saves the peak.
        listed = await self._forward(pb.ListCheckpointsRequest(run=request.run))
        assert isinstance(listed, pb.ListCheckpointsResponse)
        if request.checkpoint == PEAK:
            return await self._fork_stored(request)
        created = await self._forward(pb.CreateCheckpointRequest(run=request.run))
        assert isinstance(created, pb.CreateCheckpointResponse)
        request.checkpoint = str(created.checkpoint.version)
        try:
            return await self._fork_stored(request)
        except Error:
            if created.checkpoint.version not in [each.version for each in listed.checkpoints if each.kept]:
                undo = pb.DeleteCheckpointRequest(run=request.run, checkpoint=request.checkpoint)
                with contextlib.suppress(Error):
                    await self._forward(undo)
            raise

    async def _fork_stored(self, request: pb.ForkRunRequest) -> Message:
        wants_gpu = await self._registry.call(Registry.wants_gpu, request.run)
        return await self._registry.call(Registry.create, request, wants_gpu)
