"""Drives Gymnasium environments, at one round trip for each environment step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from bellwire.agents import Agent, Agents
from bellwire.errors import invalid
from bellwire.spaces import as_batch

WINDOW = 100

# After each environment step: the transitions made, and (env, return) for each episode that ended.
Ticks = Iterator[tuple[int, list[tuple[int, float]]]]


@dataclass
class Played:
    """How far `Run.play` has come."""

    steps: int = 0
    seconds: float = 0.0
    returns: list[float] = field(default_factory=list)
    solved: bool = False

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float | None:
        """The mean return of the last 100 episodes."""
        recent = self.returns[-WINDOW:]
        return sum(recent) / len(recent) if recent else None


def play(
    agents: Agents,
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
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise invalid(f"play needs a Gymnasium environment, not {env!r:.60}")
    envs = getattr(env, "num_envs", 1)
    ticks = _vector(agents, env, seed) if hasattr(env, "num_envs") else _plain(Agent(agents), env, seed)
    # Each env has its share of the episodes, or the quick ones would crowd out the slow.
    shares = [np.inf if episodes is None else len(range(index, episodes, envs)) for index in range(envs)]
    played, start = Played(), time.perf_counter()
    while not played.solved and (steps is None or played.steps < steps):
        if episodes is not None and played.episodes >= episodes:
            break
        made, ended = next(ticks)
        played.steps += made
        for index, total in ended:
            if shares[index] > 0:
                shares[index] -= 1
                played.returns.append(total)
        if ended and target_return is not None and played.episodes >= WINDOW:
            played.solved = sum(played.returns[-WINDOW:]) / WINDOW >= target_return
        played.seconds = time.perf_counter() - start
        if progress:
            progress(played)
    return played


def _plain(agent: Agent, env: Any, seed: int | None) -> Ticks:
    while True:
        action, total, seed = agent.reset(env.reset(seed=seed)[0]), 0.0, None
        while action is not None:
            observation, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            action = agent.step(observation, reward, terminated, truncated)
            yield 1, [(0, total)] if action is None else []


def _vector(agents: Agents, env: Any, seed: int | None) -> Ticks:
    mode = env.metadata.get("autoreset_mode", "NextStep")
    mode = getattr(mode, "value", mode)
    everyone = np.arange(env.num_envs)
    totals = np.zeros(env.num_envs)
    fresh = np.zeros(env.num_envs, bool)
    actions = agents.reset(env.reset(seed=seed)[0])
    while True:
        observations, rewards, terminated, truncated, info = env.step(actions)
        observations = as_batch(agents.observation_space, observations, "observations")
        over = np.logical_or(terminated, truncated)
        ended = over.nonzero()[0]
        made = env.num_envs - int(np.count_nonzero(fresh))
        totals += rewards
        totals[fresh] = 0
        if mode == "NextStep":
            # The step after an ending ignores its action, and brings the next episode's first observation.
            actions = agents.step(observations, rewards, terminated, truncated, first=fresh)
            fresh = over
        elif not len(ended):
            actions = agents.step(observations, rewards)
        else:
            last = np.array(observations)
            if mode == "SameStep":
                last[ended] = np.stack(info["final_obs"][ended])
            else:
                observations = env.reset(options={"reset_mask": over})[0]
                observations = as_batch(agents.observation_space, observations, "observations")
            ids = np.concatenate([everyone, ended])
            replies = agents.step(
                np.concatenate([last, observations[ended]]),
                rewards[ids],
                terminated[ids],
                truncated[ids],
                first=np.arange(len(ids)) >= env.num_envs,
                ids=ids,
            )
            actions = replies[: env.num_envs]
            actions[ended] = replies[env.num_envs :]
        yield made, list(zip(ended.tolist(), totals[ended].tolist(), strict=True))
        totals[ended] = 0
