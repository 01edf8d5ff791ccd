"""The process of `bellwire serve --ray`. It locks the data folder, and keeps a front end on each node."""

import asyncio
import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import ray

from bellwire.errors import Error, invalid, unavailable
from bellwire_server import signpost
from bellwire_server.cluster.front_end import FrontEnd
from bellwire_server.cluster.registry import Registry
from bellwire_server.cluster.remote import Handle, placed
from bellwire_server.options import Options
from bellwire_server.rpc import access, listener
from bellwire_server.runs.archive import Archive

log = logging.getLogger(__name__)

# How often the nodes are checked.
CHECK_SECONDS = 2
# How long a front end has to start, and to stop.
START_SECONDS = 120
STOP_SECONDS = 30


async def serve(options: Options, address: str) -> None:
    if not (options.database or "").startswith("postgresql"):
        raise invalid("a cluster needs --database postgresql://..., and a --data-dir that all nodes share")
    # Ray's actors have other working directories.
    paths = {name: value.absolute() for name, value in vars(options).items() if isinstance(value, Path)}
    options = dataclasses.replace(options, **paths)  # type: ignore[arg-type]
    archive = Archive(options.data_dir, options.database)
    async with archive.opened():
        advice = access.of(options).advice
        wants_gpu = {each.name: each.settings.get("model") != "table" for each in await archive.identities()}
        try:
            # Ray's relay of logs would put a prefix on each line, and send it to stdout.
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise unavailable(f"cannot join Ray at {address}: {error}") from None
        try:
            # A restarted registry would know nothing of new runs, so the whole service ends with it.
            this_node = ray.get_runtime_context().get_node_id()
            registry = placed(Registry, node=this_node, restart=False)(options, wants_gpu)
            with contextlib.ExitStack() as stack:
                await _supervise(options, registry, advice, stack)
        finally:
            ray.shutdown()


async def _supervise(
    options: Options, registry: Handle[Registry], advice: list[str], stack: contextlib.ExitStack
) -> None:
    """Starts a front end on each node that joins, and announces it, until the server is told to stop."""
    stopping = listener.stop_requested(options.attached)
    front_ends: dict[str, Handle[FrontEnd]] = {}
    # For each node, the address or the failure that was last reported.
    reported: dict[str, object] = {}
    while not stopping.is_set():
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        front_ends = {
            key: front_ends.get(key) or _start_front_end(options, registry, node)
            for key, node in nodes.items()
        }
        patience = CHECK_SECONDS if reported else START_SECONDS
        asked = (asyncio.wait_for(each.call(FrontEnd.lines), patience) for each in front_ends.values())
        answers = await asyncio.gather(*asked, return_exceptions=True)
        failures = [each for each in answers if isinstance(each, BaseException)]
        if failures and not reported:
            raise unavailable(f"a front end did not start: {str(failures[0]) or 'it took too long'}")
        for key, answer in zip(front_ends, answers, strict=True):
            if isinstance(answer, list) and answer != reported.get(key):
                if not reported:
                    stack.enter_context(signpost.standing(options, answer))
                listener.announce(answer, [] if reported else advice)
                reported[key] = answer
            elif isinstance(answer, Error) and answer.message != reported.get(key):
                log.error("The front end on %s failed: %s", nodes[key]["NodeManagerAddress"], answer)
                reported[key] = answer.message
        await registry.call(Registry.ping)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), CHECK_SECONDS)
    stops = (asyncio.wait_for(each.call(FrontEnd.stop), STOP_SECONDS) for each in front_ends.values())
    await asyncio.gather(*stops, return_exceptions=True)
    await registry.call(Registry.stop)


def _start_front_end(options: Options, registry: Handle[Registry], node: dict[str, Any]) -> Handle[FrontEnd]:
    on_gpu = options.device != "cpu" and "GPU" in node["Resources"]
    return placed(FrontEnd, node=node["NodeID"], on_gpu=on_gpu)(options, registry, on_gpu)
