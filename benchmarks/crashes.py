"""Kills a server at random moments under steps, uploads and checkpoints, and checks its guarantees."""

import argparse
import contextlib
import itertools
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import bellwire
from bellwire import Box, Discrete, Trajectory


def start(folder, address):
    options = ["--attached", "--listen", address, "--data-dir", folder, "--checkpoint-interval", "0.3"]
    command = [sys.executable, "-m", "bellwire_server", "serve", "--log-level", "warning", *options]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return process, process.stdout.readline().split()[-1]


def kill(process):
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([child], 5)[1], (
                "a child lived on"
            )


def step(run, going):
    """Steps through the crashes, and checks that versions only rise and that each is one model."""
    random, values, version = np.random.default_rng(0), {}, 0
    with run.agents() as agents:
        agents.reset(random.random((32, 2)))
        while going.is_set():
            agents.step(random.random((32, 2)), random.random(32))
            answer = run.values([[0.5, 0.5]])
            assert version <= agents.version <= answer.version, "a version fell"
            assert values.setdefault(answer.version, answer.v[0]) == answer.v[0], "a version was used twice"
            version = answer.version
    return f"{len(values):,} versions seen"


def upload(averaged, replayed, going):
    """Uploads rewards whose mean is a state's value, so that a lost or doubled upload changes it."""
    random, rewards = np.random.default_rng(1), []
    while going.is_set() or len(rewards) < 8:
        rewards.append(random.normal(0, 100))
        state, name = (len(rewards) - 1) % 8, str(len(rewards))
        averaged.send([Trajectory([state, 8], [0], [0], episode=name, partial=True)])
        averaged.send([Trajectory([8, 8], [0], [rewards[-1]], True, episode=name)])
        replayed.send([Trajectory([state, 8], [0], [rewards[-1]], True)])
    averaged.checkpoint()
    assert (averaged.info().learned, replayed.info().steps) == (2 * len(rewards), len(rewards)), (
        "uploads were miscounted"
    )
    replayed.update()
    means = [np.mean(rewards[state::8]) for state in range(8)]
    for run in (averaged, replayed):
        np.testing.assert_allclose(
            run.values(range(8)).v, means, atol=1e-3, err_msg="uploads were lost or doubled"
        )
    return f"{3 * len(rewards):,} uploads"


def save(client, run, folder, going):
    saved, created = [], []
    for number in itertools.takewhile(lambda _: going.is_set(), itertools.count()):
        saved.append(run.checkpoint())
        assert run.info().steps >= saved[-1].steps, "a run went back past a checkpoint"
        if number % 20 == 0:
            # If the first attempt succeeded before the crash, the retry finds that the run exists.
            with contextlib.suppress(bellwire.Error):
                created.append(client.create_run(f"extra-{number}", Discrete(2), Discrete(2)).name)
        time.sleep(0.1)
    with contextlib.closing(sqlite3.connect(Path(folder, "bellwire.db"))) as sql:
        query = "SELECT run_id, number, version, steps FROM checkpoints WHERE requested"
        rows = [
            row
            for row in sql.execute(query)
            if Path(folder, "runs", row[0], f"checkpoint-{row[1]}.safetensors").exists()
        ]
    assert {(one.version, one.steps) for one in saved} <= {row[2:] for row in rows}, "a checkpoint was lost"
    assert set(created) <= {info.name for info in client.runs() if not info.problem}, "a run was lost"
    return f"{len(saved):,} checkpoints, {len(created)} runs"


def main(kills):
    random, going = np.random.default_rng(2), threading.Event()
    going.set()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3) as pool:
        process, address = start(folder, "127.0.0.1:0")
        try:
            with bellwire.connect(address, patience=120) as client:
                stepped = client.create_run(
                    "stepped", Box(shape=(2,)), Discrete(2), rule="actor_critic", horizon=4
                )
                table = {
                    "observation_space": Discrete(9),
                    "action_space": Discrete(1),
                    "critic": "v",
                    "gamma": 1,
                }
                averaged = client.create_run("averaged", **table, rule="monte_carlo", batch_size=1)
                one_sample = {"learning": "manual", "replay_sequences": 65536, "step_size_power": 1}
                replayed = client.create_run("replayed", **table, rule="td", **one_sample)
                work = [
                    pool.submit(step, stepped, going),
                    pool.submit(upload, averaged, replayed, going),
                    pool.submit(save, client, stepped, folder, going),
                ]
                for _ in range(kills):
                    client.runs()
                    time.sleep(random.uniform(0, 0.8))
                    kill(process)
                    process, _ = start(folder, address)
                going.clear()
                print(f"{kills} kills: {', '.join(job.result() for job in work)}; nothing lost or doubled")
        finally:
            going.clear()
            kill(process)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    main(parser.parse_args().kills)
