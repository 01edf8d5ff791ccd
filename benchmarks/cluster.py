"""Measures a two-node cluster's overhead over a single server, on one machine with the same PostgreSQL.

Run it as `python network.py python cluster.py`, with BELLWIRE_TEST_POSTGRES as .ci/run sets it.
"""

import contextlib
import functools
import tempfile
import time
from pathlib import Path

import numpy as np

import bellwire
import databases
import streams
from bellwire_server.cli.serve import private_server
from common import copies, machine, median_seconds, new_run, seconds, spread
from floors import step_times
from nodes import HEAD, Nodes
from updates import trajectories


def measure(address, seed):
    with bellwire.connect(address) as client:
        start = time.perf_counter()
        run = new_run(client, "CartPole-v1", seed=seed)
        yield "Creating a run, ms", 1e3 * (time.perf_counter() - start)
        yield (
            "CartPole-v1 to 475, 64 envs, ms",
            1e3 * run.play(copies("CartPole-v1", 64), 10**6, target_return=475, seed=seed).seconds,
        )
        with run.agent() as agent:
            yield "One agent's step while learning, µs", np.median(step_times(agent, 2100))
        yield "256 one-agent streams, messages/s", streams.of_steps(address, [run], 256, 50)
        yield (
            "1,024 envs while learning, steps/s",
            400_000 / seconds(run.play, copies("CartPole-v1", 1024), 400_000),
        )
        yield "GetValues of one row, µs", 1e6 * median_seconds(run.values, np.zeros((1, 4)), repeats=300)
        yield "GetRun, µs", 1e6 * median_seconds(run.info, repeats=50)
        run.change(paused=True)
        yield (
            "An upload of 512 × 128 steps, ms",
            1e3 * median_seconds(functools.partial(run.send, trajectories(512, 128)), repeats=7),
        )
        client.delete_run(run.name)


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        stack.callback((postgres := databases.Postgres()).remove)
        stack.callback((nodes := Nodes()).close)
        nodes.add()
        addresses = [
            stack.enter_context(
                private_server(
                    Path(stack.enter_context(tempfile.TemporaryDirectory())),
                    "--database",
                    postgres.new_database(),
                    *options,
                )
            )
            for options in ((), ("--ray", HEAD))
        ]
        rounds = [[dict(measure(address, seed)) for address in addresses] for seed in range(3)]
    print(f"{machine()}\n\n| | One server | Two nodes |\n|---|---|---|")
    for name in rounds[0][0]:
        print(
            f"| {name} | "
            + " | ".join(spread([each[side][name] for each in rounds], 0) for side in (0, 1))
            + " |"
        )
