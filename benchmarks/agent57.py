"""Trains on tasks with sparse rewards or hidden state, until the greedy policy reaches a target return.

The greedy policy is evaluated at even intervals on 16 episodes. If it passes, 100 new episodes decide whether
the run stops. The best of several evaluations is biased upward, so the printed score is from 100 more.
"""

import argparse
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import gymnasium as gym

import envs  # noqa: F401
from common import client_of_new_server, machine, new_run

PRESET = {"preset": "agent57"}
# Fewer, longer samples than the default, as a convolution makes each row expensive.
BREAKOUT = {"rule": "retrace", "samples_per_insert": 4, "replay_sequences": 32, "sequence_length": 8}
BREAKOUT |= {"epsilon": 0.02, "epsilon_steps": 100_000, "target_period": 50, "hidden_layers": 0}


class Task(NamedTuple):
    env_id: str
    target: float
    most_steps: int
    settings: dict = PRESET
    seeds: int = 3
    envs: int = 16


def deep_sea(size, episodes, settings=PRESET, seeds=5):
    """Returns a deep sea task. Each seed maps the actions differently. Only the treasure pays above 0."""
    return Task(f"envs:DeepSea{size}Map{{seed}}-v0", 0.9, size * episodes, settings, seeds)


TASKS = {
    "sea-14": deep_sea(14, 5000),
    "sea-20": deep_sea(20, 10_000),
    "sea-20-retrace": deep_sea(20, 10_000, {"rule": "retrace"}),
    "sea-25": deep_sea(25, 10_000, seeds=2),
    "sea-30": deep_sea(30, 10_000, seeds=2),
    "memory": Task("envs:Memory30-v0", 0.95, 310_000),
    "memory-actor-critic": Task("envs:Memory30-v0", 0.95, 310_000, {"memory": "gru"}),
    "memory-without": Task("envs:Memory30-v0", 0.95, 310_000, {}),
    "blind-cartpole": Task("envs:BlindCartPole-v0", 400, 400_000),
    "blind-actor-critic": Task("envs:BlindCartPole-v0", 400, 1_000_000, {"memory": "gru"}),
    "mountain-car": Task("MountainCar-v0", -120, 400_000),
    "door-key": Task("envs:DoorKey-v0", 0.9, 2_000_000),
    "cartpole": Task("CartPole-v1", 475, 400_000),
    "breakout": Task("envs:Breakout-v0", 24, 5_000_000, BREAKOUT, seeds=2, envs=64),
}
TRIALS = 40


class Passed(Exception):
    pass


def measure(name, seed):
    task = TASKS[name]
    env_id, scores = task.env_id.format(seed=seed), []
    trial = gym.make_vec(env_id, 16)
    with client_of_new_server() as client:
        run = new_run(client, env_id, seed=seed, **task.settings)

        def greedy(episodes):
            return statistics.fmean(
                run.play(
                    trial, episodes=episodes, seed=10**6 + episodes + 1000 * len(scores), evaluate=True
                ).returns
            )

        def progress(played):
            if played.steps >= (len(scores) + 1) * task.most_steps / TRIALS:
                decisive = len(scores) + 1 == TRIALS or greedy(16) >= task.target
                scores.append(greedy(100) if decisive else None)
                print(
                    f"{name} {seed}: {played.steps:,} steps, {played.mean_return} in training",
                    file=sys.stderr,
                )
                if decisive and scores[-1] >= task.target:
                    raise Passed

        try:
            run.play(gym.make_vec(env_id, task.envs), task.most_steps, seed=seed, progress=progress)
            verdict = "misses"
        except Passed:
            verdict = "passes"
            scores.append(greedy(100))
        info = run.info()
    print(
        f"{name:20} seed {seed} {verdict} {task.target:g} with {scores[-1]:.4g} after {info.steps:,} steps "
        f"and {info.episodes:,} episodes; in training {info.mean_return:.3g}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of each task's own")
    options = parser.parse_args()
    print(machine(), flush=True)
    jobs = [(name, seed) for name in options.tasks for seed in options.seeds or range(TASKS[name].seeds)]
    with ProcessPoolExecutor(options.jobs) as pool:
        list(pool.map(measure, *zip(*jobs, strict=True)))
