"""A family of policies in one model, and the bandit that picks among them."""

import math

import numpy as np
import pytest

from bellwire import Discrete, Trajectory
from bellwire_server.exploration.bandit import Bandit
from bellwire_server.settings.table import Settings
from helpers import invalid, set_table


def family(new_run, arms, **settings):
    return new_run(
        Discrete(3), rule="retrace", arms=arms, intrinsic_weight=0.3, learning="manual", **settings
    )


def test_betas_and_gammas_are_those_of_the_papers(new_run):
    arms = family(new_run, 32, gamma=0.9999, gamma_min=0.99).info().arms
    betas = [0, *(0.3 / (1 + math.exp(-10 * (2 * j - 30) / 30)) for j in range(1, 31)), 0.3]
    gammas = [1 - math.exp(((31 - j) * math.log(1e-4) + j * math.log(1e-2)) / 31) for j in range(32)]
    assert [arm.beta for arm in arms] == pytest.approx(betas, rel=1e-6)
    assert [arm.gamma for arm in arms] == pytest.approx(gammas, abs=1e-7)


@pytest.mark.parametrize("transform", [False, True])
def test_every_arm_learns_from_each_step_under_its_own_policy_and_discount(new_run, transform):
    run = family(
        new_run, 2, gamma=0.9, gamma_min=0.5, value_transform=transform, learning_rate=1, replay=False
    )
    # From state 0 any action leads to 1. There action 0 pays 2, and action 1 pays 10 of intrinsic reward.
    episodes = [
        Trajectory([0, 1, 2], [0, action], [0, pay], True, [-1, -1], intrinsic_rewards=[0, thrill])
        for action, pay, thrill in ((0, 2, 0), (1, 0, 10))
    ]
    run.update(episodes, steps=3)
    exploiting, exploring = (run.values([0], arm=arm) for arm in (0, 1))
    found = [
        (each.extrinsic_q[0, 0], each.intrinsic_q[0, 0], each.q[0, 0]) for each in (exploiting, exploring)
    ]
    np.testing.assert_allclose(found, [(0.9 * 2, 0, 0.9 * 2), (0, 0.5 * 10, 0.3 * 5)], atol=1e-4)
    assert run.targets(episodes, arm=1).targets == pytest.approx([1.5, 2, 1.5, 3], abs=1e-4)
    assert (run.policy([1]).actions, run.policy([1], arm=1).actions) == (0, 1)
    for arm in (0, 1):
        with run.agent(evaluate=True, arm=arm) as agent:
            assert agent.reset(1) == arm


def test_an_episode_keeps_one_arm_and_the_bandit_favours_the_one_that_earns_most(new_run):
    run = family(new_run, 2, epsilon=0, bandit_epsilon=0.2)
    # Arm 0 likes action 0, and arm 1 action 1. Columns: each action's extrinsic and then intrinsic values.
    set_table(run, [[1, 1, 0, 0, 0, 0, 0, 9]] * 3)
    with run.agents() as agents:
        for _ in range(3):
            first = agents.reset([0] * 1000)
            assert (
                agents.step([1] * 1000, 5.0 * first, intrinsic_rewards=100.0 * (1 - first)) == first
            ).all()
            agents.step([2] * 1000, np.zeros(1000), True)
    assert first.mean() == pytest.approx(0.9, abs=0.03)
    info = run.info()
    assert ([arm.mean_return for arm in info.arms], sum(arm.episodes for arm in info.arms)) == ([0, 5], 90)
    assert info.mean_return == pytest.approx(5 * first[-100:].mean())


def test_the_bandit_tries_what_its_window_lacks_and_forgets_what_has_left_it():
    bandit, random = (
        Bandit(3, Settings(bandit_window=6, bandit_epsilon=0)),
        np.random.default_rng(0),
    )
    bandit.record([0, 1], [100, 0])
    assert set(bandit.choose(9, random)) == {2}
    # Arm 0's 100 leaves. The bounds are then 0.4 + 1/2, 0 + 1 and −1 + 1.
    bandit.record([0, 0, 0, 0, 2], [0.4, 0.4, 0.4, 0.4, -1])
    assert set(bandit.choose(9, random)) == {1}


def test_each_episode_has_its_own_epsilon_and_queries_give_their_mean(new_run):
    run = new_run(Discrete(1), rule="td", learning="manual", epsilon=0.4, epsilon_spread=7)
    set_table(run, [[1, 0]])
    with run.agents() as agents:
        epsilons = []
        for first in (True, False):
            actions = agents.step([0] * 20_000, np.zeros(20_000), first=first)
            chances = np.exp(agents.log_probs.astype(float))
            epsilons.append(2 * np.where(actions, chances, 1 - chances))
    np.testing.assert_allclose(*epsilons, atol=1e-6)
    assert np.quantile(epsilons[0], [0, 0.5, 1]) == pytest.approx([0.4**8, 0.4**4.5, 0.4], rel=0.06)
    assert run.policy([0]).probs[0, 1] == pytest.approx(actions.mean(), abs=0.004)


def test_arms_that_cannot_be_are_refused(new_run):
    run = family(new_run, 2)
    with invalid("arm is 2, but those of run .* are 0 to 1"):
        run.values([0], arm=2)
    with invalid("only an evaluation names its arm"), run.agent(arm=1) as agent:
        agent.reset(0)
    for settings in ({"rule": "actor_critic"}, {"rule": "td", "backup": "sarsa"}):
        with invalid("several arms need retrace"):
            new_run(arms=2, **settings)


def test_what_is_given_goes_over_a_preset_and_what_it_leaves_idle_is_dropped(new_run):
    shown = new_run(Discrete(3), preset="agent57", model="table", memory="none", gamma=0.5).info().settings
    assert (shown["preset"], shown["rule"], shown["arms"], shown["gamma_min"]) == (
        "agent57",
        "retrace",
        8,
        0.5**10,
    )
    assert not {"duelling", "target_period", "burn_in"} & set(shown)
