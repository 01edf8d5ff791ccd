"""What observations and actions look like. Gymnasium's spaces are accepted in place of these."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bellwire import tensors
from bellwire.errors import invalid, too_much
from bellwire.tensors import Array
from bellwire.v1 import space_pb2

MAX_ELEMENTS = 2**22
MAX_MEMBERS = 1024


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
        if not (isinstance(self.n, Integral) and isinstance(self.start, Integral)):
            raise invalid(f"a Discrete needs whole numbers, but this is {self}")
        if self.n > MAX_ELEMENTS:
            raise too_much(f"a discrete space has {self.n:,} values, and the limit is {MAX_ELEMENTS:,}")
        if self.n < 1 or abs(self.start) > 2**52:
            raise invalid(f"a Discrete needs n >= 1 and |start| <= 2^52, but this is {self}")


class MultiDiscrete:
    """An array of integers, of which each element is a Discrete."""

    def __init__(self, nvec: ArrayLike, start: ArrayLike | None = None) -> None:
        self.nvec = tensors.as_array(nvec, "nvec")
        self.start = np.zeros_like(self.nvec) if start is None else tensors.as_array(start, "start")
        self.shape = self.nvec.shape
        whole = self.nvec.dtype.kind in "iu" and self.start.dtype.kind in "iu"
        if not (whole and self.nvec.ndim and self.nvec.size and self.start.shape == self.shape):
            raise invalid("a MultiDiscrete needs an array of integers as nvec, and as many starts or none")
        self.nvec, self.start = self.nvec.astype(np.int64), self.start.astype(np.int64)
        Discrete(int(self.nvec.min()), int(self.start.min()))
        Discrete(sum(self.nvec.ravel().tolist()), int(self.start.max()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MultiDiscrete) and to_message(self) == to_message(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(n={self.nvec.tolist()}, start={self.start.tolist()})"


class Tuple(MultiDiscrete):
    """A fixed list of Discrete spaces. A batch is a list of tuples, or a tuple of arrays."""

    def __init__(self, spaces: Iterable[Any]) -> None:
        self.spaces = [convert(space) for space in spaces]
        discrete = [space for space in self.spaces if isinstance(space, Discrete)]
        if not discrete or len(discrete) < len(self.spaces):
            raise invalid(f"a Tuple must hold only Discrete spaces, not {self.spaces!r:.200}")
        super().__init__([space.n for space in discrete], [space.start for space in discrete])


Space: TypeAlias = Box | Discrete | MultiDiscrete


def as_batch(space: Space, rows: object, field: str) -> Array:
    """Takes a batch of a space's members in any of its usual forms."""
    array = tensors.as_array(rows, field)
    by_column = isinstance(space, Tuple) and isinstance(rows, tuple) and array.size
    return array.T if by_column and isinstance(rows[0], np.ndarray) else array  # type: ignore[index]


def convert(space: Any) -> Space:
    """Takes one of these spaces, or Gymnasium's (or a subclass of it) of the same name."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return Discrete(int(space.n), int(space.start))
    if "Tuple" in kinds:
        return Tuple(space.spaces)
    if "MultiDiscrete" in kinds:
        return MultiDiscrete(space.nvec, space.start)
    raise invalid(f"a space must be a Box, Discrete, MultiDiscrete or Tuple, not {space!r:.80}")


def to_message(space: Space) -> space_pb2.Space:
    if isinstance(space, Discrete):
        return space_pb2.Space(discrete=space_pb2.Discrete(n=space.n, start=space.start))
    if isinstance(space, Tuple):
        return space_pb2.Space(tuple=space_pb2.Tuple(spaces=map(to_message, space.spaces)))
    if isinstance(space, MultiDiscrete):
        many = space_pb2.MultiDiscrete(
            shape=space.shape, nvec=space.nvec.ravel().tolist(), start=space.start.ravel().tolist()
        )
        return space_pb2.Space(multi_discrete=many)
    box = space_pb2.Box(
        shape=space.shape, dtype=tensors.CODES[space.dtype], low=_bound(space.low), high=_bound(space.high)
    )
    return space_pb2.Space(box=box)


def from_message(message: space_pb2.Space) -> Space:
    if message.HasField("discrete"):
        return Discrete(message.discrete.n, message.discrete.start)
    if message.HasField("tuple"):
        if len(message.tuple.spaces) > MAX_MEMBERS:
            raise too_much(
                f"a Tuple has {len(message.tuple.spaces):,} spaces, and the limit is {MAX_MEMBERS:,}"
            )
        if not all(member.HasField("discrete") for member in message.tuple.spaces):
            raise invalid("a Tuple must hold only Discrete spaces")
        return Tuple(map(from_message, message.tuple.spaces))
    if message.HasField("multi_discrete"):
        many = message.multi_discrete
        shape = tuple(many.shape[: tensors.MAX_DIMENSIONS]) or (len(many.nvec),)
        if Box(shape=shape).size != len(many.nvec) or len(many.start) not in (0, len(many.nvec)):
            raise invalid(
                f"a MultiDiscrete of shape {shape} has {len(many.nvec)} nvec and {len(many.start)} starts"
            )
        return MultiDiscrete(
            np.reshape(many.nvec[:], shape), np.reshape(many.start[:], shape) if many.start else None
        )
    if not message.HasField("box"):
        raise invalid("a space is missing: give a box, a discrete, a multi_discrete or a tuple")
    box = message.box
    if box.dtype and box.dtype not in tensors.DTYPES:
        raise invalid(f"a Box has the unknown dtype {box.dtype}")
    bare = Box(
        shape=tuple(box.shape[: tensors.MAX_DIMENSIONS]), dtype=tensors.DTYPES.get(box.dtype, np.float32)
    )
    bounds = []
    for given, default in ((box.low, bare.low), (box.high, bare.high)):
        if len(given) not in (0, 1, bare.size):
            raise invalid(f"a Box of shape {bare.shape} has a bound of {len(given)} numbers")
        bounds.append(np.reshape(given[:], bare.shape if len(given) > 1 else ()) if given else default)
    return Box(bounds[0], bounds[1], bare.shape, bare.dtype)


def _bound(bound: Array) -> list[float]:
    first = float(bound.flat[0])
    return [first] if np.all(bound == first) else list(bound.ravel().tolist())
