"""Binds servicers to gRPC. This is the one place where failures become status codes."""

import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from bellwire.errors import Error, invalid

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def handler_for(servicer: Any) -> grpc.GenericRpcHandler:
    """Serves each call of `servicer.DESCRIPTOR` with the servicer's method of that name."""
    service, handlers = servicer.DESCRIPTOR, {}
    for call in service.methods:
        description = descriptor_pb2.MethodDescriptorProto()
        call.CopyToProto(description)
        bind = _stream if description.client_streaming else _unary
        handlers[call.name] = bind(getattr(servicer, call.name), _parser(call.input_type))
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _parser(descriptor: Any) -> Callable[[bytes], Any]:
    message_class = message_factory.GetMessageClass(descriptor)

    def parse(data: bytes) -> Any:
        try:
            return message_class.FromString(data)
        except DecodeError:
            raise invalid(f"the request is not a valid {descriptor.name}") from None

    return parse


def _unary(method: Any, parse: Callable[[bytes], Any]) -> Any:
    async def handle(data: bytes, context: Context) -> Any:
        try:
            return (await method(parse(data))).SerializeToString()
        except Exception as error:
            await _abort(context, error)

    return grpc.unary_unary_rpc_method_handler(handle)


def _stream(method: Any, parse: Callable[[bytes], Any]) -> Any:
    async def requests(context: Context) -> AsyncIterator[Any]:
        while (data := await context.read()) is not grpc.aio.EOF:
            yield parse(data)

    async def handle(_: object, context: Context) -> None:
        try:
            async for reply in method(requests(context)):
                await context.write(reply.SerializeToString())
        except Exception as error:
            await _abort(context, error)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _abort(context: Context, error: Exception) -> NoReturn:
    if not isinstance(error, Error):
        logging.getLogger(__name__).error("A call failed", exc_info=error)
        error = Error(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")
    # A client drops a status whose text is too long for its limit on metadata.
    await context.abort(error.code, error.message[:600])
