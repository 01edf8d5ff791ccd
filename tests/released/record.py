"""Has a release write the fixtures of test_released.py. Run it as `make record-release CHECKOUT=FOLDER`.

The folder is a checkout of the release, with the release installed in its `.venv`. This writes:

    VERSION/contract.binpb   the release's contract, for `buf breaking`
    VERSION/expected.json    what its server said of each run
    VERSION/files.tar.xz     stopped/   a data folder whose server was stopped
                             killed/    that folder after one more start, one more upload and a kill
                             weights/   a weights file for each run
                             exported   the file of the run called "retrace"
    VERSION/open.tar.xz      data/      a data folder whose server was stopped in mid-episode
                             next.json  the log-probabilities of its agents' next actions
"""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import bellwire
from bellwire import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Trajectory, Tuple
from helpers import scramble
from released import task
from servers import Server

FLOATS, TWO, FOUR, LEVERS = Box(shape=(3,)), Discrete(2), Discrete(4, start=-1), Box(-1, 1, (2,))
QUICK = {"learning": "lockstep", "horizon": task.EPISODE_STEPS, "batch_size": 128}
SMALL = QUICK | {"hidden_size": 16, "learning_rate": 0.02}
GREEDY = {"epsilon": 0.1, "epsilon_steps": 200}
REPLAY = {"replay_size": 300, "replay_sequences": 32, "sequence_length": 4, "samples_per_insert": 4}

# Each run's observation space, action space and settings.
RUNS = {
    "defaults": (FLOATS, TWO, {}),
    "monte_carlo-table": (Discrete(3, start=2), FOUR, QUICK | {"rule": "monte_carlo", "learning_rate": 0.05}),
    "td-table": (MultiDiscrete([2, 2]), TWO, QUICK | {"rule": "td"}),
    "policy_gradient": (FLOATS, FOUR, SMALL | {"rule": "policy_gradient"}),
    "no-critic": (FLOATS, MultiDiscrete([2, 3]), SMALL | {"rule": "policy_gradient", "critic": "none"}),
    "retrace": (FLOATS, FOUR, SMALL | GREEDY | REPLAY | {"rule": "retrace", "target_period": 3}),
    # In release 0.1.0 the convolutions leave out the last row and the last column of this image.
    "td-cnn": (
        Box(0, 255, (17, 19, 2), np.uint8),
        TWO,
        SMALL | GREEDY | REPLAY | {"rule": "td", "learning_rate": 1e-4, "target_period": 3},
    ),
    "board-cnn": (Box(shape=(4, 3, 2)), TWO, SMALL | {"model": "cnn", "learning_rate": 0.005}),
    "memory": (FLOATS, TWO, SMALL | {"memory": "gru", "memory_size": 8}),
    "agent57": (
        FLOATS,
        TWO,
        SMALL | GREEDY | REPLAY | {"preset": "agent57", "memory_size": 8, "arms": 3, "burn_in": 1},
    ),
    "floats": (FLOATS, LEVERS, SMALL),
    "q-over-floats": (FLOATS, LEVERS, SMALL | {"critic": "q"}),
    "nested": (
        Dict({"speed": FLOATS, "lamps": Tuple([FOUR, MultiBinary(2)])}),
        Dict({"gear": FOUR, "hands": Tuple([LEVERS, MultiBinary(2)])}),
        SMALL,
    ),
    "paused": (FLOATS, TWO, SMALL),
    "uploads": (FLOATS, TWO, SMALL | GREEDY | {"rule": "monte_carlo", "learning": "manual"}),
}


class Release(Server):
    def __init__(self, checkout, folder):
        super().__init__(folder, "--device", "cpu")
        self.python = checkout / ".venv/bin/python"

    def command(self):
        return [self.python, *super().command()[1:]]

    @contextlib.contextmanager
    def client(self, ending=signal.SIGTERM):
        try:
            with bellwire.connect(self.start().address) as client:
                yield client
        finally:
            self.stop(ending)


def given(name):
    return RUNS[name][2] | {"gamma": task.GAMMA, "seed": 0}


def train(run, episodes, random):
    """Low actions pay best. The noise in the rewards makes the answers differ between observations."""
    with run.agents() as agents:
        for _ in range(episodes):
            task.play(run, agents, lambda heights: 1 - heights + random.normal(0, 0.2, len(heights)), random)
            if run.name == "uploads":
                run.update()


def upload(**how):
    return [Trajectory(np.ones((4, 3)), [0, 1, 0], [1, 0, 1], **how)]


def fill(client, files, random):
    for name, (observations, actions, _) in RUNS.items():
        run = client.create_run(name, observations, actions, **given(name))
        episodes = {"defaults": 9, "td-cnn": 4}.get(name, 2)
        train(run, episodes, random)
        run.checkpoint("early")
        # Another version of this network would take more room than all other runs together.
        if name != "td-cnn":
            train(run, episodes, random)
        run.checkpoint("late")
    paused = client.run("paused")
    paused.change(paused=True)
    train(paused, 1, random)
    client.run("uploads").send(upload(terminated=True) + upload(episode="open", partial=True))
    client.run("retrace").export_run(files / "exported")


def counts(run):
    info = run.info()
    return {count: getattr(info, count) for count in (*task.COUNTS, "version")}


def describe(run, files):
    settings, weights = run.info().settings, run.weights()
    (files / "weights" / f"{run.name}.safetensors").write_bytes(weights)
    names = [name for checkpoint in run.checkpoints() for name in checkpoint.names]
    answers = task.answers(run, settings)
    if "v" in answers and np.ptp(answers["v"]) < 1e-3:
        sys.exit(f"the values of run {run.name} hardly depend on its observations, and would guard nothing")
    return {
        "given": given(run.name),
        "settings": settings,
        "shapes": {name: array.shape for name, array in sorted(safetensors.numpy.load(weights).items())},
        "answers": answers,
        "targets": task.targets(run),
        "checkpoints": {name: task.answers(run.at(name), settings) for name in names},
        "counts": {},
    }


def record(checkout, files, scratch):
    """Fills `files`, and returns what the release's server says when it opens copies of them."""
    random, expected = np.random.RandomState(1), {}
    (files / "weights").mkdir(parents=True)
    server = Release(checkout, scratch / "data")
    with server.client() as client:
        fill(client, files, random)
    shutil.copytree(server.folder, files / "stopped")
    with server.client(signal.SIGKILL) as client:
        client.run("uploads").send(upload(terminated=True))
    shutil.copytree(server.folder, files / "killed")
    for ending in ("stopped", "killed"):
        with Release(checkout, shutil.copytree(files / ending, scratch / ending)).client() as client:
            for run in map(client.run, RUNS):
                expected.setdefault(run.name, describe(run, files))["counts"][ending] = counts(run)
    return expected


def record_open_episodes(checkout, out):
    """A run with memory and arms, whose agents have come to different states when its server stops."""
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "files")
        server = Release(checkout, Path(scratch, "data"))
        with server.client() as client:
            small = {"hidden_size": 4, "memory_size": 4, "novelty": "none", "intrinsic_weight": 1}
            run = client.create_run("open", Box(shape=(2,)), Discrete(3), preset="agent57", seed=0, **small)
            scramble(run)
            for sequence in range(1, 4):
                task.step_open_episodes(server.address, sequence)
        shutil.copytree(server.folder, files / "data")
        with server.client():
            (files / "next.json").write_text(json.dumps(task.step_open_episodes(server.address, 4)))
        with tarfile.open(out / "open.tar.xz", "w:xz") as archive:
            archive.add(files, ".", filter=anonymous)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(checkout):
    programs = checkout / ".venv/bin"
    version = subprocess.check_output([programs / "bellwire", "--version"], text=True).split()[-1]
    out = Path(__file__).parent / version
    out.mkdir(exist_ok=True)
    build = [programs / "buf", "build", "--exclude-source-info", "-o", out.resolve() / "contract.binpb"]
    subprocess.run(build, cwd=checkout, check=True)
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "files")
        expected = record(checkout, files, Path(scratch))
        # This preset looks far enough back to store each tensor once, however many files have it.
        with tarfile.open(out / "files.tar.xz", "w:xz", preset=8) as archive:
            archive.add(files, ".", filter=anonymous)
    record_open_episodes(checkout, out)
    # Each array goes on one line.
    text = re.sub(r"\[[^\"{}]*\]", lambda array: "".join(array[0].split()), json.dumps(expected, indent=1))
    (out / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
