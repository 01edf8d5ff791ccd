"""An agent that did something other than it was told."""

import math

import numpy as np
import pytest
import safetensors.numpy

from bellwire import Box, Discrete, Trajectory
from helpers import invalid, set_table, state


def table(new_run, **settings):
    return new_run(Discrete(4), Discrete(2), model="table", gamma=0.5, learning="manual", **settings)


def taken_over(run, **report):
    """States 0, 1 and 2 pay 1, 10 and 100. In state 1 a player does action 1. Otherwise it is action 0."""
    with run.agent() as agent:
        agent.reset(0, mask=[1, 0])
        agent.step(1, 1)
        agent.step(2, 10, mask=[1, 0], taken_action=1, **report)
        agent.step(3, 100, terminated=True)
    return run.update()


@pytest.mark.parametrize("rule", ["td", "retrace"])
def test_q_is_credited_to_the_action_that_was_taken_and_no_trace_runs_through_it(new_run, rule):
    run = table(new_run, rule=rule, lambda_=1, epsilon=0, replay=False)
    set_table(run, [[0, 0], [6, 0], [0, 0], [0, 0]])
    taken_over(run)
    np.testing.assert_allclose(
        run.values(range(3)).q, [[1 + 0.5 * 6, 0], [6, 10 + 0.5 * 100], [100, 0]], atol=1e-4
    )


@pytest.mark.parametrize("vtrace", [True, False])
def test_a_policy_and_its_value_learn_nothing_from_a_choice_of_unknown_probability(new_run, vtrace):
    run = table(new_run, learning_rate=1, lambda_=1, vtrace=vtrace)
    set_table(run, [0, 6, 0, 0])
    taken_over(run)
    np.testing.assert_allclose(run.values(range(3)).v, [1 + 0.5 * 6, 6, 100], atol=1e-4)
    assert run.policy([1]).probs.tolist() == [[0.5, 0.5]]


def test_with_no_critic_the_return_runs_on_through_a_takeover(new_run):
    run = table(new_run, rule="policy_gradient", critic="none")
    with run.agent() as agent:
        agent.reset(0)
        agent.step(1, 0)
        agent.step(3, 8, terminated=True, taken_action=1)
    # Of the two rows only the first has a loss: its return times −log π.
    assert run.update().metrics["policy_loss"] == pytest.approx(0.5 * 8 * math.log(2) / 2)


def test_with_its_probability_a_takeover_teaches_what_an_upload_would(new_run):
    stepped, uploaded = table(new_run), table(new_run)
    taken_over(stepped, taken_log_prob=math.log(0.8))
    masks = [[1, 0], [1, 1], [1, 0], [1, 1]]
    uploaded.update(Trajectory(range(4), [0, 1, 0], [1, 10, 100], True, [0, math.log(0.8), 0], masks=masks))
    np.testing.assert_equal(*(safetensors.numpy.load(run.weights()) for run in (stepped, uploaded)))
    assert stepped.policy([1]).probs[0, 1] > 0.6


def test_only_overridden_rows_count_even_when_a_batch_ends_between_the_action_and_the_report(new_run):
    run = new_run(Discrete(4), Discrete(2), rule="td", learning="lockstep", gamma=0, epsilon=0)
    set_table(run, [[1, 0]] * 4)
    with run.agents() as agents:
        agents.reset([3, 3, 3])
        assert agents.step([0, 1, 2], [1, 1, 1]).tolist() == [0, 0, 0]
        report = {
            "taken_actions": [1, 1, 1, 1],
            "overridden": [True, False, True, True],
            "first": [0, 0, 0, 1],
        }
        agents.step([3] * 4, [7, 6, 5, 9], [1, 0, 0, 0], ids=[2, 1, 0, 2], **report)
    np.testing.assert_allclose(run.values(range(3)).q, [[1, 5], [6, 0], [1, 7]], atol=1e-4)


def test_a_bad_report_is_refused(new_run):
    run = new_run(action_space=Box(-1, 1, (1,)))
    with run.agent() as agent:
        agent.reset([0, 0])
        before = state(run)
        with invalid("taken action of agent 0 is 2.0; expected a number within its bounds"):
            agent.step([0, 0], 0, taken_action=[2])
        with invalid("need taken_actions"):
            agent.step([0, 0], 0, taken_log_prob=-1)
        assert state(run) == before
