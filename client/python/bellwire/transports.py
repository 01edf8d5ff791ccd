"""Holds all the code that differs between the blocking SDK and the asyncio one.

The rest of the SDK is coroutines. Over `Blocking` they never suspend, and so need no event loop.
"""

import asyncio
import queue
import time
from typing import Any, TypeAlias

import grpc

from bellwire.errors import not_now


class BlockingPipe:
    """A stream on which each request gets one reply."""

    def __init__(self, method: Any) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies = method(iter(self._requests.get, None))

    async def exchange(self, request: Any) -> Any:
        self._requests.put(request)
        reply = next(self._replies, None)
        if reply is None:
            raise _broken()
        return reply

    async def finish(self) -> None:
        self._requests.put(None)
        next(self._replies, None)

    def cancel(self) -> None:
        self._replies.cancel()
        self._requests.put(None)


class AsyncioPipe:
    def __init__(self, method: Any) -> None:
        self._call = method()

    async def exchange(self, request: Any) -> Any:
        try:
            await self._call.write(request)
        except (grpc.RpcError, asyncio.InvalidStateError):
            # If the stream ends during a write, gRPC reports INTERNAL in place of the real status.
            if await self._call.code() == grpc.StatusCode.INTERNAL:
                raise _broken() from None
        reply = await self._call.read()
        if reply is grpc.aio.EOF:
            raise _broken()
        return reply

    async def finish(self) -> None:
        await self._call.done_writing()
        await self._call.read()

    def cancel(self) -> None:
        self._call.cancel()


class Blocking:
    api = grpc
    pipe = BlockingPipe

    async def wait(self, outcome: Any) -> Any:
        return outcome

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Asyncio:
    api = grpc.aio
    pipe = AsyncioPipe

    def __init__(self) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise not_now("call connect_async inside a coroutine, or else use connect") from None

    async def wait(self, outcome: Any) -> Any:
        return await outcome

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


Pipe: TypeAlias = BlockingPipe | AsyncioPipe
Transport: TypeAlias = Blocking | Asyncio


def _broken() -> grpc.RpcError:
    nothing = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, nothing, nothing, "the stream broke", None)
