"""Converts batches of observations, actions and masks between users' forms and the contract's Tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from bellwire import tensors
from bellwire.errors import invalid
from bellwire.spaces import Dict, Leaf, MultiDiscrete, Nest, Space
from bellwire.v1.tensor_pb2 import Tensor

# A batch is an array whose first dimension is the rows, or a dict or tuple of batches. An absent one is None.
Batch: TypeAlias = Any


def gather(space: Space, rows: Any, field: str) -> Batch:
    """Converts `rows` to a batch of arrays that is nested as `space` is. `field` names it in errors.

    `rows` may be a batch already, or a list with one item for each row.
    """
    return _gather(space, rows, field, masks=False)


def gather_masks(space: Space, rows: Any) -> Batch:
    """Returns masks as a batch, as `gather` does for observations.

    A row or a member may be None, which allows every action. The mask of a MultiDiscrete may be a tuple
    with one mask for each element, as in Gymnasium.
    """
    return _gather(space, rows, "masks", masks=True)


def apply(function: Callable[..., Any], batch: Batch, *others: Batch) -> Any:
    """Maps `function` over the arrays of `batch`, passing it the matching arrays of `others` too."""
    if isinstance(batch, dict):
        return {key: apply(function, batch[key], *(other[key] for other in others)) for key in batch}
    if isinstance(batch, tuple):
        return tuple(apply(function, *members) for members in zip(batch, *others, strict=True))
    return None if batch is None else function(batch, *others)


def count(batch: Batch) -> int:
    """Returns the number of rows in a batch, judging by its first array."""
    while isinstance(batch, dict | tuple):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return len(batch) if np.ndim(batch) else 0


def member(batch: Batch, row: int) -> Any:
    """Returns one row of a batch. A row of a Discrete space is a Python int."""
    return apply(lambda a: a.item(row) if a.ndim == 1 and a.dtype.kind in "iu" else a[row, ...], batch)


def write(tensor: Tensor, batch: Batch, field: str) -> None:
    if not isinstance(batch, dict | tuple):
        tensors.write(tensor, batch, field)
        return
    for key, part in batch.items() if isinstance(batch, dict) else enumerate(batch):
        if part is not None:
            write(tensor.members[str(key)], part, f"{field}.{key}")


def read(tensor: Tensor, space: Space) -> Batch:
    if not isinstance(space, Nest):
        return tensors.read(tensor, "the reply").copy() if tensor.dtype else None
    if not tensor.members:
        return None
    return nest(space, [read(tensor.members[key], part) for key, part in space.members.items()])


def nest(space: Nest, parts: list[Batch]) -> Batch:
    return dict(zip(space.members, parts, strict=True)) if isinstance(space, Dict) else tuple(parts)


def _gather(space: Space, rows: Any, field: str, masks: bool) -> Batch:
    if rows is None:
        if "." in field and not masks:
            raise invalid(f"{field} is missing")
        return None
    if isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim:
        rows = list(rows)
    if masks and isinstance(rows, list) and any(row is None for row in rows):
        # Rows with no mask allow everything.
        known = _gather(space, [row for row in rows if row is not None] or None, field, masks)
        return apply(
            lambda array: _allow_all_in_missing_rows(array, [row is not None for row in rows]), known
        )
    if not isinstance(space, Nest):
        return tensors.as_array(_join_element_masks(space, rows, field) if masks else rows, field)
    if _is_split_by_member(space, rows):
        columns = _parts(space, rows, field, masks)
    elif isinstance(rows, Sequence | np.ndarray) and np.iterable(rows) and len(rows):
        columns = list(map(list, zip(*(_parts(space, row, field, masks) for row in rows), strict=True)))
    else:
        raise invalid(f"{field} must be a batch of {space!r:.200}, not {rows!r:.60}")
    parts = zip(space.members.items(), columns, strict=True)
    return nest(space, [_gather(part, column, f"{field}.{key}", masks) for (key, part), column in parts])


def _is_split_by_member(space: Nest, rows: Any) -> bool:
    """Returns whether `rows` holds one batch for each member of the space, and not one item for each row."""
    if isinstance(space, Dict):
        return isinstance(rows, Mapping)
    if not (isinstance(rows, tuple) and len(rows) == len(space.members)):
        return False
    for part, column in zip(space.members.values(), rows, strict=True):
        if isinstance(part, Nest) and isinstance(column, tuple):
            if not _is_split_by_member(part, column):
                return False
        elif isinstance(column, tuple) or not (column is None or np.iterable(column)):
            return False
    return True


def _parts(space: Nest, whole: Any, field: str, optional: bool) -> list[Any]:
    """Splits a dict or a sequence into one part for each member of the space, in the space's order."""
    keys = space.members.keys()
    if isinstance(space, Dict):
        if isinstance(whole, Mapping) and (whole.keys() <= keys if optional else whole.keys() == keys):
            return [whole.get(key) for key in keys]
        found = _wrong_keys(space, whole, optional) if isinstance(whole, Mapping) else f"is {whole!r:.200}"
        raise invalid(f"{field} must have the keys {list(keys)!r:.200}, but {found}")
    if isinstance(whole, Sequence | np.ndarray) and np.iterable(whole) and len(whole) == len(keys):
        return list(whole)
    raise invalid(f"{field} must have {len(keys)} members, but is {whole!r:.60}")


def _wrong_keys(space: Dict, whole: Mapping[Any, Any], optional: bool) -> str:
    """Describes the missing and the unknown keys, which would be hard to spot in a list of all keys."""
    missing = [] if optional else [key for key in space.members if key not in whole]
    unknown = [key for key in whole if key not in space.members]
    faults = [f"{fix} {keys!r:.200}" for fix, keys in (("add", missing), ("leave out", unknown)) if keys]
    return f"has the keys {list(whole)!r:.200}; {' and '.join(faults)}"


def _join_element_masks(space: Leaf, masks: Any, field: str) -> Any:
    """Joins the masks of a MultiDiscrete's elements, if they are given as a tuple."""

    def joined(mask: Any, dimensions: int) -> Any:
        if not (isinstance(mask, tuple) and mask):
            return mask
        parts = [joined(part, dimensions) for part in mask]
        return np.concatenate(parts, -1) if np.ndim(parts[0]) == dimensions else mask

    if not isinstance(space, MultiDiscrete):
        return masks
    try:
        return [joined(mask, 1) for mask in masks] if isinstance(masks, list) else joined(masks, 2)
    except ValueError as error:
        raise invalid(
            f"in {field}, the masks of a MultiDiscrete's elements do not fit together: {error}"
        ) from None


def _allow_all_in_missing_rows(masks: tensors.Array, given: list[bool]) -> tensors.Array:
    everyone = np.ones((len(given), *masks.shape[1:]), masks.dtype)
    everyone[given] = masks
    return everyone
