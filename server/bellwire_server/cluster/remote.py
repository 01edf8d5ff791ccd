"""Typed calls between Ray actors, which fail with the same Errors as the rest of the server."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from bellwire.errors import Error, unavailable
from bellwire_server.rpc import calls

# The share of a GPU that a home or a front end asks for. Ray uses the share only to place actors, and each
# actor may use the whole GPU.
GPU_SHARE = 0.05


class RayActor:
    """The base of the classes that run as Ray actors. A `Handle` calls their methods through `invoke`."""

    async def invoke(self, method: Callable[..., Awaitable[object]], /, *arguments: Any, **named: Any) -> Any:
        """Calls one of this actor's methods, and returns its result or its `Error`.

        The error is not raised, because Ray would wrap it in an exception with a traceback.
        """
        try:
            return await method(self, *arguments, **named)
        except Error as error:
            return error
        except Exception as error:
            return Error(*calls.status(error))


class Handle[A: RayActor]:
    """Refers to a Ray actor of class A. It can be passed from one actor to another."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def call[**P, T](
        self, method: Callable[Concatenate[A, P], Awaitable[T]], /, *arguments: P.args, **named: P.kwargs
    ) -> T:
        """Calls a method of the actor, as in `home.call(Home.join)`. Giving up on the call cancels it."""
        pending = self._actor.invoke.remote(method, *arguments, **named)
        try:
            result: T | Error = await pending
        except asyncio.CancelledError:
            ray.cancel(pending)
            raise
        except RayError as error:
            raise unavailable(
                f"a part of the cluster is down, and Ray is restarting it ({type(error).__name__})"
            ) from None
        if isinstance(result, Error):
            raise Error(result.code, result.message, result.fields)
        return result

    def kill(self) -> None:
        ray.kill(self._actor)


def placed[A: RayActor, **P](
    actor_class: Callable[P, A], *, node: str | None = None, on_gpu: bool = False, restart: bool = True
) -> Callable[P, Handle[A]]:
    """Returns a constructor that starts the class as a Ray actor, on `node` or else wherever Ray likes."""
    remote_class: Any = ray.remote(actor_class)
    configured = remote_class.options(
        num_cpus=0,
        num_gpus=GPU_SHARE if on_gpu else 0,
        # An actor is one event loop, on which any number of calls may wait.
        max_concurrency=100_000,
        max_restarts=-1 if restart else 0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD",
    )

    def start(*arguments: P.args, **named: P.kwargs) -> Handle[A]:
        return Handle(configured.remote(*arguments, **named))

    return start
