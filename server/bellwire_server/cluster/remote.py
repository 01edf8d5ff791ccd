"""Calls between Ray actors, with failures as the rest of the server has them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from bellwire.errors import Error, unavailable
from bellwire_server.rpc import calls

# Of a GPU, for a learner or a front end. Ray only counts it, and lets each use all.
GPU_SHARE = 0.05
# The name of that actor, in the namespace that Ray gives each command.
REGISTRY = "registry"


def place(kind: type, node: str | None, on_gpu: bool = False, **options: Any) -> Any:
    """The class as Ray is to start it: on that node, or else spread over all."""
    actor: Any = ray.remote(kind)
    return actor.options(
        num_cpus=0,
        num_gpus=GPU_SHARE * on_gpu,
        # An actor is one event loop, on which any number of calls may wait.
        max_concurrency=100_000,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD",
        **{"max_restarts": -1} | options,
    )


def answering(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Returns a failure as a value, since Ray would wrap it in a traceback."""

    @functools.wraps(method)
    async def answer(*arguments: Any, **named: Any) -> Any:
        try:
            return await method(*arguments, **named)
        except Exception as error:
            return error if isinstance(error, Error) else Error(*calls.status(error))

    return answer


async def ask(method: Any, *arguments: Any) -> Any:
    """Calls an actor's method that is `answering`. Giving up on it cancels it."""
    pending = method.remote(*arguments)
    try:
        answer = await pending
    except asyncio.CancelledError:
        ray.cancel(pending)
        raise
    except RayError as error:
        raise unavailable(
            f"a part of the cluster is down, and Ray is restarting it ({type(error).__name__})"
        ) from None
    if isinstance(answer, Error):
        raise answer
    return answer
