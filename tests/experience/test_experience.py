"""The way from step messages to tapes, through an actor in this process."""

from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from bellwire import Box, Discrete
from bellwire.agents import FIRST, MID, TERMINATED, TRUNCATED
from bellwire_server.acting.actor import Actor
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Step
from bellwire_server.experience.tape import PAUSE, STEP, TERMINAL
from bellwire_server.settings.spec import RunSpec

CPU = torch.device("cpu")


def spec_with(**settings):
    return RunSpec.create(Box(shape=(1,)), Discrete(2), {"seed": 0} | settings)


def message(sequence, ids, kinds, numbers, simulator="game", **options):
    """Each row's observation is its number, and its reward is half of that."""
    column = np.array(numbers)[:, None]
    return Step(
        simulator=simulator,
        sequence=sequence,
        ids=np.array(ids),
        kinds=np.array(kinds, np.uint8),
        observations=column.astype(np.float32),
        rewards=column / 2,
        **options,
    )


def answer(actor, step):
    ticket = actor.admit(step)
    actor.act()
    return ticket.answer()


def random_rows(random, open_agents):
    """Agents sit out, go on, end, end and begin again, or begin again without ending."""
    rows = []
    for agent in random.permutation([-5, 0, 1, 7, 2**40])[: random.integers(1, 6)].tolist():
        kind = random.choice([FIRST, MID, MID, MID, TERMINATED, TRUNCATED]) if agent in open_agents else FIRST
        rows.append((agent, kind))
    return rows + [(agent, FIRST) for agent, kind in rows if kind > MID and random.random() < 0.5]


@given(st.integers(0, 2**32), st.booleans())
def test_tapes_hold_each_transition_once_and_episodes_are_summed(seed, whole):
    """The expected values come from a loop over single agents."""
    random, statistics = np.random.default_rng(seed), Statistics()
    actor = Actor(spec_with(rule="policy_gradient" if whole else "actor_critic"), CPU, statistics)
    open_agents, transitions, episodes, tapes = {}, [], [], []
    serial = 0
    for sequence in range(1, 31):
        rows = random_rows(random, open_agents)
        numbers = range(serial, serial + len(rows))
        serial = numbers.stop
        actions = answer(actor, message(sequence, *zip(*rows, strict=True), numbers)).actions[:, 0]
        for (agent, kind), number, action in zip(rows, numbers, actions, strict=True):
            last, total, length = open_agents.pop(agent, (None, 0, 0))
            total, length = (0, 0) if kind == FIRST else (total + number / 2, length + 1)
            if kind != FIRST:
                transitions.append((*last, number / 2, number, kind == TERMINATED))
            if kind <= MID:
                open_agents[agent] = (number, action), total, length
            else:
                episodes.append((total, length))
        if random.random() < 0.2 or sequence == 30:
            tapes.append(actor.take())

    held_back = whole * sum(length for *_, length in open_agents.values())
    assert actor.collector.transitions == held_back
    assert sum(len(each.kinds) for each in actor.collector._messages) == held_back + len(open_agents)
    actor.forget("game")
    tapes.append(actor.take())
    assert not whole or all(PAUSE not in tape.roles for tape in filter(None, tapes))
    taped = [
        (
            t.observations[i, 0],
            t.actions[i, 0],
            t.rewards[i, 0],
            t.observations[i + 1, 0],
            t.roles[i + 1, 0] == TERMINAL,
        )
        for t in filter(None, tapes)
        for i in np.flatnonzero(t.roles == STEP)
    ]
    assert sorted(taped) == sorted(transitions)
    finished = statistics.training.take()
    assert list(zip(finished.returns, finished.lengths, strict=True)) == episodes


def test_an_extra_column_of_a_step_reaches_the_tape_beside_its_observation():
    actor = Actor(spec_with(), CPU, Statistics())

    def send(sequence, kind, numbers, with_column=True):
        extra = {"elapsed": 10 * np.float32(numbers)[:, None]} if with_column else None
        answer(actor, message(sequence, [0, 1], [kind] * 2, numbers, extra_columns=extra))

    send(1, FIRST, [1, 5])
    send(2, MID, [2, 6])
    first = actor.take()
    send(3, MID, [3, 7], with_column=False)
    second = actor.take()
    assert first.observations[:, 0].tolist() == [1, 2, 5, 6]
    assert first["elapsed"][:, 0].tolist() == [10, 20, 50, 60]
    # A row that is carried over keeps its value, and a message without the column gives zeros.
    assert second["elapsed"][:, 0].tolist() == [20, 0, 60, 0]


def test_a_step_can_draw_its_actions_without_being_recorded():
    statistics = Statistics()
    actor = Actor(spec_with(), CPU, statistics)
    for sequence, kind in enumerate([FIRST, MID, TERMINATED], 1):
        reply = answer(actor, message(sequence, range(100), [kind] * 100, [0] * 100, record=False))
        # An actor's policy is uniform until it is given weights.
        assert set(reply.actions[:, 0]) == {0, 1}
        assert np.allclose(reply.log_probs, np.log(0.5))
    assert actor.take() is None
    assert (statistics.steps, statistics.training.count, statistics.evaluation.count) == (0, 0, 0)


def test_simulators_share_one_forward_pass_for_each_version_that_they_ask():
    actor = Actor(spec_with(), CPU, Statistics())
    checkpoint = Snapshot(spec_with(), CPU)
    checkpoint.version = 7
    tickets = [
        actor.admit(message(1, [0], [FIRST], [0], name, greedy=True, record=False, snapshot=snapshot))
        for name, snapshot in zip("abcd", [None, checkpoint] * 2, strict=True)
    ]
    with mock.patch.object(Snapshot, "policy", autospec=True, side_effect=Snapshot.policy) as policy:
        actor.act()
    assert [ticket.answer().version for ticket in tickets] == [0, 7, 0, 7]
    assert [len(call.args[1].observations) for call in policy.call_args_list] == [2, 2]


def test_an_agent_that_was_silent_gets_its_state_back_in_a_new_sequence_with_no_return():
    statistics = Statistics()
    actor = Actor(spec_with(memory="gru"), CPU, statistics)
    actor.model.initialize(np.random.default_rng(0))
    answer(actor, message(1, [0], [FIRST], [1], "unbroken"))
    answer(actor, message(2, [0], [MID], [2], "unbroken"))
    expected = actor.take().states[1]
    answer(actor, message(1, [3, 4], [FIRST, FIRST], [1, 9]))
    actor.expire_all()
    answer(actor, message(2, [3], [MID], [2]))
    answer(actor, message(3, [3], [TERMINATED], [3]))
    tape = actor.take()
    assert tape.observations[:, 0].tolist() == [2, 3]
    assert expected.any()
    np.testing.assert_allclose(tape.states[0], expected, atol=1e-6)
    assert (statistics.training.count, statistics.dropped) == (0, 1)


def test_a_flood_of_episodes_becomes_few_records_with_the_same_totals():
    statistics, returns = Statistics(), np.random.default_rng(0).normal(size=50_000)
    for group in np.split(returns, 50):
        statistics.count_steps(7, group, np.full(1000, 3), np.zeros(1000, bool))
    records = statistics.take_records()
    assert len(records) <= 1100
    assert np.cumsum([record.merged for record in records]).tolist() == [record.number for record in records]
    assert np.isclose(sum(record.merged * record.total_reward for record in records), returns.sum())
    assert [record.total_reward for record in records[-1000:]] == returns[-1000:].tolist()
