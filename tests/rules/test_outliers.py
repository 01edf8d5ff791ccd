"""Wild rewards and observations, beside the real ones that look like them."""

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy

from bellwire import Box, Dict, Discrete, Trajectory, Transitions
from helpers import invalid


def one_step_episodes(rewards, observations=None):
    observations = np.zeros(len(rewards), int) if observations is None else observations
    return Transitions(
        observations, np.zeros(len(rewards), int), rewards, observations, [True] * len(rewards)
    )


@pytest.fixture
def averager(new_run):
    """A table whose one value is the plain mean of the rewards that it has learned from."""
    return new_run(
        Discrete(1), rule="td", critic="v", step_size_power=1, learning="lockstep", batch_size=100_000
    )


def test_a_wild_reward_is_set_aside_counted_and_shown(averager):
    averager.send(one_step_episodes([1, 3] * 50 + [-1e12]))
    info = averager.info()
    assert averager.values([0]).v == pytest.approx([2])
    assert (info.steps, info.learned, info.dropped, info.outliers) == (101, 100, 1, 1)
    assert "a reward of size 1e+12" in info.problem


def test_a_sentinel_that_comes_again_and_again_stays_out(averager):
    for _ in range(30):
        averager.send(one_step_episodes([1] * 999 + [1e12]))
    assert (averager.values([0]).v[0], averager.info().outliers) == (pytest.approx(1), 30)


@pytest.mark.parametrize(
    "batches",
    [
        pytest.param([[0] * 50_000, [1e9]], id="the first reward after a long run of zeros"),
        pytest.param([[-0.01] * 999 + [100]], id="one goal that is worth ten thousand steps"),
        pytest.param([([1] * 999 + [1e5]) * 5], id="a log with a few jackpots"),
        pytest.param([[1] * 1000, [1e9] * 1000], id="a lasting change of scale"),
    ],
)
def test_real_rewards_are_learned_at_their_true_value(averager, batches):
    for rewards in batches:
        averager.send(one_step_episodes(rewards))
    assert averager.values([0]).v[0] == pytest.approx(np.concatenate(batches).mean(), rel=1e-4)
    assert averager.info().outliers == 0


def test_a_first_goal_that_dwarfs_the_cost_of_a_step_is_learned(new_run):
    run = new_run(Discrete(2), rule="td", critic="v", learning="manual")
    run.update([Trajectory([0] * 20 + [1, 0], [0] * 21, [-0.001] * 20 + [100], terminated=True)])
    assert run.values([1]).v == pytest.approx([100])


def test_a_wild_reward_is_set_aside_where_rewards_are_rare(averager):
    averager.send(one_step_episodes([0] * 998 + [1, 1, 1e12]))
    assert averager.values([0]).v == pytest.approx([0.002])


def test_one_glitch_that_reaches_all_agents_has_not_recurred_but_a_lasting_change_has(new_run):
    run, seen = new_run(horizon=1, learning="lockstep"), np.zeros((64, 2))
    with run.agents() as agents:
        for rewards in (1, -1e6, *[1] * 3, *[1e6] * 3):
            agents.reset(seen)
            agents.step(seen, np.full(64, rewards), terminated=True)
            assert run.info().outliers == (64 if run.info().steps > 64 else 0)


def test_a_jackpot_is_let_in_once_it_has_recurred(averager):
    for _ in range(20):
        averager.send(one_step_episodes([1] * 99 + [30_000]))
    assert averager.info().outliers == 3
    assert averager.values([0]).v[0] == pytest.approx((20 * 99 + 17 * 30_000) / 1997, rel=1e-4)


def test_at_a_ratio_of_zero_nothing_is_set_aside(averager):
    averager.change(outlier_ratio=0)
    averager.send(one_step_episodes([1] * 99 + [1e12]))
    assert averager.values([0]).v[0] == pytest.approx(1e10, rel=1e-4)


def test_the_step_before_an_outlier_bootstraps_however_often_its_log_is_passed_over(new_run):
    run = new_run(Discrete(2), rule="monte_carlo", critic="v", gamma=0.5, learning="manual")
    clean, dirty = (Trajectory([0, 1, 0], [0, 0], [1, last], terminated=True) for last in (4, 1e5))
    for _ in range(10):
        run.update([clean], learning_rate=1)
        errors = run.update([clean] * 10 + [dirty], learning_rate=1).td_errors
    # V(1) = 4, and so V(0) = 1 + 4 / 2 in the dirty episode too.
    assert run.values([0, 1]).v == pytest.approx([3, 4])
    assert (errors, run.info().outliers) == (pytest.approx([0] * 22), 1)
    assert run.targets([dirty]).targets == pytest.approx([3, 0])
    with invalid("all its steps are outliers"):
        run.update([Trajectory([0, 1], [0], [1e12], terminated=True)])


@pytest.mark.parametrize("normalize", [True, False])
def test_a_wild_observation_in_a_replay_costs_only_the_steps_to_it_and_from_it(new_run, normalize):
    space = Dict({"eye": Box(0, 255, (7, 7), "uint8"), "speed": Box(shape=(2,))})
    run = new_run(
        space, rule="td", gamma=0.5, learning="manual", target_period=0, normalize_observations=normalize
    )
    seen = {"eye": np.zeros((61, 7, 7), np.uint8), "speed": np.random.default_rng(0).normal(size=(61, 2))}
    seen["speed"][30] = 3e38
    run.send([Trajectory(seen, np.arange(60) % 2, np.ones(60))])
    run.update(steps=30)
    assert (run.info().outliers, run.info().learned) == (2, 58)
    assert run.values({key: rows[:5] for key, rows in seen.items()}).v == pytest.approx([2] * 5, abs=0.1)


def test_a_crash_that_ends_in_a_wild_observation_is_still_learned(new_run):
    run = new_run(gamma=0.5, learning="manual", vtrace=False)
    crash = Trajectory([[1, 1]] * 20 + [[1e30, 0]], [0] * 20, [0] * 19 + [-100], terminated=True)
    assert run.targets([crash], lambda_=1).targets[-2:] == pytest.approx([-50, -100])


def test_a_wild_action_in_a_log_costs_only_its_step(new_run):
    run, random = new_run(None, Box(shape=(1,)), learning="manual"), np.random.default_rng(0)
    actions = np.where(np.arange(60)[:, None] == 30, 1e30, random.normal(size=(60, 1)))
    run.send([Trajectory(random.normal(size=(61, 2)), actions, np.ones(60), log_probs=np.full(60, -1.4))])
    run.update()
    assert (run.info().outliers, run.info().learned) == (1, 59)


@pytest.mark.parametrize(("batch", "most"), [(0, 10), (9, 1.05)])
def test_one_row_has_a_bounded_effect_on_the_normaliser_even_if_it_is_let_in(new_run, batch, most):
    run, random = new_run(rule="td", learning="manual", outlier_ratio=0), np.random.default_rng(0)
    for number in range(10):
        observations = random.normal(size=(1000, 2))
        observations[500, 0] = 1e30 if number == batch else 0
        run.update(one_step_episodes(np.ones(1000), observations))
    assert 0.95 < safetensors.numpy.load(run.weights())["encoder.moments.std"][0] < most


class Glitching(gym.vector.VectorWrapper):
    """At each of the given ticks, one env's reward or one element of its observation is wild."""

    def __init__(self, env, glitches):
        super().__init__(env)
        self.glitches, self.ticks = glitches, 0

    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        self.ticks += 1
        if self.ticks in self.glitches:
            place, size = self.glitches[self.ticks]
            both = np.column_stack([observations, rewards])
            both[self.ticks % self.num_envs, place] = size
            observations, rewards = both[:, :-1], both[:, -1]
        return observations, rewards, *rest


@pytest.mark.parametrize(
    ("rule", "seed"),
    [
        ("actor_critic", 0),
        *(pytest.param("actor_critic", seed, marks=pytest.mark.long) for seed in (1, 2, 3)),
        pytest.param("retrace", 0, marks=pytest.mark.long),
    ],
)
def test_wild_rows_in_clean_training_leave_the_return_within_a_tenth(new_run, rule, seed):
    def greedy_return(glitches):
        env = gym.make_vec("CartPole-v1", 64)
        spaces = env.single_observation_space, env.single_action_space
        run = new_run(*spaces, rule=rule, seed=seed, learning="lockstep")
        run.play(Glitching(env, glitches), 100_000, seed=seed)
        assert run.info().outliers >= len(glitches) / 2
        return run.play(env, episodes=64, evaluate=True, seed=100).mean_return

    random = np.random.default_rng(seed)
    places = random.choice([0, 1, 2, 3, -1, -1, -1], 30)
    sizes = random.choice([-1, 1], 30) * 10 ** random.uniform(4.5, 14.9, 30)
    glitches = dict(zip(random.integers(1, 1500, 30), zip(places, sizes, strict=True), strict=True))
    clean = greedy_return({})
    assert clean > 450
    assert greedy_return(glitches) == pytest.approx(clean, rel=0.1)
