"""Streaming calls that survive a broken connection."""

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

# After a failure with one of these codes, the server is known not to have applied the step.
REFUSALS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.NOT_FOUND,
)


class Stream:
    """Exchanges requests for replies on a stream, which it reopens whenever it breaks."""

    def __init__(self, connection: Connection, call: str) -> None:
        self._connection = connection
        self._call = call
        self._pipe: Pipe | None = None
        self._place: int | None = None
        # This is called with a request before it goes to a different address than the last one did.
        self.on_move: Callable[[Any], None] = lambda request: None

    async def send(self, request: Any) -> Any:
        return await self._connection.retry(lambda: self._exchange(request), reused=bool(self._pipe))

    async def close(self, last_request: Any = None) -> None:
        """Sends `last_request` if there is one, and ends the stream. An unreachable server is ignored."""
        if self._connection.usable:
            with contextlib.suppress(grpc.RpcError):
                if last_request is not None:
                    await self._exchange(last_request)
                if self._pipe:
                    await self._pipe.finish()
        self._pipe = None

    async def _exchange(self, request: Any) -> Any:
        pipe = self._pipe
        if pipe is None:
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
    """Sends one simulator's steps. It numbers them, so that the server applies a retried step only once."""

    def __init__(self, connection: Connection, run: str, action_space: Space) -> None:
        self._run = run
        self._stream = Stream(connection, "StepStream")
        # Requests identify the run by its action space until a reply gives its id, and then by that id.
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
        self._busy = True
        request.simulator_id = self._simulator_id
        request.sequence = self._sequence
        self._identify_run(request)
        try:
            reply: StepResponse = await self._stream.send(request)
        except BaseException as failure:
            if not (isinstance(failure, Error) and failure.code in REFUSALS):
                # The server may have applied this step, and would take the next one for a retry of it.
                # With a new simulator id, the episodes continue as they do after a server's restart.
                self._renew_simulator_id(request)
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
        """Tells the server that the simulator has left. If a step is under way, that step does so later."""
        was_open = not self._closed
        self._closed = True
        if was_open and not self._busy:
            await self._leave()

    def _identify_run(self, request: StepRequest) -> None:
        request.run_id = self._run_id
        if not self._run_id:
            request.action_space.CopyFrom(self._action_space)

    def _move(self, request: StepRequest) -> None:
        """Clears the run id and takes a new simulator id, here and in `request`, before a change of address.

        The next address may be another server, with its own copy of the run.
        """
        self._run_id = ""
        self._identify_run(request)
        self._renew_simulator_id(request)

    def _renew_simulator_id(self, request: StepRequest) -> None:
        self._simulator_id = request.simulator_id = uuid.uuid4().hex

    async def _leave(self) -> None:
        if self._sequence > 1:
            request = StepRequest(run=self._run, simulator_id=self._simulator_id, leave=True)
            self._identify_run(request)
            await self._stream.close(request)
