"""The table of calls that gRPC and HTTP both serve. Here alone failures become status codes."""

import collections
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from bellwire.errors import Error, invalid
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2

Method = Callable[[Any], Awaitable[Any]]

SERVICES = [
    service
    for module in (run_service_pb2, learning_service_pb2, query_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
# How many calls have failed in this process, by status code.
failures: collections.Counter[str] = collections.Counter()

# A gRPC client drops a status that is over its 8 KiB limit on metadata, and a status has the message twice.
MAX_ERROR_BYTES = 1200
MAX_FIELDS = 16
MAX_FIELD_LENGTH = 64


class Call:
    """A call of the contract. Its `method` answers one request, even if the call is a stream of them."""

    method: Method

    def __init__(self, descriptor: Any) -> None:
        description = descriptor_pb2.MethodDescriptorProto()
        descriptor.CopyToProto(description)
        self.name: str = descriptor.name
        self.path = f"/{descriptor.containing_service.full_name}/{descriptor.name}"
        self.streams = description.client_streaming
        self.request_class: Any = message_factory.GetMessageClass(descriptor.input_type)
        self.reply_class: Any = message_factory.GetMessageClass(descriptor.output_type)

    def parse(self, data: bytes) -> Any:
        try:
            return self.request_class.FromString(data)
        except DecodeError:
            raise invalid(f"the request is not a valid {self.request_class.DESCRIPTOR.name}") from None


def by_path(
    servicers: Iterable[object], otherwise: Callable[[Call], Method] | None = None
) -> dict[str, Call]:
    """Each call gets the servicers' method of its name, or else the one that `otherwise` makes for it."""
    calls = [Call(descriptor) for service in SERVICES for descriptor in service.methods]
    methods = {
        call.name: getattr(each, call.name)
        for each in servicers
        for call in calls
        if hasattr(each, call.name)
    }
    for call in calls:
        call.method = otherwise(call) if otherwise and call.name not in methods else methods[call.name]
    return {call.path: call for call in calls}


def status(error: Exception) -> tuple[grpc.StatusCode, str, tuple[str, ...]]:
    """Counts a failure, and returns the code, message and fields that its client is told."""
    if not isinstance(error, Error):
        logging.getLogger(__name__).error("A call failed", exc_info=error)
        error = Error(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")
    failures[error.code.name] += 1
    message = error.message[:600].encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
    fields = [field for field in error.fields if field.isascii() and len(field) <= MAX_FIELD_LENGTH]
    return error.code, message, tuple(fields[:MAX_FIELDS])
