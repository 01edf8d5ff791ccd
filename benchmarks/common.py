"""What the benchmarks share: a server, fresh runs on it, and a way to print samples."""

import contextlib
import os
import platform
import statistics
import tempfile
import uuid
from pathlib import Path

import gymnasium as gym

import bellwire
from bellwire_server.cli.serve import private_server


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
    env = gym.make(env_id)
    return client.create_run(uuid.uuid4().hex, env.observation_space, env.action_space, **settings)


def copies(env_id, count):
    return gym.make_vec(env_id, count) if count > 1 else gym.make(env_id)


def spread(samples, digits=2):
    """The median, and the least and the greatest."""
    low, middle, high = (f"{x:,.{digits}f}" for x in (min(samples), statistics.median(samples), max(samples)))
    return f"{middle} ({low} to {high})"


def machine():
    return f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
