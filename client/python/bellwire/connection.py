"""The channel to a server, and the one place where calls are retried and failures translated."""

import functools
import ipaddress
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc

from bellwire.errors import Error, invalid, not_now, unavailable
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire.v1.query_service_pb2_grpc import QueryServiceStub
from bellwire.v1.run_service_pb2_grpc import RunServiceStub

Reply = TypeVar("Reply")
Tls: TypeAlias = bool | str | Path | None

OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # Or else a new client would inherit the back-off of an earlier one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Calls have no deadline, as an update may be long. Pings find a server that has gone silent.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# A server that has never answered is more likely a wrong address than one that is restarting.
FIRST_PATIENCE = 2.0
FORKED = "gRPC cannot be used after a fork with a client open; start processes with spawn, or close it first"

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def is_local(address: str) -> bool:
    """Whether only this machine can reach the address."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


def open_channel(address: str, tls: Tls, server_name: str | None) -> grpc.Channel:
    if not tls:
        return grpc.insecure_channel(address, OPTIONS)
    try:
        roots = None if tls is True else Path(tls).read_bytes()
    except (OSError, TypeError) as error:
        raise invalid(f"tls must be true, false or the path of a PEM certificate: {error}") from None
    named = [("grpc.ssl_target_name_override", server_name)] if server_name else []
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), OPTIONS + named)


class Connection:
    def __init__(
        self, address: str, token: str | None, tls: Tls, server_name: str | None, patience: float
    ) -> None:
        if any(not other.usable for other in _open):
            raise not_now(FORKED)
        if token is not None and not (
            isinstance(token, str) and token.isascii() and token.strip().isprintable()
        ):
            raise invalid("a token must be printable ASCII text")
        self._address, self._patience = address, patience
        self._process: int | None = os.getpid()
        self._reached = False
        # A token leaves this machine in the clear only if that is asked for.
        self._channel = open_channel(
            address, bool(token and not is_local(address)) if tls is None else tls, server_name
        )
        self.runs = RunServiceStub(self._channel)
        self.learning = LearningServiceStub(self._channel)
        self.queries = QueryServiceStub(self._channel)
        if token:
            metadata = (("authorization", f"Bearer {token.strip()}"),)
            for stub in (self.runs, self.learning, self.queries):
                vars(stub).update(
                    {name: functools.partial(call, metadata=metadata) for name, call in vars(stub).items()}
                )
        _open.add(self)

    @property
    def usable(self) -> bool:
        return self._process == os.getpid()

    def call(self, method: Callable[[Any], Reply], request: Any) -> Reply:
        """Sends `request`, again if need be, until the server answers or patience runs out."""
        deadline = None
        while self.usable:
            try:
                reply = method(request)
            except grpc.RpcError as failure:
                code, details = failure.code(), failure.details() or ""
                # A server that is stopping cancels the calls that it will not finish.
                if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    self._reached = True
                    raise Error(code, details) from None
                if deadline is None:
                    patience = self._patience if self._reached else min(self._patience, FIRST_PATIENCE)
                    deadline = time.monotonic() + patience
                elif time.monotonic() < deadline:
                    time.sleep(0.1)
                else:
                    hint = "" if self._reached else " (check the address, and whether it needs TLS)"
                    raise unavailable(
                        f"the server at {self._address} is unavailable{hint}: {details}"
                    ) from None
            else:
                self._reached = True
                return reply
        raise not_now("this client is closed" if self._process is None else FORKED)

    def close(self) -> None:
        if self.usable:
            self._process = None
            _open.discard(self)
            self._channel.close()
