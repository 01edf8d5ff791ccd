"""Measures the steps that `bellwire train` needs with default settings, and the greedy return afterwards."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from common import machine, server, spread

# name: env, rule, envs, target return, most steps, seeds
TASKS = {
    "cartpole": ("CartPole-v1", "actor_critic", 64, 475, 2_000_000, 10),
    "cartpole-1": ("CartPole-v1", "actor_critic", 1, 475, 150_000, 5),
    "cartpole-1000": ("CartPole-v1", "actor_critic", 1000, 475, 2_000_000, 3),
    "acrobot": ("Acrobot-v1", "actor_critic", 64, -90, 2_000_000, 5),
    "pendulum": ("Pendulum-v1", "actor_critic", 64, -200, 2_000_000, 5),
    "policy_gradient": ("CartPole-v1", "policy_gradient", 64, 475, 300_000, 3),
    "td": ("CartPole-v1", "td", 64, 475, 300_000, 3),
    "retrace": ("CartPole-v1", "retrace", 64, 475, 300_000, 3),
    "lander": ("LunarLander-v3", "retrace", 64, 200, 400_000, 3),
    "taxi": ("Taxi-v4", "actor_critic", 64, 7.9, 1_000_000, 3),
    "catch": ("envs:Catch-v0", "actor_critic", 64, 0.9, 300_000, 3),
    "big-catch": ("envs:BigCatch-v0", "actor_critic", 64, 0.9, 300_000, 1),
}


def bellwire(*arguments):
    command = [sys.executable, "-m", "bellwire_server", *map(str, arguments), "--json"]
    output = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def measure(address, name):
    env_id, rule, envs, target, steps, seeds = TASKS[name]
    options = "--rule", rule, "--envs", envs, "--target-return", target, "--max-steps", steps
    results = [
        bellwire("train", env_id, "--server", address, *options, "--seed", seed) for seed in range(seeds)
    ]
    greedy = [
        bellwire("eval", env_id, "--server", address, "--run", one["run"])["mean_return"] for one in results
    ]
    solved, steps = ([result[key] for result in results] for key in ("solved", "steps"))
    print(f"{name:16} {sum(solved)} of {seeds} reach {target} in {spread(steps, 0)} steps;", end=" ")
    print(f"greedy: {', '.join(f'{mean:.3g}' for mean in greedy)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    tasks = parser.parse_args().tasks
    print(machine())
    with server() as address:
        for task in tasks:
            measure(address, task)
