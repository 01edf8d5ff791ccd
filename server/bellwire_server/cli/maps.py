"""Value and greedy action over two elements of the observation."""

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

SIDE = 121
# Bounds beyond this are stand-ins for infinity.
WIDEST = 1e6
MOST_NUMBERS, MOST_ACTIONS = 2**25, 3


class Elements(NamedTuple):
    """Those of a space's arrays, end to end."""

    low: Array
    high: Array
    whole: Array


def draw(
    runs: Sequence[tuple[bellwire.Run, bellwire.Version]],
    dimensions: tuple[int, int],
    extent: Sequence[float] | None,
    base: Any,
) -> Figure:
    figure = Figure((11, 4.4 * len(runs)), layout="constrained")
    for (run, asked), row in zip(runs, figure.subfigures(len(runs), squeeze=False)[:, 0], strict=True):
        space, elements = run.observation_space, _elements(run.observation_space)
        if max(dimensions) >= len(elements.low) or len(set(dimensions)) < 2:
            raise invalid(
                f'a map needs two different elements, and run "{run.name}" has 0 to {len(elements.low) - 1}'
            )
        ranges: Any = (
            np.reshape(extent, (2, 2))
            if extent
            else [(elements.low[d], elements.high[d]) for d in dimensions]
        )
        axes = [
            _axis(low, high, elements.whole[d]) for d, (low, high) in zip(dimensions, ranges, strict=True)
        ]
        if len(elements.low) * len(axes[0]) * len(axes[1]) > MOST_NUMBERS:
            raise invalid(
                f'an observation of run "{run.name}" has {len(elements.low):,} elements, too many for a map'
            )
        middle = (elements.low + elements.high) / 2
        fixed = np.where(elements.whole, np.floor(middle), middle)
        if base is not None:
            asked.policy([base])  # The server says best what is wrong with it.
            fixed = _flat(space, batches.gather(space, [base], "--at"))[0]
        grid = np.tile(fixed.astype(float), (len(axes[1]) * len(axes[0]), 1))
        grid[:, dimensions] = np.stack(np.meshgrid(*axes), 2).reshape(-1, 2)
        policy = asked.policy(observations := _nested(space, grid))
        actions, kinds = _flat(run.action_space, policy.actions).T[:MOST_ACTIONS], _elements(run.action_space)
        panels = [
            (
                "greedy action" + (f", element {n}" if len(kinds.low) > 1 else ""),
                column,
                Elements(*(each[n] for each in kinds)),
            )
            for n, column in enumerate(actions)
        ]
        values = (
            [] if run.info().settings["critic"] == "none" else [("value", asked.values(observations).v, None)]
        )
        _fill(row, [*values, *panels], axes, [_label(space, each) for each in dimensions])
        others = [
            shown(each) if d not in dimensions else "xy"[dimensions.index(d)]
            for d, each in enumerate(fixed[:12])
        ]
        row.suptitle(
            f"{run.name}, version {policy.version}, at ({', '.join(others)}{', …' * (len(fixed) > 12)})"
        )
    return figure


def _fill(
    row: SubFigure,
    panels: Sequence[tuple[str, Array, Elements | None]],
    axes: list[Array],
    labels: list[str],
) -> None:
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
    points: Array = np.linspace(low, high, SIDE)
    return np.unique(points.round() if whole else points)


def _elements(space: spaces.Space) -> Elements:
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
    def member(whole: Any, key: str) -> Any:
        return whole[key if isinstance(whole, dict) else int(key)]

    arrays = [functools.reduce(member, path, batch) for path, _ in spaces.leaves(space)]
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _nested(space: spaces.Space, rows: Array) -> Any:
    if not isinstance(space, spaces.Nest):
        return rows.reshape(len(rows), *space.shape)
    members = list(space.members.values())
    pieces = np.split(rows, np.cumsum([member.size for member in members])[:-1], 1)
    return batches.nest(space, list(map(_nested, members, pieces)))
