"""Intrinsic rewards that the server works out."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bellwire import Box, Discrete, Trajectory, Transitions
from bellwire_server.exploration import episodic
from bellwire_server.operators.novelty import lifelong_novelty
from bellwire_server.settings.table import Settings
from helpers import invalid


def memory_of(size):
    settings = Settings(episodic_memory=size, episodic_constant=0.001)
    return episodic.EpisodicMemory(settings, np.zeros((0, 2), np.float32), 2**20, torch.from_numpy)


@given(st.integers(0, 2**32), st.sampled_from([3, 40]))
def test_episodic_novelty_is_never_give_ups_for_each_episode_however_it_is_cut_up(seed, size):
    """The reference is the paper's algorithm for one observation at a time, but for when d_m² moves."""
    random, memory, histories, every = np.random.default_rng(seed), memory_of(size), {}, []
    for _ in range(5):
        rows, nearest, ended = [], {}, []
        for episode in random.integers(-2, 2, 4).tolist():
            if episode in ended:
                continue
            seen = histories.setdefault(episode, [random.integers(4, size=2)])
            rows.append((episode, seen[-1], False))
            for left in range(random.integers(1, 9))[::-1]:
                point = random.integers(4, size=2)
                nearest[len(rows)] = sorted(((point - other) ** 2).sum() for other in seen[-size:])[:10]
                every += nearest[len(rows)]
                seen.append(point)
                rows.append((episode, point, not left))
            if random.random() < 0.3:
                ended.append(episode)
                del histories[episode]
        episodes, points, last = map(np.array, zip(*rows, strict=True))
        scores = memory.score(episodes, np.float32(points), last, np.array(ended), keep=True)
        for row, squares in nearest.items():
            kernels = [1e-4 / (max(square / np.mean(every) - 0.008, 0) + 1e-4) for square in squares]
            assert scores[row].item() == pytest.approx(1 / (math.sqrt(sum(kernels)) + 0.001), rel=1e-4)
        assert len(memory.save()["observations"]) == sum(
            min(len(seen) - 1, size) for seen in histories.values()
        )


def test_episodes_that_never_end_are_forgotten_oldest_first(monkeypatch):
    monkeypatch.setattr(episodic, "SPARE_ENTRIES", 2)
    memory = memory_of(1)
    for episode in range(50):
        memory.score(
            np.array([-episode] * 2), np.eye(2, dtype="f"), np.array([False, True]), np.array([]), keep=True
        )
    assert memory.save()["episodes"].tolist() == list(range(-49, -39))


def test_lifelong_novelty_multiplies_by_one_to_five():
    assert lifelong_novelty(torch.tensor([-3, 0, 1.5, 9])).tolist() == [1, 1, 2.5, 5]


def walk(*states, **more):
    steps = len(states) - 1
    return Trajectory(states, [0] * steps, [0] * steps, log_probs=[0] * steps, **more)


def rewards(run, data):
    return run.targets(data).intrinsic_targets


def curious(new_run, novelty):
    return new_run(Discrete(50), rule="td", gamma=0, novelty=novelty, learning="manual")


def test_a_state_that_comes_again_pays_by_its_count_but_only_within_the_episode(new_run):
    run = curious(new_run, "episodic")
    one, other = rewards(run, [walk(0, 1, 2, 1, 1, 1)] * 2).reshape(2, 5)
    assert one[:2].min() > 5
    assert one[2:] == pytest.approx(1 / (np.sqrt([1, 2, 3]) + 0.1), rel=0.01)
    assert (one == other).all()
    run.send(walk(0, 1, 2, episode="long", partial=True))
    later = rewards(run, [walk(2, 1, episode="long"), walk(2, 1, episode="another")])
    assert (later[0] < 2, later[1] > 5) == (True, True)


def test_an_observation_is_known_again_after_the_embedding_has_learned(new_run):
    run = curious(new_run, "episodic")
    run.send(walk(0, 1, 2, episode="long", partial=True))
    run.send([Trajectory([1, 3 + action], [action], [0], log_probs=[0]) for action in (0, 1)] * 4000)
    assert rewards(run, walk(2, 1, episode="long")) == pytest.approx(1 / 1.1, rel=0.02)


def test_what_a_run_has_seen_often_stops_being_new_and_both_kinds_multiply(new_run):
    lifelong, both = curious(new_run, "lifelong"), curious(new_run, "both")
    for run in (lifelong, both):
        for _ in range(40):
            run.send([walk(*range(10))] * 200)
    assert rewards(lifelong, [walk(0, 5), walk(0, 40)]) == pytest.approx([0, 4], abs=0.6)
    # A state that comes at once again has an episodic novelty of 1 / (1 + 0.1).
    assert rewards(both, [walk(5, 5), walk(40, 40)]) == pytest.approx([1 / 1.1, 5 / 1.1], abs=0.6)


def test_sent_rewards_add_to_novelty_and_returns_count_neither(new_run):
    run = curious(new_run, "episodic")
    assert rewards(run, walk(3, 3, intrinsic_rewards=[7])) == pytest.approx(7 + 1 / 1.1)
    with run.agent() as agent:
        agent.reset(3)
        agent.step(3, 2, terminated=True, intrinsic_reward=7)
    run.update()
    assert (run.info().mean_return, run.info().metrics["intrinsic_reward"]) == (2, pytest.approx(7 + 1 / 1.1))
    with invalid("cannot do with loose transitions"):
        run.send(Transitions([0], [0], [0], [0], [True]))


def test_novelty_serves_a_policy_over_numbers_too(new_run):
    run = new_run(action_space=Box(-1, 1, (2,)), novelty="both", learning="lockstep", horizon=16)
    with run.agents() as agents:
        places, losses = np.zeros((256, 2)), []
        actions = agents.reset(places)
        for step in range(160):
            actions = agents.step(places := 0.5 * places + actions, np.zeros(256))
            if step % 16 == 15:
                losses.append(run.info().metrics["inverse_loss"])
    values = run.values(places)
    assert (
        losses[-1] < losses[0] - 0.5,
        values.intrinsic_v.min() > 1,
        abs(values.extrinsic_v).max() < 1e-3,
    ) == (True,) * 3
