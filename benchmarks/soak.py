"""Keeps 256 streams coming and going on loopback, and watches the server's memory, threads and files."""

import argparse
import time

import numpy as np
import psutil

import bellwire
from bellwire import Box, Discrete
from common import server

STREAMS = 256


class Player:
    """A simulator on its own connection. It abandons some episodes, and may disconnect without leaving."""

    def __init__(self, address, run, random):
        self.client, self.random = bellwire.connect(address), random
        self.agent, self.action = self.client.run(run).agent(realtime=random.random() < 0.2), None

    def play(self):
        """Takes one step, and returns whether the simulator is still connected."""
        observation, luck = self.random.random(4), self.random.random()
        if self.action is None or luck < 0.02:
            self.action = self.agent.reset(observation)
        else:
            self.action = self.agent.step(observation, luck, terminated=luck < 0.04)
        if luck > 0.995:
            self.agent.close()
        if luck > 0.99:
            self.client.close()
            self.agent.close()
        return luck <= 0.99


def main(minutes):
    random, arrivals = np.random.default_rng(0), 0
    with server("cpu", "--idle-timeout", "20") as address, bellwire.connect(address) as client:
        spaces, processes = (Box(shape=(4,)), Discrete(2)), psutil.Process().children(recursive=True)
        runs = [
            client.create_run("a", *spaces, rule="actor_critic"),
            client.create_run("b", *spaces, rule="policy_gradient"),
            client.create_run("c", *spaces, rule="retrace", replay_size=10_000, samples_per_insert=1),
        ]
        players, start = [], time.monotonic()
        print("minute  PSS MB  threads  files  streams so far       steps")
        for tick in range(1, 16):
            while time.monotonic() - start < tick * 60 * minutes / 15:
                players = [player for player in players if player.play()]
                while len(players) < STREAMS:
                    players.append(Player(address, runs[(arrivals := arrivals + 1) % 3].name, random))
            memory = sum(process.memory_full_info().pss for process in processes) / 1e6
            threads, files = (
                sum(getattr(p, count)() for p in processes) for count in ("num_threads", "num_fds")
            )
            steps = sum(run.info().steps for run in runs)
            print(
                f"{tick * minutes / 15:6.1f}{memory:8.0f}{threads:9}{files:7}{arrivals:16,}{steps:12,}",
                flush=True,
            )
        for player in players:
            player.client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    main(parser.parse_args().minutes)
