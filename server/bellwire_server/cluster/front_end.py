"""The Ray actor that listens on a node. It steps and answers queries, and passes other calls on."""

import asyncio
import contextlib
import functools
from typing import Any

import ray

from bellwire.errors import Error, unavailable
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server import tasks
from bellwire_server.cluster.remote import REGISTRY, answering, ask
from bellwire_server.options import Options, start_log
from bellwire_server.rpc import calls, listener, server
from bellwire_server.rpc.queries import QueryCalls
from bellwire_server.rpc.runs import read_spec
from bellwire_server.rpc.steps import StepCalls
from bellwire_server.runs.registry import PEAK, not_found
from bellwire_server.runs.replica import Replica

# How long a call waits for a home that Ray is starting, before its caller is told to try again.
JOIN_SECONDS = 20


class FrontEnd:
    def __init__(self, options: Options, on_gpu: bool) -> None:
        start_log(options.log_format, options.log_level)
        self._options, self._registry = options, ray.get_actor(REGISTRY)
        self._replicas: dict[str, Replica] = {}
        self._joining: dict[str, asyncio.Task[Replica]] = {}
        self._stack = contextlib.AsyncExitStack()
        self._opening = tasks.Shared(lambda: self._open(options.device if on_gpu else "cpu"))

    @answering
    async def lines(self) -> list[str]:
        """Where it listens."""
        node = ray.util.get_node_ip_address()
        return [line.replace("0.0.0.0", node) for line in (await self._opening()).lines]

    @answering
    async def stop(self) -> None:
        await self._stack.aclose()
        await asyncio.gather(*(replica.stop() for replica in self._replicas.values()), return_exceptions=True)

    async def _open(self, device: str) -> listener.Listening:
        self._device = server.enter(device)
        self._table = calls.by_path(
            [StepCalls(self._front), QueryCalls(self._front)],
            lambda call: functools.partial(self._pass_on, call),
        )
        return await self._stack.enter_async_context(listener.listening(self._options, self._table))

    async def _front(self, name: str) -> Replica:
        if (replica := self._replicas.get(name)) and not replica.closed:
            return replica
        if name not in self._joining:
            self._joining[name] = tasks.start(self._join(name))
        return await asyncio.shield(self._joining[name])

    async def _join(self, name: str) -> Replica:
        self._replicas = {each: replica for each, replica in self._replicas.items() if not replica.closed}
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                link = functools.partial(ask, (await ask(self._registry.find, name)).feed)
                welcome = await link("join")
        except TimeoutError:
            raise unavailable("the run's learner does not answer; Ray may be placing it") from None
        finally:
            del self._joining[name]
        self._replicas[name] = replica = Replica(welcome, link, self._device, self._options.idle_timeout)
        return replica

    async def _pass_on(self, call: calls.Call, request: Any) -> Any:
        content = request.SerializeToString()
        if call.name == "ListRuns":
            reply = await ask(self._registry.list)
        elif call.name == "ForkRun":
            reply = await tasks.finish(self._fork(call, request))
        elif call.name in ("CreateRun", "ImportRun"):
            reply = await self._create(call, request)
        elif call.name == "DeleteRun":
            reply = await ask(self._registry.delete, request.run, call.path, content)
            if replica := self._replicas.pop(request.run, None):
                replica.close(not_found(request.run))
        else:
            reply = await ask((await ask(self._registry.find, request.run)).call, call.path, content)
        return call.reply_class.FromString(reply)

    async def _create(self, call: calls.Call, request: Any) -> Any:
        table = await self._is_table(call, request)
        return await ask(self._registry.create, request.name, call.path, request.SerializeToString(), table)

    async def _fork(self, call: calls.Call, request: pb.ForkRunRequest) -> Any:
        """The new run's home reads the source from storage, so the source's home first writes it there."""
        if request.checkpoint not in ("", PEAK):
            return await self._create(call, request)
        listed = await self._call("ListCheckpoints", pb.ListCheckpointsRequest(run=request.run))
        if request.checkpoint:
            return await self._create(call, request)
        taken = await self._call("CreateCheckpoint", pb.CreateCheckpointRequest(run=request.run))
        request.checkpoint = str(taken.checkpoint.version)
        try:
            return await self._create(call, request)
        except Error:
            if taken.checkpoint.version not in [each.version for each in listed.checkpoints if each.kept]:
                undo = pb.DeleteCheckpointRequest(run=request.run, checkpoint=request.checkpoint)
                with contextlib.suppress(Error):
                    await self._call("DeleteCheckpoint", undo)
            raise

    async def _call(self, name: str, request: Any) -> Any:
        return await self._table[f"/bellwire.v1.RunService/{name}"].method(request)

    async def _is_table(self, call: calls.Call, request: Any) -> bool:
        """What a file holds is not known until its home has it."""
        if call.name == "ForkRun":
            return bool(await ask(self._registry.is_table, request.run))
        return call.name == "CreateRun" and not read_spec(request).wants_gpu
