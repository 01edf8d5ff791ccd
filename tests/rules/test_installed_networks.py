"""Networks that an operator has installed as entry points."""

import os
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bellwire
from bellwire import Box, Dict, Discrete, Transitions, Tuple
from helpers import assert_export_agrees, invalid, refused
from servers import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "network"
AWKWARD = """
import torch
from torch import nn

class Awkward(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.frozen, self.unused = nn.Linear(2, 8).requires_grad_(False), nn.Linear(1, 1)
        self.one = self.same = nn.Linear(8, 8)
        self.rest = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.rows, self.eye = nn.Embedding(3, 8), nn.Conv2d(3, 8, 7)
        self.register_buffer("order", torch.randperm(8))

    def forward(self, seen):
        x = self.frozen(seen["pair"][0]) + self.rows(seen["pair"][1]) + self.eye(seen["eye"]).flatten(1)
        return self.rest(self.same(self.one(x).relu()))[:, self.order]
"""


@pytest.fixture(scope="module")
def equipped(tmp_path_factory):
    """A server that finds packages as pip would have left them."""
    site = tmp_path_factory.mktemp("site")
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    ((group, names),) = points.items()
    lines = [f"{name} = {place}" for name, place in (names | {"awkward": "awkward:Awkward"}).items()]
    (site / "awkward.py").write_text(AWKWARD)
    (site / "nets-1.dist-info").mkdir()
    (site / "nets-1.dist-info" / "METADATA").write_text("Name: nets\nVersion: 1\n")
    (site / "nets-1.dist-info" / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{site}{os.pathsep}{EXAMPLE}", prepend=os.pathsep)
        server = Server(site / "data").start()
        with bellwire.connect(server.address) as client:
            yield server, client
        server.stop()


def test_the_example_network_learns_what_ignores_order(equipped):
    run = equipped[1].create_run(
        "set", Box(shape=(4, 1)), Discrete(2), rule="td", critic="v", model="set", seed=0
    )
    things = np.random.default_rng(0).random((256, 4, 1), np.float32)
    run.update(Transitions(things, [0] * 256, things.max((1, 2)), things, [True] * 256), steps=200)
    assert run.values(things[:, ::-1]).v == pytest.approx(things.max((1, 2)), abs=0.1)


@pytest.mark.long
def test_tied_frozen_and_random_layers_train_restart_and_export(equipped):
    server, client = equipped
    space = Dict(
        {"pair": Tuple([Box(shape=(2,)), Discrete(3, start=5)]), "eye": Box(0, 255, (7, 7, 3), "uint8")}
    )
    run = client.create_run("awkward", space, Discrete(2), rule="actor_critic", model="awkward")
    random = np.random.default_rng(0)
    pair = random.random((6, 2), np.float32), random.integers(5, 8, 6)
    seen = {"pair": pair, "eye": random.integers(256, size=(6, 7, 7, 3), dtype=np.uint8)}
    data = Transitions(seen, [0, 1] * 3, range(6), seen, [True] * 6, [-0.7] * 6)
    before = safetensors.numpy.load(run.weights())
    run.update(data, steps=20)
    after, values = safetensors.numpy.load(run.weights()), run.values(seen).v
    moved = {
        name.split(".")[2] for name in after if "network" in name and (after[name] != before[name]).any()
    }
    assert moved == {"one", "rest", "rows", "eye"}
    assert run.targets(data).values == pytest.approx(values, abs=1e-5)
    server.restart()
    assert assert_export_agrees(run, seen, np.ones((6, 2), bool))["v"] == pytest.approx(values, abs=1e-5)


def test_an_unknown_network_or_one_that_does_not_fit_the_space_makes_no_run(equipped):
    client = equipped[1]
    with invalid("one of auto, table, mlp, cnn, .*awkward"):
        client.create_run("no", Discrete(2), Discrete(2), model="os:system")
    with refused("FAILED_PRECONDITION", "installed network set .* IndexError"):
        client.create_run("no", Discrete(2), Discrete(2), model="set")
    assert "no" not in [run.name for run in client.runs()]
