"""Measures Bellwire on a GPU, in parts of under eight minutes. A row that fails does not stop the others.

Part 1 times acting and updates beside eager PyTorch. Parts 2 and 3 learn CartPole and Pong through a server.
"""

import argparse
import contextlib
import functools
import multiprocessing
import queue
import sys
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import bellwire
import eager
from bellwire import Box, Discrete
from bellwire.agents import FIRST, MID
from bellwire_server import devices
from common import copies, median_seconds, server
from in_process import LocalRun


class Model(NamedTuple):
    """A network in both forms. Each target is how many times as fast as eager PyTorch Bellwire should be."""

    name: str
    observation_space: Box
    settings: dict
    eager_network: Callable
    acting_target: int
    update_target: int


class Load(NamedTuple):
    """Simulator processes that each step `envs` copies of an environment."""

    env_id: str
    simulators: int
    envs: int
    seconds: int


MODELS = [
    Model("MLP", Box(shape=(64,)), {"hidden_size": 256}, eager.mlp, 8, 10),
    Model("CNN", Box(0, 255, (4, 84, 84), np.uint8), {"hidden_layers": 0}, eager.cnn, 4, 3),
]
PONG_SETTINGS = {"learning_rate": 3e-4, "epochs": 3, "entropy_weight": 0.01}
RANDOM = np.random.default_rng(0)


def compare(ours, theirs, target, repeats):
    """Times both calls by turns. Eager PyTorch has TF32 convolutions, as it does by default."""
    our_times = []
    their_times = []
    for _ in range(3):
        our_times.append(median_seconds(ours, repeats=repeats))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            their_times.append(median_seconds(theirs, repeats=repeats))
    fast = 1e6 * np.median(our_times)
    slow = 1e6 * np.median(their_times)
    return f"{fast:,.0f} µs | {slow:,.0f} µs | {slow / fast:.1f} | {target}"


def random_observations(space, *counts):
    return RANDOM.integers(256, size=(*counts, *space.shape), dtype=np.uint8).astype(space.dtype)


def time_acting(model, rows, repeats, device):
    observations = random_observations(model.observation_space, rows)
    peer = model.eager_network().to(device)
    settings = model.settings | {"rule": "actor_critic"}
    with contextlib.closing(LocalRun(model.observation_space, Discrete(18), settings, device)) as run:
        ours = run.sampler(observations.reshape(rows, -1), RANDOM)
        return compare(ours, lambda: eager.act(peer, observations, device), model.acting_target, repeats)


def time_updates(model, sequences, length, updates, device):
    space = model.observation_space
    settings = model.settings | {
        "rule": "retrace",
        "replay_sequences": sequences,
        "sequence_length": length,
        "learning": "manual",
        "experience_bytes": 2**31,
    }
    agents = 2 * sequences
    peer = eager.Retrace(model.eager_network, random_observations(space, length + 1, sequences), device)
    with contextlib.closing(LocalRun(space, Discrete(18), settings, device)) as run:
        for turn, observations in enumerate(random_observations(space, length + 1, agents)):
            kinds = np.full(agents, MID if turn else FIRST, np.uint8)
            run.step(np.arange(agents), kinds, observations.reshape(agents, -1), RANDOM.random((agents, 1)))
        run.store_steps()
        return compare(lambda: run.update(updates), lambda: peer.update(updates), model.update_target, 2)


def make_envs(env_id, count):
    if env_id != "Pong":
        return copies(env_id, count)
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", count)


class TimeIsUp(Exception):
    pass


def simulate(address, load, barrier, speeds):
    """Plays in one simulator process until the time is up, and reports its steps a second."""

    def watch(played):
        if played.seconds > load.seconds:
            speeds.put(played.steps / played.seconds)
            raise TimeIsUp

    with contextlib.closing(make_envs(load.env_id, load.envs)) as env, bellwire.connect(address) as client:
        barrier.wait()
        with contextlib.suppress(TimeIsUp):
            client.run("benchmark").play(env, 10**12, progress=watch)


def total_speed(address, load, run):
    """Runs the simulators, and returns the sum of their speeds. It prints the return every half minute."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(load.simulators)
    results = context.Queue()
    processes = [
        context.Process(target=simulate, args=(address, load, barrier, results), daemon=True)
        for _ in range(load.simulators)
    ]
    deadline = time.monotonic() + load.seconds + 60
    speeds = []
    for process in processes:
        process.start()
    try:
        while len(speeds) < len(processes):
            try:
                speeds.append(results.get(timeout=30))
            except queue.Empty:
                if time.monotonic() > deadline or any(process.exitcode for process in processes):
                    raise RuntimeError("a simulator failed, or did not finish in time") from None
                info = run.info()
                print(f"{info.steps:,} steps, mean return {info.mean_return}", file=sys.stderr, flush=True)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return sum(speeds)


def time_learning(load, settings, target, device):
    with contextlib.closing(make_envs(load.env_id, 2)) as env:
        spaces = env.single_observation_space, env.single_action_space
    with server(device.type) as address, bellwire.connect(address) as client:
        run = client.create_run("benchmark", *spaces, rule="actor_critic", **settings)
        speed = total_speed(address, load, run)
        return f"{speed:,.0f} steps/s, to a return of {run.info().mean_return} | | | {target:,} steps/s"


def rows_of(part, quick):
    """Yields each row's name, and a function that measures it on a device and returns its other cells."""
    if part == 1:
        sequences, length, updates = (2, 8, 2) if quick else (64, 80, 50)
        for model in MODELS:
            for rows in (1, 64) if quick else (1, 64, 1024):
                measure = functools.partial(time_acting, model, rows, 2 if quick else 200)
                yield f"Acting, {model.name}, {rows:,} rows", measure
            measure = functools.partial(time_updates, model, sequences, length, updates)
            yield f"{updates} Retrace updates, {model.name}, {sequences} × {length} steps", measure
        return
    if part == 2:
        load = Load("CartPole-v1", 2, 64, 1) if quick else Load("CartPole-v1", 8, 16_384, 30)
        measure = functools.partial(time_learning, load, {}, 10_000_000)
    else:
        load = Load("Pong", 1, 2, 2) if quick else Load("Pong", 4, 64, 360)
        measure = functools.partial(time_learning, load, PONG_SETTINGS, 14_000)
    yield f"{load.env_id} for {load.seconds} s, {load.simulators} simulators of {load.envs:,}", measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=int, choices=(1, 2, 3), help="run one part, and not all in order")
    parser.add_argument("--quick", action="store_true", help="tiny sizes on any device, to see that it runs")
    options = parser.parse_args()
    device = devices.choose("auto" if options.quick else "cuda")
    devices.enter(device)
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'No GPU'}, torch {torch.__version__}")
    print("| | Bellwire | Eager | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    failed = False
    for part in [options.part] if options.part else (1, 2, 3):
        for name, measure in rows_of(part, options.quick):
            try:
                cells = measure(device)
            except Exception as error:
                traceback.print_exc()
                cells = f"FAILED: {type(error).__name__} | | |"
                failed = True
            print(f"| {name} | {cells} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
