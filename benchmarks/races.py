"""Bellwire beside its peers. Each function yields rows of the table, and the two sides take turns."""

import itertools
import math
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

import bellwire
import network
import peers
from common import Row, client_of_new_server, copies, new_run, server

# A peer is stopped once it has taken this many times as long.
PATIENCE = 3
TARGETS = {"Acrobot-v1": -90, "Pendulum-v1": -200, "LunarLander-v3": 200}
RLLIB = Path(__file__).parent.parent / ".venv-rllib/bin/python"


def seconds_to_solve(client, env_id, target, envs, seed):
    run = new_run(client, env_id, seed=seed)
    played = run.play(copies(env_id, envs), 2_000_000, target_return=target, seed=seed)
    client.delete_run(run.name)
    return played.seconds if played.solved else math.inf


def cartpole(repeats):
    with client_of_new_server() as client:
        pairs = [
            (
                seconds_to_solve(client, "CartPole-v1", 475, 64, seed),
                peers.solve("CartPole-v1", 475, seed, 60),
            )
            for seed in range(max(repeats, 10))
        ]
    yield Row("CartPole-v1 to 475, 64 envs", "SB3 PPO, fastest", "s", pairs, 2)


def zoo(repeats):
    with client_of_new_server() as client:
        for env_id, target in TARGETS.items():
            pairs, stopped = [], 0
            for seed in range(repeats):
                ours = seconds_to_solve(client, env_id, target, 64, seed)
                pairs.append((ours, peers.solve(env_id, target, seed, limit := min(PATIENCE * ours, 600))))
                stopped += pairs[-1][1] == limit
            yield Row(f"{env_id} to {target}, 64 envs", "SB3 PPO, the zoo's", "s", pairs, 2, stopped)


def pace(repeats):
    """Both sides make the same gradient steps, of the same size and on the same network, for each step."""
    cases = []
    for envs, size, epochs, steps in ((64, 256, 2, 100_000), (1024, 2048, 2, 500_000), (64, 64, 10, 15_000)):
        ours = {"minibatch_size": size, "max_minibatches": 4096, "epochs": epochs}
        theirs = {"n_steps": 32, "batch_size": size, "n_epochs": epochs}
        cases.append(
            (f"actor_critic, {envs:,} envs, {epochs} epochs of {size:,}", "PPO", envs, steps, ours, theirs)
        )
    # DQN's default sizes, and then Bellwire's.
    for width, size, every, steps in ((64, 32, 4, 8000), (128, 512, 16, 12_000)):
        theirs = {"batch_size": size, "train_freq": 1, "gradient_steps": 64 // every, "learning_starts": 0}
        theirs["policy_kwargs"] = {"net_arch": [width] * 2}
        ours = {"hidden_size": width, "minibatch_size": size, "max_minibatches": 64 // every}
        ours |= {"replay_sequences": 16 * size // every, "samples_per_insert": size / every}
        for rule in ("td", "retrace"):
            cases.append(
                (f"{rule}, {width} wide, batches of {size}", "DQN", 64, steps, ours | {"rule": rule}, theirs)
            )
    with client_of_new_server() as client:
        for name, algorithm, envs, steps, ours, theirs in cases:
            pairs = []
            for seed in range(repeats):
                run = new_run(client, "CartPole-v1", seed=seed, **ours)
                played = run.play(copies("CartPole-v1", envs), steps, seed=seed)
                # What the learner has yet to get to does not count.
                speed = run.info().learned / played.seconds
                client.delete_run(run.name)
                pairs.append((speed, peers.pace(algorithm, envs, steps, seed=seed, **theirs)))
            yield Row(f"Learning by {name}", f"SB3 {algorithm}", "steps/s", pairs, 2)


def megabytes():
    """The PSS of all processes under this one."""
    return sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)) / 1e6


def rllib(repeats):
    ours, theirs, stopped = [], [], 0
    for seed in range(repeats):
        start = time.perf_counter()
        with client_of_new_server() as client:
            new_run(client, "CartPole-v1")
            ours.append(
                [
                    time.perf_counter() - start,
                    megabytes(),
                    seconds_to_solve(client, "CartPole-v1", 475, 1, seed),
                ]
            )
        limit = min(PATIENCE * ours[-1][2], 600)
        command = network.isolated(RLLIB, Path(__file__).with_name("rllib_peer.py"), seed, limit)
        quiet = os.environ | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "PYTHONWARNINGS": "ignore",
        }
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet
        ) as peer:
            if "ready\n" not in peer.stdout:
                sys.exit("RLlib did not start")
            theirs.append([time.perf_counter() - start, megabytes()])
            print(file=peer.stdin, flush=True)
            theirs[-1].append(
                next(float(line.split()[1]) for line in peer.stdout if line.startswith("seconds "))
            )
        stopped += theirs[-1][2] == limit
    starts, sizes, times = ([(a[n], b[n]) for a, b in zip(ours, theirs, strict=True)] for n in range(3))
    yield Row("CartPole-v1 to 475, one env", "RLlib, external env", "s", times, 2, stopped)
    yield Row("Start-up, with one run", "RLlib", "s", starts, 2)
    yield Row("Memory, with one idle run", "RLlib", "MB", sizes, 2)


def further_runs(repeats):
    with server() as address, bellwire.connect(address) as client:
        sizes = []
        for _ in range(repeats + 1):
            for _ in range(10):
                new_run(client, "CartPole-v1").play(copies("CartPole-v1", 64), 4000)
            sizes.append(megabytes())
    yield Row(
        "Memory for each further run",
        "The target",
        "MB",
        [((b - a) / 10, 20) for a, b in itertools.pairwise(sizes)],
        1,
    )
