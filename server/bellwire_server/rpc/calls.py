"""Builds the table of calls that gRPC and HTTP both serve, and turns exceptions into their statuses."""

import collections
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import grpc
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError, Message

from bellwire.errors import Error, invalid
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2

type Method = Callable[[Any], Awaitable[Any]]

SERVICES = [
    service
    for module in (run_service_pb2, learning_service_pb2, query_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
# How many calls have failed in this process, by status code.
failures: collections.Counter[str] = collections.Counter()

# These limit the size of an error. A gRPC client drops a status that is over its 8 KiB limit on metadata, and
# a status may hold the message twice.
MAX_ERROR_BYTES = 1200
MAX_FIELDS = 16
MAX_FIELD_LENGTH = 64


class Route(NamedTuple):
    """The function that answers one kind of request."""

    request_class: type[Message]
    method: Method


class Call(NamedTuple):
    """A call of the contract. Its `method` answers one request, even if the call is a stream of them."""

    name: str
    streams: bool
    request_class: Any
    parse: Callable[[bytes], Any]
    method: Method


def route[Request: Message, Context](
    request_class: type[Request], answer: Callable[[Context, Request], Awaitable[Message]], context: Context
) -> Route:
    """Returns a route by which `answer(context, request)` answers the requests of this class."""
    return Route(request_class, functools.partial(answer, context))


def by_path(routes: Iterable[Route], otherwise: Method | None = None) -> dict[str, Call]:
    """Returns all calls of the contract by their paths. `otherwise` answers those that have no route."""
    methods = dict(routes)
    table = {}
    for service in SERVICES:
        for descriptor in service.methods:
            description = descriptor_pb2.MethodDescriptorProto()
            descriptor.CopyToProto(description)
            request_class = message_factory.GetMessageClass(descriptor.input_type)
            table[f"/{service.full_name}/{descriptor.name}"] = Call(
                name=descriptor.name,
                streams=description.client_streaming,
                request_class=request_class,
                parse=functools.partial(_parse, request_class),
                method=methods.get(request_class, otherwise) if otherwise else methods[request_class],
            )
    return table


def _parse[Request: Message](request_class: type[Request], data: bytes) -> Request:
    try:
        return request_class.FromString(data)
    except DecodeError:
        raise invalid(f"the request is not a valid {request_class.DESCRIPTOR.name}") from None


def status(error: Exception) -> tuple[grpc.StatusCode, str, tuple[str, ...]]:
    """Counts a failure, and returns the code, message and fields that its client is told."""
    if not isinstance(error, Error):
        logging.getLogger(__name__).error("A call failed", exc_info=error)
        error = Error(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")
    failures[error.code.name] += 1
    message = error.message[:600].encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
    fields = [field for field in error.fields if field.isascii() and len(field) <= MAX_FIELD_LENGTH]
    return error.code, message, tuple(fields[:MAX_FIELDS])
