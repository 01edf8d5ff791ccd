"""The options with which a command reaches a server."""

from collections.abc import Callable
from typing import Any

import click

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
