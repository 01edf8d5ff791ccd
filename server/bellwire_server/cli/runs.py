"""`bellwire runs`."""

import csv
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import click

import bellwire
from bellwire_server.cli import summary
from bellwire_server.cli.output import AS_JSON, print_json, print_result, print_table
from bellwire_server.cli.remote import CHECKPOINT, Command, connect, server_options
from bellwire_server.cli.serve import FILE
from bellwire_server.cli.settings import SETTINGS_FILE, given, settings_options

AS_CSV = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
LIMIT = click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    help="How many of the latest to print.  [default: 20 in a table, or else all]",
)


@click.group()
def runs() -> None:
    """List, show, change, copy and remove runs."""


def on_a_run(command: Command) -> Command:
    """Adds the RUN argument, --json and the server options. A mistaken --run gets a helpful error."""

    def refuse(_: object, __: object, given: bool) -> None:
        if given:
            raise click.UsageError("here the run's name comes first, without --run")

    other_way = click.option(
        "--run", is_flag=True, hidden=True, expose_value=False, is_eager=True, callback=refuse
    )
    return click.argument("name", metavar="RUN")(other_way(AS_JSON(server_options(command))))


@runs.command("list")
@AS_JSON
@server_options
def list_(as_json: bool, **connection: Any) -> None:
    """List all runs, oldest first."""
    with connect(**connection) as client:
        infos = client.runs()
    if as_json:
        return print_json(infos)
    rows = (
        (
            i.name,
            summary.state_of(i),
            i.settings.get("rule", "-"),
            i.steps,
            round(i.steps_per_second),
            i.episodes,
            i.mean_return,
        )
        for i in infos
    )
    return print_table(rows, ["Run", "State", "Rule", "Steps", "Steps/s", "Episodes", "Return"])


@runs.command()
@on_a_run
def show(name: str, as_json: bool, **connection: Any) -> None:
    """Say whether a run is healthy, and how far it has come."""
    with connect(**connection) as client:
        run = client.run(name)
        info = run.info()
        trend = summary.trend_of(run.episodes(2 * summary.WINDOW))
    if as_json:
        print_json(vars(info) | {"trend": trend and trend[0], "concerns": summary.concerns_of(info, trend)})
    else:
        print_table(summary.rows_of(info, trend))


@runs.command("settings")
@on_a_run
def settings_(name: str, as_json: bool, **connection: Any) -> None:
    """Print the settings in force, as a file for --settings."""
    with connect(**connection) as client:
        settings = client.run(name).info().settings
    print_result(
        as_json, settings, "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
    )


@runs.command()
@on_a_run
def pause(name: str, as_json: bool, **connection: Any) -> None:
    """Stop a run's learning. It still acts, and keeps what experience it has room for."""
    with connect(**connection) as client:
        print_result(as_json, client.run(name).change(paused=True), f'Run "{name}" is paused')


@runs.command()
@on_a_run
def resume(name: str, as_json: bool, **connection: Any) -> None:
    """Let a paused run learn again."""
    with connect(**connection) as client:
        print_result(as_json, client.run(name).change(paused=False), f'Run "{name}" learns again')


@runs.command("set")
@on_a_run
@click.argument("assignments", nargs=-1, metavar="[KEY=VALUE]...")
@SETTINGS_FILE
def set_(
    name: str, assignments: tuple[str, ...], file: Path | None, as_json: bool, **connection: Any
) -> None:
    """Change a run's live settings, such as learning_rate, gamma or epsilon. docs/settings.md marks them."""
    if not (assignments or file):
        raise click.UsageError("give KEY=VALUE or --settings")
    with given(file, assignments) as settings, connect(**connection) as client:
        run = client.run(name)
        before = run.info().settings
        info = run.change(**settings)
    changes = [
        f"{key}: {before.get(key)} -> {new}" for key, new in info.settings.items() if new != before.get(key)
    ]
    print_result(as_json, info, "\n".join(changes) or "Nothing has changed")


@runs.command()
@on_a_run
@click.option("--yes", is_flag=True, help="Do not ask first.")
def delete(name: str, yes: bool, as_json: bool, **connection: Any) -> None:
    """Remove a run with its checkpoints and history."""
    with connect(**connection) as client:
        if not yes:
            click.confirm(f'Delete run "{name}" for good? (--yes skips this question)', abort=True, err=True)
        client.delete_run(name)
    print_result(as_json, {"run": name}, f'Run "{name}" is deleted')


@runs.command()
@on_a_run
@click.argument("checkpoint")
def restore(name: str, checkpoint: str, as_json: bool, **connection: Any) -> None:
    """Restore a checkpoint's weights as a new version. To keep the current ones, save a checkpoint first."""
    with connect(**connection) as client:
        version = client.run(name).restore(checkpoint)
    print_result(
        as_json,
        {"run": name, "version": version},
        f'Run "{name}" has those weights again, as version {version}',
    )


@runs.command()
@on_a_run
@click.argument("new_name")
@CHECKPOINT
@settings_options
def fork(
    name: str,
    new_name: str,
    checkpoint: str | None,
    file: Path | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **connection: Any,
) -> None:
    """Start a new run from what another has learned."""
    with given(file, assignments) as settings, connect(**connection) as client:
        print_result(
            as_json,
            client.run(name).fork(new_name, checkpoint, **settings).info(),
            f'Run "{new_name}" is created',
        )


@runs.command("export")
@on_a_run
@click.argument("file", type=click.Path(dir_okay=False))
def export(name: str, file: str, as_json: bool, **connection: Any) -> None:
    """Write all of a run to one file, for another server to import."""
    with connect(**connection) as client:
        client.run(name).export_run(file)
    print_result(as_json, {"run": name, "file": file}, f'Run "{name}" is in {file}')


@runs.command("import")
@on_a_run
@click.argument("file", type=FILE)
def import_(name: str, file: Path, as_json: bool, **connection: Any) -> None:
    """Create the run RUN from an exported file."""
    with connect(**connection, create=True) as client:
        print_result(as_json, client.import_run(name, file).info(), f'Run "{name}" is created')


@runs.command()
@on_a_run
@AS_CSV
@LIMIT
@click.option("--evaluation", is_flag=True, help="Print evaluation episodes in place of training ones.")
def episodes(
    name: str, as_json: bool, as_csv: bool, limit: int | None, evaluation: bool, **connection: Any
) -> None:
    """Print a run's finished episodes."""
    with connect(**connection) as client:
        found = client.run(name).episodes(
            limit or (100_000 if as_json or as_csv else 20), evaluation=evaluation
        )
    _print_records(bellwire.Episode, found, as_json, as_csv)


@runs.command()
@on_a_run
@AS_CSV
@LIMIT
def metrics(name: str, as_json: bool, as_csv: bool, limit: int | None, **connection: Any) -> None:
    """Print a run's measurements of learning."""
    with connect(**connection) as client:
        found = client.run(name).metrics(limit or (100_000 if as_json or as_csv else 20))
    _print_records(bellwire.Metric, found, as_json, as_csv)


def _print_records(kind: Any, records: list[Any], as_json: bool, as_csv: bool) -> None:
    headers = [field.name for field in dataclasses.fields(kind)]
    rows = [list(vars(each).values()) for each in records]
    if as_json:
        print_json(records)
    elif as_csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows([headers, *rows])
    else:
        print_table(rows, headers)
