"""Starts a server, trains CartPole on it from this process, and looks at what it learned and stored."""

import contextlib
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym

import bellwire

QUERIES = [
    "SELECT name, steps, episodes, updates, version FROM runs",
    "SELECT name, value FROM settings WHERE name IN ('rule', 'gamma', 'learning', 'seed')",
    "SELECT number, total_reward, steps FROM episodes ORDER BY number DESC LIMIT 3",
    "SELECT number, version, steps, requested FROM checkpoints",
]


def train(address):
    env = gym.make_vec("CartPole-v1", num_envs=64)
    with bellwire.connect(address) as client:
        # These steps are nearly free, so the fastest rule is one that spends many of them.
        spaces = env.single_observation_space, env.single_action_space
        run = client.create_run("pole", *spaces, rule="actor_critic")
        played = run.play(env, steps=2_000_000, target_return=475)
        print(f"Mean return {played.mean_return:.0f} after {played.steps:,} steps in {played.seconds:.1f} s")

        # An observation is the cart's position and speed, and the pole's angle and speed.
        values = run.values([[0, 0, 0, 0], [0, 0, -0.2, -2]])
        print(f"Version {values.version} values an upright pole at {values.v[0]:.1f}", end=" ")
        print(f"and a falling one at {values.v[1]:.1f}")
        run.checkpoint()
    return played.solved


def show(database):
    with contextlib.closing(sqlite3.connect(database)) as sql:
        for query in QUERIES:
            rows = sql.execute(query)
            print(f"\n{query}")
            for row in [[column[0] for column in rows.description], *rows]:
                print("".join(f"{value!s:>16}" for value in row))


with tempfile.TemporaryDirectory() as folder:
    serve = [
        sys.executable,
        "-m",
        "bellwire_server",
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--data-dir",
        folder,
    ]
    with subprocess.Popen(
        [*serve, "--attached"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        ready = server.stdout.readline()
        print(f"Server {server.pid} is {ready}", end="")
        solved = train(ready.split()[-1])
        show(Path(folder, "bellwire.db"))
sys.exit(0 if solved else "CartPole was not solved")
