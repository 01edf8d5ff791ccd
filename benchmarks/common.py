"""What the benchmarks share: a server, fresh runs on it, timing, and a way to print samples."""

import contextlib
import os
import platform
import statistics
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

import bellwire
from bellwire_server.cli.serve import private_server


class Row(NamedTuple):
    """A line of the table of speeds."""

    name: str
    peer: str
    unit: str
    pairs: list  # Bellwire's figure and the peer's, for each turn.
    target: float
    # The turns in which the peer was stopped early. Its figure for those is only a lower bound.
    stopped: tuple = ()

    @property
    def ratio(self):
        """The ratio of the medians. Above 1, Bellwire is ahead. A stopped peer makes it a lower bound."""
        ours, theirs = map(statistics.median, zip(*self.pairs, strict=True))
        return ours / theirs if self.unit.endswith("/s") else theirs / ours


def seconds(call, *arguments, **named):
    start = time.perf_counter()
    call(*arguments, **named)
    return time.perf_counter() - start


def median_seconds(call, *arguments, repeats=15, **named):
    """Returns the median time of a call, after one warm-up call."""
    return statistics.median([seconds(call, *arguments, **named) for _ in range(repeats + 1)][1:])


@contextlib.contextmanager
def server(device="cpu", *options):
    """Yields the address of a server in another process, with an empty data folder."""
    with (
        tempfile.TemporaryDirectory() as folder,
        private_server(Path(folder), "--device", device, *options) as address,
    ):
        yield address


@contextlib.contextmanager
def client_of_new_server(device="cpu"):
    with server(device) as address, bellwire.connect(address) as client:
        yield client


def new_run(client, env_id, **settings):
    """A run of actor_critic, the rule for cheap steps, unless the settings name a rule or a preset."""
    env = gym.make(env_id)
    settings = settings if "preset" in settings else {"rule": "actor_critic"} | settings
    return client.create_run(uuid.uuid4().hex, env.observation_space, env.action_space, **settings)


def copies(env_id, count):
    return gym.make_vec(env_id, count) if count > 1 else gym.make(env_id)


def spread(samples, digits=2):
    """Formats the median, with the least and the greatest in brackets."""
    low, middle, high = (f"{x:,.{digits}f}" for x in (min(samples), statistics.median(samples), max(samples)))
    return f"{middle} ({low} to {high})"


def machine():
    return f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
