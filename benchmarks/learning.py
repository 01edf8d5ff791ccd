"""How many steps `bellwire train` needs with default settings, seed by seed."""

import argparse
import json
import subprocess
import sys

from common import machine, server, spread

# name: env, envs, target return, most steps, seeds
TASKS = {
    "cartpole": ("CartPole-v1", 64, 475, 2_000_000, 10),
    "cartpole-1": ("CartPole-v1", 1, 475, 150_000, 5),
    "cartpole-1000": ("CartPole-v1", 1000, 475, 2_000_000, 5),
    "acrobot": ("Acrobot-v1", 64, -90, 2_000_000, 5),
    "pendulum": ("Pendulum-v1", 64, -200, 2_000_000, 5),
}


def bellwire(*arguments):
    command = [sys.executable, "-m", "bellwire_server", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def measure(address, name):
    env_id, envs, target, steps, seeds = TASKS[name]
    options = "--server", address, "--envs", envs, "--target-return", target, "--max-steps", steps
    results = [bellwire("train", env_id, *options, "--seed", seed) for seed in range(seeds)]
    solved, steps, seconds = ([result[key] for result in results] for key in ("solved", "steps", "seconds"))
    print(
        f"{name:16} {sum(solved)} of {seeds} reach {target}: {spread(steps, 0)} steps, {spread(seconds, 1)} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    tasks = parser.parse_args().tasks
    print(machine())
    with server() as address:
        for task in tasks:
            measure(address, task)
