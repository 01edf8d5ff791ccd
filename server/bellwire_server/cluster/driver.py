"""What `bellwire serve --ray` does itself: it holds the data folder, and keeps a front end on each node."""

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
from bellwire_server.cluster.remote import REGISTRY, ask, place
from bellwire_server.options import Options
from bellwire_server.rpc import access, listener
from bellwire_server.runs.archive import Archive

log = logging.getLogger(__name__)

LOOK_SECONDS = 2
START_SECONDS, STOP_SECONDS = 120, 30


async def serve(options: Options, address: str) -> None:
    if not (options.database or "").startswith("postgresql"):
        raise invalid("a cluster needs --database postgresql://..., and a --data-dir that all nodes share")
    paths = {name: value.absolute() for name, value in vars(options).items() if isinstance(value, Path)}
    options, archive = dataclasses.replace(options, **paths), Archive(options.data_dir, options.database)  # type: ignore[arg-type]
    async with archive.opened():
        advice = access.of(options).advice
        tabular = {each.name: each.settings.get("model") == "table" for each in await archive.identities()}
        try:
            # Ray's relay would put a prefix on each line, and send it to stdout.
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise unavailable(f"cannot join Ray at {address}: {error}") from None
        try:
            with contextlib.ExitStack() as stack:
                await _run(options, tabular, advice, stack)
        finally:
            ray.shutdown()


async def _run(
    options: Options, tabular: dict[str, bool], advice: list[str], stack: contextlib.ExitStack
) -> None:
    stopping = listener.told_to_stop(options.attached)
    # Started again it would know nothing of new runs, so the whole service ends with it.
    registry = place(Registry, ray.get_runtime_context().get_node_id(), max_restarts=0, name=REGISTRY).remote(
        options, tabular
    )
    fronts: dict[str, Any] = {}
    said: dict[str, object] = {}
    while not stopping.is_set():
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        fronts = {key: fronts.get(key) or _front_end(options, node) for key, node in nodes.items()}
        asked = (
            asyncio.wait_for(ask(front.lines), LOOK_SECONDS if said else START_SECONDS)
            for front in fronts.values()
        )
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if not said and (
            failure := next((each for each in answers if isinstance(each, BaseException)), None)
        ):
            raise unavailable(f"a front end did not start: {failure or 'it took too long'}")
        for key, answer in zip(fronts, answers, strict=True):
            if isinstance(answer, list) and answer != said.get(key):
                if not said:
                    stack.enter_context(signpost.standing(options, answer))
                listener.announce(answer, [] if said else advice)
                said[key] = answer
            elif isinstance(answer, Error) and answer.message != said.get(key):
                log.error("The front end on %s failed: %s", nodes[key]["NodeManagerAddress"], answer)
                said[key] = answer.message
        await ask(registry.alive)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), LOOK_SECONDS)
    stops = (asyncio.wait_for(ask(front.stop), STOP_SECONDS) for front in fronts.values())
    await asyncio.gather(*stops, return_exceptions=True)
    await ask(registry.stop)


def _front_end(options: Options, node: dict[str, Any]) -> Any:
    on_gpu = options.device != "cpu" and "GPU" in node["Resources"]
    return place(FrontEnd, node["NodeID"], on_gpu).remote(options, on_gpu)
