"""`bellwire serve`, and the private server that other commands start when they are given none."""

import contextlib
import logging
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bellwire.client import DEFAULT_ADDRESS
from bellwire.errors import unavailable
from bellwire_server.runtime.hosts import ProcessHost

DEFAULT_DATA_DIR = Path("bellwire-data")
SECONDS = click.FloatRange(min=0.1)
FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="Port 0 picks a free one.")
@click.option("--data-dir", default=DEFAULT_DATA_DIR, type=FOLDER, help="Where checkpoints are kept.")
@click.option("--database", metavar="URL", help="An SQLAlchemy URL.  [default: SQLite in the data folder]")
@click.option(
    "--device", default="auto", type=click.Choice(["auto", "cpu", "cuda"]), help="auto takes a GPU."
)
@click.option(
    "--checkpoint-interval", default=30.0, type=SECONDS, help="Seconds between automatic checkpoints."
)
@click.option(
    "--idle-timeout", default=600.0, type=SECONDS, help="Seconds of silence after which an episode is cut."
)
@click.option("--attached", is_flag=True, help="Stop when stdin closes, and so never outlive the parent.")
def serve(**options: Any) -> None:
    """Run the server until Ctrl-C or SIGTERM."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    process = ProcessHost()
    try:
        import uvloop

        from bellwire_server.rpc import server

        uvloop.run(server.serve(server.Options(**options), process))
    finally:
        process.stop()


@contextlib.contextmanager
def private_server(data_dir: Path, *options: str) -> Iterator[str]:
    """Runs a server in another process for the length of the block, and yields its address."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "bellwire_server",
        "serve",
        "--attached",
        "--listen",
        "127.0.0.1:0",
    ]
    with subprocess.Popen(
        [*command, "--data-dir", str(data_dir), *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout  # noqa: PT018
        ready = process.stdout.readline()
        if not ready.startswith("listening on "):
            raise unavailable("the private server did not start")
        yield ready.split()[-1]
    if process.returncode:
        raise unavailable(f"the private server failed, with exit status {process.returncode}")
