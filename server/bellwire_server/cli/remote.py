"""Connects a command to a server, and defines the options that choose the server."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import bellwire
from bellwire_server import signpost
from bellwire_server.cli.serve import DEFAULT_DATA_DIR, FOLDER, private_server

type Command = Callable[..., Any]

CHECKPOINT = click.option(
    "--checkpoint", metavar="NAME|VERSION", help="A checkpoint to use in place of the current version."
)


def tls_options(command: Command) -> Command:
    name = click.option("--tls-server-name", "server_name", help="The name in the server's certificate.")
    authority = click.option(
        "--tls-ca",
        "tls",
        type=click.Path(exists=True, dir_okay=False),
        help="The certificate to trust, as PEM.",
    )
    return authority(name(command))


def server_options(command: Command) -> Command:
    """Adds the options that a command passes on to `connect`."""
    for option in (
        tls_options,
        click.option("--token", help="For a server that needs one."),
        click.option(
            "--data-dir",
            type=FOLDER,
            help=f"The folder of the runs, whose server is found or started.  [default: {DEFAULT_DATA_DIR}]",
        ),
        click.option(
            "--server",
            metavar="HOST:PORT",
            help="A running server, or several front ends with commas between.",
        ),
    ):
        command = option(command)
    return command


@contextlib.contextmanager
def connect(
    server: str | None, data_dir: Path | None, create: bool = False, **access: Any
) -> Iterator[bellwire.Client]:
    """Yields a client of `server`, or else of the server that is using `data_dir`.

    If no server is using the folder, a private one runs until the block ends. A folder with no runs is
    an error, unless the command is going to `create` one.
    """
    source = click.get_current_context().get_parameter_source
    if server and data_dir:
        if source("server") == source("data_dir") == ParameterSource.COMMANDLINE:
            raise click.UsageError("give --server or --data-dir, not both")
        server = None if source("data_dir") == ParameterSource.COMMANDLINE else server
    folder = data_dir or DEFAULT_DATA_DIR
    # A command that creates a run may take long, so it ignores another command's short-lived server.
    addresses = (
        [each.strip() for each in server.split(",")] if server else signpost.read(folder, lasting=create)
    )
    if not (addresses or (folder / "bellwire.db").exists()):
        _check_without_database(folder, create)
    with contextlib.ExitStack() as stack:
        if not addresses:
            addresses = [stack.enter_context(private_server(folder))]
            access = {}
        yield stack.enter_context(bellwire.connect(addresses, **access))


def _check_without_database(folder: Path, create: bool) -> None:
    """Raises unless a private server can serve a folder that has no bellwire.db.

    A folder with no runs is refused, unless the command is going to `create` one. A folder with runs is
    refused if its database is elsewhere, or if it has no manifest from which to rebuild the database.
    """
    if not any(folder.glob("runs/*")):
        if not create:
            raise click.ClickException(f"there are no runs in {folder}; give --server or --data-dir")
    elif (folder / "database-elsewhere").exists():
        raise click.ClickException(
            f"the runs in {folder} have their database elsewhere; run bellwire serve with --database, "
            "or without it if that database is lost"
        )
    elif not any(folder.glob("runs/*/run.json")):
        raise click.ClickException(
            f"the runs in {folder} need their database; put bellwire.db back, "
            "or run bellwire serve with --database"
        )


def version_of(run: bellwire.Run, checkpoint: str | None) -> bellwire.Version:
    return run if checkpoint is None else run.at(checkpoint)
