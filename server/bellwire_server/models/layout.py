"""Lays any observation or action out as one row of an array, as tapes hold them and models take them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bellwire.errors import invalid
from bellwire.spaces import MAX_ELEMENTS, Box, Leaf, MultiBinary, Path, Space, bounds, leaves
from bellwire.tensors import Array

# A longer MultiBinary observation is too much for a table, and a network takes it faster as numbers.
MAX_BITS = 24
# The least height and width of what is taken for an image.
SMALLEST_IMAGE = 7
MAX_INTEGER = 2**53
# The fewest float32 values that must lie between a Box's bounds, if float32 would round the Box's values.
LEAST_FLOATS = 256


class Part(NamedTuple):
    """One of a space's arrays, such as a member of a Dict, and its place in a row."""

    path: Path
    space: Leaf
    indexed: bool  # Whether each element is a choice from `low` to `high`, held in a row as value − `low`.
    low: Array
    high: Array
    dtype: np.dtype[Any]  # Its dtype in a row.
    span: slice  # Its columns, in a row that is viewed as that dtype.
    choices: slice  # Its columns in a mask.
    suffix: str  # What follows "observation" or "action" where an error names it, such as ".arm.angle".

    @property
    def even(self) -> bool:
        """Whether all its elements have the same number of values."""
        return not np.ptp(self.high - self.low)


class Layout:
    """Says where a space's parts lie in a row: first the `indexed` ones, then `numeric`, then `images`.

    A row is int64 if all are indexed, and otherwise float32, which holds any index exactly. With
    `as_bytes`, images of bytes stay bytes, and the rest of the row is packed into bytes beside them.
    """

    def __init__(self, space: Space, indexed: set[Path], images: set[Path], as_bytes: bool = True) -> None:
        def rank(item: tuple[Path, Leaf]) -> int:
            path, leaf = item
            return 0 if path in indexed else 1 if path not in images else 3 if _is_bytes(leaf) else 2

        arrays = sorted(leaves(space), key=rank)
        self.space = space
        self.discrete = len(indexed) == len(arrays)
        self.parts: list[Part] = []
        used = choices = 0
        for path, leaf in arrays:
            byte = as_bytes and rank((path, leaf)) == 3
            dtype = np.dtype(np.int64 if self.discrete else np.uint8 if byte else np.float32)
            low, high = _whole_bounds(leaf) if path in indexed and isinstance(leaf, Box) else bounds(leaf)
            start = used // dtype.itemsize
            width = int((high - low + 1).sum()) if path in indexed else 0
            spans = slice(start, start + leaf.size), slice(choices, choices + width)
            suffix = "".join(f".{key}" for key in path)
            self.parts.append(Part(path, leaf, path in indexed, low, high, dtype, *spans, suffix))
            used += leaf.size * dtype.itemsize
            choices += width
        self.dtype = self.parts[-1].dtype
        # A row can be viewed as floats only if it is a whole number of them.
        self.padding = -used % self.parts[0].dtype.itemsize
        self.width = (used + self.padding) // self.dtype.itemsize

        self.indexed = [part for part in self.parts if part.indexed]
        self.images = [part for part in self.parts if part.path in images]
        self.numeric = self.parts[len(self.indexed) : len(self.parts) - len(self.images)]
        self.numbers = sum(part.space.size for part in self.numeric)
        # How many values each choice has, where they begin in a mask, and a mask's width.
        self.sizes = np.concatenate(
            [np.zeros(0, np.int64), *((p.high - p.low + 1).ravel() for p in self.indexed)]
        )
        self.offsets = self.sizes.cumsum() - self.sizes
        self.choices = choices
        # A mask's width if every choice had as many values as the largest.
        self.grid = len(self.sizes) * int(self.sizes.max(initial=0))
        self.one_choice = self.discrete and len(self.sizes) == 1

    @classmethod
    def of_observations(cls, space: Space, model: str, as_bytes: bool = True) -> "Layout":
        indexed, grids = set(), {}
        for path, leaf in leaves(space):
            if not isinstance(leaf, Box) and not (isinstance(leaf, MultiBinary) and leaf.size > MAX_BITS):
                indexed.add(path)
            elif 2 <= len(leaf.shape) <= 4 and model not in ("mlp", "table"):
                grids[path] = leaf, min(image_shape(leaf.shape)[1:3])
        # A 2-D array of floats is more often a list of objects' features than an image.
        images = {
            path
            for path, (leaf, side) in grids.items()
            if side >= SMALLEST_IMAGE and (len(leaf.shape) > 2 or _is_bytes(leaf))
        }
        if model == "cnn" and not images:
            images = {path for path, (_, side) in grids.items() if side >= 3}
        return cls(space, indexed, images, as_bytes)

    @classmethod
    def of_actions(cls, space: Space) -> "Layout":
        for path, leaf in leaves(space):
            if isinstance(leaf, Box):
                _check_action(leaf, ".".join(("action", *path)))
        return cls(space, {path for path, leaf in leaves(space) if leaf.dtype.kind != "f"}, set())

    def check_precision(self, field: str) -> None:
        """Refuses a Box whose bounds have too few float32 values between them, as rows hold float32."""
        for part in self.parts[len(self.indexed) :]:
            low, high = (np.asarray(end, float).ravel() for end in (part.low, part.high))
            with np.errstate(over="ignore", invalid="ignore"):
                gaps = np.spacing(np.maximum(abs(low), abs(high)).astype(np.float32))
                coarse = (low < high) & (high - low < LEAST_FLOATS * gaps)
            if part.space.dtype.kind != "f":
                coarse &= gaps > 1
            if coarse.any() and not np.can_cast(part.space.dtype, np.float32):
                index = coarse.argmax()
                raise invalid(
                    f"{field}{part.suffix} lies from {low[index]:.15g} to {high[index]:.15g}, but models "
                    f"compute in float32, which there counts in steps of {gaps[index]:g}; "
                    f"subtract {low[index]:.15g} from it and from its bounds"
                )

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, self.width), self.dtype)

    def take(self, rows: Tensor, parts: list[Part]) -> Tensor:
        """Returns the columns of some adjacent parts, in their own dtype."""
        if parts[0].dtype != self.dtype:
            rows = rows.view(torch.float32)
        return rows[:, parts[0].span.start : parts[-1].span.stop]

    def columns_of(self, actions: Array) -> Array:
        """For each choice that these actions made, its column in a mask."""
        columns: Array = actions[:, : len(self.sizes)].astype(np.int64) + self.offsets
        return columns

    def unpack(self, name: str, rows: Array) -> Iterator[tuple[Path, Array]]:
        """Splits a policy's "actions", "probs", "mean" or "std" into arrays as the contract has them."""
        for part, array in self.split(name, rows):
            if name == "actions" and part.indexed:
                array = array.astype(np.int64, copy=False) + part.low
            yield part.path, array.astype(part.space.dtype, copy=False) if name == "actions" else array

    def split(self, name: str, rows: Any) -> Iterator[tuple[Part, Any]]:
        """Splits arrays or tensors as `unpack` does, but leaves the actions as a row holds them."""
        skipped = 0 if name == "actions" else len(self.sizes)
        for part in self.parts if name == "actions" else self.indexed if name == "probs" else self.numeric:
            if name == "probs":
                yield part, rows[:, part.choices]
            else:
                span = slice(part.span.start - skipped, part.span.stop - skipped)
                yield part, rows[:, span].reshape(-1, *part.space.shape)


def pack(layout: Layout, columns: list[Array]) -> Array:
    """Joins `columns` into rows. `columns` has a [rows, size] array for each part, in that part's dtype."""
    if len(columns) == 1:
        return columns[0]
    padding = np.zeros((len(columns[0]), layout.padding), layout.dtype)
    return np.concatenate([*(column.view(layout.dtype) for column in columns), padding], 1)


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Reads a shape as (leading channels, height, width, trailing channels). Stacked frames lead.

    If just one adjacent pair of the last three dimensions is equal, that pair is the height and width.
    Otherwise the channels are the first or the last of the three, whichever is smaller (the last in a tie).
    """
    if len(shape) == 2:
        return 1, *shape, 1
    *frames, a, b, c = shape
    first = b == c if (a == b) != (b == c) else a < c
    return (math.prod(frames) * a, b, c, 1) if first else (math.prod(frames), a, b, c)


def inner_bounds(box: Box) -> Array:
    """[2, size] of float32: the widest bounds that lie within the Box's, and that its dtype holds exactly."""
    ends, inward = np.stack([box.low.ravel(), box.high.ravel()]), np.array([[1], [-1]])
    with np.errstate(over="ignore", invalid="ignore"):
        near: Array = ends.astype(np.float16 if box.dtype == np.float16 else np.float32)
        # Bounds that are given for float32 mean their nearest float32.
        outside = ((near - ends) * inward < 0) & (box.dtype != np.float32)
        return np.where(outside, np.nextafter(near, (inward * np.inf).astype(near.dtype)), near).astype(
            np.float32
        )


def range_of(leaf: Leaf, limit: int = MAX_INTEGER) -> tuple[int, int]:
    """The least and the greatest value that an array of integers can hold, within ±`limit`."""
    if leaf.dtype.kind == "b" or isinstance(leaf, MultiBinary):
        return 0, 1
    return max(np.iinfo(leaf.dtype).min, -limit), min(np.iinfo(leaf.dtype).max, limit)


def _is_bytes(leaf: Leaf) -> bool:
    return leaf.dtype in (np.uint8, np.bool_) or isinstance(leaf, MultiBinary)


def _whole_bounds(box: Box) -> tuple[Array, Array]:
    least, most = range_of(box, MAX_INTEGER // 2)
    low, high = np.ceil(box.low).clip(least, most + 1), np.floor(box.high).clip(least - 1, most)
    return low.astype(np.int64), high.astype(np.int64)


def _check_action(box: Box, name: str) -> None:
    if box.dtype.kind == "f":
        if not np.less(*inner_bounds(box)).all():
            raise invalid(f"a Box of actions needs low < high, but {name} is {box!r:.200}")
        return
    low, high = _whole_bounds(box)
    if np.any(low > high) or (high - low + 1).sum(dtype=float) > MAX_ELEMENTS:
        raise invalid(
            f"each element of {name}, {box!r:.200}, would be a choice among its values, "
            f"of which there must be 1 to {MAX_ELEMENTS:,} in all; "
            "bound it more closely, or use a float dtype and round the actions"
        )
