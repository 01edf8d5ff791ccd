"""A run that is not learning says so, and says what to try."""

from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch

from bellwire import Box, Discrete, Error, Trajectory
from bellwire.agents import FIRST, MID, TERMINATED
from bellwire.v1.learning_service_pb2 import StepRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire_server.acting.actor import Actor
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Step
from bellwire_server.settings.spec import RunSpec
from helpers import command


def play(run, rounds=12, seen=lambda rows: rows, reward=lambda hit: 1.0 * hit, terminated=True, **more):
    """The action that names the sign of the first input is a hit."""
    random = np.random.default_rng(0)
    with run.agents() as agents:
        for turn in range(rounds):
            rows = random.normal(size=(512, 2))
            actions = agents.reset(seen(rows)) if terminated or not turn else 0
            agents.step(seen(rows), reward(actions == (rows[:, 0] > 0)), terminated, **more)


def health(server, run):
    shown = command("runs", "show", run.name, "--server", server.address).stdout
    return shown[shown.index("Health") : shown.index("\nReturn")].split(None, 1)[1].strip()


@pytest.fixture
def quick_run(new_run):
    return lambda *spaces, **settings: new_run(*spaces, **{"horizon": 1, "learning": "lockstep"} | settings)


def test_a_run_that_learns_is_in_good_health(server, quick_run):
    play(run := quick_run(), rounds=60)
    assert (run.info().problem, health(server, run)) == ("", "good")


@pytest.mark.parametrize(
    ("settings", "how", "words"),
    [
        ({}, {"reward": np.zeros_like}, "every reward has been 0 for 6,144 steps; check"),
        ({}, {"seen": np.ones_like}, "the observation has not changed for 6,144 steps; check"),
        ({}, {"taken_actions": np.zeros(512, int)}, "taught the policy nothing"),
        ({"rule": "monte_carlo"}, {"terminated": False}, "no update, as monte_carlo waits for episodes"),
    ],
)
def test_each_fault_is_named_alone_and_goes_when_its_cause_does(server, quick_run, settings, how, words):
    play(run := quick_run(**settings), **how)
    (fault,) = run.info().problem.splitlines()
    assert words in fault
    assert health(server, run) == fault
    play(run, rounds=2)
    assert run.info().problem == ""


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batch_size": 2000}, "no update yet, as a batch is not complete"),
        ({"learning": "manual"}, "no update yet, as learning is manual"),
        ({"learning_rate": 0}, "learning_rate is 0"),
    ],
)
def test_show_says_why_nothing_has_been_learned(server, quick_run, settings, words):
    play(run := quick_run(**settings), rounds=2)
    assert words in health(server, run)


@pytest.mark.parametrize(
    ("offset", "spread", "reported"),
    [(1.7e9, 10, True), (5e6, 0.1, True), (2e7, 0, False), (2e7, 1e3, False)],
)
def test_values_that_float32_cannot_tell_apart_are_reported_where_no_bounds_gave_them_away(
    quick_run, offset, spread, reported
):
    run = quick_run(Box(shape=(2,), dtype="float64"))
    play(run, seen=lambda rows: rows * np.array([1, spread]) + np.array([0, offset]))
    assert ("element 1 of the observation varies too little" in run.info().problem) == reported


def test_a_log_that_is_only_passed_to_updates_is_examined_too(quick_run):
    run = quick_run(rule="td")
    # Each episode is stuck on an observation of its own.
    run.update([Trajectory(np.full((1001, 2), n), np.zeros(1000, int), np.zeros(1000)) for n in range(5)])
    assert [fault.split(";")[0] for fault in run.info().problem.splitlines()] == [
        "every reward has been 0 for 5,000 steps",
        "the observation has not changed for 5,000 steps",
    ]


def test_episodes_that_a_teacher_took_over_do_not_make_an_untrained_version_the_peak(quick_run):
    run = quick_run()
    play(run, rounds=4, reward=np.ones_like, taken_actions=np.zeros(512, int))
    play(run, rounds=30)
    assert run.at("peak").policy([[-1, 0], [1, 0]]).probs.diagonal().min() > 0.9


def test_a_fall_from_the_peak_is_reported(quick_run):
    play(run := quick_run(), rounds=40)
    run.set_weights(quick_run().weights())
    run.change(learning_rate=0)
    play(run, rounds=4)
    assert "the return has fallen to 0." in run.info().problem
    assert 'restore the checkpoint "peak"' in run.info().problem


def test_a_policy_that_has_stopped_exploring_and_gets_nowhere_is_reported(quick_run):
    run = quick_run()
    run.set_weights(safetensors.numpy.save({"policy.approximator.layers.2.bias": np.float32([30, 0])}))
    play(run)
    assert "stopped exploring" in run.info().problem
    assert "raise entropy_weight" in run.info().problem


def test_a_reward_for_an_episode_that_the_server_has_forgotten_counts_as_dropped(channel, new_run):
    run = new_run()
    columns = {"kinds": [MID, TERMINATED, FIRST], "observations": [0] * 6, "rewards": [1, 1, 0]}
    tensors = {name: {"values": values} for name, values in columns.items()}
    for _ in range(2):
        LearningServiceStub(channel).Step(
            StepRequest(run=run.name, simulator_id="old", sequence=7, **tensors)
        )
    assert (run.info().steps, run.info().dropped) == (2, 2)


def test_a_failed_forward_pass_records_no_transition_that_did_not_happen():
    statistics = Statistics()
    actor = Actor(RunSpec.create(Box(shape=(1,)), Discrete(2), {}), torch.device("cpu"), statistics)
    actor.model.requires_grad_(False)

    def step(sequence, kind, position):
        rows = {"ids": np.arange(1), "kinds": np.uint8([kind]), "observations": np.float32([[position]])}
        ticket = actor.admit(Step(simulator="game", sequence=sequence, rewards=np.ones((1, 1)), **rows))
        actor.act()
        return ticket.answer()

    step(1, FIRST, 0)
    step(2, MID, 1)
    with (
        mock.patch.object(actor.model, "step", side_effect=MemoryError),
        pytest.raises(Error, match="failed"),
    ):
        step(3, MID, 2)
    step(3, MID, 3)
    step(4, TERMINATED, 4)
    tape = actor.take()
    # The walk went 0, 1, 2, 3, 4. What the server did not act on is cut out, and 1 does not lead to 3.
    assert (tape.observations[:, 0].tolist(), tape.transitions) == ([0, 1, 3, 4], 2)
    assert statistics.steps == 2 + statistics.dropped == 3
