"""How many updates a run with a replay makes for each step."""

import time

import numpy as np
import pytest

from helpers import eventually

# An update samples 32 steps, in one gradient step.
SMALL = {"rule": "off_policy", "hidden_size": 8, "replay_sequences": 8, "min_replay_size": 0}


def step(run, messages, agents=1):
    states = np.zeros((agents, 2))
    with run.agents() as stepped:
        stepped.reset(states)
        for _ in range(messages):
            stepped.step(states, np.ones(agents))


def version_at_rest(run, least):
    eventually(lambda: run.info().version >= least)
    time.sleep(0.3)
    return run.info().version


def test_a_learner_with_time_to_spare_goes_up_to_the_ceiling_and_then_rests(new_run):
    # Batches grow while the learner is busy. With a least size of one, none is left incomplete at the end.
    run = new_run(**SMALL, samples_per_insert=1, max_samples_per_insert=16, horizon=1, batch_size=1)
    step(run, 64)
    assert version_at_rest(run, 32) == 64 * 16 / 32
    assert run.info().metrics["replay_ratio"] == pytest.approx(16 / 32, rel=0.05)


def test_fast_simulators_are_held_back_to_the_floor_and_not_to_the_ceiling(new_run):
    run = new_run(**SMALL, samples_per_insert=0.25, max_samples_per_insert=10_000)
    step(run, 160, agents=128)
    # The ceiling would be 6 million updates.
    assert run.info().version < 60_000
    eventually(lambda: run.info().version >= 160 * 128 * 0.25 / 32)


@pytest.mark.parametrize("learning", ["auto", "lockstep"])
def test_a_given_pace_is_pinned(new_run, learning):
    run = new_run(**SMALL, samples_per_insert=4, learning=learning)
    step(run, 64)
    assert version_at_rest(run, 8) == 64 * 4 / 32


def test_a_changed_pace_is_pinned(new_run):
    run = new_run(**SMALL)
    run.change(samples_per_insert=4)
    step(run, 64)
    assert version_at_rest(run, 8) == 64 * 4 / 32


def test_a_paused_run_makes_no_spare_updates(new_run):
    run = new_run(**SMALL, max_samples_per_insert=10_000)
    step(run, 64)
    eventually(lambda: run.info().version)
    run.change(paused=True)
    version = version_at_rest(run, 1)
    assert version_at_rest(run, 1) == version
    run.change(paused=False)
    eventually(lambda: run.info().version > version)


def test_learning_waits_for_the_least_replay(new_run):
    run = new_run(**SMALL | {"min_replay_size": 100}, learning="lockstep")
    step(run, 80)
    assert run.info().version == 0
    step(run, 32)
    assert run.info().version > 0


@pytest.mark.parametrize("how", ["restore", "set_weights"])
def test_spare_updates_do_not_overwrite_weights_that_are_put_in(new_run, how):
    run = new_run(**SMALL, max_samples_per_insert=10_000)
    weights = run.weights()
    run.checkpoint("first")
    step(run, 16)
    eventually(lambda: run.info().version > 1)
    version = run.restore("first") if how == "restore" else run.set_weights(weights)
    assert (version_at_rest(run, version), run.weights()) == (version, weights)
