"""The columnar path from messages to tapes, against a loop over single agents."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bellwire.agents import FIRST, MID, TERMINATED, TRUNCATED
from bellwire_server.acting.history import History
from bellwire_server.experience.collector import Collector, Rows
from bellwire_server.experience.roster import Roster
from bellwire_server.experience.tape import PAUSE, STEP, TERMINAL


def random_message(random, open_agents):
    """Agents sit out, go on, end, end and begin again, or begin again without ending."""
    rows = []
    for agent in random.permutation([-5, 0, 1, 7, 2**40])[: random.integers(1, 6)].tolist():
        kind = random.choice([FIRST, MID, MID, MID, TERMINATED, TRUNCATED]) if agent in open_agents else FIRST
        rows.append((agent, kind))
    return rows + [(agent, FIRST) for agent, kind in rows if kind > MID and random.random() < 0.5]


@given(st.integers(0, 2**32), st.booleans())
def test_tapes_hold_each_transition_once_and_episodes_are_summed(seed, whole):
    random, roster, collector = (
        np.random.default_rng(seed),
        Roster(False, 5),
        Collector(1, 1, 2**30, 2, whole),
    )
    open_agents, transitions, episodes, finished, tapes = {}, [], [], [], []
    serial = next_episode = 0
    for version in range(40):
        message = random_message(random, open_agents)
        ids, kinds = np.array(message).T
        # Each row's observation is its serial number. Its reward and its action follow from that.
        numbers = np.arange(serial, serial := serial + len(ids))
        for (agent, kind), number in zip(message, numbers.tolist(), strict=True):
            last, total, length = open_agents.pop(agent, (None, 0, 0))
            total, length = (0, 0) if kind == FIRST else (total + number / 2, length + 1)
            if kind != FIRST:
                transitions.append((last, -last, number / 2, number, kind == TERMINATED))
            if kind <= MID:
                open_agents[agent] = number, total, length
            else:
                episodes.append((total, length))

        kinds, column = kinds.astype(np.uint8), numbers[:, None]
        moves = roster.advance(ids, kinds, numbers / 2, next_episode, 0)
        next_episode += moves.begun
        rows = Rows(moves.episodes, kinds, column, column / 2, -column, column, None, version)
        collector.add(rows, moves, "simulator", len(roster.ids))
        finished += zip(moves.returns, moves.lengths, strict=True)
        if random.random() < 0.2 or version == 39:
            tapes.append(collector.take())

    assert sum(len(rows.kinds) for rows in collector._log) == sum(
        1 + whole * length for *_, length in open_agents.values()
    )
    assert collector.transitions == whole * sum(length for *_, length in open_agents.values())
    collector.abandon(roster.episodes)
    tapes.append(collector.take())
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
    assert finished == episodes


def test_a_flood_of_episodes_becomes_few_records_with_the_same_totals():
    history, returns = History(), np.random.default_rng(0).normal(size=50_000)
    for group in np.split(returns, 50):
        history.count(7, group, np.full(1000, 3))
    records = history.drain()
    assert len(records) <= 1100
    assert np.cumsum([record.merged for record in records]).tolist() == [record.number for record in records]
    assert np.isclose(sum(record.merged * record.total_reward for record in records), returns.sum())
    assert [record.total_reward for record in records[-1000:]] == returns[-1000:].tolist()
