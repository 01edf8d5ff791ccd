"""The actor-critic and the learning modes, on problems whose answers are known."""

import gymnasium as gym
import numpy as np
import pytest

from bellwire import Box, Discrete
from helpers import refused, state


def bandit(run, observations, reward, rounds):
    """Episodes of one step, for as many agents as there are observations."""
    with run.agents() as agents:
        for _ in range(rounds):
            agents.step(observations, reward(agents.reset(observations)), terminated=True)


def constant_loop(run, messages, observation=0.0, **options):
    with run.agents(**options) as stream:
        stream.reset(np.full((16, 2), observation))
        for _ in range(messages):
            stream.step(np.full((16, 2), observation), np.ones(16))


@pytest.mark.parametrize(
    ("terminated", "truncated", "value"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_truncation_bootstraps_to_one_over_one_minus_gamma_and_termination_does_not(
    new_run, terminated, truncated, value
):
    run, observations = new_run(gamma=0.9, horizon=1, learning="lockstep"), np.ones((64, 2))
    with run.agents() as agents:
        for _ in range(150):
            agents.reset(observations)
            agents.step(observations, np.ones(64), terminated, truncated)
    assert run.values(observations[:1]).v[0] == pytest.approx(value, rel=0.02)


def test_abandoned_episodes_bootstrap(new_run):
    run, observations = new_run(gamma=0.9, horizon=1, learning="lockstep"), np.ones((64, 2))
    for _ in range(150):
        with run.agents() as agents:
            agents.reset(observations)
            agents.step(observations, np.ones(64))
    assert run.values(observations[:1]).v[0] == pytest.approx(10, rel=0.02)
    assert run.info().episodes == 0


@pytest.mark.parametrize(("offset", "spread", "unit"), [(0, 1, 1), (5e4, 1e3, 1e6), (1e-3, 1e-5, 1e-4)])
def test_the_scale_of_observations_and_rewards_does_not_matter(new_run, offset, spread, unit):
    run, side = new_run(Box(shape=(1,)), horizon=1, learning="lockstep"), np.arange(256) % 2
    observations = offset + spread * side[:, None]
    bandit(run, observations, lambda actions: unit * (actions == side) * (1 + side), rounds=80)
    assert run.policy(observations[:2]).probs.diagonal().min() > 0.95
    assert run.values(observations[:2]).v / unit == pytest.approx([1, 2], abs=0.1)


def test_continuous_actions_find_an_optimum_inside_the_bounds_and_one_on_them(new_run):
    run = new_run(Discrete(2), Box(10, 30, (1,)), horizon=1, learning_rate=0.005, learning="lockstep")
    side, best = np.arange(256) % 2, np.array([14, 35])
    bandit(run, side, lambda actions: -np.abs(actions[:, 0] - best[side]), rounds=400)
    assert run.policy([0, 1]).actions[:, 0] == pytest.approx([14, 30], abs=1)


def test_the_one_step_form_learns_from_one_agent_after_every_step(new_run):
    run = new_run(Discrete(1), horizon=1, epochs=1, clip=0, vtrace=False, learning="lockstep")
    bandit(run, [0], lambda actions: 5.0 + actions, rounds=300)
    assert run.info().updates == 300
    assert run.policy([0]).probs[0, 1] > 0.9


def test_at_learning_rate_zero_nothing_changes(new_run):
    run = new_run(learning_rate=0, horizon=2, learning="lockstep")
    before = run.weights()
    constant_loop(run, 10)
    assert (run.info().updates, run.weights()) == (5, before)


def test_cartpole_is_solved_with_defaults_and_evaluation_teaches_nothing(new_run):
    env = gym.make_vec("CartPole-v1", 64)
    run = new_run(env.single_observation_space, env.single_action_space)
    assert run.play(env, 500_000, target_return=475, seed=0).solved
    run.checkpoint()
    info, before = run.info(), state(run)
    assert info.metrics["policy_lag"] < 2.1
    assert info.steps == info.learned + info.waiting
    upright, falling = run.values([[0, 0, 0, 0], [0, 0, -0.2, -2]]).v
    assert falling < upright == pytest.approx(1 / (1 - 0.99), abs=10)
    assert run.play(env, episodes=64, evaluate=True, seed=1).mean_return > 400
    assert state(run) == before


def test_two_lockstep_runs_with_one_seed_end_with_identical_weights(new_run):
    def trained(seed):
        env = gym.make_vec("Pendulum-v1", 4)
        run = new_run(
            env.single_observation_space, env.single_action_space, learning="lockstep", seed=seed, epochs=3
        )
        run.play(env, 6000, seed=0)
        assert run.info().updates >= 5
        return run.weights()

    assert trained(5) == trained(5) != trained(6)


def test_a_manual_run_learns_only_on_update(new_run):
    run = new_run(learning="manual")
    with refused("FAILED_PRECONDITION", "no experience"):
        run.update()
    constant_loop(run, 101)
    assert (run.info().version, run.info().waiting, run.values([[0, 0]]).v[0]) == (0, 1616, 0)
    update, values = run.update(), run.values([[0, 0]])
    assert (update.version, values.version, run.info().learned) == (1, 1, 1616)
    assert values.v[0] > 1


def test_a_manual_run_holds_bounded_experience_and_counts_what_it_drops(new_run):
    run = new_run(learning="manual", experience_bytes=100_000)
    constant_loop(run, 1000)
    run.checkpoint()
    info = run.info()
    assert info.waiting < 4000
    assert info.waiting + info.dropped == info.steps == 16_000


def test_a_slow_learner_slows_a_simulator_but_not_a_realtime_one(new_run):
    patient, realtime = (new_run(horizon=1, epochs=60) for _ in range(2))
    constant_loop(patient, 12)
    constant_loop(realtime, 200, realtime=True)
    for run in (patient, realtime):
        info = run.info()
        assert info.steps == info.learned + info.waiting + info.dropped
    assert (patient.info().dropped, patient.info().updates >= 10) == (0, True)
    assert realtime.info().dropped > 1600


def test_an_update_that_diverges_is_undone_and_the_run_says_so(new_run):
    run = new_run(
        horizon=1, batch_size=64, learning="lockstep", normalize_observations=False, hidden_layers=0
    )
    constant_loop(run, 4)
    before = run.weights()
    constant_loop(run, 4, observation=3e38)
    assert (run.weights(), run.info().dropped) == (before, 64)
    assert "not finite" in run.info().problem
    constant_loop(run, 4)
    assert (run.info().problem, run.info().updates) == ("", 2)


@pytest.mark.long
def test_catching_is_learned_from_pixels_with_defaults(new_run):
    env = gym.make_vec("envs:Catch-v0", 64, scale=2)
    run = new_run(env.single_observation_space, env.single_action_space)
    assert run.play(env, 150_000, target_return=0.8, seed=0).solved


@pytest.mark.long
def test_the_preset_takes_the_treasure_of_a_deep_sea_whose_actions_are_scrambled(new_run):
    # Random moves reach it once in 1,024 episodes.
    env = gym.make_vec("envs:DeepSea10Map0-v0", 8)
    run = new_run(
        env.single_observation_space, env.single_action_space, preset="agent57", learning="lockstep"
    )
    assert any(
        run.play(env, episodes=300)
        and run.play(env, episodes=1, evaluate=True).returns == [pytest.approx(0.99)]
        for _ in range(8)
    )


@pytest.mark.parametrize(("memory", "least", "most"), [("gru", 1, 1), ("none", -0.3, 0.3)])
@pytest.mark.long
def test_a_cue_from_thirty_steps_ago_is_followed_only_with_memory(new_run, memory, least, most):
    env = gym.make_vec("envs:Memory30-v0", 32)
    run = new_run(env.single_observation_space, env.single_action_space, memory=memory, learning="lockstep")
    run.play(env, 80_000, seed=0)
    assert least <= run.play(env, episodes=100, evaluate=True).mean_return <= most
