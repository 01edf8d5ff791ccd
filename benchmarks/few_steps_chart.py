"""Draws return against steps on the MuJoCo tasks, from the table in docs/performance.md."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from few_steps import MARKS, TASKS
from speed_table import table_in

HEADER = "| Method | Task | Returns |\n|---|---|---|\n"
PANELS = "hopper", "walker", "cheetah", "ant"
PUBLISHED_MARKERS = "s^Dv"


def curves(page):
    """Returns {task: {method: returns}}. A published method has only its last return."""
    found = {}
    for line in table_in(page, HEADER):
        method, task, returns = line.strip("| ").split(" | ")
        numbers = returns.replace("−", "-").replace(",", "").split()
        found.setdefault(task, {})[method] = [float(number) for number in numbers]
    return found


def chart(found, path):
    figure = Figure((11, 3.2), layout="constrained")
    methods = list(found[TASKS[PANELS[0]].env_id])
    for panel, name in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        task, markers = TASKS[name], iter(PUBLISHED_MARKERS)
        steps = np.linspace(0, task.steps / 1000, MARKS + 1)[1:]
        for method, returns in found[task.env_id].items():
            style = {"marker": "o"} if len(returns) == MARKS else {"marker": next(markers), "linestyle": ""}
            panel.plot(
                steps[-len(returns) :], returns, color=f"C{methods.index(method)}", label=method, **style
            )
        panel.set(title=task.env_id, xlabel="Thousands of steps", xticks=steps)
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Greedy return")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, default=Path("docs/performance.md"))
    parser.add_argument("--chart", type=Path, default=Path("docs/few_steps.png"))
    given = parser.parse_args()
    chart(curves(given.table), given.chart)
