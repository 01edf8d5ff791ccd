"""Learning curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import bellwire
from bellwire.errors import invalid
from bellwire.tensors import Array

EVERYTHING = 100_000
POINTS = 80


def draw(runs: Sequence[bellwire.Run], metrics: Sequence[str]) -> Figure:
    figure = Figure((8, 4 + 2 * len(metrics)), layout="constrained")
    heights = [2] + [1] * len(metrics)
    returns, *panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    legend = []
    for number, run in enumerate(runs):
        colour = f"C{number}"
        for evaluation in (False, True):
            if episodes := run.episodes(EVERYTHING, evaluation=evaluation):
                steps, means, deviations = _binned(
                    *np.array([(e.steps, e.total_reward, e.merged) for e in episodes]).T
                )
                style = "D" if evaluation else "-" if len(steps) > 1 else "o"
                legend.append(
                    (returns.plot(steps, means, style, color=colour)[0], run.name + evaluation * ", greedy")
                )
                if not evaluation:
                    returns.fill_between(
                        steps, means - deviations, means + deviations, color=colour, alpha=0.15, linewidth=0
                    )
        measured = run.metrics(EVERYTHING) if metrics else []
        for name, panel in zip(metrics, panels, strict=True):
            panel.plot(
                *np.reshape([(m.steps, m.value) for m in measured if m.name == name], (-1, 2)).T,
                ".-",
                color=colour,
            )
            if number == len(runs) - 1 and not any(len(line.get_xydata()) for line in panel.lines):
                known = ", ".join(sorted({m.name for m in measured})) or "none yet"
                raise invalid(f'there is no metric "{name}"; those of run "{run.name}" are {known}')
    if legend:
        returns.legend(*zip(*legend, strict=True), frameon=False)
    else:
        returns.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=returns.transAxes)
    for name, panel in zip(("return (mean and deviation)", *metrics), (returns, *panels), strict=True):
        _dress(panel, name)
    figure.axes[-1].set_xlabel("steps")
    return figure


def _binned(steps: Array, values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The mean step, the mean value and its deviation, in stretches of ten records or more."""
    stretches = min(max(len(steps) // 10, min(len(steps), 10)), POINTS)
    bins = np.unique(steps * stretches // (steps.max() + 1), return_inverse=True)[1]

    def mean(column: Array) -> Array:
        return np.bincount(bins, column * weights) / np.bincount(bins, weights)

    return mean(steps), mean(values), np.sqrt(mean((values - mean(values)[bins]) ** 2))


def _dress(panel: Axes, label: str) -> None:
    panel.set_ylabel(label)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
