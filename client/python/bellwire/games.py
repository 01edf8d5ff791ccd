"""Gives Gymnasium and PettingZoo envs one interface: a generator that yields rows and is sent actions."""

from collections.abc import Generator, Mapping
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bellwire.agents import FIRST, MID, kind_of
from bellwire.errors import Error, invalid

MASK = "action_mask"


class Row(NamedTuple):
    """What one agent has to report at one step."""

    agent: Any
    kind: int
    observation: Any
    reward: float  # All that the agent has earned since its last action.
    info: Any


# A game yields rows, and whether they end the env's episode. It is then sent a dict that maps each agent
# whose row did not end its episode to that agent's action.
Game: TypeAlias = Generator[tuple[list[Row], bool], Any, None]


def game(env: Any, seed: int | None) -> Game:
    """Returns a `Game` that plays episode after episode of `env`. Only the first reset gets the `seed`."""
    if hasattr(env, "num_envs") or not (hasattr(env, "reset") and hasattr(env, "step")):
        raise invalid(
            f"play needs a Gymnasium or PettingZoo env, a list of them or one vector env, not {env!r:.60}"
        )
    if hasattr(env, "agent_iter"):
        episode = _turn_based_episode
    elif hasattr(env, "possible_agents"):
        episode = _parallel_episode
    else:
        episode = _single_agent_episode
    while True:
        yield from episode(env, seed)
        seed = None


def mask_in(observation: Any, info: Any) -> Any:
    """Returns the action mask from the observation, or else from the info, or else None."""
    if isinstance(observation, Mapping) and MASK in observation:
        return observation[MASK]
    return info.get(MASK) if isinstance(info, Mapping) else None


def reset(env: Any, seed: int | None) -> tuple[Any, Any]:
    """Resets the env, and returns its observation and info. It refuses an env of the old Gym interface."""
    result = _seeded_reset(env, seed)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    # An old env returns only its observation, which may be a pair of numbers or of arrays.
    if not is_pair or isinstance(result[1], Number | np.ndarray):
        raise _old_style("reset does not return (observation, info)")
    return result[0], result[1]


def outcome(result: Any, method: str = "step") -> Any:
    """Returns the result of an env's `step` or `last`, after checking that it has five values."""
    if len(result) != 5:
        raise _old_style(
            f"{method} returns {len(result)} values, not (observation, reward, terminated, truncated, info)"
        )
    return result


def _seeded_reset(env: Any, seed: int | None) -> Any:
    try:
        return env.reset(seed=seed)
    except TypeError as error:
        # A wrapper passes on any keyword, so the signature of `reset` cannot show whether it takes a seed.
        if "unexpected keyword argument 'seed'" not in str(error):
            raise
        raise _old_style("reset takes no seed") from error


def _old_style(fault: str) -> Error:
    return invalid(
        f"this env has the old Gym interface: its {fault}. play needs that of Gymnasium or of a current "
        "PettingZoo; convert the env, with Shimmy for instance, or step it in a loop of your own"
    )


def _number(reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise invalid(f"a reward must be one number, not {reward!r:.60}") from None


def _single_agent_episode(env: Any, seed: int | None) -> Game:
    observation, info = reset(env, seed)
    actions = yield [Row(None, FIRST, observation, 0.0, info)], False
    while actions:
        observation, reward, terminated, truncated, info = outcome(env.step(actions[None]))
        kind = kind_of(terminated, truncated)
        actions = yield [Row(None, kind, observation, _number(reward), info)], kind != MID


def _parallel_episode(env: Any, seed: int | None) -> Game:
    observations, infos = reset(env, seed)
    rows: list[Row] = []
    actions: dict[Any, Any] = {}
    while True:
        newcomers = [agent for agent in env.agents if agent not in actions]
        rows += [Row(a, FIRST, observations[a], 0.0, infos.get(a)) for a in newcomers]
        actions = yield rows, all(row.kind > MID for row in rows)
        if not actions:
            return
        observations, rewards, terminated, truncated, infos = outcome(env.step(actions))
        rows = [
            Row(a, kind_of(terminated[a], truncated[a]), observations[a], _number(rewards[a]), infos.get(a))
            for a in actions
        ]


def _turn_based_episode(env: Any, seed: int | None) -> Game:
    """Plays an episode of a PettingZoo AEC env. A reward includes what was earned on others' turns."""
    _seeded_reset(env, seed)
    playing: set[Any] = set()
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, info = outcome(env.last(), "last")
        kind = kind_of(terminated, truncated)
        row = Row(agent, kind if agent in playing else FIRST, observation, _number(reward), info)
        # An agent that is out before its first move has no episode.
        rows = [row] if agent in playing or kind == MID else []
        actions = yield rows, kind != MID and len(env.agents) == 1
        if kind == MID:
            playing.add(agent)
        else:
            playing.discard(agent)
        env.step(actions.get(agent))
