"""On a GPU: CUDA graphs beside the same functions run eagerly, and CartPole through a server."""

import contextlib
import itertools
import statistics
import time
from unittest import mock

import numpy as np
import torch

from bellwire import Box, Discrete
from bellwire.agents import FIRST, MID
from bellwire_server.runtime import devices
from bellwire_server.runtime.actor import Actor, Step
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.history import History
from bellwire_server.runtime.learner import Learner
from common import client_of_new_server, copies, new_run, spread

GPU = torch.device("cuda")
SPACES = Box(shape=(64,)), Discrete(18)


def eagerly(self, arguments, to_host):
    results = self._function(
        *(torch.from_numpy(a).to(GPU) if isinstance(a, np.ndarray) else a for a in arguments)
    )
    return {name: result.cpu() if to_host else result for name, result in results.items()}


def without_graphs():
    return mock.patch.object(devices.Graphed, "_replay", eagerly)


def compare(name, call, repeats):
    medians = []
    for manner in (without_graphs(), contextlib.nullcontext()):
        with manner:
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times.append(1e6 * (time.perf_counter() - start))
        medians.append(statistics.median(times))
    eager, graphed = medians
    print(f"  {name:36} eager {eager:7,.0f} µs, graphed {graphed:6,.0f} µs: {eager / graphed:.1f}x")


def tape_of(blueprint, agents, steps):
    actor, random = Actor(blueprint, GPU, History()), np.random.default_rng(0)
    for sequence in range(1, steps + 2):
        kinds = np.full(agents, MID if sequence > 1 else FIRST, np.uint8)
        columns = (
            np.arange(agents),
            kinds,
            random.random((agents, 64), np.float32),
            random.random((agents, 1)),
        )
        actor.admit(Step("simulator", sequence, False, False, *columns, None))
    return actor.take()


def graphs_against_eager():
    print("An MLP of 64-256-256-18, with the copies to and from the host")
    devices.enter(GPU)
    blueprint = Blueprint.resolve(*SPACES, {"hidden_size": 256})
    actor, random = Actor(blueprint, GPU, History()), np.random.default_rng(0)
    for rows in (1, 64, 1024):
        inputs = random.random((rows, 64), np.float32), None, random.random((rows, 18), np.float32)
        compare(f"Acting, {rows:,} rows", lambda inputs=inputs: actor._sample.fetch(*inputs), 500)
    learner, tape = Learner(blueprint, GPU), tape_of(blueprint, 64, 80)
    learner.start(None, 0)
    compare("actor_critic update, 64 x 80 steps", lambda: list(learner.receive(tape, True, True)), 30)
    sample = {"replay_sequences": 64, "sequence_length": 80, "learning": "manual"}
    blueprint = Blueprint.resolve(*SPACES, {"rule": "retrace", "hidden_size": 256} | sample)
    replaying, names = Learner(blueprint, GPU), map(str, itertools.count())
    replaying.start(None, 0)
    list(replaying.receive(tape_of(blueprint, 256, 80), True, False))
    compare(
        "20 retrace updates, 64 x 80 steps",
        lambda: list(replaying.update(next(names), blueprint.rule, None, 20)),
        10,
    )


def cartpole():
    print("CartPole-v1 through a server, from one simulator process")
    with client_of_new_server("cuda") as client:

        def play(envs, seed, steps, target=None):
            run = new_run(client, "CartPole-v1", seed=seed)
            return run.play(copies("CartPole-v1", envs), steps, target_return=target, seed=seed)

        for envs in (64, 256):
            runs = [play(envs, seed, 2_000_000, 475) for seed in range(5)]
            solved, seconds = sum(run.solved for run in runs), [run.seconds for run in runs]
            print(f"  {envs} envs: {solved} of 5 solved, in {spread(seconds)} s")
        for envs in (4096, 16384):
            run = play(envs, 0, 2000 * envs)
            print(f"  {envs:,} envs: {run.steps / run.seconds:,.0f} steps/s, return {run.mean_return:.0f}")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    graphs_against_eager()
    cartpole()
