"""Draws learning curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import bellwire
from bellwire.errors import invalid
from bellwire.tensors import Array

MAX_RECORDS = 100_000
MAX_BINS = 80


def draw(runs: Sequence[bellwire.Run], metrics: Sequence[str]) -> Figure:
    figure = Figure((8, 4 + 2 * len(metrics)), layout="constrained")
    heights = [2] + [1] * len(metrics)
    returns, *panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for number, run in enumerate(runs):
        colour = f"C{number}"
        _draw_returns(returns, run, colour, evaluation=False)
        _draw_returns(returns, run, colour, evaluation=True)
        measured = run.metrics(MAX_RECORDS) if metrics else []
        for name, panel in zip(metrics, panels, strict=True):
            points = np.reshape([(m.steps, m.value) for m in measured if m.name == name], (-1, 2))
            panel.plot(*points.T, ".-", color=colour)
            if number == len(runs) - 1 and not any(len(line.get_xydata()) for line in panel.lines):
                known = ", ".join(sorted({m.name for m in measured})) or "none yet"
                raise invalid(f'there is no metric "{name}"; those of run "{run.name}" are {known}')
    if returns.lines:
        # Without explicit labels, matplotlib would leave out a run whose name begins with an underscore.
        returns.legend(returns.lines, [line.get_label() for line in returns.lines], frameon=False)
    else:
        returns.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=returns.transAxes)
    for name, panel in zip(("return (mean and deviation)", *metrics), (returns, *panels), strict=True):
        _style(panel, name)
    figure.axes[-1].set_xlabel("steps")
    return figure


def _draw_returns(panel: Axes, run: bellwire.Run, colour: str, evaluation: bool) -> None:
    """Draws training returns as a line with a band of one deviation, or evaluation returns as diamonds."""
    episodes = run.episodes(MAX_RECORDS, evaluation=evaluation)
    if not episodes:
        return
    steps, means, deviations = _binned(*np.array([(e.steps, e.total_reward, e.merged) for e in episodes]).T)
    if evaluation:
        panel.plot(steps, means, "D", color=colour, label=f"{run.name}, greedy")
    else:
        panel.plot(steps, means, "-" if len(steps) > 1 else "o", color=colour, label=run.name)
        panel.fill_between(
            steps, means - deviations, means + deviations, color=colour, alpha=0.15, linewidth=0
        )


def _binned(steps: Array, values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Groups records into bins of equal width in steps, and summarises each bin that is not empty.

    Returns the bins' mean steps, mean values and standard deviations of the values, all weighted.
    """
    count = min(max(len(steps) // 10, min(len(steps), 10)), MAX_BINS)
    bins = np.unique(steps * count // (steps.max() + 1), return_inverse=True)[1]

    def mean(column: Array) -> Array:
        return np.bincount(bins, column * weights) / np.bincount(bins, weights)

    return mean(steps), mean(values), np.sqrt(mean((values - mean(values)[bins]) ** 2))


def _style(panel: Axes, label: str) -> None:
    panel.set_ylabel(label)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
