"""The SDK for programs with no event loop. It wraps the asyncio classes, and runs each coroutine itself."""

import functools
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from bellwire.agents import AsyncAgent, AsyncAgents
from bellwire.client import DEFAULT_ADDRESS, PATIENCE, AsyncClient
from bellwire.connection import Addresses, Connection, Tls
from bellwire.run import AsyncRun
from bellwire.transports import Blocking
from bellwire.version import AsyncVersion

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner")
Self = TypeVar("Self")


def connect(
    address: Addresses = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls = None,
    server_name: str | None = None,
    patience: float = PATIENCE,
) -> "Client":
    """Returns a client of the server at HOST:PORT or unix:PATH.

    Given a list of a cluster's front ends, it picks one, and goes on to the next when that fails.

    `tls` is the path of a certificate to trust, true to trust the system's certificates, or false for
    no TLS. By default TLS is used only if a token is sent to another machine. `server_name` is the name
    in the server's certificate, if that is not the address. If the server goes away, calls wait
    `patience` seconds for it.
    """
    return Client(AsyncClient(Connection(Blocking(), address, token, tls, server_name, patience)))


def _finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise AssertionError("nothing suspends over a blocking transport")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: "Wrapper[Any]", /, *arguments: P.args, **named: P.kwargs) -> T:
        return _finish(method(self.inner, *arguments, **named))

    return call


def _wrapping(
    kind: Callable[[Any], T], method: Callable[Concatenate[Any, P], Any]
) -> Callable[Concatenate[Any, P], T]:
    """Makes a blocking method from one that returns an asyncio object, which it wraps in `kind`."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: "Wrapper[Any]", /, *arguments: P.args, **named: P.kwargs) -> T:
        result = method(self.inner, *arguments, **named)
        return kind(_finish(result) if isinstance(result, Coroutine) else result)

    return call


class Wrapper(Generic[Inner]):
    def __init__(self, inner: Inner) -> None:
        self.inner = inner


class Closing(Wrapper[Inner]):
    close: Callable[[], None]

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Agent(Closing[AsyncAgent]):
    __doc__ = AsyncAgent.__doc__

    version = property(lambda self: self.inner.version)
    log_prob = property(lambda self: self.inner.log_prob)
    reset = _blocking(AsyncAgent.reset)
    step = _blocking(AsyncAgent.step)
    close = _blocking(AsyncAgent.close)


class Agents(Closing[AsyncAgents]):
    __doc__ = AsyncAgents.__doc__

    version = property(lambda self: self.inner.version)
    log_probs = property(lambda self: self.inner.log_probs)
    reset = _blocking(AsyncAgents.reset)
    step = _blocking(AsyncAgents.step)
    send = _blocking(AsyncAgents.send)
    close = _blocking(AsyncAgents.close)


def _unwrapping_others(method: Callable[P, T]) -> Callable[P, T]:
    """Adapts `play` so that the blocking runs in its `others` are replaced by their asyncio objects."""

    @functools.wraps(method)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        others = named.get("others")
        if isinstance(others, Mapping):
            named["others"] = {agent: p.inner if isinstance(p, Version) else p for agent, p in others.items()}
        return method(*arguments, **named)

    return call


class Version(Wrapper[AsyncVersion]):
    __doc__ = AsyncVersion.__doc__

    def __init__(self, inner: AsyncVersion) -> None:
        super().__init__(inner)
        self.name = inner.name
        self.observation_space = inner.observation_space
        self.action_space = inner.action_space

    agent = _wrapping(Agent, AsyncVersion.agent)
    agents = _wrapping(Agents, AsyncVersion.agents)
    play = _unwrapping_others(_blocking(AsyncVersion.play))
    values = _blocking(AsyncVersion.values)
    policy = _blocking(AsyncVersion.policy)
    weights = _blocking(AsyncVersion.weights)
    export_onnx = _blocking(AsyncVersion.export_onnx)


class Run(Version):
    """A handle on a run, from `Client.create_run` or `Client.run`. Threads may share it."""

    at = _wrapping(Version, AsyncRun.at)
    fork = _wrapping(lambda inner: Run(inner), AsyncRun.fork)
    send = _blocking(AsyncRun.send)
    update = _blocking(AsyncRun.update)
    targets = _blocking(AsyncRun.targets)
    info = _blocking(AsyncRun.info)
    change = _blocking(AsyncRun.change)
    checkpoint = _blocking(AsyncRun.checkpoint)
    checkpoints = _blocking(AsyncRun.checkpoints)
    name_checkpoint = _blocking(AsyncRun.name_checkpoint)
    delete_checkpoint = _blocking(AsyncRun.delete_checkpoint)
    restore = _blocking(AsyncRun.restore)
    export_run = _blocking(AsyncRun.export_run)
    set_weights = _blocking(AsyncRun.set_weights)
    episodes = _blocking(AsyncRun.episodes)
    metrics = _blocking(AsyncRun.metrics)


class Client(Closing[AsyncClient]):
    """A connection to a server, which threads may share. Use it in a `with` block, or `close` it."""

    create_run = _wrapping(Run, AsyncClient.create_run)
    run = _wrapping(Run, AsyncClient.run)
    import_run = _wrapping(Run, AsyncClient.import_run)
    runs = _blocking(AsyncClient.runs)
    delete_run = _blocking(AsyncClient.delete_run)
    close = _blocking(AsyncClient.close)
