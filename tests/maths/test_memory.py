"""The recurrent core, against torch's own GRU with the run's weights."""

import signal

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import bellwire
from bellwire import Box, Dict, Discrete, Trajectory, Transitions
from bellwire_server.models.memory import Memory
from helpers import invalid, scramble

SEEN = np.random.default_rng(0).normal(size=(150, 2)).astype(np.float32)
FROZEN = {"memory": "gru", "memory_size": 8, "hidden_layers": 0, "learning": "manual", "gamma": 0.5}


def reference(run, history):
    """Each step's state afterwards, its value and its log-probabilities."""
    weights, gru = safetensors.torch.load(run.weights()), torch.nn.GRU(64, 8)
    gru.load_state_dict({name: weights[f"memory.cell.{name[:-3]}"] for name in gru.state_dict()})

    def layer(name, x):
        return x @ weights[f"{name}.layers.0.weight"] + weights[f"{name}.layers.0.bias"]

    seen = layer("memory.stem", torch.from_numpy(history)).clamp(-1, 1)
    states = gru(seen)[0].detach()
    value, logits = (
        layer(f"{part}.approximator", torch.cat([seen, states], 1)) for part in ("critic", "policy")
    )
    return states.numpy(), value[:, 0].numpy(), logits.log_softmax(1).numpy()


@pytest.fixture
def run(new_run):
    scramble(made := new_run(**FROZEN))
    return made


def test_queries_take_histories_or_returned_states(run):
    (states, values, log_probs), other = reference(run, SEEN[:9]), reference(run, SEEN[9:11])[1]
    assert run.values(SEEN[:11], lengths=[9, 2]).v == pytest.approx([values[-1], other[-1]], abs=1e-5)
    start = run.policy(SEEN[:5], lengths=[5])
    assert start.states[0] == pytest.approx(states[4], abs=1e-5)
    assert run.values(SEEN[5:6], states=start.states).v == pytest.approx(values[5], abs=1e-5)
    rest = run.policy(SEEN[5:9], states=start.states, lengths=[4])
    assert np.log(rest.probs[0]) == pytest.approx(log_probs[8], abs=1e-5)
    assert run.values(SEEN[:1]).v == pytest.approx(values[0], abs=1e-5)


def test_each_agent_keeps_its_own_state_until_its_episode_ends(run):
    random, histories = np.random.default_rng(1), {}
    with run.agents() as agents:
        for _ in range(40):
            ids = random.permutation(5)[: random.integers(1, 6)].tolist()
            first = [agent not in histories or random.random() < 0.1 for agent in ids]
            ending = (random.random(len(ids)) < 0.1) & ~np.array(first)
            seen = SEEN[random.integers(150, size=len(ids))]
            actions = agents.step(seen, np.zeros(len(ids)), ending, first=first, ids=ids)
            for row, agent in enumerate(ids):
                histories[agent] = [*([] if first[row] else histories[agent]), seen[row]]
                expected = reference(run, np.array(histories[agent]))[2][-1, actions[row]]
                assert agents.log_probs[row] == pytest.approx(expected, abs=1e-5)
                if ending[row]:
                    del histories[agent]


def test_stepped_and_uploaded_sequences_are_learned_from_with_the_states_that_they_had(run):
    states, values, _ = reference(run, SEEN)
    errors = 1 + 0.5 * values[1:] - values[:-1]
    with run.agent() as agent:
        agent.reset(SEEN[0])
        for seen in SEEN[1:40]:
            agent.step(seen, 1)
        assert run.update(learning_rate=0, critic_learning_rate=0).td_errors == pytest.approx(
            errors[:39], abs=1e-5
        )
        for seen in SEEN[40:]:
            agent.step(seen, 1)
    assert run.update(learning_rate=0, critic_learning_rate=0).td_errors == pytest.approx(
        errors[39:], abs=1e-5
    )

    def part(start, stop, state):
        steps = stop - start
        return Trajectory(SEEN[start : stop + 1], [0] * steps, [1] * steps, False, [-1] * steps, state=state)

    assert run.targets([part(0, 149, None)]).values == pytest.approx(values[:-1], abs=1e-5)
    parts = [part(0, 3, np.zeros(8)), part(3, 149, states[2])]
    assert run.targets(parts).values == pytest.approx(values[:-1], abs=1e-5)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8))
def test_sequences_that_share_lanes_get_the_states_that_each_would_alone(lengths):
    random, lengths, memory = np.random.default_rng(0), np.array(lengths), Memory(2, False, 4, 3)
    memory.initialize(random)
    features, first = (
        torch.from_numpy(SEEN[: lengths.sum()]),
        np.float32(random.uniform(-1, 1, (len(lengths), 3))),
    )
    expected = []
    for state, sequence in zip(torch.from_numpy(first), features.split(lengths.tolist()), strict=True):
        for seen in sequence:
            expected.append(state.detach())
            state = memory.step(seen[None], state[None])[1][0]
    np.testing.assert_allclose(memory.recall(features, lengths, first), np.array(expected), atol=1e-6)


@pytest.mark.long
def test_an_export_takes_a_history_or_a_state(new_run):
    run = new_run(Dict({"a": Box(shape=(2,)), "b": Discrete(3)}), preset="agent57")
    scramble(run)
    session, masks = onnxruntime.InferenceSession(run.export_onnx()), np.array([[True, True], [False, True]])
    seen, states = (
        {"a": SEEN[:14].reshape(2, 7, 2), "b": np.arange(14).reshape(2, 7) % 3},
        np.zeros((2, 64), "f"),
    )
    for steps in (slice(6), slice(6, 7)):
        inputs = {f"observations/{key}": array[:, steps] for key, array in seen.items()}
        q, states = session.run(["q", "next_states"], inputs | {"masks": masks, "states": states})
    served = run.values({"a": SEEN[:14], "b": np.arange(14) % 3}, masks=masks, lengths=[7, 7])
    np.testing.assert_allclose(q, served.q, 1e-5, 1e-5)
    np.testing.assert_allclose(states, served.states, 1e-5, 1e-5)


@pytest.mark.long
def test_a_silent_agent_keeps_its_state_over_two_stops_but_not_over_a_crash_after_one(own_server):
    with bellwire.connect(own_server.address) as client:
        scramble(run := client.create_run("a", Box(shape=(2,)), Discrete(2), rule="actor_critic", **FROZEN))
        remembered, afresh = reference(run, SEEN[:2])[2][1], reference(run, SEEN[1:2])[2][0]
        with run.agents() as agents:
            agents.reset(SEEN[[0, 0, 0]])
            for agent, how, expected in [
                (2, signal.SIGTERM, remembered),
                (0, signal.SIGTERM, remembered),
                (1, signal.SIGKILL, afresh),
            ]:
                own_server.restart(how)
                (action,) = agents.step(SEEN[1:2], [0], ids=[agent])
                assert agents.log_probs[0] == pytest.approx(expected[action], abs=1e-5)


def test_what_memory_cannot_use_is_refused(run, new_run):
    with invalid("cannot do with loose transitions"):
        run.send(Transitions(SEEN[:1], [0], [0], SEEN[:1], [True], [0]))
    with invalid("need their states"):
        run.send(Trajectory(SEEN[:2], [0], [0], False, [0], episode="e", partial=True))
    with invalid("observation has 3 rows, but 4 were expected"):
        run.values(SEEN[:3], lengths=[2, 2])
    with invalid(r"state of row 0 is 7.0 at \[0\]"):
        run.values(SEEN[:1], states=np.full((1, 8), 7))
    with invalid("has no memory"):
        new_run().policy(SEEN[:2], lengths=[2])
    with invalid("a table has no memory"):
        new_run(Discrete(2), model="table", memory="gru")
