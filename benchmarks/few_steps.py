"""Measures what a run with no settings learns from few steps, when its simulator is slow.

The environments are held to a pace, as a real simulator would be. The greedy policy is scored at even
intervals. Each score is of a checkpoint and is taken after the run, so that the learner gains no time by it.
The last checkpoint's values are compared with the discounted returns of its own policy.
"""

import argparse
import json
import statistics
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import envs  # noqa: F401
from common import client_of_new_server, machine


class Task(NamedTuple):
    env_id: str
    steps: int
    target: float  # For the MuJoCo tasks, this is SAC's published return after a million steps.
    envs: int = 1
    steps_per_second: float = 200


TASKS = {
    "pendulum": Task("Pendulum-v1", 4_000, -200),
    "cartpole": Task("CartPole-v1", 8_000, 475),
    "acrobot": Task("Acrobot-v1", 10_000, -100),
    "lander": Task("LunarLander-v3", 30_000, 200),
    "mountain-car": Task("MountainCarContinuous-v0", 30_000, 90),
    "catch": Task("Catch-v0", 15_000, 0.9),
    "bipedal": Task("BipedalWalker-v3", 50_000, 280),
    "hopper": Task("Hopper-v4", 50_000, 2787),
    "walker": Task("Walker2d-v4", 50_000, 4536),
    "cheetah": Task("HalfCheetah-v4", 50_000, 11_321),
    "ant": Task("Ant-v4", 50_000, 5734),
    "double-pendulum": Task("InvertedDoublePendulum-v4", 15_000, 9100),
    "lander-floats": Task("LunarLanderContinuous-v3", 20_000, 200),
    "breakout": Task("Breakout-v0", 1_000_000, 24, envs=16, steps_per_second=float("inf")),
    "hopper-16": Task("Hopper-v4", 100_000, 2787, envs=16, steps_per_second=2000),
    "lander-16": Task("LunarLander-v3", 100_000, 200, envs=16, steps_per_second=2000),
}
MARKS = 5
EPISODES = 10
# Breakout has no time limit of its own.
TIME_LIMIT = 5000
# A Monte Carlo return looks at least this many steps ahead, after which 0.99 discounts to 0.002.
LOOKAHEAD = 600


def time_limit(env_id):
    return gym.spec(env_id).max_episode_steps or TIME_LIMIT


def vector_env(env_id, count, extra_steps=0):
    limit = time_limit(env_id) + extra_steps
    return gym.vector.SyncVectorEnv([lambda: gym.make(env_id, max_episode_steps=limit)] * count)


def sample(policy, space, random):
    if policy.probs is None:
        return random.normal(policy.mean, policy.std).clip(space.low, space.high)
    return np.argmax(policy.probs / random.exponential(size=policy.probs.shape), axis=1)


def values_and_returns(checkpoint, env_id, gamma):
    """Returns the mean value and the mean discounted return, over the states of some sampled episodes."""
    env, random = vector_env(env_id, EPISODES, LOOKAHEAD), np.random.default_rng(0)
    observations, _ = env.reset(seed=20_000)
    playing, steps = np.ones(EPISODES, bool), []
    while playing.any():
        values = checkpoint.values(observations).v
        actions = sample(checkpoint.policy(observations), env.single_action_space, random)
        observations, rewards, terminated, truncated, _ = env.step(actions)
        steps.append((values, rewards * playing, playing))
        playing = playing & ~terminated & ~truncated
    values, returns, counted = map(np.array, zip(*steps, strict=True))
    for step in reversed(range(len(returns) - 1)):
        returns[step] += gamma * returns[step + 1]
    counted[time_limit(env_id) :] = False
    return [round(float(each[counted].mean()), 2) for each in (values, returns)]


def train(run, task, seed):
    """Steps the run at the task's pace, and returns a checkpoint for each mark."""
    checkpoints, start = [], time.monotonic()

    def after_step(played):
        if played.steps >= task.steps * (len(checkpoints) + 1) / MARKS:
            checkpoints.append(f"mark-{len(checkpoints)}")
            run.checkpoint(checkpoints[-1])
        time.sleep(max(start + played.steps / task.steps_per_second - time.monotonic(), 0))

    run.play(vector_env(task.env_id, task.envs), task.steps, seed=seed, progress=after_step)
    return checkpoints


def measure(name, seed, times, device, settings):
    task = TASKS[name]._replace(steps=times * TASKS[name].steps)
    judge = vector_env(task.env_id, EPISODES)
    spaces = judge.single_observation_space, judge.single_action_space
    with client_of_new_server(device) as client:
        run = client.create_run(uuid.uuid4().hex, *spaces, seed=seed, **settings)
        start = time.monotonic()
        checkpoints = train(run, task, seed)
        pace, ratio = task.steps / (time.monotonic() - start), run.info().metrics.get("replay_ratio")
        run.change(paused=True)
        played = [
            run.at(each).play(judge, episodes=EPISODES, evaluate=True, seed=10_000) for each in checkpoints
        ]
        values = values_and_returns(run.at(checkpoints[-1]), task.env_id, run.info().settings["gamma"])
    returns = [round(statistics.fmean(each.returns), 2) for each in played]
    result = {"task": name, "seed": seed, "returns": returns, "pace": round(pace), "replay_ratio": ratio}
    print(json.dumps(result | {"value_and_return": values}), flush=True)
    return returns[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13])
    parser.add_argument("--rule", help="a rule other than the default")
    parser.add_argument("--times", type=int, default=1, help="train for this many times the steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the machine")
    given = parser.parse_args()
    settings = {"rule": given.rule} if given.rule else {}
    print(machine())
    with ProcessPoolExecutor(given.jobs) as pool:
        finals = {
            name: [
                pool.submit(measure, name, seed, given.times, given.device, settings) for seed in given.seeds
            ]
            for name in given.tasks
        }
    for name, futures in finals.items():
        mean = statistics.fmean(each.result() for each in futures)
        task = TASKS[name]
        print(f"{name:16} {mean:,.2f} after {given.times * task.steps:,} steps, beside {task.target:,}")
