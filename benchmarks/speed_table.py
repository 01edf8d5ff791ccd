"""The table of speeds as Markdown, and its chart."""

import re

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from common import spread

HEADER = "| | Bellwire | Beside it | Ratio | Target |\n|---|---|---|---|---|\n"
# The chart is drawn from the table's text, so that the two agree when only some rows are measured again.
LINE = re.compile(
    r"\| (?P<name>.+), \S+ \| .+ \| (?P<peer>[^:]+): .+ \| (?P<bound>≥ )?(?P<ratio>[\d.]+) "
    r"\| (?P<target>[\d.]+)(?P<missed>, missed)?.* \|"
)


def line(row):
    digits = 1 if row.unit in ("s", "MB") else 0
    ours = spread([figure for figure, _ in row.pairs], digits)
    ratio = f"≥ {row.ratio:.2f}" if row.stopped else f"{row.ratio:.2f}"
    verdict = "" if row.ratio >= row.target else ", not shown" if row.stopped else ", missed"
    cells = f"{row.name}, {row.unit}", ours, f"{row.peer}: {peer_figures(row, digits)}", ratio
    return f"| {' | '.join(cells)} | {row.target:g}{verdict} |"


def peer_figures(row, digits):
    """Formats the peer's figures, leaving out the turns in which it was stopped."""
    if row.peer == "The target":
        return f"{row.pairs[0][1]:,.0f}"
    finished = [figure for turn, (_, figure) in enumerate(row.pairs) if turn not in row.stopped]
    if not row.stopped:
        return spread(finished, digits)
    stopped = f"stopped in {len(row.stopped)} of {len(row.pairs)}"
    return f"{stopped}, and otherwise {spread(finished, digits)}" if finished else stopped


def chart(lines, path):
    rows = [row for row in map(LINE.fullmatch, reversed(lines)) if row["peer"] != "The target"]
    figure = Figure((9, 1.2 + 0.3 * len(rows)), layout="constrained")
    panel, legend = figure.subplots(), {}
    for place, row in enumerate(rows):
        ratio, target = float(row["ratio"]), float(row["target"])
        kind = "peer stopped: a lower bound" if row["bound"] else "missed" if row["missed"] else "met"
        style = {"met": {"color": "C0"}, "missed": {"color": "C1"}}.get(kind, {"fill": False, "hatch": "//"})
        panel.barh(place, ratio, **style)
        legend["target"] = panel.scatter(target, place, 200, "black", marker="|", zorder=3)
        legend[kind] = Patch(**style)
        label = f"≥ {ratio:.2f}, stopped" if row["bound"] else f"{ratio:.2f}"
        panel.annotate(
            label, (max(ratio, target), place), (5, 0), textcoords="offset points", va="center", size=9
        )
    panel.set_yticks(range(len(rows)), [f"{row['name']} ({row['peer']})" for row in rows], size=9)
    panel.set_xlabel("Bellwire's speed, over that of what is in brackets")
    panel.margins(0.12, 0.01)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(legend.values(), legend, loc="center right", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def table_in(page, header=HEADER):
    return page.read_text().split(header)[1].partition("\n\n")[0].splitlines()
