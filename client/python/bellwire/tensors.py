"""Converts between NumPy arrays and the contract's Tensor, for both the SDK and the server."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bellwire.errors import invalid, too_much
from bellwire.v1.tensor_pb2 import Dtype, Tensor

Array: TypeAlias = NDArray[Any]

MAX_MESSAGE_BYTES = 256 * 2**20
MAX_DIMENSIONS = 16
MAX_VALUES = 2**22

DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name.removeprefix("DTYPE_").lower()).newbyteorder("<")
    for name, code in Dtype.items()
    if code
}
CODES: dict[np.dtype[Any], Any] = {dtype: code for code, dtype in DTYPES.items()}


def as_array(value: object, field: str) -> Array:
    """Turns an array or nested lists into an array of a dtype that the wire has."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise invalid(f"{field} must be a regular array of numbers: {error}") from error
    if array.dtype in CODES:
        return array
    if array.dtype.newbyteorder() in CODES:
        return array.astype(array.dtype.newbyteorder())
    raise invalid(f"{field} must hold real numbers, but has dtype {array.dtype}: {value!r:.60}")


def write(tensor: Tensor, value: object, field: str) -> None:
    """Writes `value` into `tensor`, or does nothing if it is None. `field` names the value in errors."""
    if value is None:
        return
    array = as_array(value, field)
    tensor.dtype = CODES[array.dtype]
    tensor.shape.extend(array.shape)
    tensor.data = array.tobytes()


def read(tensor: Tensor, field: str) -> Array:
    """Returns a tensor's elements as an array, which is flat if the tensor states no shape.

    The array may be a read-only view of the tensor's bytes. `field` names the tensor in errors.
    """
    data = tensor.data
    if data:
        dtype = DTYPES.get(tensor.dtype)
        if dtype is None:
            raise invalid(f"{field} has data, but no known dtype")
        if tensor.values:
            raise invalid(f"{field} has both data and values; give one of them")
        if len(data) % dtype.itemsize:
            raise invalid(f"{field} has {len(data)} bytes, which is no whole number of {dtype}")
        array = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    elif len(tensor.values) > MAX_VALUES:
        raise too_much(
            f"{field} has {len(tensor.values):,} values, and the limit is {MAX_VALUES:,}; use data"
        )
    else:
        array = np.array(tensor.values[:], np.float64)
    shape = tensor.shape[: MAX_DIMENSIONS + 1]
    if not shape or shape == [array.size]:
        return array
    if len(shape) > MAX_DIMENSIONS:
        raise invalid(f"{field} has {len(tensor.shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
    if min(shape) < 1 or math.prod(shape) != array.size:
        raise invalid(
            f"{field} has shape {tuple(shape)} and {array.size} elements; "
            "it needs at least one element, and as many as the shape says"
        )
    return array.reshape(shape)
