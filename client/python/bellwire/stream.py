"""One simulator's numbered step messages, on a stream that is reopened whenever it breaks."""

import contextlib
import queue
import uuid
from typing import Any

import grpc

from bellwire.connection import Connection
from bellwire.errors import Error, not_now
from bellwire.v1.learning_service_pb2 import StepRequest, StepResponse

REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.NOT_FOUND,
)


class StepStream:
    def __init__(self, connection: Connection, run: str) -> None:
        self._run = run
        self._connection = connection
        self._simulator_id = uuid.uuid4().hex
        self._sequence = 1
        self._requests: queue.SimpleQueue[StepRequest | None] = queue.SimpleQueue()
        self._replies: Any = None
        self._closed = False

    def send(self, request: StepRequest) -> StepResponse:
        if self._closed:
            raise not_now("these agents are closed; open new ones")
        request.simulator_id = self._simulator_id
        request.sequence = self._sequence
        try:
            reply = self._connection.call(self._exchange, request)
        except BaseException as failure:
            if not (isinstance(failure, Error) and failure.code in REFUSALS):
                # The server may have taken this number, and would answer the next message with this
                # one's reply. Under a new name the episodes go on as they do after a restart.
                self._simulator_id = uuid.uuid4().hex
            raise
        self._sequence += 1
        return reply

    def _exchange(self, request: StepRequest) -> StepResponse:
        try:
            if self._replies is None:
                self._requests = queue.SimpleQueue()
                self._replies = self._connection.learning.StepStream(iter(self._requests.get, None))
            self._requests.put(request)
            reply: StepResponse = next(self._replies)
        except BaseException:
            if self._replies is not None:
                self._replies.cancel()
            self._requests.put(None)
            self._replies = None
            raise
        return reply

    def close(self) -> None:
        """Returns once the server knows that the simulator has left."""
        was_open, self._closed = not self._closed, True
        if was_open and self._sequence > 1 and self._connection.usable:
            with contextlib.suppress(grpc.RpcError):
                self._exchange(StepRequest(run=self._run, simulator_id=self._simulator_id, leave=True))
                self._requests.put(None)
                next(self._replies, None)
        self._requests.put(None)
        self._replies = None
