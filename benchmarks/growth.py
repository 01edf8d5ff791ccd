"""Start-up and listing with ten times the usual runs, each with a long history."""

import tempfile
import time
from pathlib import Path

import bellwire
from bellwire import Box, Discrete
from bellwire_server.cli.serve import private_server
from bellwire_storage.records import Counts, Episode
from bellwire_storage.store import Store


def fill(folder, runs, episodes, measurements):
    with private_server(folder) as address, bellwire.connect(address) as client:
        for number in range(runs):
            client.create_run(str(number), Box(shape=(4,)), Discrete(2))
    store = Store(folder)
    store.open()
    for identity in store.identities():
        resumed = store.resume(identity.id)
        history = [Episode(number + 1, 1, 1.0, 1.0, number + 1) for number in range(episodes)]
        counts = Counts(episodes, episodes, 1, measurements)
        store.record(identity.id, counts, history, dict.fromkeys(map(str, range(measurements)), 0.0))
        store.save(identity.id, counts, 0, resumed.saved, requested=False)
    store.close()


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    for runs, episodes, measurements in ((10, 1200, 1200), (100, 12_000, 12_000)):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), runs, episodes, measurements)
            start = time.perf_counter()
            with private_server(Path(folder)) as address, bellwire.connect(address) as client:
                print(f"{runs} runs, each with {episodes:,} episodes and {measurements:,} metrics")
                print(f"  start-up {time.perf_counter() - start:.1f} s")
                run = client.run("0")
                for name, work in (
                    ("runs", client.runs),
                    ("episodes", run.episodes),
                    ("metrics", run.metrics),
                ):
                    print(f"  {name}() {1e3 * seconds(work):.0f} ms")
