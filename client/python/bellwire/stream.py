"""Requests on a stream that is reopened whenever it breaks, and a simulator's numbering of them."""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

import grpc

from bellwire.connection import Connection
from bellwire.errors import Error, not_now
from bellwire.transports import Pipe
from bellwire.v1.learning_service_pb2 import StepRequest, StepResponse
from bellwire.v1.space_pb2 import Space

REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.NOT_FOUND,
)


class Stream:
    def __init__(self, connection: Connection, call: str) -> None:
        self._connection, self._call = connection, call
        self._pipe: Pipe | None = None
        self._place: int | None = None
        # Gets a request that is about to go to another address than the last.
        self.on_move: Callable[[Any], None] = lambda request: None

    async def send(self, request: Any) -> Any:
        return await self._connection.retry(lambda: self._exchange(request), reused=bool(self._pipe))

    async def close(self, farewell: Any = None) -> None:
        """Returns once the server has had the `farewell`, if it is there."""
        if self._connection.usable:
            with contextlib.suppress(grpc.RpcError):
                if farewell is not None:
                    await self._exchange(farewell)
                if self._pipe:
                    await self._pipe.finish()
        self._pipe = None

    async def _exchange(self, request: Any) -> Any:
        if (pipe := self._pipe) is None:
            if self._place not in (None, self._connection.place):
                self.on_move(request)
            pipe = self._pipe = self._connection.pipe(self._call)
            self._place = self._connection.place
        try:
            return await pipe.exchange(request)
        except BaseException:
            self._pipe = None
            pipe.cancel()
            raise


class StepStream:
    def __init__(self, connection: Connection, run: str, action_space: Space) -> None:
        self._run, self._stream = run, Stream(connection, "StepStream")
        # The server checks the action space until a reply has given the run's id, and from then on that id.
        self._action_space = action_space
        self._run_id = ""
        self._simulator_id = uuid.uuid4().hex
        self._sequence = 1
        self._closed = self._busy = False
        self._stream.on_move = self._move

    async def send(self, request: StepRequest) -> StepResponse:
        if self._closed:
            raise not_now("these agents are closed; open new ones")
        if self._busy:
            raise not_now("these agents are already in a step; open others for each task or thread")
        request.simulator_id, request.sequence, self._busy = self._simulator_id, self._sequence, True
        self._identify_run(request)
        try:
            reply: StepResponse = await self._stream.send(request)
        except BaseException as failure:
            if not (isinstance(failure, Error) and failure.code in REFUSALS):
                # The server may have taken this number, and would answer the next message with this
                # one's reply. Under a new name the episodes go on as they do after a restart.
                self._rename(request)
            raise
        else:
            self._sequence += 1
            self._run_id = self._run_id or reply.run_id
        finally:
            self._busy = False
            if self._closed:
                await self._leave()
        return reply

    async def close(self) -> None:
        """Returns once the server knows that the simulator has left. During a step, that step tells it."""
        was_open, self._closed = not self._closed, True
        if was_open and not self._busy:
            await self._leave()

    def _identify_run(self, request: StepRequest) -> None:
        request.run_id = self._run_id
        if not self._run_id:
            request.action_space.CopyFrom(self._action_space)

    def _move(self, request: StepRequest) -> None:
        """The next address may be a separate server, whose copy of the run has an id of its own."""
        self._run_id = ""
        self._identify_run(request)
        self._rename(request)

    def _rename(self, request: StepRequest) -> None:
        self._simulator_id = request.simulator_id = uuid.uuid4().hex

    async def _leave(self) -> None:
        if self._sequence > 1:
            farewell = StepRequest(run=self._run, simulator_id=self._simulator_id, leave=True)
            self._identify_run(farewell)
            await self._stream.close(farewell)
