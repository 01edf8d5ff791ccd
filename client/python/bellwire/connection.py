"""The channel to a server, and the one place where calls are retried and failures translated."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from bellwire.errors import Error, not_now, unavailable
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire.v1.query_service_pb2_grpc import QueryServiceStub
from bellwire.v1.run_service_pb2_grpc import RunServiceStub

Reply = TypeVar("Reply")

OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Calls have no deadline, as an update may be long. Pings find a server that has gone silent.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Connection:
    def __init__(self, address: str, patience: float) -> None:
        self._address = address
        self._patience = patience
        self._process: int | None = os.getpid()
        self._reached = False
        self._channel = grpc.insecure_channel(address, OPTIONS)
        self.runs = RunServiceStub(self._channel)
        self.learning = LearningServiceStub(self._channel)
        self.queries = QueryServiceStub(self._channel)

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
                # A server that has never answered is more likely a wrong address than a restart.
                deadline = deadline or time.monotonic() + min(self._patience, 1e9 if self._reached else 2)
                if time.monotonic() >= deadline:
                    raise unavailable(f"the server at {self._address} is unavailable: {details}") from None
                time.sleep(0.1)
            else:
                self._reached = True
                return reply
        if self._process is None:
            raise not_now("this client is closed")
        raise not_now("a client cannot be used after a fork; connect in a process started with spawn")

    def close(self) -> None:
        if self.usable:
            self._process = None
            self._channel.close()
