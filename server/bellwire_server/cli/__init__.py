"""The `bellwire` command. Each command imports what is slow to load only when it runs."""

from typing import Any

import click

from bellwire import Error
from bellwire_server.cli.export import export
from bellwire_server.cli.health import health
from bellwire_server.cli.serve import serve
from bellwire_server.cli.train import evaluate, train


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(error.message) from None


@click.group(
    cls=Commands, commands=[serve, train, evaluate, export, health], context_settings={"show_default": True}
)
@click.version_option(package_name="bellwire")
def main() -> None:
    """A reinforcement-learning server that simulators in any language call over gRPC."""
