"""Draws the value and the greedy action over two elements of the observation."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

import bellwire
from bellwire import batches, spaces
from bellwire.errors import invalid
from bellwire.tensors import Array
from bellwire_server.cli.output import shown

POINTS_PER_AXIS = 121
# Bounds beyond this are stand-ins for infinity.
WIDEST = 1e6
MAX_NUMBERS = 2**25
MAX_ACTIONS = 3


class Elements(NamedTuple):
    """The bounds of each element of a flattened space, and whether the element is a whole number."""

    low: Array
    high: Array
    whole: Array


def draw(
    runs: Sequence[tuple[bellwire.Run, bellwire.Version]],
    dimensions: tuple[int, int],
    extent: Sequence[float] | None,
    base: Any,
) -> Figure:
    """Draws a row of heat maps for each run, over the two elements of the observation in `dimensions`.

    `extent` is the axes' ranges (x0, x1, y0, y1), and defaults to the bounds. The other elements are held at
    the observation `base`, or else at the middle of their bounds.
    """
    figure = Figure((11, 4.4 * len(runs)), layout="constrained")
    rows = figure.subfigures(len(runs), squeeze=False)[:, 0]
    for (run, version), row in zip(runs, rows, strict=True):
        _draw_run(row, run, version, dimensions, extent, base)
    return figure


def _draw_run(
    row: SubFigure,
    run: bellwire.Run,
    version: bellwire.Version,
    dimensions: tuple[int, int],
    extent: Sequence[float] | None,
    base: Any,
) -> None:
    space = run.observation_space
    elements = _elements(space)
    size = len(elements.low)
    if max(dimensions) >= size or len(set(dimensions)) < 2:
        raise invalid(f'a map needs two different elements, and run "{run.name}" has 0 to {size - 1}')
    ranges: Any = (
        np.reshape(extent, (2, 2)) if extent else [(elements.low[d], elements.high[d]) for d in dimensions]
    )
    axes = [_axis(low, high, elements.whole[d]) for d, (low, high) in zip(dimensions, ranges, strict=True)]
    if size * len(axes[0]) * len(axes[1]) > MAX_NUMBERS:
        raise invalid(f'an observation of run "{run.name}" has {size:,} elements, too many for a map')
    middle = (elements.low + elements.high) / 2
    fixed = np.where(elements.whole, np.floor(middle), middle)
    if base is not None:
        version.policy([base])  # This call is only for the server's error, if the observation is wrong.
        fixed = _flat(space, batches.gather(space, [base], "--at"))[0]
    grid = np.tile(fixed.astype(float), (len(axes[1]) * len(axes[0]), 1))
    grid[:, dimensions] = np.stack(np.meshgrid(*axes), 2).reshape(-1, 2)
    observations = _nested(space, grid)

    policy = version.policy(observations)
    panels: list[tuple[str, Array, Elements | None]] = []
    if run.info().settings["critic"] != "none":
        panels.append(("value", version.values(observations).v, None))
    action_elements = _elements(run.action_space)
    for index, column in enumerate(_flat(run.action_space, policy.actions).T[:MAX_ACTIONS]):
        title = f"greedy action, element {index}" if len(action_elements.low) > 1 else "greedy action"
        panels.append((title, column, Elements(*(each[index] for each in action_elements))))
    _fill(row, panels, axes, [_label(space, each) for each in dimensions])
    point = [
        "xy"[dimensions.index(d)] if d in dimensions else shown(each) for d, each in enumerate(fixed[:12])
    ]
    if len(fixed) > 12:
        point.append("…")
    row.suptitle(f"{run.name}, version {policy.version}, at ({', '.join(point)})")


def _fill(
    row: SubFigure,
    panels: Sequence[tuple[str, Array, Elements | None]],
    axes: list[Array],
    labels: list[str],
) -> None:
    """Draws a heat map for each panel. An action with up to ten values gets a colour for each.

    A panel is a title, the values on the grid, and the action element's bounds, or None for a map of V.
    """
    for panel, (title, column, kind) in zip(
        row.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        look: dict[str, Any] = {"cmap": "viridis" if kind is None else "coolwarm"}
        ticks = None
        if kind is not None and kind.whole and kind.high - kind.low < 10:
            ticks = list(range(int(kind.low), int(kind.high) + 1))
            colours = ListedColormap(matplotlib.colormaps["tab10"](range(len(ticks))))
            look = {"cmap": colours, "vmin": ticks[0] - 0.5, "vmax": ticks[-1] + 0.5}
        picture = panel.pcolormesh(*axes, column.reshape(len(axes[1]), -1), rasterized=True, **look)
        row.colorbar(picture, ax=panel, ticks=ticks)
        panel.set(title=title, xlabel=labels[0], ylabel=labels[1])
        for axis, points in zip((panel.xaxis, panel.yaxis), axes, strict=True):
            axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5], integer=bool(np.all(points % 1 == 0))))


def _label(space: spaces.Space, element: int) -> str:
    names = (
        ".".join(path) + f"[{index}]" * (leaf.size > 1) if path else ""
        for path, leaf in spaces.leaves(space)
        for index in range(leaf.size)
    )
    return f"element {element}  {list(names)[element]}".strip()


def _axis(low: float, high: float, whole: bool) -> Array:
    points: Array = np.linspace(low, high, POINTS_PER_AXIS)
    return np.unique(points.round() if whole else points)


def _elements(space: spaces.Space) -> Elements:
    """Describes the space's elements, with a finite range in place of each infinite bound."""
    parts = []
    for _, leaf in spaces.leaves(space):
        low, high = (np.ravel(each).astype(float) for each in spaces.bounds(leaf))
        low, high = (
            np.where(low > -WIDEST, low, np.minimum(-3, high - 6)),
            np.where(high < WIDEST, high, np.maximum(3, low + 6)),
        )
        parts.append((low, high, np.full(len(low), leaf.dtype.kind != "f")))
    return Elements(*map(np.concatenate, zip(*parts, strict=True)))


def _flat(space: spaces.Space, batch: Any) -> Array:
    """Flattens a batch into a matrix with a column for each element."""

    def member(whole: Any, key: str) -> Any:
        return whole[key if isinstance(whole, dict) else int(key)]

    arrays = [functools.reduce(member, path, batch) for path, _ in spaces.leaves(space)]
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _nested(space: spaces.Space, rows: Array) -> Any:
    """Turns a matrix with a column for each element back into a batch of the space."""
    if not isinstance(space, spaces.Nest):
        return rows.reshape(len(rows), *space.shape)
    members = list(space.members.values())
    pieces = np.split(rows, np.cumsum([member.size for member in members])[:-1], 1)
    return batches.nest(space, list(map(_nested, members, pieces)))
