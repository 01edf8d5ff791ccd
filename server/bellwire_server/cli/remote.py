"""The options with which a command reaches a server."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import bellwire
from bellwire_server.cli.serve import DEFAULT_DATA_DIR, FOLDER, private_server

Command = Callable[..., Any]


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
    """The arguments of `reach`."""
    for option in (
        tls_options,
        click.option(
            "--token", envvar="BELLWIRE_TOKEN", show_envvar=True, help="For a server that needs one."
        ),
        click.option(
            "--data-dir", type=FOLDER, help=f"A private server's folder.  [default: {DEFAULT_DATA_DIR}]"
        ),
        click.option(
            "--server", metavar="HOST:PORT", help="A running server. Without it, a private one starts."
        ),
    ):
        command = option(command)
    return command


@contextlib.contextmanager
def reach(server: str | None, data_dir: Path | None, **access: Any) -> Iterator[bellwire.Client]:
    if server and data_dir:
        raise click.UsageError("give --server or --data-dir, not both")
    place = contextlib.nullcontext(server) if server else private_server(data_dir or DEFAULT_DATA_DIR)
    with place as address, bellwire.connect(address, **access if server else {}) as client:
        yield client
