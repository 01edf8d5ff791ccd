"""CUDA graphs against eager CUDA and against the CPU. On a GPU, the shared test server uses it too."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from bellwire import Box, Discrete
from bellwire.agents import FIRST, MID, TERMINATED
from bellwire_server.runtime import devices
from bellwire_server.runtime.actor import Actor, Step
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.history import History
from bellwire_server.runtime.learner import Learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

# Few and small updates, as rounding grows once it has changed which action is the greedy one.
GENTLE = {"samples_per_insert": 3, "target_period": 2, "learning_rate": 1e-4}


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def train(blueprint, device):
    """Steps a changing number of agents and learns from them. Returns all actions, and the last weights."""
    device, random = torch.device(device), np.random.default_rng(0)
    devices.enter(device)
    learner, actor = Learner(blueprint, device), Actor(blueprint, device, History())
    progress = learner.start(None, 0)
    actor.publish(progress.weights, 0)
    actions, space = [], blueprint.observations.space
    for sequence in range(1, 41):
        rows = 37 if sequence == 1 else int(random.integers(1, 38 - sequence // 2))
        kinds = np.full(rows, FIRST if sequence == 1 else MID, np.uint8)
        ids = np.arange(rows)
        if sequence % 2 == 0:
            ids[-1], kinds[-1] = 37 - sequence // 2, TERMINATED
        if isinstance(space, Box):
            observations = random.normal(3, 2, (rows, space.size)).astype(np.float32)
        else:
            observations = random.integers(space.n, size=(rows, 1))
        masks = None
        if actor.model.choices and sequence % 3:
            masks = np.arange(actor.model.choices) != random.integers(actor.model.choices, size=(rows, 1))
        step = Step(
            "simulator",
            sequence,
            False,
            False,
            ids,
            kinds,
            observations,
            random.random((rows, blueprint.model.heads)),
            masks,
        )
        ticket = actor.admit(step)
        actor.act()
        actions.append(ticket.reply.actions)
        if (
            actor.collector.due
            and (tape := actor.take())
            and (progress := finish(learner.receive(tape, True, True))).weights is not None
        ):
            actor.publish(progress.weights, progress.version)
    assert actor.version >= 3
    answers = actor.policy(observations, masks) | actor.values(observations, masks, None)
    return np.concatenate(actions), actor.model.flat.cpu().numpy(), answers["v"], answers["actions"]


@contextlib.contextmanager
def without_graphs(monkeypatch):
    def eager(self, arguments, to_host):
        results = self._function(
            *(torch.tensor(a).cuda() if isinstance(a, np.ndarray) else a for a in arguments)
        )
        return {name: result.cpu() if to_host else result for name, result in results.items()}

    with monkeypatch.context() as patch:
        patch.setattr(devices.Graphed, "_replay", eager)
        yield


@pytest.mark.parametrize(
    ("observation_space", "action_space", "settings"),
    [
        (Box(shape=(5,)), Discrete(3), {"epochs": 2, "minibatch_size": 30}),
        (Box(shape=(5,)), Box(-1, 2, (2,)), {"entropy_weight": 0.01}),
        (Discrete(7), Discrete(3), {}),
        (Box(shape=(5,)), Box(-1, 2, (2,)), {"critic": "q"}),
        (Box(shape=(5,)), Discrete(3), {"rule": "policy_gradient", "discount_gradient": True}),
        (Discrete(7), Discrete(3), {"rule": "monte_carlo", "model": "mlp", "first_visit": True}),
        (Box(shape=(5,)), Discrete(3), {"rule": "td", "n_steps": 3, "replay_size": 400, **GENTLE}),
        (
            Box(shape=(5,)),
            Discrete(3),
            {"rule": "retrace", "intrinsic_weight": 0.3, "value_transform": True, **GENTLE},
        ),
    ],
)
def test_graphed_eager_and_cpu_training_agree(monkeypatch, observation_space, action_space, settings):
    blueprint = Blueprint.resolve(observation_space, action_space, {"seed": 0, "horizon": 3} | settings)
    with ThreadPoolExecutor(1) as thread:
        graphed, cpu = (thread.submit(train, blueprint, device).result() for device in ("cuda", "cpu"))
        with without_graphs(monkeypatch):
            eager = thread.submit(train, blueprint, "cuda").result()
    for other in (eager, cpu):
        for ours, theirs in zip(graphed, other, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


def test_threads_capture_and_replay_at_the_same_time():
    blueprint = Blueprint.resolve(Box(shape=(5,)), Discrete(3), {"seed": 0, "horizon": 3})
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(train, [blueprint] * 3, ["cuda"] * 3)
    for other in others:
        np.testing.assert_array_equal(first[1], other[1])


def test_a_replay_that_does_not_fit_the_gpu_gives_the_same_from_the_host(monkeypatch):
    blueprint = Blueprint.resolve(Box(shape=(5,)), Discrete(3), {"seed": 0, "horizon": 3, "rule": "retrace"})
    with ThreadPoolExecutor(1) as thread:
        on_device = thread.submit(train, blueprint, "cuda").result()
        monkeypatch.setattr(devices, "has_room", lambda *_: False)
        np.testing.assert_array_equal(thread.submit(train, blueprint, "cuda").result()[1], on_device[1])


def test_the_server_takes_the_gpu(new_run):
    assert new_run().info().device == "cuda"
