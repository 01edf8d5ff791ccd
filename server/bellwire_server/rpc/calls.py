"""The table of calls that gRPC and HTTP both serve. Here alone failures become status codes."""

import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from bellwire.errors import Error, invalid


class Call:
    """A call of the contract, with the servicer's method of the same name."""

    def __init__(self, servicer: Any, descriptor: Any) -> None:
        description = descriptor_pb2.MethodDescriptorProto()
        descriptor.CopyToProto(description)
        self.name: str = descriptor.name
        self.streams = description.client_streaming
        self.method = getattr(servicer, descriptor.name)
        self.request_class = message_factory.GetMessageClass(descriptor.input_type)

    def parse(self, data: bytes) -> Any:
        try:
            return self.request_class.FromString(data)
        except DecodeError:
            raise invalid(f"the request is not a valid {self.request_class.DESCRIPTOR.name}") from None

    async def answer(self, request: Any) -> Any:
        """The reply to one request, even if the call is a stream."""
        if not self.streams:
            return await self.method(request)

        async def requests() -> AsyncIterator[Any]:
            yield request

        (reply,) = [reply async for reply in self.method(requests())]
        return reply


def by_path(servicers: Iterable[Any]) -> dict[str, Call]:
    return {
        f"/{servicer.DESCRIPTOR.full_name}/{descriptor.name}": Call(servicer, descriptor)
        for servicer in servicers
        for descriptor in servicer.DESCRIPTOR.methods
    }


def status(error: Exception) -> tuple[grpc.StatusCode, str]:
    """What a client is told of a failure."""
    if isinstance(error, Error):
        # A gRPC client drops a status whose text is too long for its limit on metadata.
        return error.code, error.message[:600]
    logging.getLogger(__name__).error("A call failed", exc_info=error)
    return grpc.StatusCode.INTERNAL, "the server failed; its log has the cause"
