"""`bellwire export`."""

from typing import Any, BinaryIO

import click

from bellwire_server.cli.remote import CHECKPOINT, connect, server_options, version_of


@click.command()
@server_options
@click.option("--run", "name", required=True, help="The run to export.")
@CHECKPOINT
@click.option("--out", required=True, type=click.File("wb", atomic=True), metavar="FILE.onnx")
def export(name: str, checkpoint: str | None, out: BinaryIO, **connection: Any) -> None:
    """Write a run's policy and critic as an ONNX model, which needs no server."""
    with connect(**connection) as client:
        content = version_of(client.run(name), checkpoint).export_onnx()
    out.write(content)
    click.echo(f"The model is in {out.name}", err=True)
