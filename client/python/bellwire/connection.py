"""Holds the channels to a server, retries calls, and turns gRPC's failures into `Error`."""

import functools
import ipaddress
import os
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc

from bellwire import details
from bellwire.arguments import text
from bellwire.errors import Error, invalid, not_now, unavailable
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire.transports import Pipe, Transport
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire.v1.query_service_pb2_grpc import QueryServiceStub
from bellwire.v1.run_service_pb2_grpc import RunServiceStub

Reply = TypeVar("Reply")
Tls: TypeAlias = bool | str | Path | None
Addresses: TypeAlias = str | Sequence[str]

OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # The SDK does its own retries, and gRPC's retry layer slows each step.
    ("grpc.enable_retries", 0),
    # With a shared pool, a new client would inherit the back-off of an earlier one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Calls have no deadline, as an update may be long. Pings find a server that has gone silent.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# Seconds to wait for a server that has never answered. A wrong address is then likelier than a restart.
FIRST_PATIENCE = 2.0
FORKED = "gRPC cannot be used after a fork with a client open; start processes with spawn, or close it first"

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def is_local(address: str) -> bool:
    """Returns whether only this machine can reach the address."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


def open_channel(address: str, tls: Tls, server_name: str | None, api: Any = grpc) -> Any:
    """Opens a channel, with TLS if asked. `api` is `grpc` for a blocking one, or `grpc.aio`."""
    if not tls:
        return api.insecure_channel(address, OPTIONS)
    try:
        roots = None if tls is True else Path(tls).read_bytes()
    except (OSError, TypeError) as error:
        raise invalid(f"tls must be true, false or the path of a PEM certificate: {error}") from None
    named = [("grpc.ssl_target_name_override", server_name)] if server_name else []
    return api.secure_channel(address, grpc.ssl_channel_credentials(roots), OPTIONS + named)


class Connection:
    def __init__(
        self,
        transport: Transport,
        address: Addresses,
        token: str | None,
        tls: Tls,
        server_name: str | None,
        patience: float,
    ) -> None:
        if any(not other.usable for other in _open):
            raise not_now(FORKED)
        addresses = list(address) if isinstance(address, list | tuple) and address else [address]
        self._addresses = [text(each, "an address") for each in addresses]
        if token is not None and not (
            isinstance(token, str) and token.isascii() and token.strip().isprintable()
        ):
            raise invalid("a token must be printable ASCII text")
        self._transport = transport
        self._patience = patience
        self._process: int | None = os.getpid()
        self._reached = False
        # TLS is the default when a token would leave this machine.
        tls = bool(token and not all(map(is_local, self._addresses))) if tls is None else tls
        # A channel connects only once it is used.
        self._channels = [open_channel(each, tls, server_name, transport.api) for each in self._addresses]
        self.place = secrets.randbelow(len(self._channels))  # The index of the address in use.
        metadata = (("authorization", f"Bearer {token.strip()}"),) if token else None
        self._methods = [
            {
                name: functools.partial(method, metadata=metadata)
                for stub in (RunServiceStub, LearningServiceStub, QueryServiceStub)
                for name, method in vars(stub(channel)).items()
            }
            for channel in self._channels
        ]
        _open.add(self)

    @property
    def usable(self) -> bool:
        """Whether the connection is open, and this is the process that opened it and not a fork."""
        return self._process == os.getpid()

    def pipe(self, name: str) -> Pipe:
        """Opens the streaming call of that name."""
        return self._transport.pipe(self._methods[self.place][name])

    async def call(self, name: str, request: Any) -> Any:
        """Makes the unary call of that name."""
        return await self.retry(lambda: self._transport.wait(self._methods[self.place][name](request)))

    async def retry(self, attempt: Callable[[], Awaitable[Reply]], reused: bool = False) -> Reply:
        """Repeats `attempt`, trying each address in turn, until a server answers or `patience` seconds pass.

        `reused` means that the first attempt uses a stream that was already open. If that attempt fails, the
        same address is tried again, as the stream may have timed out or have led to an earlier address.
        """
        deadline = None
        failures = 0
        while self.usable:
            index = self.place
            try:
                reply = await attempt()
            except grpc.RpcError as failure:
                code = failure.code()
                message = failure.details() or ""
                # A server that is stopping cancels the calls that it will not finish.
                if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    self._reached = True
                    trailers: Any = failure.trailing_metadata()
                    raise Error(code, message, details.fields_in(trailers)) from None
                if self.place == index and (failures or not reused):
                    self.place = (index + 1) % len(self._channels)
                failures += 1
                if deadline is None:
                    patience = self._patience if self._reached else min(self._patience, FIRST_PATIENCE)
                    deadline = time.monotonic() + patience
                elif time.monotonic() < deadline or failures < len(self._channels) + reused:
                    await self._transport.sleep(0.1)
                else:
                    hint = "" if self._reached else " (check the address, and whether it needs TLS)"
                    raise unavailable(
                        f"the server at {', '.join(self._addresses)} is unavailable{hint}: {message}"
                    ) from None
            else:
                self._reached = True
                return reply
        raise not_now("this client is closed" if self._process is None else FORKED)

    async def close(self) -> None:
        if self.usable:
            self._process = None
            _open.discard(self)
            for channel in self._channels:
                await self._transport.wait(channel.close())
