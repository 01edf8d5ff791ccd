"""`bellwire health`."""

from typing import Any

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from bellwire.client import DEFAULT_ADDRESS
from bellwire.connection import open_channel
from bellwire_server.cli.remote import tls_options


@click.command()
@click.option("--server", default=DEFAULT_ADDRESS, metavar="HOST:PORT")
@tls_options
def health(server: str, tls: str | None, server_name: str | None) -> None:
    """Check a server's health. The exit status is 0 only if it is serving."""
    with open_channel(server, tls, server_name) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            status = stub.Check(health_pb2.HealthCheckRequest(), timeout=5).status
        except grpc.RpcError as error:
            raise click.ClickException(f"no answer from {server}: {error.details()}") from None
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise click.ClickException(f"{server} is not serving; its log says why")
    click.echo("serving")
