"""The off-policy actor-critic, on problems whose answers are known."""

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch

import exact
import mdps
from bellwire import Box, Dict, Discrete, MultiDiscrete, Trajectory, Transitions
from envs import Catch
from helpers import assert_export_agrees, invalid, scramble

SMALL = {"rule": "off_policy", "hidden_size": 32, "replay_sequences": 64, "learning": "manual"}
QUICK = SMALL | {"learning_rate": 0.01, "exploration_steps": 1}
EAGER = {"learning": "lockstep", "samples_per_insert": 128}
STATE = Box(shape=(1,))
MIXED = Dict({"gears": MultiDiscrete([3, 2]), "throttle": Box(-1, 1, (1,))})


def test_it_finds_the_best_float_and_answers_with_plain_returns(new_run):
    # The state never changes, and the reward is 1 − (a − 1)². So Q(a) = r(a) + γ V, and V = E r / (1 − γ).
    run = new_run(STATE, Box(0, 4, (1,)), **QUICK, gamma=0.5)
    actions, states = np.linspace(0, 4, 400)[:, None], np.zeros((400, 1))
    run.send(Transitions(states, actions, 1 - (actions[:, 0] - 1) ** 2, states, np.zeros(400, bool)))
    run.update(steps=250)
    run.update(steps=50, learning_rate=0.002)
    assert run.policy(states[:1]).actions.item() == pytest.approx(1, abs=0.15)
    with run.agents() as agents:
        drawn = agents.reset(np.zeros((4000, 1)))
    value = 2 * np.mean(1 - (drawn - 1) ** 2)
    answer = run.values(states[:2], actions=[[1], [2]])
    assert answer.q == pytest.approx([1 + value / 2, value / 2], abs=0.1)
    assert answer.v == pytest.approx([value] * 2, abs=0.1)


@pytest.mark.parametrize("with_log_probs", [True, False])
def test_from_another_policys_log_it_learns_the_best_choices_and_its_own_values(new_run, with_log_probs):
    random = np.random.default_rng(3)
    mdp = mdps.random_mdp(random, gamma=0.8)
    log = mdps.episodes(mdp, mdps.random_policy(random), 1500, random)
    if not with_log_probs:
        log = [Trajectory(each.observations, each.actions, each.rewards, each.terminated) for each in log]
    run = new_run(Discrete(mdps.STATES), Discrete(mdps.ACTIONS), **QUICK, gamma=0.8)
    run.send(log)
    run.update(steps=150)
    run.update(steps=240, learning_rate=0.001)
    states = np.arange(mdps.STATES)
    policy, best = run.policy(states), mdps.optimal_q(mdp).numpy()
    np.testing.assert_allclose(best[states, policy.actions], best.max(1), atol=0.1)
    own_q = exact.action_values(mdp, torch.tensor(policy.probs).double())
    np.testing.assert_allclose(run.values(states).q, own_q, atol=0.15)


def test_a_target_for_choices_is_retraces_or_without_log_probs_the_tree_backups(new_run):
    # A new policy is uniform over two actions, and a new critic says 0.
    run = new_run(STATE, Discrete(2), **SMALL, gamma=0.9)
    episode = [[0]] * 4, [0, 1, 0], [1, 10, 100], True
    for log_probs, c in ((np.log([0.8] * 3), 0.5 / 0.8), (np.log([0.1] * 3), 1), (None, 0.5)):
        expected = 1 + 0.9 * c * (10 + 0.9 * c * 100)
        assert run.targets([Trajectory(*episode, log_probs)]).targets[0] == pytest.approx(expected)


def test_it_learns_mixed_actions_within_their_masks_and_values_any_of_them(new_run):
    # The third gear would be best, but it is masked. The best throttle depends on the gear.
    random, rows = np.random.default_rng(0), 2000
    gears, throttle = random.integers(2, size=(rows, 2)), random.uniform(-1, 1, (rows, 1))
    rewards = gears[:, 0] - gears[:, 1] - (throttle[:, 0] - gears[:, 0] + 0.5) ** 2
    masks = {"gears": np.tile([True, True, False, True, True], (rows, 1))}
    states, ends = np.zeros((rows, 1)), np.ones(rows, bool)
    run = new_run(STATE, MIXED, **QUICK)
    actions = {"gears": gears, "throttle": throttle}
    run.send(Transitions(states, actions, rewards, states, ends, masks=masks, next_masks=masks))
    run.update(steps=200)
    run.update(steps=50, learning_rate=0.001)
    best = run.policy(states, masks=masks).actions
    assert best["gears"][0].tolist() == [1, 0]
    assert best["throttle"][0, 0] == pytest.approx(0.5, abs=0.15)
    assert abs(run.values(states, actions=actions, masks=masks).q - rewards).mean() < 0.05


def test_its_weights_are_enough_to_learn_on_from_and_a_rate_of_zero_changes_nothing(new_run):
    run, other = (new_run(STATE, Box(-1, 1, (1,)), **SMALL, learning_rate=0.01) for _ in range(2))
    states = np.linspace(-1, 1, 50)[:, None]
    log = Transitions(states, states[::-1], 5 + states[:, 0], states, np.zeros(50, bool))
    first = run.update(log).metrics
    run.update(log, steps=20)
    other.set_weights(weights := run.weights())
    expected, found = (each.update(log, steps=5, learning_rate=0).metrics for each in (run, other))
    assert run.weights() == weights
    assert found["policy_loss"] == pytest.approx(expected["policy_loss"], rel=0.05)
    assert found["temperature"] == expected["temperature"] < first["temperature"]


def test_the_units_of_the_rewards_make_no_difference_to_the_policy(new_run):
    states, means = np.linspace(-1, 1, 50)[:, None], []
    for unit in (1, 1024, 1 / 1024):
        run = new_run(STATE, Box(-1, 1, (1,)), **SMALL, learning_rate=0.01)
        log = Transitions(states, states[::-1], unit * states[::-1, 0], states, np.zeros(50, bool))
        run.update(log, steps=20)
        means.append(run.policy(states).mean)
    assert means[0].min() > 0.1
    np.testing.assert_allclose(means[1:], [means[0]] * 2, atol=0.02)


def draws_of(run, agents=500, steps=40):
    """What each agent draws in one unchanging state, as [steps, agents]."""
    states = np.zeros((agents, 1))
    with run.agents() as stepped:
        actions = [stepped.reset(states)] + [stepped.step(states, np.zeros(agents)) for _ in range(steps - 1)]
    return np.stack(actions)[:, :, 0]


def test_noise_lasts_k_steps_with_probability_one_in_k_and_only_early_in_the_exploration(new_run):
    run = new_run(STATE, Box(shape=(1,)), **SMALL, noise_hold=8, exploration_steps=2000)
    draws = draws_of(run, agents=2000, steps=10)
    still_held = (draws == draws[0]).mean(1)
    assert still_held == pytest.approx([*(1 / np.arange(1, 9)), 0, 0], abs=0.03)
    assert draws[-1].std() == pytest.approx(1, abs=0.05)
    run.update()
    draws = draws_of(run, steps=2)
    assert (draws[0] != draws[1]).all()


@pytest.mark.parametrize(("best", "share_held"), [(0, 0.5), (0.8, 0)])
def test_noise_is_held_only_while_the_policy_has_no_direction_of_its_own(new_run, best, share_held):
    run = new_run(STATE, Box(-1, 1, (1,)), **SMALL, learning_rate=0.01)
    actions, states = np.linspace(-1, 1, 200)[:, None], np.zeros((200, 1))
    run.send(Transitions(states, actions, -((actions[:, 0] - best) ** 2), states, np.ones(200, bool)))
    run.update(steps=100)
    first, second = draws_of(run, steps=2)
    assert (first == second)[abs(first) < 1].mean() == pytest.approx(share_held, abs=0.1)


def test_it_prefers_a_rare_jackpot_to_a_smaller_sure_reward(new_run):
    # A float above 0 pays 200 once in 100 steps, and one below always pays 1. The jackpot is 14 deviations.
    actions, states = np.repeat([-0.9, -0.3, 0.3, 0.9], 100)[:, None], np.zeros((400, 1))
    rewards = np.where(actions[:, 0] < 0, 1, 200 * (np.arange(400) % 100 == 0))
    run = new_run(STATE, Box(-1, 1, (1,)), **QUICK | {"replay_sequences": 256}, minibatch_size=400)
    run.send(Transitions(states, actions, rewards, states, np.ones(400, bool)))
    run.update(steps=400)
    assert run.policy(states[:1]).actions.item() > 0


def test_the_weights_of_each_hidden_unit_of_the_critic_keep_a_length_of_one(new_run):
    run, states = new_run(STATE, Discrete(2), **QUICK), np.linspace(-1, 1, 50)[:, None]
    run.update(Transitions(states, np.arange(50) % 2, states[:, 0], states, np.ones(50, bool)), steps=20)
    weights = safetensors.numpy.load(run.weights())
    assert np.linalg.norm(weights["critic.approximator.weights.1"], axis=1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "table"}, "needs a network"),
        ({"replay": False}, "needs a replay"),
        ({"normalize_returns": False}, "only standardised values"),
        ({"duelling": True}, "always a value plus advantages"),
        ({"critic": "v"}, "needs critic=q"),
    ],
)
def test_it_refuses_settings_that_it_cannot_follow(new_run, settings, message):
    with invalid(message):
        new_run(Discrete(3), rule="off_policy", **settings)


def test_one_large_batch_does_not_end_the_exploration(new_run):
    run = new_run(STATE, Box(shape=(1,)), **SMALL)
    draws_of(run, agents=2000, steps=12)
    run.update()
    first, second = draws_of(run, steps=2)
    assert (first == second).mean() == pytest.approx(0.5, abs=0.1)


def test_its_sequences_are_long_enough_for_n_steps(new_run):
    run = new_run(rule="off_policy", n_steps=8)
    assert run.info().settings["sequence_length"] == 8
    with invalid("no target looks past its sequence"):
        run.change(n_steps=9)


def test_its_defaults_serve_large_images(new_run):
    run = new_run(Box(0, 255, (256, 256, 3), "uint8"), rule="off_policy", learning="manual")
    run.send([Trajectory(np.zeros((3, 256, 256, 3), np.uint8), [0, 1], [0, 1], terminated=True)])
    assert run.update().version == 1


def test_by_default_it_takes_the_policy_weights_of_actor_critic(new_run):
    source, run = (new_run(STATE, Box(-1, 1, (1,)), rule=rule) for rule in ("actor_critic", "off_policy"))
    random, weights = np.random.default_rng(0), safetensors.numpy.load(source.weights())
    names = [name for name in weights if name.startswith("policy.")]
    policy = safetensors.numpy.save(
        {name: random.normal(size=weights[name].shape).astype("f") for name in names}
    )
    for each in (source, run):
        each.set_weights(policy)
    assert run.policy([[0.3]]).mean == source.policy([[0.3]]).mean != 0


def test_it_does_not_mix_with_rules_that_have_other_networks(new_run):
    with invalid("off_policy has other networks"):
        new_run(rule="off_policy").update(rule="actor_critic")


@pytest.mark.long
@pytest.mark.parametrize(
    ("actions", "masks"),
    [
        (Box(-1, 2, (2,)), None),
        (Discrete(3), np.ones((9, 3), bool)),
        (MIXED, {"gears": np.ones((9, 5), bool)}),
    ],
)
def test_its_export_agrees_with_the_server(new_run, actions, masks):
    run = new_run(Box(shape=(3,)), actions, rule="off_policy")
    scramble(run)
    assert_export_agrees(run, np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32), masks)


@pytest.mark.long
def test_with_memory_it_recalls_a_cue(new_run):
    run = new_run(STATE, Discrete(2), rule="off_policy", memory="gru", **EAGER)
    random, blank = np.random.default_rng(0), np.zeros((16, 1))
    with run.agents() as agents:
        for _ in range(30):
            cues = random.integers(2, size=16)
            agents.reset(2.0 * cues[:, None] - 1)
            for _ in range(4):
                actions = agents.step(blank, np.zeros(16))
            agents.step(blank, 1.0 * (actions == cues), terminated=True)
    histories = [[-1], *[[0]] * 4, [1], *[[0]] * 4]
    assert run.policy(histories, lengths=[5, 5]).actions.tolist() == [0, 1]
    assert run.values(histories, lengths=[5, 5]).q == pytest.approx(np.eye(2), abs=0.15)


@pytest.mark.long
@pytest.mark.timeout(400)
def test_it_learns_catch_from_noisy_pixels_in_eight_thousand_steps(new_run):
    env = Catch()
    run = new_run(env.observation_space, env.action_space, rule="off_policy", learning="lockstep")
    run.play(env, 8000, seed=0)
    assert run.play(env, episodes=100, evaluate=True, seed=0).mean_return > 0.7


@pytest.mark.long
@pytest.mark.timeout(400)
def test_it_solves_pendulum_in_five_thousand_steps(new_run):
    env = gym.make("Pendulum-v1")
    run = new_run(env.observation_space, env.action_space, rule="off_policy", **EAGER)
    run.play(env, 5000, seed=0)
    assert run.play(gym.make_vec("Pendulum-v1", 20), episodes=20, evaluate=True, seed=0).mean_return > -200
