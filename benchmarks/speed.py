"""Prints a Markdown table of Bellwire's CPU speed beside its peers and floors. It takes half an hour."""

import argparse
from pathlib import Path

import floors
import races
from common import machine
from speed_table import HEADER, chart, line, table_in

PARTS = {
    part.__name__: part
    for part in (
        races.cartpole,
        races.harder_tasks,
        races.pace,
        races.replay_pace,
        races.rllib,
        races.further_runs,
        floors.step,
        floors.many_streams,
        floors.values,
        floors.uploads,
    )
}


def measure(parts, repeats):
    print(f"{machine()}\n\n{HEADER}", end="")
    lines = []
    for part in parts:
        for row in PARTS[part](repeats):
            lines.append(line(row))
            print(lines[-1], flush=True)
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chart", metavar="FILE.png")
    parser.add_argument(
        "--table", metavar="PAGE.md", type=Path, help="measure nothing, and chart this page's table"
    )
    options = parser.parse_args()
    lines = table_in(options.table) if options.table else measure(options.parts, options.repeats)
    if options.chart:
        chart(lines, options.chart)
