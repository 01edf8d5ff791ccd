"""`bellwire plot`."""

from pathlib import Path
from typing import Any

import click

from bellwire.errors import invalid
from bellwire_server.cli.query import point
from bellwire_server.cli.remote import CHECKPOINT, connect, server_options, version_of


@click.command()
@click.option("--run", "names", multiple=True, required=True, help="A run to draw. Repeat it for more.")
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.png",
    help="The picture to write, as .png, .svg or .pdf.",
)
@click.option("--metric", "metrics", multiple=True, help="A metric to draw too, such as entropy.")
@click.option(
    "--map",
    "dimensions",
    nargs=2,
    type=click.IntRange(min=0),
    metavar="X Y",
    help="Draw value and greedy action over these two elements of the observation, counted from 0.",
)
@click.option(
    "--range",
    "extent",
    nargs=4,
    type=float,
    metavar="X0 X1 Y0 Y1",
    help="The ranges of the map's axes.  [default: the bounds, or -3 to 3]",
)
@click.option(
    "--at",
    "base",
    type=point,
    metavar="OBSERVATION",
    help="The map's other elements.  [default: the middle of their bounds]",
)
@CHECKPOINT
@server_options
def plot(
    names: tuple[str, ...],
    out: Path,
    metrics: tuple[str, ...],
    dimensions: tuple[int, int] | None,
    extent: tuple[float, ...] | None,
    base: Any,
    checkpoint: str | None,
    **connection: Any,
) -> None:
    """Draw learning curves or, with --map, what a run has learned."""
    has_map_options = extent or base is not None or checkpoint
    if (dimensions and metrics) or (has_map_options and not dimensions):
        raise click.UsageError("--metric is for curves, and --range, --at and --checkpoint are for --map")
    out = out if out.suffix else out.with_suffix(".png")
    import matplotlib

    from bellwire_server.cli import curves, maps

    # matplotlib would read dollar signs in a run's name as mathematics.
    with matplotlib.rc_context({"text.parse_math": False}):
        with connect(**connection) as client:
            runs = [client.run(name) for name in names]
            if dimensions:
                figure = maps.draw(
                    [(run, version_of(run, checkpoint)) for run in runs], dimensions, extent, base
                )
            else:
                figure = curves.draw(runs, metrics)
        try:
            figure.savefig(out, dpi=130)
        except (OSError, ValueError) as error:
            raise invalid(f"cannot write {out}: {error}") from None
    click.echo(f"The picture is in {out}")
