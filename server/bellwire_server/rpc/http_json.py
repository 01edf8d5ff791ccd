"""Converts messages to and from JSON, by protobuf's mapping except that tensors are lists of numbers."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import json_format

from bellwire import tensors
from bellwire.errors import invalid, too_much
from bellwire.v1.tensor_pb2 import Dtype, Tensor

# Reading or writing a number in JSON takes about a hundred times as long as copying it.
MAX_REQUEST_BYTES = 2**20
MAX_REPLY_VALUES = 2**20


def read(body: bytes, message_class: Any) -> Any:
    message = message_class()
    try:
        fields = json.loads(body.decode("utf-8-sig"))
        if b"\\u" in body:
            # Encoding raises if an escape is a lone surrogate, which protobuf does not refuse cleanly.
            json.dumps(fields, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise invalid(f"the request is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise invalid(f"the request must be a JSON object with the fields of a {message.DESCRIPTOR.name}")
    try:
        # Tensors' numbers bypass ParseDict, which would take microseconds for each.
        taken = list(_take_values(fields, message.DESCRIPTOR, ()))
        json_format.ParseDict(fields, message)
        for path, values in taken:
            place = message
            for step in path:
                place = getattr(place, step) if hasattr(place, "DESCRIPTOR") else place[step]
            place.values.extend(values)
    except (json_format.ParseError, ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise invalid(f"the request is not a valid {message.DESCRIPTOR.name}: {cause}") from None
    return message


def _take_values(
    fields: object, descriptor: Any, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[float]]]:
    """Removes each tensor's list of numbers, and yields it with the path to its tensor."""
    if not isinstance(fields, dict):
        raise ValueError(f'{".".join(path)} must be an object, such as {{"values": [1, 2]}} for a tensor')
    if descriptor is Tensor.DESCRIPTOR:
        values = fields.get("values")
        if isinstance(values, list):
            types = set(map(type, values))
            if list in types:
                raise ValueError(f"the values of {'.'.join(path)} must be one flat list, row after row")
            if types <= {int, float, bool}:
                yield path, fields.pop("values")
        members = fields.get("members")
        if isinstance(members, dict):
            for key, member in members.items():
                yield from _take_values(member, descriptor, (*path, "members", key))
        return
    for name, value in fields.items():
        field = descriptor.fields_by_name.get(name) or descriptor.fields_by_camelcase_name.get(name)
        # A field called "spaces" is a list or a map, which this walk cannot follow, and it holds no tensor.
        if field and field.message_type and value is not None and name != "spaces":
            yield from _take_values(value, field.message_type, (*path, field.name))


def write(reply: Any) -> bytes:
    """Encodes a reply as JSON. It clears the tensors in `reply` as it does so."""
    columns = {field: value for field, value in reply.ListFields() if isinstance(value, Tensor)}
    count = sum(map(_count, columns.values()))
    if count > MAX_REPLY_VALUES:
        raise too_much(
            f"the reply has {count:,} values, and the limit in JSON is {MAX_REPLY_VALUES:,}; "
            "send fewer rows, or use application/proto"
        )
    plain = {field.json_name: _plain(tensor) for field, tensor in columns.items()}
    for field in columns:
        reply.ClearField(field.name)
    fields = json_format.MessageToDict(reply, always_print_fields_with_no_presence=True)
    return json.dumps(fields | plain, separators=(",", ":")).encode() + b"\n"


def _count(tensor: Tensor) -> int:
    return sum(map(_count, tensor.members.values())) if tensor.members else math.prod(tensor.shape)


def _plain(tensor: Tensor) -> dict[str, Any]:
    if tensor.members:
        return {"members": {key: _plain(member) for key, member in sorted(tensor.members.items())}}
    array = tensors.read(tensor, "a reply").ravel()
    values = (array.view(np.uint8) if array.dtype.kind == "b" else array).tolist()
    if not np.isfinite(array).all():
        # JSON has no infinity or NaN, so protobuf's mapping quotes them: "-Infinity".
        values = [value if math.isfinite(value) else json.dumps(value) for value in values]
    return {"dtype": Dtype.Name(tensor.dtype), "shape": list(tensor.shape), "values": values}
