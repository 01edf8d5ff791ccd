"""Binds the calls to gRPC."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

import grpc

from bellwire.errors import too_much, unavailable
from bellwire_server.rpc import calls
from bellwire_server.rpc.access import Tokens

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Parse = Callable[[bytes], Any]

MAX_STREAMS = 10_000


class Handlers(grpc.GenericRpcHandler):
    def __init__(self, table: Mapping[str, calls.Call], tokens: Tokens | None, idle_timeout: float) -> None:
        self._tokens, self._idle_timeout = tokens, idle_timeout
        self._streams = 0
        self._handlers = {
            path: (self._stream if call.streams else self._unary)(call.method, call.parse)
            for path, call in table.items()
        }

    def service(self, handler_call_details: Any) -> Any:
        """A call without the right token is refused before its message is read."""
        handler = self._handlers.get(handler_call_details.method)
        if handler is None or self._tokens is None:
            return handler
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        refusal = self._tokens.refusal(handler_call_details.method.rpartition("/")[2], authorization)
        if refusal is None:
            return handler

        async def refuse(_: object, context: Context) -> None:
            await _abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)

    def _unary(self, method: Any, parse: Parse) -> Any:
        async def handle(data: bytes, context: Context) -> Any:
            try:
                return (await method(parse(data))).SerializeToString()
            except Exception as error:
                await _abort(context, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _stream(self, method: Any, parse: Parse) -> Any:
        async def handle(_: object, context: Context) -> None:
            self._streams += 1
            try:
                if self._streams > MAX_STREAMS:
                    raise too_much(
                        f"a server may have {MAX_STREAMS:,} open streams; step more agents on each"
                    )
                await self._converse(context, method, parse)
            except TimeoutError:
                await _abort(context, unavailable("the stream was idle for too long; open another and go on"))
            except (grpc.aio.BaseError, asyncio.InvalidStateError):
                pass  # The client has gone, and there is no one to tell.
            except Exception as error:
                await _abort(context, error)
            finally:
                self._streams -= 1

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _converse(self, context: Context, method: Any, parse: Parse) -> None:
        """Answers each request. Only the time in which it waits for the client counts as idle."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            # Moving a timer is too slow to do for every message.
            nonlocal timer
            if loop.time() - waiting_since > self._idle_timeout:
                idle.reschedule(loop.time())
            else:
                timer = loop.call_later(self._idle_timeout / 8, look)

        # Left to the first write, a timeout in that write would leave gRPC unable to send the status.
        await context.send_initial_metadata(())
        async with asyncio.timeout(None) as idle:
            waiting_since, timer = loop.time(), loop.call_later(self._idle_timeout, look)
            try:
                while (data := await context.read()) is not grpc.aio.EOF:
                    waiting_since = math.inf
                    reply = await method(parse(data))
                    waiting_since = loop.time()
                    await context.write(reply.SerializeToString())
            finally:
                timer.cancel()


async def _abort(context: Context, error: Exception) -> NoReturn:
    await context.abort(*calls.status(error))
