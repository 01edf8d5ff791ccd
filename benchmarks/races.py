"""Compares Bellwire with its peers, by turns. Each function yields rows of the table of speeds."""

import itertools
import math
import os
import secrets
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

import bellwire
import network
import peers
from common import Row, client_of_new_server, copies, new_run, server

# A peer is stopped once it has taken this many times as long, and at least a minute.
PATIENCE = 3
TARGETS = {"Acrobot-v1": -90, "Pendulum-v1": -200, "LunarLander-v3": 200}
REPLAY_ENVS = 64
SEQUENCE_LENGTH = 4
# Steps before the clock starts. While a replay holds less than one sample, Bellwire's updates are smaller.
WARM_UP = 4096
RLLIB = Path(__file__).parent.parent / ".venv-rllib/bin/python"


def seconds_to_solve(client, env_id, target, envs, seed):
    run = new_run(client, env_id, seed=seed)
    played = run.play(copies(env_id, envs), 2_000_000, target_return=target, seed=seed)
    client.delete_run(run.name)
    return played.seconds if played.solved else math.inf


def race(client, env_id, target, seeds):
    pairs, stopped = [], []
    for seed in range(seeds):
        ours = seconds_to_solve(client, env_id, target, peers.ENVS, seed)
        limit = limit_after(ours)
        pairs.append((ours, peers.solve(env_id, target, seed, limit)))
        if pairs[-1][1] == limit:
            stopped.append(seed)
    return Row(f"{env_id} to {target}, {peers.ENVS} envs", "SB3 PPO, fastest", "s", pairs, 2, tuple(stopped))


def limit_after(seconds):
    return min(max(PATIENCE * seconds, 60), 600)


def cartpole(repeats):
    with client_of_new_server() as client:
        yield race(client, "CartPole-v1", 475, max(repeats, 10))


def harder_tasks(repeats):
    with client_of_new_server() as client:
        for env_id, target in TARGETS.items():
            yield race(client, env_id, target, repeats)


def pace(repeats):
    """Compares steps a second with PPO's, given the same network and the same gradient steps."""
    with client_of_new_server() as client:
        for envs, size, epochs, steps in (
            (64, 256, 2, 100_000),
            (1024, 2048, 2, 500_000),
            (64, 64, 10, 15_000),
        ):
            ours = {"minibatch_size": size, "max_minibatches": 4096, "epochs": epochs}
            theirs = {"n_steps": 32, "batch_size": size, "n_epochs": epochs}
            pairs = []
            for seed in range(repeats):
                run = new_run(client, "CartPole-v1", seed=seed, **ours)
                played = run.play(copies("CartPole-v1", envs), steps, seed=seed)
                # Steps that have not been learned from yet do not count.
                speed = run.info().learned / played.seconds
                client.delete_run(run.name)
                pairs.append((speed, peers.pace("PPO", envs, steps, seed=seed, **theirs)))
            name = f"Learning by actor_critic, {envs:,} envs, {epochs} epochs of {size:,}"
            yield Row(name, "SB3 PPO", "steps/s", pairs, 2)


def replay_pace(repeats):
    """For each step of all envs, both sides make `count` gradient steps on `size` transitions of a replay."""
    with client_of_new_server() as client:
        # DQN's default sizes, and then Bellwire's.
        for width, size, count, steps in ((64, 32, 16, 16_000), (128, 512, 4, 24_000)):
            theirs = {"batch_size": size, "train_freq": 1, "gradient_steps": count, "learning_starts": 0}
            theirs["policy_kwargs"] = {"net_arch": [width] * 2}
            for rule in ("td", "retrace"):
                # With this minibatch_size, every update has max_minibatches gradient steps.
                ours = {"rule": rule, "hidden_size": width, "minibatch_size": 1, "max_minibatches": count}
                ours |= sample_of(client, size * count, ours)
                pairs = [
                    (
                        updates_a_second(client, ours | {"seed": seed}, steps, size * count) * REPLAY_ENVS,
                        peers.pace("DQN", REPLAY_ENVS, steps, WARM_UP, seed=seed, **theirs),
                    )
                    for seed in range(repeats)
                ]
                yield Row(
                    f"Learning by {rule}, {width} wide, batches of {size}", "SB3 DQN", "steps/s", pairs, 2
                )


def sample_of(client, transitions, settings):
    """The settings for one sample of that many transitions for each step of all envs.

    About a tenth of a replay's rows are the last observations of episodes and of batches, which have no
    loss. So a sample needs more rows than transitions, and a trial run shows how many more.
    """

    def sized(rows):
        sequences = math.ceil(rows / SEQUENCE_LENGTH)
        return {
            "sequence_length": SEQUENCE_LENGTH,
            "replay_sequences": sequences,
            "samples_per_insert": sequences * SEQUENCE_LENGTH / REPLAY_ENVS,
        }

    trial = new_run(client, "CartPole-v1", seed=0, **settings | sized(transitions))
    trial.play(copies("CartPole-v1", REPLAY_ENVS), WARM_UP, seed=0)
    share = transitions_in_a_sample(trial) / transitions
    client.delete_run(trial.name)
    return sized(transitions / share)


def transitions_in_a_sample(run):
    return statistics.mean(len(run.update().td_errors) for _ in range(30))


def updates_a_second(client, settings, steps, transitions):
    """Counts updates by versions, one for each. `update` returns once the learner has caught up."""
    run, envs = new_run(client, "CartPole-v1", **settings), copies("CartPole-v1", REPLAY_ENVS)
    run.play(envs, WARM_UP, seed=settings["seed"])
    first = run.update().version
    start = time.perf_counter()
    run.play(envs, steps)
    updates = run.update().version - first
    seconds = time.perf_counter() - start
    if (sampled := transitions_in_a_sample(run)) < 0.99 * transitions:
        sys.exit(
            f"Bellwire learned from {sampled:.0f} transitions in an update, and its peer from {transitions}"
        )
    client.delete_run(run.name)
    return updates / seconds


def megabytes():
    """The PSS of all processes under this one."""
    return sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)) / 1e6


def rllib(repeats):
    ours, theirs, stopped = [], [], []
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
        limit = limit_after(ours[-1][2])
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
        if theirs[-1][2] == limit:
            stopped.append(seed)
    starts, sizes, times = ([(a[n], b[n]) for a, b in zip(ours, theirs, strict=True)] for n in range(3))
    yield Row("CartPole-v1 to 475, one env", "RLlib, external env", "s", times, 2, tuple(stopped))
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
