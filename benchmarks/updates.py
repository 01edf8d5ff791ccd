"""Times updates under each rule, and the acknowledgement of uploads, through the SDK."""

import argparse
import uuid

import numpy as np

from bellwire import Box, Discrete, Trajectory, Transitions
from common import client_of_new_server, machine, median_seconds

RANDOM = np.random.default_rng(0)
RULES = "monte_carlo", "td", "policy_gradient", "actor_critic", "retrace"


def trajectories(count, length, width=4):
    def one():
        columns = RANDOM.random((length + 1, width), np.float32), RANDOM.integers(2, size=length)
        return Trajectory(
            *columns, RANDOM.random(length, np.float32), True, np.full(length, -0.7, np.float32)
        )

    return [one() for _ in range(count)]


def loose(count):
    before, after = RANDOM.random((2, count, 4), np.float32)
    return Transitions(before, RANDOM.integers(2, size=count), before[:, 0], after, before[:, 1] < 0.05)


def main(client):
    def new_run(width=4, **settings):
        return client.create_run(
            uuid.uuid4().hex, Box(shape=(width,)), Discrete(2), learning="manual", **settings
        )

    sizes = [trajectories(1, 16), trajectories(16, 64), trajectories(512, 128)]
    print(f"{'run.update(data), ms':28}{'16':>9}{'1,024':>9}{'65,536':>9} transitions")
    for rule in RULES:
        run = new_run(rule=rule)
        print(f"  {rule:26}" + "".join(f"{1e3 * median_seconds(run.update, data):9.1f}" for data in sizes))

    print("run.send(data), acknowledged once on disk")
    for name, data, count, width in (
        ("1 trajectory of 16", sizes[0], 16, 4),
        ("16 of 64", sizes[1], 1024, 4),
        ("512 of 128", sizes[2], 65_536, 4),
        ("100 of 5,000", trajectories(100, 5000), 500_000, 4),
        ("10,000 of 5", trajectories(10_000, 5), 50_000, 4),
        ("100,000 loose", loose(100_000), 100_000, 4),
        ("8 of 128, 7,056 floats each", trajectories(8, 128, 7056), 1024, 7056),
    ):
        run = new_run(width, rule="td")
        ms = 1e3 * median_seconds(run.send, data, repeats=7)
        print(f"  {name:28}{ms:7.1f} ms{1e3 * count / ms:12,.0f} transitions/s")
        client.delete_run(run.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    print(machine())
    with client_of_new_server(parser.parse_args().device) as client:
        main(client)
