"""Normalisers, the range of values, and how far an update may move a model."""

import numpy as np
import pytest
import safetensors.numpy
import torch

from bellwire import Box, Dict, Discrete, Trajectory
from bellwire_server.models.images import Convolutions
from helpers import assert_export_agrees, invalid, scramble

SIDES = np.array([[-1.0, 0.0], [1.0, 0.0]])


def pick_sides(run, rounds, seen=lambda rows: rows, unit=1.0, rows=512):
    """The action that names the sign of the first input earns 2 units, and the other 1."""
    random = np.random.default_rng(rounds)
    with run.agents() as agents:
        for _ in range(rounds):
            sides = random.integers(2, size=rows)
            observations = seen(SIDES[sides] * random.uniform(0.5, 1.5, (rows, 1)))
            agents.step(observations, unit * (1.0 + (agents.reset(observations) == sides)), terminated=True)


def tensors_of(run):
    return safetensors.numpy.load(run.weights())


def log_of(rewards, observations=None, **more):
    steps, random = len(rewards), np.random.default_rng(0)
    observations = random.normal(size=(steps + 1, 2)) if observations is None else observations
    return [Trajectory(observations, np.arange(steps) % 2, rewards, log_probs=np.log([0.5] * steps), **more)]


@pytest.mark.parametrize(("factor", "unit"), [(1e-4, 1), (1e4, 1), (1, 1e-6), (1, 1e9)])
def test_a_lasting_change_of_scale_is_followed_up_or_down(new_run, factor, unit):
    run = new_run(horizon=1, learning="lockstep")
    pick_sides(run, 30, lambda rows: rows + 20)
    pick_sides(run, 90, lambda rows: factor * (rows + 20), unit)
    assert run.policy(factor * (SIDES + 20)).probs.diagonal().min() > 0.95
    assert run.values(factor * (SIDES + 20)).v / unit == pytest.approx([2, 2], abs=0.1)


def test_an_input_that_was_constant_does_no_harm_when_it_trembles_in_serving_or_in_training(new_run):
    run, tremble = new_run(horizon=1, learning="lockstep"), np.array([0, 1e-6])
    pick_sides(run, 30)
    for _ in range(2):
        assert run.policy(SIDES + tremble).probs == pytest.approx(run.policy(SIDES).probs, abs=1e-3)
        assert run.policy(SIDES).probs.diagonal().min() > 0.9
        pick_sides(run, 30, lambda rows: rows + tremble * np.sign(np.sin(np.arange(len(rows))))[:, None])


def test_a_rare_input_is_scaled_by_its_real_size(new_run):
    run, random = new_run(rule="td", learning="manual"), np.random.default_rng(0)
    for _ in range(40):
        observations = random.normal(0, [1, 1e-3], (1001, 2))
        observations[::200, 1] = 1
        run.update(log_of([1] * 1000, observations))
    assert tensors_of(run)["encoder.moments.std"][1] == pytest.approx((1 / 200) ** 0.5, rel=0.15)


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_loaded_weights_follow_a_change_of_units(new_run, factor):
    source, run = (new_run(horizon=1, learning="lockstep") for _ in range(2))
    pick_sides(source, 10)
    run.set_weights(source.weights())
    pick_sides(run, 20, lambda rows: rows * factor)
    # The inputs are ± a uniform draw from 0.5 to 1.5.
    assert tensors_of(run)["encoder.moments.std"][0] == pytest.approx(factor * (13 / 12) ** 0.5, rel=0.1)


@pytest.mark.parametrize("how", ["weights with a normaliser", "weights without one", "a fork"])
def test_loaded_weights_keep_the_scale_that_they_were_made_for(new_run, client, how):
    source, run = (new_run(horizon=1, learning="lockstep") for _ in range(2))
    pick_sides(source, 10)
    if how == "a fork":
        client.delete_run(run.name)
        run = source.fork(run.name)
    elif how == "weights without one":
        scramble(run)
    else:
        run.set_weights(source.weights())
    before = tensors_of(run)
    pick_sides(run, 10, lambda rows: rows / 10 + 3)
    for name in ("encoder.moments.mean", "encoder.moments.std"):
        assert tensors_of(run)[name].tolist() == before[name].tolist()


def test_the_scale_of_loaded_weights_widens_slowly_while_some_inputs_run_past_it(new_run):
    run = new_run(horizon=1, learning="lockstep")
    pick_sides(run, 10)
    run.set_weights(run.weights())
    before = tensors_of(run)["encoder.moments.std"][0]
    pick_sides(run, 20, lambda rows: rows * 10)
    assert tensors_of(run)["encoder.moments.std"][0] / before == pytest.approx(np.exp(0.1024), rel=0.01)


@pytest.mark.parametrize("rule", ["actor_critic", "monte_carlo", "retrace"])
def test_a_rate_of_zero_changes_nothing_and_a_tiny_one_next_to_nothing(new_run, rule):
    run, elsewhere = new_run(rule=rule, learning="lockstep"), np.random.default_rng(1).normal(5, 3, (65, 2))
    pick_sides(run, 4)
    weights = run.weights()
    run.update(log_of([50] * 64, elsewhere, terminated=True), steps=3, learning_rate=0)
    assert run.weights() == weights
    run.update(log_of([1, 2] * 32, terminated=True))
    values = run.values(SIDES).v
    run.update(log_of([50] * 64, elsewhere, terminated=True), learning_rate=1e-12)
    assert run.values(SIDES).v == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        (Discrete(2), {}),
        (Discrete(2), {"rule": "retrace"}),
        (Discrete(2), {"rule": "td", "value_transform": True}),
        (Box(0, 1, ()), {"critic": "q"}),
    ],
)
def test_values_stay_within_what_the_rewards_allow(new_run, actions, settings):
    run = new_run(None, actions, gamma=0.9, learning="manual", learning_rate=0.05, **settings)
    log = log_of(np.tile([-1, 2], 32))
    run.update(log, steps=20)
    # A critic whose every estimate is wild still answers, and bootstraps, from −1 to 2 for ever.
    weights = tensors_of(run)
    weights["critic.moments.std"] *= 1e4
    run.set_weights(safetensors.numpy.save(weights))
    far = np.random.default_rng(0).normal(0, 5, (200, 2))
    values = run.values(far)
    assert (values.v.min(), values.v.max()) == pytest.approx((-10, 20), abs=1e-3)
    assert abs(run.targets(log, lambda_=0).targets - 5).max() < 15.001
    if values.q is not None:
        assert values.q.argmax(1).tolist() == run.policy(far).actions.tolist()


@pytest.mark.long
def test_an_export_keeps_values_within_the_range_too(new_run):
    run = new_run(rule="td", gamma=0.5, target_period=0, learning="manual")
    run.update(log_of([1] * 64), steps=20, learning_rate=0.1)
    far = np.random.default_rng(0).normal(0, 5, (200, 2)).astype(np.float32)
    assert assert_export_agrees(run, far, np.ones((200, 2), bool))["q"].max() == pytest.approx(2)


def test_a_loaded_critic_is_not_cut_down_to_the_few_rewards_that_this_run_has_seen(new_run):
    run = new_run(gamma=0.9, learning="manual")
    run.set_weights(safetensors.numpy.save({"critic.approximator.layers.2.bias": np.float32([50])}))
    run.update(log_of([0] * 64), learning_rate=1e-9)
    assert run.values(SIDES).v == pytest.approx([50, 50], abs=0.01)
    assert run.targets(log_of([0])).targets == pytest.approx([45], abs=0.01)


def test_averaged_weights_follow_a_change_of_scale_and_epsilon_is_not_averaged(new_run):
    small = {"hidden_size": 16, "replay_sequences": 8, "replay_size": 2000, "samples_per_insert": 8}
    run = new_run(rule="td", learning="lockstep", epsilon_steps=20_000, average_period=10**6, **small)
    pick_sides(run, 8)
    pick_sides(run, 4, unit=1000)
    own = run.targets([Trajectory([row, row], [side], [0], True) for side, row in enumerate(SIDES)]).values
    assert run.values(SIDES).q.diagonal() == pytest.approx(own, rel=0.05)
    assert tensors_of(run)["epsilon"] == pytest.approx([1 - 0.99 * run.info().learned / 20_000])


@pytest.mark.parametrize(("max_kl", "least", "most"), [(0.05, 0.01, 0.05), (0, 1, np.inf)])
def test_one_update_moves_a_narrow_policy_no_further_than_max_kl(new_run, max_kl, least, most):
    run, rows = new_run(None, Box(-1, 1, (1,)), learning="manual", max_kl=max_kl), np.tile(SIDES, (512, 1))
    run.set_weights(safetensors.numpy.save({"policy.log_std": np.float32([-8])}))
    with run.agents() as agents:
        agents.step(rows, agents.reset(rows)[:, 0], terminated=True)
    old, _, new = run.policy(SIDES), run.update(), run.policy(SIDES)
    kl = np.log(new.std / old.std) + (old.std**2 + (old.mean - new.mean) ** 2) / (2 * new.std**2) - 0.5
    assert least < kl.mean() < most * 1.01


@pytest.mark.long
def test_a_solved_continuous_task_stays_solved_for_three_million_steps(new_run):
    run, random = new_run(Box(shape=(2,)), Box(-1, 1, (1,)), learning="lockstep"), np.random.default_rng(0)
    hits = []
    with run.agents() as agents:
        for _ in range(3000):
            winds = random.uniform(-1, 1, (1024, 2))
            hit = abs(agents.reset(winds)[:, 0] - winds.prod(1) / 2) < 0.06
            agents.step(winds, 1.0 * hit, terminated=True)
            hits.append(hit.mean())
    assert np.reshape(hits[1000:], (-1, 10)).mean(1).min() > 0.95


def test_action_scale_gives_the_size_of_useful_actions(new_run):
    run = new_run(None, Box([-100, 0, -np.inf, -0.1], [100, 100, np.inf, 0.1]), action_scale=0.5)
    policy = run.policy(SIDES[:1])
    assert policy.mean[0] == pytest.approx([0, 0.5, 0, 0])
    assert policy.std[0] == pytest.approx([0.5, 0.5, 0.5, 0.1])


def test_every_pixel_of_an_image_of_any_size_reaches_the_network():
    # These have every remainder that the strides of each size of network can leave.
    for height in (7, 16, 17, *range(32, 36), *range(64, 72), *range(128, 144)):
        width = height + 3
        network, image = Convolutions(1, height, width, padded=True), torch.ones(1, 1, height, width)
        for tensor in network.parameters():
            tensor.data.fill_(0.01)
        (effects,) = torch.autograd.grad(network(image.requires_grad_()).sum(), image)
        assert effects.all(), (height, width)


def test_channels_in_unlike_units_are_scaled_apart(new_run):
    run = new_run(Box(0, 1e4, (9, 9, 2)), horizon=1, learning="lockstep")
    random = np.random.default_rng(0)

    def pictures(rows):
        """The side is in a colour from 0 to 1, beside a depth in millimetres that says nothing."""
        colours = np.broadcast_to(rows[:, 0, None, None] / 4 + 0.5, (len(rows), 9, 9))
        return np.stack([colours, random.uniform(0, 1e4, colours.shape)], 3)

    pick_sides(run, 40, pictures, rows=64)
    assert run.policy(pictures(SIDES)).probs.diagonal().min() > 0.9


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_bounds_that_float32_cannot_tell_apart_are_refused_by_the_name_of_their_member(new_run, dtype):
    clock = Box(1.7e9, 1.7e9 + 3600, (1,), dtype)
    with invalid("observation.clock lies from 1700000000 to 1700003600.*steps of 128; subtract 1700000000"):
        new_run(Dict({"clock": clock, "speed": Box(shape=(1,))}))
    with invalid(r"action\.when"):
        new_run(None, Dict({"when": Box(1.7e9, 1.7e9 + 3600, (1,), "float64")}))
    assert new_run(Box(1000, 1001, (1,), dtype)).info().version == 0
