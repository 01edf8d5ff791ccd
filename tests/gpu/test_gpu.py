"""CUDA graphs against eager CUDA and against the CPU. On a GPU, the shared test server uses it too.

With no GPU, one that is pretended holds the code to CUDA's rules.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from bellwire_server.acting.history import History

from bellwire import Box, Dict, Discrete, MultiDiscrete, Tuple
from bellwire.agents import FIRST, MID, TERMINATED
from bellwire_server import devices
from bellwire_server.acting.actor import Actor, Step
from bellwire_server.acting.snapshot import Question
from bellwire_server.learning.learner import Learner
from bellwire_server.settings.spec import RunSpec
from pretend_gpu import pretending

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

# Few and small updates, as rounding grows once it has changed which action is the greedy one.
GENTLE = {
    "samples_per_insert": 3,
    "replay_sequences": 32,
    "sequence_length": 8,
    "target_period": 2,
    "learning_rate": 1e-4,
}
SCENE = Dict(
    {"eye": Box(0, 255, (9, 9, 3), "uint8"), "speed": Box(shape=(2,)), "gear": MultiDiscrete([3, 2])}
)


@pytest.fixture
def gpu():
    with contextlib.nullcontext() if torch.cuda.is_available() else pretending():
        yield


def without_graphs():
    def eagerly(self, arguments, columns, to_host):
        results = self._function(
            *(torch.from_numpy(a).cuda() if isinstance(a, np.ndarray) else a for a in arguments)
        )
        return {name: result.cpu() if to_host else result for name, result in results.items()}

    return mock.patch.object(devices.graphs.Graphed, "_replay", eagerly)


def finish(work):
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def observed(layout, rows, random):
    draws = ((part, random.normal(3, 2, (rows, part.space.size))) for part in layout.parts)
    return layout.pack(
        [
            (abs(draw) % (part.high.ravel() + 1) // 1 if part.indexed else abs(draw)).astype(part.dtype)
            for part, draw in draws
        ]
    )


def train(spec, device):
    """Steps a changing number of agents and learns from them. Returns all actions, and the last weights."""
    device, random = torch.device(device), np.random.default_rng(0)
    devices.enter(device)
    learner, actor = Learner(spec, device), Actor(spec, device, History())
    progress = learner.start(None, 0)
    actor.publish(progress.weights, 0)
    actions = []
    for sequence in range(1, 41):
        rows = 37 if sequence == 1 else int(random.integers(1, 38 - sequence // 2))
        kinds = np.full(rows, FIRST if sequence == 1 else MID, np.uint8)
        ids = np.arange(rows)
        if sequence % 2 == 0:
            ids[-1], kinds[-1] = 37 - sequence // 2, TERMINATED
        observations = observed(spec.observations, rows, random)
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
            random.random((rows, spec.settings.heads)),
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
    assert actor.queries.version >= 3
    question = Question(0, observations, masks, states=spec.blank_tape(rows).states)
    answers = actor.queries.policy(question) | actor.queries.values(question)
    return np.concatenate(actions), actor.model.flat.cpu().numpy(), answers["v"], answers["actions"]


each_kind_of_run = pytest.mark.parametrize(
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
        (SCENE, Tuple([MultiDiscrete([2, 3]), Box(-1, 2, (2,))]), {"learning_rate": 1e-4}),
        (Box(shape=(5,)), Discrete(3), {"memory": "gru", "minibatch_size": 30}),
        (SCENE, Discrete(3), {"preset": "agent57", **GENTLE}),
    ],
)


@each_kind_of_run
def test_rows_of_padding_change_nothing(monkeypatch, observation_space, action_space, settings):
    def padded(argument):
        if not isinstance(argument, np.ndarray):
            return argument
        return torch.from_numpy(
            np.pad(
                argument,
                [(0, devices.graphs._padded(len(argument)) - len(argument))] + [(0, 0)] * (argument.ndim - 1),
            )
        )

    def fetch(self, *arguments, rows=None):
        return {name: result.numpy()[:rows] for name, result in self(*arguments).items()}

    spec = RunSpec.create(observation_space, action_space, {"seed": 0, "horizon": 3} | settings)
    with ThreadPoolExecutor(1) as thread:
        plain = thread.submit(train, spec, "cpu").result()
        monkeypatch.setattr(
            devices.graphs.Graphed, "__call__", lambda self, *given: self._function(*map(padded, given))
        )
        monkeypatch.setattr(devices.graphs.Graphed, "fetch", fetch)
        for ours, theirs in zip(thread.submit(train, spec, "cpu").result(), plain, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@each_kind_of_run
def test_graphed_eager_and_cpu_training_agree(gpu, observation_space, action_space, settings):
    spec = RunSpec.create(observation_space, action_space, {"seed": 0, "horizon": 3} | settings)
    with ThreadPoolExecutor(1) as thread:
        graphed, cpu = (thread.submit(train, spec, device).result() for device in ("cuda", "cpu"))
        with without_graphs():
            eager = thread.submit(train, spec, "cuda").result()
    for other in (eager, cpu):
        for ours, theirs in zip(graphed, other, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.ones(2), lambda x: x.cpu()],
    ids=["item", "mask", "host tensor", "copy"],
)
def test_the_pretended_gpu_refuses_what_cuda_does(mistake):
    def call():
        devices.enter(cuda := torch.device("cuda"))
        devices.Graphs(cuda).wrap(lambda x: {"y": mistake(x)})(np.ones(2, np.float32))

    with pretending(), ThreadPoolExecutor(1) as thread, pytest.raises(AssertionError, match="device"):
        thread.submit(call).result()


@on_gpu
def test_threads_capture_and_replay_at_the_same_time():
    spec = RunSpec.create(Box(shape=(5,)), Discrete(3), {"seed": 0, "horizon": 3})
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(train, [spec] * 3, ["cuda"] * 3)
    for other in others:
        np.testing.assert_array_equal(first[1], other[1])


def test_a_replay_that_does_not_fit_the_gpu_gives_the_same_from_the_host(gpu, monkeypatch):
    spec = RunSpec.create(Box(shape=(5,)), Discrete(3), {"seed": 0, "horizon": 3, "rule": "retrace"} | GENTLE)
    with ThreadPoolExecutor(1) as thread:
        on_device = thread.submit(train, spec, "cuda").result()
        monkeypatch.setattr(devices, "has_room", lambda *_: False)
        np.testing.assert_array_equal(thread.submit(train, spec, "cuda").result()[1], on_device[1])


def test_answers_hold_under_changing_sizes_and_settings_while_runs_come_and_go(new_run):
    def traffic(seed):
        random, run = (
            np.random.default_rng(seed),
            new_run(memory="gru", horizon=4, batch_size=64, learning="lockstep"),
        )
        states, checked = np.zeros((40, 64), np.float32), 0
        with run.agents() as agents:
            for turn in range(24):
                seen = random.normal(size=(random.integers(1, 41) if turn else 40, 2))
                rows = slice(len(seen))
                policy = run.policy(seen, states=states[rows])
                actions = agents.step(seen, seen[:, 0], first=turn == 0)
                states[rows], checked = policy.states, agents.version
                chances = np.take_along_axis(policy.probs, actions[:, None], 1)[:, 0]
                np.testing.assert_allclose(np.exp(agents.log_probs), chances, atol=1e-3)
                if turn % 6 == 5:
                    run.change(learning_rate=random.uniform(0.005, 0.01))
                    new_run()
        return checked

    with ThreadPoolExecutor() as threads:
        assert min(threads.map(traffic, range(3))) >= 3


@on_gpu
def test_the_server_takes_the_gpu(new_run):
    assert new_run().info().device == "cuda"
