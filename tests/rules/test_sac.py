"""Soft actor-critic, on problems whose answers are known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import distributions

from bellwire import Box, Discrete, Transitions
from bellwire_server.rules.sac import FIRST_TEMPERATURE, SquashedNormal
from helpers import assert_export_agrees, invalid, scramble

SMALL = {"rule": "sac", "hidden_size": 32, "replay_sequences": 64, "learning_rate": 0.01}


def test_the_density_is_that_of_a_normal_through_tanh_and_is_finite_on_a_bound():
    mean, log_std, noise = torch.randn(3, 50, 2, generator=torch.Generator().manual_seed(0)) / 2
    policy = SquashedNormal(mean, log_std, torch.tensor([[-1.0], [5], [2], [3]]).expand(4, 2))
    squash = [distributions.TanhTransform(), distributions.AffineTransform(2, 3)]
    reference = distributions.TransformedDistribution(distributions.Normal(mean, log_std.exp()), squash)
    actions = policy.sample(noise)
    np.testing.assert_allclose(policy.log_prob(actions)[:, 0], reference.log_prob(actions).sum(1), atol=1e-3)
    assert policy.log_prob(torch.tensor([[-1.0, 5]])).isfinite().all()


def test_it_finds_the_best_action_holds_its_entropy_and_answers_with_plain_returns(new_run):
    # The state never changes, and the reward is 1 − (a − 1)². So Q(a) = r(a) + γ V, and V = E r / (1 − γ).
    fast = {"target_update_share": 0.1, "target_entropy": 0, "gamma": 0.5, "learning": "manual"}
    run = new_run(Box(shape=(1,)), Box(0, 4, (1,)), **SMALL, **fast)
    actions, states = np.linspace(0, 4, 400)[:, None], np.zeros((400, 1))
    run.send(Transitions(states, actions, 1 - (actions[:, 0] - 1) ** 2, states, np.zeros(400, bool)))
    run.update(steps=450)
    metrics = run.update(steps=50, learning_rate=0.002).metrics
    # An entropy of 0 for actions from −1 to 1 is one of ln 2 for actions from 0 to 4.
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=0.1)
    assert run.policy(states[:1]).actions.item() == pytest.approx(1, abs=0.15)
    with run.agents() as agents:
        drawn = agents.reset(np.zeros((4000, 1)))
    value = 2 * np.mean(1 - (drawn - 1) ** 2)
    # The soft value would be higher by γ α H / (1 − γ), or lower for the lesser of two critics.
    assert run.values(states[:2], actions=[[1], [2]]).q == pytest.approx([1 + value / 2, value / 2], abs=0.1)


def test_its_weights_are_enough_to_learn_on_from_and_a_rate_of_zero_changes_nothing(new_run):
    run, other = (new_run(Box(shape=(1,)), Box(-1, 1, (1,)), **SMALL, learning="manual") for _ in range(2))
    states = np.linspace(-1, 1, 50)[:, None]
    log = Transitions(states, states[::-1], 5 + states[:, 0], states, np.zeros(50, bool))
    run.update(log, steps=20)
    other.set_weights(weights := run.weights())
    expected, found = (each.update(log, steps=5, learning_rate=0).metrics for each in (run, other))
    assert run.weights() == weights
    # The policy's loss is about −Q by the soft critics, which would be 0 if they had started afresh.
    assert found["policy_loss"] == pytest.approx(expected["policy_loss"], rel=0.05)
    assert found["policy_loss"] < -0.5
    assert found["temperature"] == expected["temperature"] < FIRST_TEMPERATURE


def test_the_units_of_the_rewards_make_no_difference_to_the_policy(new_run):
    states, means = np.linspace(-1, 1, 50)[:, None], []
    for unit in (1, 1024, 1 / 1024):
        run = new_run(Box(shape=(1,)), Box(-1, 1, (1,)), **SMALL, learning="manual")
        run.update(
            Transitions(states, states[::-1], unit * states[:, 0], states, np.zeros(50, bool)), steps=20
        )
        means.append(run.policy(states).mean)
    assert abs(means[0]).max() > 0.1
    np.testing.assert_allclose(means[1:], [means[0]] * 2, atol=1e-3)


def test_it_refuses_choices_and_rules_with_other_networks(new_run):
    with invalid("sac needs actions that are all floats"):
        new_run(action_space=Discrete(2), rule="sac")
    with invalid("sac has other networks"):
        new_run(action_space=Box(-1, 1, (1,)), rule="sac").update(rule="actor_critic")


@pytest.mark.long
def test_its_export_agrees_with_the_server(new_run):
    run = new_run(Box(shape=(3,)), Box(-1, 2, (2,)), rule="sac")
    scramble(run)
    assert_export_agrees(run, np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32))


@pytest.mark.long
@pytest.mark.timeout(400)
def test_it_solves_pendulum_in_five_thousand_steps(new_run):
    env = gym.make("Pendulum-v1")
    run = new_run(env.observation_space, env.action_space, rule="sac", learning="lockstep")
    run.play(env, 5000, seed=0)
    assert run.play(gym.make_vec("Pendulum-v1", 20), episodes=20, evaluate=True, seed=0).mean_return > -200
