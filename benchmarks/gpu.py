"""On a GPU: Bellwire beside eager PyTorch, and learning through a server. It takes about twelve minutes."""

import argparse
import itertools
import multiprocessing

import numpy as np
import torch
from bellwire_server.acting.history import History

import bellwire
import eager
from bellwire import Box, Discrete
from bellwire.agents import FIRST, MID
from bellwire_server import devices
from bellwire_server.acting.actor import Actor, Step
from bellwire_server.learning.learner import Learner
from bellwire_server.settings.spec import RunSpec
from common import copies, median_seconds, new_run, server

# The observations, the settings, the eager network, and the targets for acting and for an update.
MODELS = {
    "MLP": (Box(shape=(64,)), {"hidden_size": 256}, eager.mlp, 8, 10),
    "CNN": (Box(0, 255, (4, 84, 84), np.uint8), {"hidden_layers": 0}, eager.cnn, 4, 3),
}
RANDOM = np.random.default_rng(0)


def compare(name, ours, theirs, target, repeats):
    fast, slow = 1e6 * np.median(
        [[median_seconds(call, repeats=repeats) for call in (ours, theirs)] for _ in range(3)], 0
    )
    print(f"| {name}, µs | {fast:,.0f} | {slow:,.0f} | {slow / fast:.1f} | {target} |", flush=True)


def rows_of(space, *counts):
    return RANDOM.integers(256, size=(*counts, *space.shape), dtype=np.uint8).astype(space.dtype)


def acting(name, device, quick):
    space, settings, network, target, _ = MODELS[name]
    actor, peer = (
        Actor(RunSpec.create(space, Discrete(18), settings), device, History()),
        network().to(device),
    )
    for count in (1, 64) if quick else (1, 64, 1024):
        seen, noise = rows_of(space, count), RANDOM.random((count, 18), np.float32)
        compare(
            f"Acting, {name}, {count:,} rows",
            lambda seen=seen, noise=noise: actor._sample.fetch(seen.reshape(len(seen), -1), None, noise),
            lambda seen=seen: eager.act(peer, seen, device),
            target,
            2 if quick else 200,
        )


def updating(name, device, quick):
    (space, settings, network, _, target), (width, length) = MODELS[name], (2, 8) if quick else (64, 80)
    sample = {"rule": "retrace", "replay_sequences": width, "sequence_length": length, "learning": "manual"}
    spec = RunSpec.create(space, Discrete(18), settings | sample | {"experience_bytes": 2**31})
    actor, learner, ids = (
        Actor(spec, device, History()),
        Learner(spec, device),
        map(str, itertools.count()),
    )
    for number, seen in enumerate(rows_of(space, length + 1, 2 * width)):
        kinds, rewards = np.full(2 * width, MID if number else FIRST, np.uint8), RANDOM.random((2 * width, 1))
        actor.admit(
            Step(
                "",
                number + 1,
                False,
                False,
                np.arange(2 * width),
                kinds,
                seen.reshape(2 * width, -1),
                rewards,
                None,
            )
        )
    learner.start(None, 0)
    list(learner.receive(actor.take(), True, False))
    peer, count = eager.Retrace(network, rows_of(space, length + 1, width), device), 2 if quick else 50
    compare(
        f"{count} Retrace updates, {name}, {width} × {length} steps",
        lambda: list(learner.update(next(ids), spec.rule, None, count)),
        lambda: peer.update(count),
        target,
        2,
    )


class Enough(Exception):
    pass


def simulate(address, name, env_id, envs, seconds, barrier, results):
    """One simulator process."""
    env = pong(envs) if env_id == "pong" else copies(env_id, envs)

    def watch(played):
        if played.seconds > seconds:
            results.put(played.steps / played.seconds)
            raise Enough

    with bellwire.connect(address) as client:
        barrier.wait()
        try:
            client.run(name).play(env, 10**12, progress=watch)
        except Enough:
            env.close()


def pong(envs):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", envs)


def learning(address, run, env_id, simulators, envs, seconds, target):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(simulators), context.Queue()
    arguments = address, run.name, env_id, envs, seconds, barrier, results
    processes = [context.Process(target=simulate, args=arguments) for _ in range(simulators)]
    for process in processes:
        process.start()
    speed = sum(results.get(timeout=seconds + 120) for _ in processes)
    for process in processes:
        process.join()
    print(
        f"{env_id}, {simulators} simulators of {envs:,}: {speed:,.0f} steps/s (target {target:,});",
        end=" ",
    )
    print(f"a return of {run.info().mean_return} after {seconds} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes on any device, to see that it runs")
    quick = parser.parse_args().quick
    device = devices.choose("auto" if quick else "cuda")
    devices.enter(device)
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'No GPU'}, torch {torch.__version__}")
    print("| | Bellwire | Eager | Ratio | Target |\n|---|---|---|---|---|")
    for part, name in itertools.product((acting, updating), MODELS):
        part(name, device, quick)
    with server(device.type) as address, bellwire.connect(address) as client:
        sizes = (2, 64, 1) if quick else (8, 16_384, 30)
        learning(address, new_run(client, "CartPole-v1"), "CartPole-v1", *sizes, 10_000_000)
        env, sizes = pong(1), (1, 2, 2) if quick else (4, 64, 480)
        run = client.create_run(
            "pong",
            env.single_observation_space,
            env.single_action_space,
            learning_rate=3e-4,
            epochs=3,
            entropy_weight=0.01,
        )
        learning(address, run, "pong", *sizes, 14_000)
