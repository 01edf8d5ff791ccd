"""The spaces that describe observations and actions. Gymnasium's are accepted in place of these."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bellwire import tensors
from bellwire.errors import Error, invalid, too_much
from bellwire.tensors import Array
from bellwire.v1 import space_pb2

MAX_ELEMENTS = 2**22
MAX_ARRAYS = 1024
MAX_DEPTH = 8
INT64 = np.dtype(np.int64)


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
        return f"Box({_shown(self.low)}, {_shown(self.high)}, {self.shape}, {self.dtype})"


@dataclass(frozen=True)
class Discrete:
    """One of the integers start, start + 1, ..., start + n - 1."""

    shape: ClassVar[tuple[int, ...]] = ()
    size: ClassVar[int] = 1

    n: int
    start: int = 0
    dtype: Any = field(default=INT64, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.n, Integral) and isinstance(self.start, Integral)):
            raise invalid(f"a Discrete needs whole numbers, but this is {self}")
        if self.n > MAX_ELEMENTS:
            raise too_much(f"a discrete space has {self.n:,} values, and the limit is {MAX_ELEMENTS:,}")
        if self.n < 1 or abs(self.start) > 2**52:
            raise invalid(f"a Discrete needs n >= 1 and |start| <= 2^52, but this is {self}")
        object.__setattr__(self, "dtype", Box(shape=(), dtype=self.dtype).dtype)
        if (
            self.dtype.kind not in "iu"
            or not np.iinfo(self.dtype).min <= self.start <= np.iinfo(self.dtype).max - self.n + 1
        ):
            raise invalid(f"the dtype of {self} must be one of integers that holds it, not {self.dtype}")


class MultiDiscrete:
    """An array of integers, of which each element is a Discrete."""

    def __init__(self, nvec: ArrayLike, start: ArrayLike | None = None, dtype: DTypeLike = INT64) -> None:
        self.nvec = tensors.as_array(nvec, "nvec")
        self.start = np.zeros_like(self.nvec) if start is None else tensors.as_array(start, "start")
        self.shape = self.nvec.shape
        self.size = self.nvec.size
        whole = self.nvec.dtype.kind in "iu" and self.start.dtype.kind in "iu"
        if not (whole and self.nvec.ndim and self.nvec.size and self.start.shape == self.shape):
            raise invalid("a MultiDiscrete needs an array of integers as nvec, and as many starts or none")
        self.nvec = self.nvec.astype(np.int64)
        self.start = self.start.astype(np.int64)
        # These Discretes are made only for their checks: of the extremes, the total size and the dtype.
        Discrete(int(self.nvec.min()), int(self.start.min()))
        Discrete(sum(self.nvec.ravel().tolist()), int(self.start.max()))
        for value in (self.start.min(), (self.start + self.nvec - 1).max()):
            self.dtype: np.dtype[Any] = Discrete(1, int(value), dtype).dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MultiDiscrete) and to_message(self) == to_message(other)

    def __repr__(self) -> str:
        return f"MultiDiscrete(nvec={self.nvec.tolist()}, start={self.start.tolist()})"


class MultiBinary(MultiDiscrete):
    """An array of which each element is 0 or 1. `n` is its length, or its shape."""

    def __init__(self, n: ArrayLike) -> None:
        super().__init__(np.full(Box(shape=tuple(np.atleast_1d(n))).shape, 2), dtype=np.int8)

    def __repr__(self) -> str:
        return f"MultiBinary({self.shape})"


class Nest:
    """The base of Tuple and Dict. `members` holds the inner spaces, under the keys that a Tensor uses."""

    def __init__(self, members: Iterable[tuple[str, Any]]) -> None:
        self.members: dict[str, Space] = {}
        self.size = self.arrays = self.depth = 0
        for key, given in members:
            try:
                member = convert(given)
            except Error as error:
                raise _in_member(key, error) from None
            self.members[key] = member
            self.size += member.size
            self.arrays += member.arrays if isinstance(member, Nest) else 1
            self.depth = max(self.depth, member.depth + 1 if isinstance(member, Nest) else 1)
            if self.size > MAX_ELEMENTS or self.arrays > MAX_ARRAYS or self.depth > MAX_DEPTH:
                raise too_much(
                    f"a space may hold {MAX_ELEMENTS:,} numbers, in {MAX_ARRAYS:,} arrays, {MAX_DEPTH} deep, "
                    f'and its member "{key}" takes it past that'
                )
        if not self.members:
            raise invalid(f"a {type(self).__name__} needs at least one space")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.members == other.members


class Tuple(Nest):
    """A fixed list of spaces."""

    def __init__(self, spaces: Iterable[Any]) -> None:
        super().__init__((str(index), space) for index, space in enumerate(spaces))

    def __repr__(self) -> str:
        return f"Tuple({list(self.members.values())})"


class Dict(Nest):
    """Spaces by name. They are kept sorted, so the order in which they are given has no meaning."""

    def __init__(self, spaces: Mapping[str, Any]) -> None:
        if not isinstance(spaces, Mapping):
            raise invalid(f"a Dict maps keys to spaces, not {spaces!r:.80}")
        for key in spaces:
            if not _is_key(key):
                raise invalid(f"a Dict needs keys of 1 to 128 printable characters, not {key!r:.140}")
        super().__init__((key, spaces[key]) for key in sorted(spaces))

    def __repr__(self) -> str:
        return f"Dict({self.members})"


Leaf: TypeAlias = Box | Discrete | MultiDiscrete
Space: TypeAlias = Leaf | Nest
Path: TypeAlias = tuple[str, ...]


def bounds(leaf: Leaf) -> tuple[Array, Array]:
    """Returns the least and the greatest value of each element."""
    if isinstance(leaf, Discrete):
        return np.array(leaf.start), np.array(leaf.start + leaf.n - 1)
    return (leaf.low, leaf.high) if isinstance(leaf, Box) else (leaf.start, leaf.start + leaf.nvec - 1)


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    """Yields each array space within `space`, with the keys that lead to it."""
    if isinstance(space, Nest):
        for key, member in space.members.items():
            yield from leaves(member, (*path, key))
    else:
        yield path, space


def convert(space: Any) -> Space:
    """Converts a Gymnasium space or a `Space` message to a Bellwire space. A Bellwire space is unchanged."""
    if isinstance(space, Space):
        return space
    if isinstance(space, space_pb2.Space):
        return from_message(space)
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return Discrete(int(space.n), int(space.start), space.dtype)
    if "MultiDiscrete" in kinds:
        return MultiDiscrete(space.nvec, space.start, space.dtype)
    if "MultiBinary" in kinds:
        return MultiBinary(space.shape)
    if "Tuple" in kinds:
        return Tuple(space.spaces)
    if "Dict" in kinds:
        return Dict(space.spaces)
    raise invalid(
        f"a space must be a Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict, not {space!r:.80}; "
        "encode it as one of those, or leave it out"
    )


def to_message(space: Space) -> space_pb2.Space:
    if isinstance(space, Nest):
        members = {key: to_message(member) for key, member in space.members.items()}
        if isinstance(space, Tuple):
            return space_pb2.Space(tuple=space_pb2.Tuple(spaces=members.values()))
        return space_pb2.Space(dict=space_pb2.Dict(spaces=members))
    if isinstance(space, Discrete):
        return space_pb2.Space(
            discrete=space_pb2.Discrete(n=space.n, start=space.start, dtype=tensors.CODES[space.dtype])
        )
    if isinstance(space, MultiBinary):
        return space_pb2.Space(multi_binary=space_pb2.MultiBinary(shape=space.shape))
    if isinstance(space, MultiDiscrete):
        many = space_pb2.MultiDiscrete(
            shape=space.shape,
            nvec=space.nvec.ravel().tolist(),
            start=space.start.ravel().tolist(),
            dtype=tensors.CODES[space.dtype],
        )
        return space_pb2.Space(multi_discrete=many)
    box = space_pb2.Box(
        shape=space.shape, dtype=tensors.CODES[space.dtype], low=_bound(space.low), high=_bound(space.high)
    )
    return space_pb2.Space(box=box)


def from_message(message: space_pb2.Space) -> Space:
    match message.WhichOneof("kind"):
        case "box":
            return _box(message.box)
        case "discrete":
            return Discrete(
                message.discrete.n, message.discrete.start, _dtype(message.discrete.dtype, np.int64)
            )
        case "multi_discrete":
            return _multi_discrete(message.multi_discrete)
        case "multi_binary":
            return MultiBinary(message.multi_binary.shape[: tensors.MAX_DIMENSIONS])
        case "tuple":
            return Tuple(message.tuple.spaces)
        case "dict":
            return Dict(message.dict.spaces)
    raise invalid("a space is missing: give a box, discrete, multi_discrete, multi_binary, tuple or dict")


def _in_member(key: str, error: Error) -> Error:
    """Returns the error with `key` added to the path in its message, as in `member "arm.grip": ...`."""
    start = 'member "'
    if error.message.startswith(start):
        return Error(error.code, f"{start}{key}.{error.message.removeprefix(start)}")
    return Error(error.code, f'{start}{key}": {error.message}')


def _multi_discrete(many: space_pb2.MultiDiscrete) -> MultiDiscrete:
    shape = tuple(many.shape[: tensors.MAX_DIMENSIONS]) or (len(many.nvec),)
    if Box(shape=shape).size != len(many.nvec) or len(many.start) not in (0, len(many.nvec)):
        raise invalid(
            f"a MultiDiscrete of shape {shape} has {len(many.nvec)} nvec and {len(many.start)} starts"
        )
    return MultiDiscrete(
        np.reshape(many.nvec[:], shape),
        np.reshape(many.start[:], shape) if many.start else None,
        _dtype(many.dtype, np.int64),
    )


def _box(box: space_pb2.Box) -> Box:
    bare = Box(shape=tuple(box.shape[: tensors.MAX_DIMENSIONS]), dtype=_dtype(box.dtype, np.float32))
    bounds = []
    for given, default in ((box.low, bare.low), (box.high, bare.high)):
        if len(given) not in (0, 1, bare.size):
            raise invalid(f"a Box of shape {bare.shape} has a bound of {len(given)} numbers")
        bounds.append(np.reshape(given[:], bare.shape if len(given) > 1 else ()) if given else default)
    return Box(bounds[0], bounds[1], bare.shape, bare.dtype)


def _dtype(code: int, default: DTypeLike) -> DTypeLike:
    if code and code not in tensors.DTYPES:
        raise invalid(f"a space has the unknown dtype {code}")
    return tensors.DTYPES.get(code, default)


def _bound(bound: Array) -> list[float]:
    first = float(bound.flat[0])
    return [first] if np.all(bound == first) else list(bound.ravel().tolist())


def _shown(bound: Array) -> str:
    return f"[{', '.join(f'{each:.7g}' for each in _bound(bound)[:100])}]"


def _is_key(key: object) -> bool:
    return isinstance(key, str) and 0 < len(key) <= 128 and key.isprintable()
