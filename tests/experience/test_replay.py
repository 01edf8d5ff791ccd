"""Which sequences a replay draws, and with what weights."""

import numpy as np
import pytest
import safetensors.numpy
import torch

from bellwire import Box, Discrete, Transitions
from bellwire_server.devices import Graphs
from bellwire_server.experience.priorities import Priorities
from bellwire_server.experience.queue import Queue
from bellwire_server.experience.replay import Replay
from bellwire_server.experience.tape import CUT, PAUSE, STEP, Tape
from bellwire_server.settings.spec import RunSpec
from helpers import refused


def replay_of(rows, capacity, **settings):
    """It has been given one long sequence, whose observations count its rows."""
    spec = RunSpec.create(Box(shape=(1,)), Discrete(2), {"rule": "td", "memory": "gru"} | settings)
    tape = spec.row.blank(rows)
    tape.roles[:-1], tape.roles[-1:], tape.observations[:, 0] = STEP, CUT, np.arange(rows)

    graphs = Graphs(torch.device("cpu"))
    replay = Replay(spec.settings, capacity, 10**6, spec.row, graphs, np.random.default_rng(0))
    replay.add(tape)
    return replay


def test_places_come_up_in_proportion_to_their_priorities():
    priorities, values = Priorities(11), np.array([0, 1, 2, 0, 0, 0, 0, 0, 3, 0, 4])
    priorities.set(np.arange(11), 9)
    priorities.set(np.arange(11), values)
    places, found = priorities.draw(50_000, np.random.default_rng(0))
    assert np.bincount(places) / 50_000 == pytest.approx(values / 10, abs=0.006)
    assert (found == values[places]).all()


def test_the_steps_of_a_burn_in_come_before_the_sequence_and_have_no_weight():
    draw = replay_of(1000, 600, burn_in=3, sequence_length=2, replay_sequences=4).draw(False)
    assert (np.diff(draw.tape.observations.reshape(4, 6)) == 1).all()
    assert (draw.importance * (draw.tape.roles == STEP)).reshape(4, 6).tolist() == [[0, 0, 0, 1, 1, 0]] * 4


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_recent_share_of_a_sample_comes_from_the_newest_rows_of_a_ring_that_has_wrapped(share):
    replay = replay_of(5300, 2000, burn_in=0, sequence_length=1, replay_sequences=100, recent_share=share)
    starts = np.concatenate([replay.draw(False).tape.observations[::2, 0] for _ in range(200)])
    counts, _ = np.histogram(starts, [3300, 4300, 5000, 5150, 5300])
    evenly, recently = np.array([0.5, 0.35, 0.075, 0.075]), np.array([0, 0, 0.5, 0.5])
    assert counts / len(starts) == pytest.approx((1 - share) * evenly + share * recently, abs=0.01)


def test_a_sequences_priority_mixes_its_greatest_and_its_mean_error_and_its_weight_makes_up_for_it():
    exponents = {"priority_exponent": 0.9, "importance_exponent": 0.5}
    replay, counts = (
        replay_of(200, 200, burn_in=1, sequence_length=4, replay_sequences=16, **exponents),
        np.zeros(200),
    )
    for round_ in range(1500):
        draw = replay.draw(False)
        rows = draw.tape.observations[:, 0].astype(int)
        replay.prioritize(np.where(rows == 101, 41.0, 1.0))
        starts, weights = rows[1::6], draw.importance[1::6, 0]
        if round_ >= 500:
            np.add.at(counts, starts, 1)
            hot = np.isin(starts, (98, 100))
            # Windows overlap by half, so two have row 101. Their errors are 41, 1, 1 and 1.
            ratio = (0.9 * 41 + 0.1 * 11) ** 0.9
            assert weights[hot] == pytest.approx(ratio**-0.5, rel=0.01)
    assert counts[[98, 100]].mean() / counts[:90:2].mean() == pytest.approx(ratio, rel=0.06)


def test_a_replay_whose_transitions_have_all_been_overwritten_by_outliers_refuses_a_draw():
    replay = replay_of(10, 10)
    outliers = replay.since(0).blank(10)
    outliers.roles[:] = PAUSE
    replay.add(outliers)
    with refused("FAILED_PRECONDITION", "holds no transition"):
        replay.draw(everything=True)


def test_after_a_gap_only_the_rows_that_came_since_the_last_draw_are_waiting():
    first = replay_of(10, 100)
    segment = first.since(0)
    first.add(segment)
    first.discard()
    for _ in range(2):
        first.add(segment)
    tensors, metadata = first.save()
    second = replay_of(0, 100)
    # Of four segments with nine transitions each, one that was drawn from and one that waited are lost.
    lost = second.restore(tensors, metadata, [segment, segment], gaps=[(10, 30)])
    assert (lost, second.waiting, second.span, len(second.since(40).roles)) == (9, 9, (40, 60), 20)


@pytest.mark.parametrize(("importance_exponent", "least", "most"), [(1, 0.7, 1.3), (0, 1.8, 5)])
def test_importance_weights_undo_the_bias_of_priorities(new_run, importance_exponent, least, most):
    sample = {"sequence_length": 1, "replay_sequences": 256, "importance_exponent": importance_exponent}
    run = new_run(
        Discrete(2),
        rule="td",
        critic="v",
        learning="manual",
        priority_exponent=1,
        learning_rate=0.05,
        **sample,
    )
    # One in ten pays 10, so the mean is 1. Those have the greatest errors, and are drawn most.
    run.send(Transitions([0] * 1000, [0] * 1000, [10] * 100 + [0] * 900, [1] * 1000, [True] * 1000))
    run.update(steps=600)
    assert least < run.values([0]).v < most


def test_a_duelling_head_adds_a_fifth_of_advantages_less_their_mean_to_a_value(new_run):
    run = new_run(action_space=Discrete(3), rule="retrace", duelling=True)
    run.set_weights(safetensors.numpy.save({"critic.approximator.layers.2.bias": np.float32([10, 1, 2, 6])}))
    assert run.values([[0, 0]]).q.tolist() == [pytest.approx([9.6, 9.8, 10.6])]


@pytest.mark.parametrize("replay", [False, True])
def test_an_extra_column_stays_with_its_rows_through_either_buffer_and_a_checkpoint(replay):
    spec = RunSpec.create(Box(shape=(1,)), Discrete(2), {"rule": "td", "replay": replay})
    tape = spec.row.blank(3000).with_columns(elapsed=np.arange(3000.0)[:, None] / 2)
    tape.roles[:-1], tape.observations[:, 0] = STEP, np.arange(3000)

    def buffer():
        if replay:
            graphs, random = Graphs(torch.device("cpu")), np.random.default_rng(0)
            return Replay(spec.settings, 2800, 10**6, tape.rows(slice(1)), graphs, random)
        return Queue(spec.settings, 10**6, waits_for_full_batch=True)

    first, second = buffer(), buffer()
    first.add(tape)
    second.restore(*first.save(), [Tape(**first.since(0).columns)], gaps=[])
    drawn = second.draw(everything=True).tape
    assert drawn.transitions > 2000
    np.testing.assert_array_equal(drawn["elapsed"], drawn.observations / 2)
