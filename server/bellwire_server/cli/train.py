"""`bellwire train` and `bellwire eval`, which use a Gymnasium environment as the simulator."""

import contextlib
import itertools
import math
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import grpc
from tqdm import tqdm

import bellwire
from bellwire import spaces
from bellwire.errors import invalid, not_now
from bellwire.settings import bad_settings
from bellwire_server.cli.output import AS_JSON, print_result
from bellwire_server.cli.remote import CHECKPOINT, connect, server_options, version_of
from bellwire_server.cli.settings import given, settings_options

COUNT = click.IntRange(min=1)
SEED = click.IntRange(min=0, max=2**62)
# From this many steps a second, off_policy's updates take longer than the steps that they save.
FAST_PACE = 10_000
PACE_MESSAGES = 8


@click.command()
@click.argument("env_id")
@server_options
@AS_JSON
@click.option("--run", "name", help="The run to create or go on with.  [default: a new one]")
@click.option("--rule", help="The update rule.  [default: off_policy, or actor_critic for a fast env]")
@click.option("--preset", help="A bundle of settings, such as agent57.")
@click.option("--envs", default=64, type=COUNT, help="Copies of the environment.")
@click.option("--seed", type=SEED, help="Seeds the run and the environments.")
@click.option("--target-return", type=float, help="Stop when the last 100 episodes average this.")
@click.option("--max-steps", default=2_000_000, type=COUNT, help="Stop after this many transitions.")
@settings_options
def train(
    env_id: str,
    as_json: bool,
    name: str | None,
    rule: str | None,
    preset: str | None,
    envs: int,
    seed: int | None,
    target_return: float | None,
    max_steps: int,
    assignments: tuple[str, ...],
    file: Path | None,
    **connection: Any,
) -> None:
    """Train on the Gymnasium environment ENV_ID. The exit status is 1 if a target is not reached."""
    name = name or f"{env_id}-{secrets.token_hex(3)}"
    with (
        given(file, assignments, rule=rule, preset=preset) as settings,
        _environment(env_id, envs) as (env, env_spaces),
        connect(**connection, create=True) as client,
    ):
        seed = settings.get("seed") if seed is None else seed
        try:
            run = _create(client, name, env, env_spaces, settings | {"seed": seed})
        except bellwire.Error as error:
            if error.code != grpc.StatusCode.ALREADY_EXISTS:
                raise
            run = _check_matches(client.run(name), env_id, env_spaces, settings)
        if run.info().paused:
            raise not_now(f'run "{name}" is paused, and would learn nothing; see bellwire runs resume')
        with tqdm(total=max_steps, unit=" steps", unit_scale=True, desc=name, disable=None) as bar:

            def show(played: bellwire.Played) -> None:
                if bar.update(played.steps - bar.n) and played.returns:
                    bar.set_postfix_str(f"mean return {played.mean_return:.1f}", refresh=False)

            played = run.play(env, max_steps, target_return=target_return, seed=seed, progress=show)
    result = {key: getattr(played, key) for key in ("steps", "seconds", "mean_return", "solved")}
    mean = "no episode ended" if played.mean_return is None else f"mean return {played.mean_return:.1f}"
    summary = f'Run "{name}": {mean} after {played.steps:,} steps in {played.seconds:.1f} s'
    print_result(as_json, {"run": name} | result, summary)
    if target_return is not None and not played.solved:
        raise click.ClickException(f"the mean return did not reach {target_return:g}; raise --max-steps")


@click.command("eval")
@click.argument("env_id")
@server_options
@AS_JSON
@click.option("--run", "name", required=True, help="The run to evaluate.")
@CHECKPOINT
@click.option("--episodes", default=100, type=COUNT, help="How many episodes to average.")
@click.option(
    "--time-limit", default=10_000, type=COUNT, help="Steps in an episode, if the env sets no limit."
)
@click.option("--arm", default=0, type=click.IntRange(min=0), help="Which of several policies. 0 exploits.")
@click.option("--seed", type=SEED, help="Seeds the environments.")
def evaluate(
    env_id: str,
    as_json: bool,
    name: str,
    checkpoint: str | None,
    episodes: int,
    time_limit: int,
    arm: int,
    seed: int | None,
    **connection: Any,
) -> None:
    """Play a run's greedy policy on ENV_ID, and print its mean return. The run learns nothing."""
    with (
        _environment(env_id, min(episodes, 50), time_limit) as (env, env_spaces),
        connect(**connection) as client,
    ):
        run = _check_matches(client.run(name), env_id, env_spaces, {})
        with tqdm(total=episodes, unit=" episodes", desc=name, disable=None) as bar:
            returns = (
                version_of(run, checkpoint)
                .play(
                    env,
                    episodes=episodes,
                    seed=seed,
                    evaluate=True,
                    arm=arm,
                    progress=lambda p: bar.update(p.episodes - bar.n),
                )
                .returns
            )
    mean = math.fsum(returns) / len(returns)
    summary = f'Run "{name}": mean return {mean:.2f} over {len(returns)} greedy episodes'
    print_result(as_json, {"run": name, "episodes": len(returns), "mean_return": mean}, summary)


def _create(
    client: bellwire.Client, name: str, env: Any, env_spaces: list[spaces.Space], settings: dict[str, Any]
) -> bellwire.Run:
    """Creates the run. If the settings leave the rule open, a fast env gets actor_critic."""
    open_rule = not settings.keys() & {"rule", "preset"}
    if open_rule and (pace := _pace(client, env, env_spaces)) >= FAST_PACE:
        # The settings may be those of the default rule alone. If they suit neither, that rule says why.
        with contextlib.suppress(bellwire.Error):
            run = client.create_run(name, *env_spaces, **settings, rule="actor_critic")
            click.echo(
                f"The env makes {pace:,.0f} steps a second, so the run has the rule actor_critic, which "
                "spends more steps and less time. To save steps, give --rule off_policy.",
                err=True,
            )
            return run
    return client.create_run(name, *env_spaces, **settings)


def _pace(client: bellwire.Client, env: Any, env_spaces: list[spaces.Space]) -> float:
    """Returns the env's steps a second, over a few messages to a run that exists for this alone."""
    run = client.create_run(
        f"pace-{secrets.token_hex(8)}", *env_spaces, rule="actor_critic", learning="manual"
    )
    copies, times = getattr(env, "num_envs", 1), []
    try:
        run.play(env, PACE_MESSAGES * copies, progress=lambda played: times.append(played.seconds))
    finally:
        client.delete_run(run.name)
    return copies / min(later - earlier for earlier, later in itertools.pairwise(times))


def _check_matches(
    run: bellwire.Run, env_id: str, env_spaces: list[spaces.Space], settings: dict[str, Any]
) -> bellwire.Run:
    """Returns an existing run, after checking that it has the env's spaces and the given settings."""
    info = run.info()
    if [info.observation_space, info.action_space] != env_spaces:
        raise invalid(
            f'run "{run.name}" is for {info.observation_space} and {info.action_space}, '
            f"but {env_id} has {env_spaces[0]} and {env_spaces[1]}"
        )
    for key, value in settings.items():
        if info.settings.get(key) != value and (key, value) != ("model", "auto"):
            raise bad_settings(
                f'run "{run.name}" exists with {key}={info.settings.get(key)}, not {value}; '
                "see bellwire runs set",
                key,
            )
    return run


@contextlib.contextmanager
def _environment(
    env_id: str, copies: int, time_limit: int | None = None
) -> Iterator[tuple[Any, list[spaces.Space]]]:
    """Yields the env, as a vector env if there are several copies, and its observation and action spaces.

    `time_limit` is the most steps in an episode, and applies only if the env has no limit of its own.
    """
    import gymnasium

    try:
        env: Any = gymnasium.make(env_id)
        if time_limit and env.spec.max_episode_steps is None:
            env.close()
            env = gymnasium.make(env_id, max_episode_steps=time_limit)
        env_spaces = [spaces.convert(env.observation_space), spaces.convert(env.action_space)]
        if copies > 1:
            env.close()
            env = gymnasium.make_vec(env.spec, copies)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise invalid(f"cannot make {env_id}: {error}") from error
    with contextlib.closing(env):
        yield env, env_spaces
