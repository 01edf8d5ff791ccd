"""Tables reach the textbook's answers with default settings."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch

from bellwire import Discrete, MultiDiscrete, Trajectory
from mdps import ACTIONS, STATES, episodes, optimal_q, random_mdp


@pytest.mark.parametrize("rule", ["td", "monte_carlo"])
@pytest.mark.long
def test_the_random_walk_is_valued_within_three_hundredths(new_run, rule):
    run = new_run(Discrete(7), rule=rule, critic="v", gamma=1, learning="lockstep")
    with run.agents() as agents:
        places, fresh = np.full(32, 3), np.zeros(32, bool)
        actions = agents.reset(places)
        for _ in range(1000):
            places = np.where(fresh, 3, places + 2 * actions - 1)
            over = places % 6 == 0
            actions, fresh = agents.step(places, places == 6, over, first=fresh), over
    assert run.values([1, 2, 3, 4, 5]).v == pytest.approx(np.arange(1, 6) / 6, abs=0.03)


@pytest.mark.long
def test_q_learning_finds_the_path_along_the_cliff(new_run):
    env = gym.make_vec("CliffWalking-v1", 16, max_episode_steps=200)
    run = new_run(
        env.single_observation_space, env.single_action_space, rule="td", gamma=1, learning="lockstep"
    )
    run.play(env, 30_000, seed=0)
    assert run.info().settings["model"] == "table"
    assert run.play(env, episodes=1, evaluate=True).returns == [-13]


def blackjack_value(policy):
    """The exact mean return of a policy over (sum, dealer's card, usable ace), with an endless deck."""
    cards = [(card, (4 if card == 10 else 1) / 13) for card in range(1, 11)]

    def best(hard, ace):
        return hard + 10 if ace and hard <= 11 else hard

    @functools.cache
    def stand(total, hard, ace):
        if best(hard, ace) >= 17:
            return 1 if hard > 21 else np.sign(total - best(hard, ace))
        return sum(chance * stand(total, hard + card, ace or card == 1) for card, chance in cards)

    @functools.cache
    def play(hard, ace, dealer):
        if hard > 21:
            return -1
        if not policy[best(hard, ace), dealer, int(best(hard, ace) != hard)]:
            return stand(best(hard, ace), dealer, dealer == 1)
        return sum(chance * play(hard + card, ace or card == 1, dealer) for card, chance in cards)

    deals = itertools.product(cards, repeat=3)
    return sum(p * q * r * play(a + b, 1 in (a, b), dealer) for (a, p), (b, q), (dealer, r) in deals)


@pytest.mark.long
def test_monte_carlo_control_plays_blackjack_nearly_perfectly(new_run):
    env = gym.make_vec("Blackjack-v1", 256)
    run = new_run(
        env.single_observation_space, env.single_action_space, rule="monte_carlo", learning="lockstep"
    )
    run.play(env, 200_000, seed=0)
    policy = run.policy(list(np.ndindex(32, 11, 2))).actions.reshape(32, 11, 2)
    # The env also lets a natural win a tie, which adds a little to this.
    assert blackjack_value(policy) > -0.06


def test_retrace_recovers_q_star_from_uniformly_random_uploads(new_run):
    random = np.random.default_rng(0)
    mdp, uniform = random_mdp(random), torch.full((STATES, ACTIONS), 1 / ACTIONS, dtype=torch.float64)
    run = new_run(Discrete(STATES), Discrete(ACTIONS), rule="retrace", gamma=mdp.gamma, learning="lockstep")
    run.send(episodes(mdp, uniform, 4000, random))
    assert run.values(range(STATES)).q == pytest.approx(optimal_q(mdp).numpy(), abs=0.15)
    assert run.policy(range(STATES)).actions.tolist() == optimal_q(mdp).argmax(1).tolist()


@pytest.mark.parametrize("model", ["table", "mlp"])
@pytest.mark.parametrize(
    "space",
    [
        MultiDiscrete([2, 3], start=[-1, 10]),
        gym.spaces.Tuple([gym.spaces.Discrete(2, start=-1), gym.spaces.Discrete(3, start=10)]),
    ],
)
def test_each_combination_of_discrete_elements_has_its_own_value(new_run, space, model):
    run = new_run(space, rule="monte_carlo", critic="v", model=model, learning="manual")
    states, worth = [(a, b) for a in (-1, 0) for b in (10, 11, 12)], [3, -1, 4, 1, -5, 9]
    run.update([Trajectory([s, s], [0], [r], True) for s, r in zip(states, worth, strict=True)], steps=500)
    assert run.values(states).v == pytest.approx(worth, abs=0.1)


@pytest.mark.long
def test_masked_taxi_takes_the_shortest_way_from_nearly_every_start(new_run):
    env = gym.make_vec("Taxi-v4", 64)
    run = new_run(env.single_observation_space, env.single_action_space, rule="td", learning="lockstep")
    run.play(env, 150_000, seed=0)
    taxi = gym.make("Taxi-v4").unwrapped
    chosen = run.policy(range(500), masks=list(map(taxi.action_mask, range(500)))).actions
    _, after, rewards, over = np.array([[taxi.P[s][a][0] for a in range(6)] for s in range(500)]).transpose(
        2, 0, 1
    )
    best, ours = np.zeros(500), np.zeros(500)
    for _ in range(200):
        best = (rewards + (1 - over) * best[after.astype(int)]).max(1)
        ours = (rewards + (1 - over) * ours[after.astype(int)])[range(500), chosen]
    assert ours @ taxi.initial_state_distrib == pytest.approx(best @ taxi.initial_state_distrib, abs=0.1)
