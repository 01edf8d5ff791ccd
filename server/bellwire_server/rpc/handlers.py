"""Binds the calls to gRPC."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import grpc

from bellwire import details
from bellwire.errors import Error, too_much, unavailable
from bellwire_server.rpc import calls
from bellwire_server.rpc.access import Tokens

type Context = grpc.aio.ServicerContext[Any, Any]

MAX_STREAMS = 10_000


def grpc_handler(
    table: Mapping[str, calls.Call], tokens: Tokens | None, idle_timeout: float
) -> grpc.GenericRpcHandler:
    """Returns the handler with which a gRPC server serves every call in the table."""
    open_streams: set[Context] = set()
    handlers = {
        path: _streaming(call, open_streams, idle_timeout) if call.streams else _unary(call)
        for path, call in table.items()
    }

    class Router(grpc.GenericRpcHandler):
        def service(self, handler_call_details: Any) -> Any:
            """Picks a call's handler. Tokens are checked here, before gRPC reads the call's message."""
            path = handler_call_details.method
            if tokens is not None and path in handlers:
                authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
                refusal = tokens.refusal(table[path].name, authorization)
                if refusal is not None:
                    return _refusing(refusal)
            return handlers.get(path)

    return Router()


def _unary(call: calls.Call) -> Any:
    async def handle(data: bytes, context: Context) -> Any:
        try:
            reply = await call.method(call.parse(data))
            return reply.SerializeToString()
        except Exception as error:
            await _abort(context, error)

    return grpc.unary_unary_rpc_method_handler(handle)


def _streaming(call: calls.Call, open_streams: set[Context], idle_timeout: float) -> Any:
    async def handle(_: object, context: Context) -> None:
        open_streams.add(context)
        try:
            if len(open_streams) > MAX_STREAMS:
                raise too_much(f"a server may have {MAX_STREAMS:,} open streams; step more agents on each")
            await _serve_stream(call, context, idle_timeout)
        except TimeoutError:
            await _abort(context, unavailable("the stream was idle for too long; open another and go on"))
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # The client has gone, and there is no one to tell.
        except Exception as error:
            await _abort(context, error)
        finally:
            open_streams.remove(context)

    return grpc.stream_stream_rpc_method_handler(handle)


def _refusing(refusal: Error) -> Any:
    """Returns a handler that fails any call at once. As a streaming handler, it waits for no message."""

    async def handle(_: object, context: Context) -> None:
        await _abort(context, refusal)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _serve_stream(call: calls.Call, context: Context, idle_timeout: float) -> None:
    """Answers each request, and raises TimeoutError once it has waited for the client for too long."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check_idle() -> None:
        # Idleness is checked periodically, because resetting a timer for every message is too slow.
        nonlocal timer
        if loop.time() - waiting_since > idle_timeout:
            timeout.reschedule(loop.time())
        else:
            timer = loop.call_later(idle_timeout / 8, check_idle)

    # If the first write sent the headers, a timeout during it would leave gRPC unable to send the status.
    await context.send_initial_metadata(())
    async with asyncio.timeout(None) as timeout:
        waiting_since = loop.time()
        timer = loop.call_later(idle_timeout, check_idle)
        try:
            while (data := await context.read()) is not grpc.aio.EOF:
                waiting_since = math.inf
                reply = await call.method(call.parse(data))
                waiting_since = loop.time()
                await context.write(reply.SerializeToString())
        finally:
            timer.cancel()


async def _abort(context: Context, error: Exception) -> NoReturn:
    code, message, fields = calls.status(error)
    await context.abort(code, message, details.to_trailers(code, message, fields))
