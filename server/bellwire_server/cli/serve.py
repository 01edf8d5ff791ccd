"""`bellwire serve`, and the private server that other commands start when they are given none."""

import contextlib
import gc
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bellwire.client import DEFAULT_ADDRESS
from bellwire.errors import unavailable
from bellwire_server.learning.workers import WorkerProcess
from bellwire_server.options import Options, start_log

DEFAULT_DATA_DIR = Path("bellwire-data")
# A private server inherits only these BELLWIRE_ variables. The others describe some other server.
SHARED = "BELLWIRE_DEVICE", "BELLWIRE_TENSORBOARD"
SECONDS = click.FloatRange(min=0.1)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option(
    "--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="Or unix:PATH. Port 0 picks a free one."
)
@click.option(
    "--http",
    metavar="HOST:PORT",
    help="Also serve the calls as JSON or protobuf over HTTP, and /metrics for Prometheus.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let web pages from this origin call over HTTP. Give it once for each.",
)
@click.option("--data-dir", default=DEFAULT_DATA_DIR, type=FOLDER, help="Where checkpoints are kept.")
@click.option(
    "--database",
    metavar="URL",
    help="An SQLAlchemy URL.  [default: SQLite in the data folder]",
)
@click.option(
    "--device", default="auto", type=click.Choice(["auto", "cpu", "cuda"]), help="auto takes a GPU."
)
@click.option(
    "--checkpoint-interval", default=30.0, type=SECONDS, help="Seconds between automatic checkpoints."
)
@click.option(
    "--idle-timeout",
    default=600.0,
    type=SECONDS,
    help="Seconds of silence after which an agent or a stream expires.",
)
@click.option("--tls-cert", type=FILE, help="A PEM certificate. Off loopback, one is made if none is given.")
@click.option("--tls-key", type=FILE, help="Its private key.")
@click.option(
    "--tokens", type=FILE, help="A TOML file of tokens. Off loopback, one is made if none is given."
)
@click.option("--plaintext", is_flag=True, help="No TLS, as a proxy ends it. Tokens are still required.")
@click.option("--attached", is_flag=True, help="Stop when stdin closes, and so never outlive the parent.")
@click.option("--ray", metavar="ADDRESS", help="Serve from every node of this Ray cluster.")
@click.option("--tensorboard", type=FOLDER, help="Also write TensorBoard's event files to this folder.")
@click.option(
    "--log-format", default="text", type=click.Choice(["text", "json"]), help="Of the log, on stderr."
)
@click.option("--log-level", default="info", type=click.Choice(["info", "warning", "error"]))
def serve(ray: str | None, **given: Any) -> None:
    """Run the server until Ctrl-C or SIGTERM."""
    options = Options(**given)
    if options.allow_origin and options.http is None:
        raise click.UsageError("--allow-origin is for HTTP; give --http HOST:PORT too")
    for wanted, module, extra in (
        (ray, "ray", "cluster"),
        (options.tensorboard, "tensorboard", "tensorboard"),
    ):
        if wanted and not importlib.util.find_spec(module):
            raise click.UsageError(f'--{module} needs an extra: in the clone, pip install ".[{extra}]"')
    start_log(options.log_format, options.log_level)
    import uvloop

    if ray:
        from bellwire_server.cluster import driver

        uvloop.run(driver.serve(options, ray))
        return
    # The worker process imports torch while this one does.
    process = WorkerProcess()
    try:
        # Garbage collection is off during the imports, as it would find nothing and take a tenth of the time.
        gc.disable()
        from bellwire_server.rpc import server

        gc.freeze()
        gc.enable()
        uvloop.run(server.serve(options, process))
    finally:
        process.stop()


@contextlib.contextmanager
def private_server(data_dir: Path, *options: str) -> Iterator[str]:
    """Runs a server in another process for the length of the block, and yields its address."""
    command = [sys.executable, "-P", "-m", "bellwire_server", "serve", "--attached", "--log-level", "warning"]
    with subprocess.Popen(
        [*command, "--listen", "127.0.0.1:0", "--data-dir", str(data_dir), *options],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env={
            name: value
            for name, value in os.environ.items()
            if name in SHARED or not name.startswith("BELLWIRE_")
        },
    ) as process:
        assert process.stdin and process.stdout  # noqa: PT018
        ready = process.stdout.readline()
        if not ready.startswith("listening on "):
            raise unavailable("the private server did not start")
        yield ready.split()[-1]
    if process.returncode:
        raise unavailable(f"the private server failed, with exit status {process.returncode}")
