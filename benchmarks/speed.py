"""Bellwire on the CPU beside its peers and its floors, as a Markdown table. All of it takes half an hour."""

import argparse

from matplotlib.figure import Figure

import floors
import races
from common import machine, spread

PARTS = {
    part.__name__: part
    for part in (
        races.cartpole,
        races.zoo,
        races.pace,
        races.rllib,
        races.further_runs,
        floors.step,
        floors.many_streams,
        floors.values,
        floors.uploads,
    )
}


def line(row):
    ours, theirs = (
        spread(side, 1 if row.unit in ("s", "MB") else 0) for side in zip(*row.pairs, strict=True)
    )
    peer = f"{row.peer}: {theirs if row.peer != 'The target' else f'{row.pairs[0][1]:,.0f}'}"
    peer += f", stopped in {row.stopped} of {len(row.pairs)}" if row.stopped else ""
    target = f"{row.target:g}{'' if row.ratio >= row.target else ', missed'}"
    return f"| {row.name}, {row.unit} | {ours} | {peer} | {ratio(row)} | {target} |"


def ratio(row):
    return f"{'≥ ' * bool(row.stopped)}{row.ratio:.2f}"


def chart(rows, path):
    rows = [row for row in rows[::-1] if row.peer != "The target"]
    figure = Figure((9, 1.2 + 0.3 * len(rows)), layout="constrained")
    panel, places = figure.subplots(), range(len(rows))
    bars = panel.barh(
        places, [row.ratio for row in rows], color=["C0" if row.ratio >= row.target else "C1" for row in rows]
    )
    marks = panel.scatter([row.target for row in rows], places, 200, "black", marker="|", zorder=3)
    for place, row in enumerate(rows):
        panel.annotate(
            ratio(row),
            (max(row.ratio, row.target), place),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=9,
        )
    panel.set_yticks(places, [f"{row.name} ({row.peer})" for row in rows], size=9)
    panel.set_xlabel("Bellwire's speed, over that of what is in brackets")
    panel.margins(0.12, 0.01)
    panel.spines[["top", "right"]].set_visible(False)
    kinds = {"met" if row.ratio >= row.target else "missed": bar for row, bar in zip(rows, bars, strict=True)}
    panel.legend([marks, *kinds.values()], ["target", *kinds], loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE.png")
    options = parser.parse_args()
    print(f"{machine()}\n\n| | Bellwire | Beside it | Ratio | Target |\n|---|---|---|---|---|")
    rows = []
    for part in options.parts:
        for row in PARTS[part](options.repeats):
            rows.append(row)
            print(line(row), flush=True)
    if options.chart:
        chart(rows, options.chart)
