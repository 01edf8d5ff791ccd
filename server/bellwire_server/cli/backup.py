"""`bellwire backup`."""

import hashlib
import re
from pathlib import Path
from typing import Any

import click

import bellwire
from bellwire_server.cli.output import AS_JSON, print_json, print_table
from bellwire_server.cli.remote import connect, server_options
from bellwire_server.cli.serve import FOLDER


@click.command()
@click.argument("folder", type=FOLDER)
@AS_JSON
@server_options
def backup(folder: Path, as_json: bool, **connection: Any) -> None:
    """Write each run to a file in FOLDER, while the server goes on. `runs import` brings one back."""
    written = {}
    failures = []
    with connect(**connection) as client:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.ClickException(f"cannot make the folder {folder}: {error.strerror}") from None
        for name in [info.name for info in client.runs()]:
            path = folder / _file_name(name)
            try:
                client.run(name).export_run(path)
                written[name] = str(path)
            except bellwire.Error as error:
                failures.append(f'run "{name}" was not backed up: {error}')
    if as_json:
        print_json([{"run": name, "file": file} for name, file in written.items()])
    else:
        print_table(written.items(), ["Run", "File"])
    if failures:
        raise click.ClickException("\n".join(failures))


def _file_name(run: str) -> str:
    """Returns a safe file name for a run. A name that had to be altered gets a hash, to keep it unique."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", run.lower())[:60]
    suffix = "" if plain == run else f".{hashlib.sha256(run.encode()).hexdigest()[:8]}"
    return f"{plain}{suffix}.zip"
