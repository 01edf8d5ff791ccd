"""Carries an error's fields over the wire, as the standard `google.rpc.BadRequest`."""

from collections.abc import Iterable, Sequence

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import BadRequest
from google.rpc.status_pb2 import Status

STATUS_KEY = "grpc-status-details-bin"


def bad_request(fields: Sequence[str]) -> BadRequest:
    """Lists the fields at fault. The error's message describes the fault, so they have no descriptions."""
    return BadRequest(field_violations=[BadRequest.FieldViolation(field=field) for field in fields])


def to_trailers(code: grpc.StatusCode, message: str, fields: Sequence[str]) -> tuple[tuple[str, bytes], ...]:
    """Returns the trailing metadata that names an error's fields, which is empty if it has none."""
    if not fields:
        return ()
    status = Status(code=code.value[0], message=message)
    status.details.add().Pack(bad_request(fields))
    return ((STATUS_KEY, status.SerializeToString()),)


def fields_in(trailers: Iterable[tuple[str, str | bytes]] | None) -> tuple[str, ...]:
    """Returns the fields that a failed call's trailing metadata names. Unreadable details name none."""
    data = next((value for key, value in trailers or () if key == STATUS_KEY), None)
    if not isinstance(data, bytes):
        return ()
    request = BadRequest()
    try:
        for detail in Status.FromString(data).details:
            if detail.Unpack(request):
                return tuple(violation.field for violation in request.field_violations)
    except DecodeError:
        pass
    return ()
