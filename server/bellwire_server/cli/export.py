"""`bellwire export`."""

from typing import Any, BinaryIO

import click

from bellwire_server.cli.remote import reach, server_options


@click.command()
@server_options
@click.option("--run", "name", required=True, help="The run to export.")
@click.option("--out", required=True, type=click.File("wb", atomic=True), metavar="FILE.onnx")
def export(name: str, out: BinaryIO, **place: Any) -> None:
    """Write a run's policy and critic as an ONNX model, which needs no server."""
    with reach(**place) as client:
        content = client.run(name).export_onnx()
    out.write(content)
