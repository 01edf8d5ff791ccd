"""`bellwire query`."""

import json
import re
from typing import Any

import click

from bellwire import batches
from bellwire_server.cli.output import AS_JSON, print_json, print_table
from bellwire_server.cli.remote import CHECKPOINT, connect, server_options, version_of

COLUMNS = {"actions": "Action", "probs": "Probabilities", "std": "Deviation", "v": "V", "q": "Q"}


def point(text: str) -> Any:
    """Parses an observation or a mask. It is JSON, except that a list needs no brackets."""
    try:
        # JSON would not take .5 for 0.5.
        items = json.loads(re.sub(r"(?<=[-,:\[\s])\.(?=\d)", "0.", f"[{text}]"))
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not JSON, or numbers with commas between, such as 0.5,-1,0"
        ) from None
    return items[0] if len(items) == 1 else items


# Unknown options are passed on as arguments, so that an observation may begin with a minus sign.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("observations", nargs=-1, required=True, type=point, metavar="OBSERVATION...")
@click.option("--run", "name", required=True, help="The run to ask.")
@CHECKPOINT
@click.option(
    "--mask", type=point, metavar="MASK", help="True for the actions that are allowed, as in 1,0,1."
)
@click.option("--arm", default=0, type=click.IntRange(min=0), help="Which of several policies. 0 exploits.")
@AS_JSON
@server_options
def query(
    observations: tuple[Any, ...],
    name: str,
    checkpoint: str | None,
    mask: Any,
    arm: int,
    as_json: bool,
    **connection: Any,
) -> None:
    """Print the greedy action and the values for each OBSERVATION: JSON, or numbers as in 0.5,-1,0."""
    with connect(**connection) as client:
        run = client.run(name)
        rows = [
            [each]
            if getattr(run.observation_space, "shape", ()) == (1,) and not isinstance(each, list)
            else each
            for each in observations
        ]
        version = version_of(run, checkpoint)
        masks = None if mask is None else [mask] * len(rows)
        # A run that is learning may publish a version between these calls, so both versions are shown.
        answers = [vars(version.policy(rows, masks=masks, arm=arm))]
        if run.info().settings["critic"] != "none":
            answers.append(vars(version.values(rows, masks=masks, arm=arm)))
    columns = {key: column for answer in answers for key, column in answer.items() if column is not None}
    versions = {"version": answers[-1]["version"], "policy_version": answers[0]["version"]}
    if as_json:
        return print_json({"run": name} | columns | versions)
    shown = [key for key in COLUMNS if key in columns]
    print_table(
        (
            [json.dumps(row)[:60], *(batches.member(columns[key], index) for key in shown)]
            for index, row in enumerate(rows)
        ),
        ["Observation", *(COLUMNS[key] for key in shown)],
    )
    return click.echo(f"Version {' and '.join(map(str, sorted(set(versions.values()))))}")
