"""Drives environments for `Run.play`. Each environment step costs one round trip for each run."""

import math
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from bellwire import batches
from bellwire.agents import FIRST, MID, AsyncAgents
from bellwire.batches import Batch
from bellwire.errors import invalid
from bellwire.games import MASK, Row, game, mask_in, outcome, reset
from bellwire.spaces import Dict

WINDOW = 100

# A scripted player returns the action for an observation and a mask.
Script: TypeAlias = Callable[[Any, Any], Any]
# A generator that steps all envs once, and then yields the number of transitions and a list. For each env
# whose episode ended, the list has the env's index and the returns of the run's agents in it.
Ticks: TypeAlias = AsyncGenerator[tuple[int, list[tuple[int, list[float]]]], None]


@dataclass
class Played:
    """The progress of `Run.play`."""

    steps: int = 0
    seconds: float = 0.0
    episodes: int = 0
    returns: list[float] = field(default_factory=list)  # One for each of the run's agents in each episode.
    solved: bool = False

    @property
    def mean_return(self) -> float | None:
        """The mean of the last 100 returns."""
        recent = self.returns[-WINDOW:]
        return sum(recent) / len(recent) if recent else None


async def play(
    agents: AsyncAgents,
    others: Mapping[Any, AsyncAgents | Script],
    env: Any,
    steps: int | None,
    episodes: int | None,
    target_return: float | None,
    seed: int | None,
    progress: Callable[[Played], object] | None,
) -> Played:
    if steps is None and episodes is None and target_return is None:
        raise invalid("say when to stop: give steps, episodes or target_return")
    if not all(isinstance(limit, Real | None) for limit in (steps, episodes, target_return)):
        raise invalid("steps, episodes and target_return must be numbers")
    copies = list(env) if isinstance(env, list | tuple) and env else [env]
    names = getattr(copies[0], "possible_agents", []) if others else []
    if others and not others.keys() < set(names):
        raise invalid(f"others must name some of the env's agents, {names!r:.200}, and leave this run one")
    envs = getattr(env, "num_envs", len(copies))
    ticks = (
        _step_vector_env(agents, env, seed)
        if hasattr(env, "num_envs")
        else _step_games(agents, others, copies, seed)
    )
    # Each env has its share of the episodes, or short episodes would be over-represented.
    shares = [
        np.inf if episodes in (None, math.inf) else len(range(index, math.ceil(episodes or 0), envs))
        for index in range(envs)
    ]
    played = Played()
    start = time.perf_counter()
    while not played.solved and (steps is None or played.steps < steps):
        if episodes is not None and played.episodes >= episodes:
            break
        transitions, ended = await anext(ticks)
        played.steps += transitions
        for index, returns in ended:
            if shares[index] > 0:
                shares[index] -= 1
                played.episodes += 1
                played.returns += returns
        if ended and target_return is not None and len(played.returns) >= WINDOW:
            played.solved = sum(played.returns[-WINDOW:]) / WINDOW >= target_return
        played.seconds = time.perf_counter() - start
        if progress:
            progress(played)
    await ticks.aclose()
    return played


async def _step_games(
    ours: AsyncAgents, others: Mapping[Any, AsyncAgents | Script], envs: Sequence[Any], seed: int | None
) -> Ticks:
    """Steps a list of envs together, with one message for each run that has agents in them."""
    games = [game(env, None if seed is None else seed + index) for index, env in enumerate(envs)]
    actions: list[Any] = [None] * len(games)
    ids: dict[tuple[int, Any], int] = {}
    totals: dict[tuple[int, Any], float] = {}
    returns: list[list[float]] = [[] for _ in games]
    while True:
        transitions = 0
        ended = []
        messages: dict[AsyncAgents, list[tuple[int, Row]]] = {}
        for index, each in enumerate(games):
            rows, over = each.send(actions[index])
            actions[index] = {}
            for row in rows:
                player = others.get(row.agent, ours)
                key = index, row.agent
                if isinstance(player, AsyncAgents):
                    messages.setdefault(player, []).append((index, row))
                elif row.kind <= MID:
                    actions[index][row.agent] = player(row.observation, mask_in(row.observation, row.info))
                if player is ours and row.kind != FIRST:
                    transitions += 1
                    totals[key] = totals.get(key, 0.0) + row.reward
                    if row.kind != MID:
                        returns[index].append(totals.pop(key))
            if over:
                ended.append((index, returns[index]))
                returns[index] = []
        for agents, message in messages.items():
            replies = await agents.send(
                batches.gather(
                    agents.observation_space,
                    [_without_mask(agents, row.observation) for _, row in message],
                    "observations",
                ),
                [mask_in(row.observation, row.info) for _, row in message],
                None,
                kinds=np.array([row.kind for _, row in message], np.uint8),
                rewards=[row.reward for _, row in message],
                agent_ids=[ids.setdefault((index, row.agent), len(ids)) for index, row in message],
            )
            for place, (index, row) in enumerate(message):
                if row.kind <= MID:
                    actions[index][row.agent] = batches.member(replies, place)
        yield transitions, ended


async def _step_vector_env(agents: AsyncAgents, env: Any, seed: int | None) -> Ticks:
    """Steps a Gymnasium vector env, in any of its autoreset modes."""

    def gathered(observations: Any) -> Batch:
        return batches.gather(agents.observation_space, observations, "observations")

    def observations_and_masks(observations: Any, info: Any) -> tuple[Batch, Batch]:
        if not isinstance(info, Mapping):
            raise invalid("a vector env's info must be a dict; take off its DictInfoToList wrapper")
        masks = mask_in(observations, info)
        if masks is not None and masks is info.get(MASK):
            masks = _given_masks(masks, info.get(f"_{MASK}"))
        return gathered(_without_mask(agents, observations)), batches.gather_masks(agents.action_space, masks)

    def final_masks(seen: Any, info: Any) -> list[Any]:
        """Returns each env's mask from the info of its episode's last step. ale-py gives no such info."""
        infos = info.get("final_info", {})
        if isinstance(infos, Mapping):
            return _split_masks(observations_and_masks(seen, infos)[1], env.num_envs)
        return [mask_in(None, each) for each in infos]

    totals = np.zeros(env.num_envs)
    fresh = np.zeros(env.num_envs, bool)  # The envs whose next step only resets them.
    observations, masks = observations_and_masks(*reset(env, seed))
    rows = batches.count(observations)
    if rows != env.num_envs:
        raise invalid(
            f"the vector env has {env.num_envs} envs but gave {rows} observations; "
            "play steps all of them together, so leave out its batch_size"
        )
    mode = _autoreset_mode(env)
    actions = await agents.reset(observations, masks=masks)
    while True:
        seen, rewards, terminated, truncated, info = outcome(env.step(actions))
        observations, masks = observations_and_masks(seen, info)
        over = np.logical_or(terminated, truncated)
        ended = over.nonzero()[0]
        transitions = env.num_envs - int(np.count_nonzero(fresh))
        totals += rewards
        totals[fresh] = 0
        # Gymnasium before 1.0 calls it "final_observation", resets in the same step, and declares no mode.
        finals = info.get("final_obs", info.get("final_observation"))
        if not len(ended) or (mode == "NextStep" and finals is None):
            # The step after an ending ignores its action, and brings the next episode's first observation.
            actions = await agents.step(
                observations, rewards, terminated, truncated, first=fresh, masks=masks
            )
            fresh = over
        else:
            # The message has the last rows of the episodes that ended, and then a row for every env.
            ids = np.concatenate([ended, np.arange(env.num_envs)])
            env_masks = _split_masks(masks, env.num_envs)
            if finals is not None:
                in_info = final_masks(seen, info)
                last = gathered([_without_mask(agents, finals[row]) for row in ended])
                last_masks = [mask_in(finals[row], {MASK: in_info[row]}) for row in ended]
            elif mode == "SameStep":
                raise invalid(
                    'the vector env resets in the same step, but its info has no "final_obs" with the last '
                    "observations of episodes; add that, or use next-step autoreset"
                )
            else:
                last = _rows(observations, ended)
                last_masks = [env_masks[row] for row in ended]
                observations, masks = observations_and_masks(*env.reset(options={"reset_mask": over}))
                env_masks = [
                    new if reset else old
                    for reset, new, old in zip(
                        over, _split_masks(masks, env.num_envs), env_masks, strict=True
                    )
                ]
            replies = await agents.step(
                batches.apply(lambda *both: np.concatenate(both), last, observations),
                *(column[ids] for column in (rewards, terminated, truncated)),
                first=np.concatenate([np.zeros(len(ended), bool), over]),
                ids=ids,
                masks=last_masks + env_masks,
            )
            actions = _rows(replies, slice(len(ended), None))
        yield transitions, list(zip(ended.tolist(), totals[ended, None].tolist(), strict=True))
        totals[ended] = 0


def _autoreset_mode(env: Any) -> str:
    """Returns the name of a vector env's autoreset mode.

    Envs of one class may share their metadata, which then has the mode of whichever was made last.
    So the innermost env's own attribute is used, unless a wrapper declares a different mode.
    """
    innermost = getattr(env, "unwrapped", env)
    mode, shared = (getattr(each, "metadata", {}).get("autoreset_mode") for each in (env, innermost))
    if mode == shared:
        mode = getattr(innermost, "autoreset_mode", mode)
    return str(getattr(mode, "value", mode or "NextStep"))


def _without_mask(agents: AsyncAgents, observation: Any) -> Any:
    """Removes the action mask from a dict observation, unless the run's space includes it.

    If one member is left, it is returned without the dict, unless the space is a Dict of just that key.
    """
    space = agents.observation_space
    if isinstance(observation, Mapping) and MASK in observation:
        keys = space.members.keys() if isinstance(space, Dict) else set()
        if MASK not in keys:
            rest = {key: part for key, part in observation.items() if key != MASK}
            return next(iter(rest.values())) if len(rest) == 1 and rest.keys() != keys else rest
    return observation


def _given_masks(masks: Any, given: Any) -> Any:
    """Returns the masks in a vector env's info, with None for each env that gave none.

    For each key of its info, a vector env has flags under "_key" that say which envs gave a value.
    """
    if isinstance(masks, dict):
        return {key: _given_masks(masks[key], masks[f"_{key}"]) for key in masks if f"_{key}" in masks}
    if given is None or np.all(given):
        return masks
    return [mask if there else None for mask, there in zip(masks, given, strict=True)]


def _rows(batch: Batch, which: Any) -> Batch:
    return batches.apply(lambda array: array[which], batch)


def _split_masks(masks: Batch, rows: int) -> list[Any]:
    return [None] * rows if masks is None else [_rows(masks, row) for row in range(rows)]
