"""Measures how cost grows with agents, observations, streams, runs, the replay and history.

Each is measured at a small size, a usual size and ten times the usual size.
"""

import tempfile
import time
from pathlib import Path

from gymnasium.spaces import Box, Discrete

import bellwire
import streams
from bellwire_server.cli.serve import private_server
from bellwire_storage.records import Contents, Counts, Episode, Saved
from bellwire_storage.store import Store
from common import machine, median_seconds, new_run, server
from steps import blocking
from updates import trajectories


def show(name, sizes, measure):
    print(f"| {name} | " + " | ".join(f"{size:,}: {measure(size):,.0f}" for size in sizes) + " |", flush=True)


def through_a_server(address, client):
    def messages(runs, count):
        made = [new_run(client, "CartPole-v1") for _ in range(runs)]
        speed = streams.of_steps(address, made, count, max(30_000 // count, 20))
        for run in made:
            client.delete_run(run.name)
        return speed

    def update(rows):
        run = new_run(client, "CartPole-v1", rule="retrace", learning="manual")
        for _ in range(2):
            run.send(trajectories(rows // 2002, 1000))
        return 1e6 * median_seconds(run.update, steps=50, repeats=5) / 50

    show("A step, µs, by agents", (64, 1024, 10_240), lambda agents: blocking(client, agents))
    show(
        "A step of 64, µs, by floats in an observation",
        (4, 256, 2560),
        lambda size: blocking(client, 64, Box(-1, 1, (size,))),
    )
    show("Messages/s, learning, by streams", (25, 256, 2560), lambda count: messages(1, count))
    show("The same over 256 streams, by runs", (1, 10, 100), lambda runs: messages(runs, 256))
    show("A retrace update, µs, by rows in the replay", (20_000, 200_000, 2_000_000), update)


def start_up(runs):
    """Times start-up and a listing, in ms. Each run has 120 × `runs` episodes and as many metrics."""
    with tempfile.TemporaryDirectory() as name:
        folder, records = Path(name), 120 * runs
        with private_server(folder) as address, bellwire.connect(address) as client:
            for number in range(runs):
                client.create_run(str(number), Box(-1, 1, (4,)), Discrete(2), rule="actor_critic")
        (store := Store(folder)).open()
        history = [Episode(number + 1, 1, 1.0, 1.0, number + 1) for number in range(records)]
        for identity in store.identities():
            resumed, counts = store.resume(identity.id), Counts(records, records, 1, records)
            store.record(identity, counts, history, dict.fromkeys(map(str, range(records)), 0.0))
            checkpoint = Contents(resumed.checkpoint.tensors, resumed.checkpoint.metadata)
            store.save(identity.id, counts, 0, Saved(checkpoint, [], (0, 0)), requested=False)
        store.close()
        start = time.perf_counter()
        with private_server(folder) as address, bellwire.connect(address) as client:
            client.runs()
            client.run("0").episodes()
            return 1e3 * (time.perf_counter() - start)


if __name__ == "__main__":
    print(machine())
    with server() as address, bellwire.connect(address) as client:
        through_a_server(address, client)
    show("Start-up and a listing, ms, by runs", (1, 10, 100), start_up)
