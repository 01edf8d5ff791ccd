"""What observations and actions look like. Gymnasium's spaces are accepted in place of these."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bellwire import tensors
from bellwire.errors import invalid, too_much
from bellwire.tensors import Array
from bellwire.v1 import space_pb2

MAX_ELEMENTS = 2**22


class Box:
    """An array of numbers. A bound is one number, or one for each element."""

    def __init__(
        self,
        low: ArrayLike = -math.inf,
        high: ArrayLike = math.inf,
        shape: tuple[int, ...] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        try:
            self.dtype: np.dtype[Any] = np.dtype(dtype)
            bounds = [np.asarray(bound, np.float64) for bound in (low, high)]
            self.shape = np.broadcast(*bounds).shape if shape is None else tuple(map(int, shape))
            if len(self.shape) >= tensors.MAX_DIMENSIONS or min(self.shape, default=1) < 1:
                raise ValueError(f"its shape needs under {tensors.MAX_DIMENSIONS} dimensions, all positive")
            self.size = math.prod(self.shape)
            if self.size > MAX_ELEMENTS:
                raise too_much(f"a Box has {self.size:,} elements, and the limit is {MAX_ELEMENTS:,}")
            self.low, self.high = (np.broadcast_to(bound, self.shape) for bound in bounds)
        except (TypeError, ValueError) as error:
            raise invalid(f"this is no Box: {error}") from error
        if self.dtype not in tensors.CODES:
            raise invalid(f"a Box must hold real numbers, not {self.dtype}")
        if not np.all(bounds[0] <= bounds[1]):
            raise invalid("a Box needs low <= high in every element")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and to_message(self) == to_message(other)

    def __repr__(self) -> str:
        return f"Box({_bound(self.low)}, {_bound(self.high)}, {self.shape}, {self.dtype})"


@dataclass(frozen=True)
class Discrete:
    """One of the integers start, start + 1, ..., start + n - 1."""

    n: int
    start: int = 0

    def __post_init__(self) -> None:
        if self.n > MAX_ELEMENTS:
            raise too_much(f"a Discrete has {self.n:,} values, and the limit is {MAX_ELEMENTS:,}")
        if self.n < 1 or abs(self.start) > 2**52:
            raise invalid(f"a Discrete needs n >= 1 and |start| <= 2^52, but this is {self}")


Space: TypeAlias = Box | Discrete


def convert(space: Any) -> Space:
    """Takes one of these spaces, or Gymnasium's (or a subclass of it) of the same name."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return Discrete(int(space.n), int(space.start))
    raise invalid(f"a space must be a Box or a Discrete, not {space!r:.80}")


def to_message(space: Space) -> space_pb2.Space:
    if isinstance(space, Discrete):
        return space_pb2.Space(discrete=space_pb2.Discrete(n=space.n, start=space.start))
    box = space_pb2.Box(
        shape=space.shape, dtype=tensors.CODES[space.dtype], low=_bound(space.low), high=_bound(space.high)
    )
    return space_pb2.Space(box=box)


def from_message(message: space_pb2.Space) -> Space:
    if message.HasField("discrete"):
        return Discrete(message.discrete.n, message.discrete.start)
    if not message.HasField("box"):
        raise invalid("a space is missing: give a box or a discrete")
    box = message.box
    if box.dtype and box.dtype not in tensors.DTYPES:
        raise invalid(f"a Box has the unknown dtype {box.dtype}")
    bare = Box(shape=tuple(box.shape), dtype=tensors.DTYPES.get(box.dtype, np.float32))
    bounds = []
    for given, default in ((box.low, bare.low), (box.high, bare.high)):
        if len(given) not in (0, 1, bare.size):
            raise invalid(f"a Box of shape {bare.shape} has a bound of {len(given)} numbers")
        bounds.append(np.reshape(given[:], bare.shape if len(given) > 1 else ()) if given else default)
    return Box(bounds[0], bounds[1], bare.shape, bare.dtype)


def _bound(bound: Array) -> list[float]:
    first = float(bound.flat[0])
    return [first] if np.all(bound == first) else list(bound.ravel().tolist())
