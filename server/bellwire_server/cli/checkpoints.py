"""`bellwire checkpoints`. Each subcommand ends by listing the run's checkpoints."""

from typing import Any

import click

import bellwire
from bellwire_server.cli.output import print_json, print_table
from bellwire_server.cli.remote import connect
from bellwire_server.cli.runs import on_a_run


@click.group()
def checkpoints() -> None:
    """List, take, name and remove a run's checkpoints."""


@checkpoints.command("list")
@on_a_run
def list_(name: str, as_json: bool, **connection: Any) -> None:
    """List a run's checkpoints, oldest first."""
    with connect(**connection) as client:
        _print(client.run(name), as_json)


@checkpoints.command()
@on_a_run
@click.argument("label", default="", metavar="[NAME]")
def save(name: str, label: str, as_json: bool, **connection: Any) -> None:
    """Take a checkpoint now, keep it, and move NAME to it."""
    with connect(**connection) as client:
        run = client.run(name)
        run.checkpoint(label)
        _print(run, as_json)


@checkpoints.command("name")
@on_a_run
@click.argument("label", metavar="NAME")
@click.argument("checkpoint")
def name_(name: str, label: str, checkpoint: str, as_json: bool, **connection: Any) -> None:
    """Move NAME to CHECKPOINT, which is a version or another name."""
    with connect(**connection) as client:
        run = client.run(name)
        run.name_checkpoint(label, checkpoint)
        _print(run, as_json)


@checkpoints.command()
@on_a_run
@click.argument("label", metavar="NAME")
def unname(name: str, label: str, as_json: bool, **connection: Any) -> None:
    """Remove a name, and leave its checkpoint."""
    with connect(**connection) as client:
        run = client.run(name)
        run.name_checkpoint(label, None)
        _print(run, as_json)


@checkpoints.command()
@on_a_run
@click.argument("version")
def delete(name: str, version: str, as_json: bool, **connection: Any) -> None:
    """Stop keeping a checkpoint that has no name."""
    with connect(**connection) as client:
        run = client.run(name)
        run.delete_checkpoint(version)
        _print(run, as_json)


def _print(run: bellwire.Run, as_json: bool) -> None:
    found = run.checkpoints()
    if as_json:
        print_json(found)
    else:
        rows = (
            (str(each.version), ", ".join(each.names), each.steps, each.create_time, each.kept)
            for each in found
        )
        print_table(rows, ["Version", "Names", "Steps", "Taken", "Kept"])
