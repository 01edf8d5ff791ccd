"""The `bellwire` command. Subcommands import slow libraries only when they run."""

from typing import Any

import click

from bellwire import Error, __version__
from bellwire_server.cli.backup import backup
from bellwire_server.cli.checkpoints import checkpoints
from bellwire_server.cli.export import export
from bellwire_server.cli.health import health
from bellwire_server.cli.plot import plot
from bellwire_server.cli.query import query
from bellwire_server.cli.runs import runs
from bellwire_server.cli.serve import serve
from bellwire_server.cli.train import evaluate, train


class Commands(click.Group):
    """Prints a `bellwire.Error` as one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(error.message) from None


@click.group(
    cls=Commands,
    commands=[serve, train, evaluate, runs, checkpoints, backup, query, plot, export, health],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """A reinforcement-learning server that simulators in any language call over gRPC.

    An option may also come from an environment variable: --data-dir from BELLWIRE_DATA_DIR, and so on. The
    exit status is 1 for a failure, and 2 for a command line that is not understood.
    """


def _read_variables(command: click.Command) -> None:
    """Lets each option of the command and its subcommands, except --yes, come from the environment."""
    for option in command.params:
        if isinstance(option, click.Option) and option.expose_value and option.name != "yes":
            option.envvar = "BELLWIRE_" + option.opts[0].removeprefix("--").replace("-", "_").upper()
    for each in getattr(command, "commands", {}).values():
        _read_variables(each)


_read_variables(main)
