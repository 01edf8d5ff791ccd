"""Each rule's numbers through a real server, on tables small enough to work out by hand."""

import math

import numpy as np
import pytest
import safetensors.numpy
import torch
from pytest import approx  # noqa: PT013

import exact
from bellwire import Box, Discrete, Trajectory, Transitions
from bellwire_server.operators import backups
from helpers import invalid, refused, set_table, state
from mdps import ACTIONS, STATES, episodes, random_mdp, random_policy, random_q

HALF = math.log(0.5)
# Every rule, with each critic and backup that it has.
VARIANTS = [
    {"rule": "monte_carlo", "critic": "v"},
    {"rule": "monte_carlo"},
    {"rule": "td", "critic": "v", "lambda_": 0.5},
    {"rule": "td", "n_steps": 3},
    {"rule": "td", "backup": "double_q_learning"},
    {"rule": "td", "backup": "sarsa", "lambda_": 0.9},
    {"rule": "td", "backup": "expected_sarsa", "n_steps": 2},
    {"rule": "policy_gradient"},
    {"rule": "actor_critic"},
    {"rule": "actor_critic", "critic": "q"},
    {"rule": "retrace"},
    {"rule": "retrace", "target_policy": "epsilon_greedy"},
    {"rule": "retrace", "target_policy": "network"},
]
every_variant = pytest.mark.parametrize(
    "variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant.values()))
)


@pytest.fixture
def table(new_run):
    def create(states=3, actions=2, **settings):
        return new_run(
            Discrete(states),
            Discrete(actions),
            **{"model": "table", "learning": "manual", "gamma": 0.9} | settings,
        )

    return create


def logits_of(run):
    return safetensors.numpy.load(run.weights())["policy.approximator.entries"]


@every_variant
def test_a_truncated_step_bootstraps_and_a_terminated_one_does_not(table, variant):
    run = table(**variant)
    set_table(run, np.full((3, 2 if run.info().settings["critic"] == "q" else 1), [[0], [10], [99]]))
    ends = [Trajectory([0, 1], [0], [1], terminated, [HALF]) for terminated in (False, True)]
    # The last shows that nothing leaks back from the next episode.
    assert run.targets([*ends, Trajectory([2, 2], [0], [500], True, [HALF])]).targets == approx([10, 1, 500])
    for flags, target in (((False, True), 10), ((True, False), 1), ((True, True), 1)):
        stepped = table(**variant)
        stepped.set_weights(run.weights())
        with stepped.agent() as agent:
            agent.reset(0, mask=[True, False])
            agent.step(1, 1, *flags)
        assert stepped.update().td_errors == approx([target])


@pytest.mark.parametrize("rule", ["td", "retrace", "actor_critic", "monte_carlo"])
def test_a_loop_of_reward_one_is_worth_one_over_one_minus_gamma(table, rule):
    run = table(1, 1, rule=rule, learning_rate=1)
    run.update([Trajectory([0, 0, 0], [0, 0], [1, 1], False, [0, 0])], steps=100)
    assert run.values([0]).v == approx([10], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "first_target"),
    [
        ({}, 1 + 0.9 * 6),
        ({"backup": "sarsa"}, 1 + 0.9 * 2),
        ({"backup": "expected_sarsa"}, 1 + 0.9 * (0.1 * 2 + 0.9 * 6)),
        # The second action is not greedy, so Q-learning looks no further, and SARSA does.
        ({"n_steps": 2}, 1 + 0.9 * 6),
        ({"backup": "sarsa", "n_steps": 2}, 1 + 0.9 * 10),
        ({"backup": "sarsa", "lambda_": 0.5}, 1 + 0.9 * (0.5 * 2 + 0.5 * 10)),
        ({"backup": "expected_sarsa", "n_steps": 2}, 1 + 0.9 * (0.1 * 10 + 0.9 * 6)),
        ({"rule": "monte_carlo"}, 1 + 0.9 * 10),
    ],
)
def test_each_backup_values_the_next_state_in_its_own_way(table, settings, first_target):
    run = table(rule="td", epsilon=0.2)
    set_table(run, [[3, 0], [2, 6], [0, 0]])
    targets = run.targets([Trajectory([0, 1, 2], [0, 0], [1, 10], True)], **settings)
    assert (targets.targets, targets.returns) == (approx([first_target, 10]), approx([10, 10]))
    assert (targets.values, targets.td_errors[1]) == (approx([3, 2]), 8)


def test_double_q_learning_lets_the_online_network_choose_and_the_target_network_value(new_run):
    run = new_run(
        Discrete(1), rule="td", hidden_layers=0, normalize_returns=False, gamma=1, learning="manual"
    )
    run.set_weights(safetensors.numpy.save({"critic.approximator.layers.0.bias": np.float32([1, 0.9])}))
    run.update([Trajectory([0, 0], [1], [5], True)], learning_rate=0.2)
    assert run.policy([0]).actions == [1]
    step = [Trajectory([0, 0], [0], [0])]
    assert run.targets(step).targets == approx([1])
    assert run.targets(step, backup="double_q_learning").targets == approx([0.9])


def test_a_masked_action_is_left_out_of_the_bootstrap_and_of_queries(table):
    run, masks = table(rule="td"), [[True, True], [True, False]]
    set_table(run, [[0, 0], [2, 6], [0, 0]])
    assert run.targets([Trajectory([0, 1], [0], [0], masks=masks)]).targets == approx([1.8])
    assert run.targets(Transitions([0], [0], [0], [1], [False], next_masks=masks[1:])).targets == approx(
        [1.8]
    )
    values, policy = run.values([1, 1], masks=masks), run.policy([1, 1], masks=masks)
    assert (values.v.tolist(), values.advantages.tolist()) == ([6, 2], [[-4, 0], [0, -math.inf]])
    assert (policy.actions.tolist(), policy.probs) == ([1, 0], approx(np.array([[0.05, 0.95], [1, 0]])))


def test_retrace_cuts_by_the_stored_probability_and_not_by_how_often_an_action_appears(table):
    run = table(rule="retrace", target_policy="network", lambda_=0.8)
    same_action = Trajectory([0] * 4, [0] * 3, [0] * 3, log_probs=np.log([0.5, 0.25, 0.8]))
    assert run.targets([same_action]).traces == approx([0.8, 0.8 * 0.5 / 0.8, 0])


@pytest.mark.parametrize("transform", [False, True])
def test_sampled_retrace_targets_average_to_the_exact_operator(table, transform):
    random = np.random.default_rng(0)
    mdp, behaviour, q = random_mdp(random, ending=0.3), random_policy(random), random_q(random) / 10
    run = table(STATES, ACTIONS, rule="retrace", lambda_=0.9, value_transform=transform)
    # With the transform the table holds h(Q). Targets are in reward units, so h⁻¹ must apply to Q alone.
    set_table(run, q.sign() * ((q.abs() + 1).sqrt() - 1) + 1e-3 * q if transform else q)
    assert run.values(range(STATES)).q == approx(q.numpy(), abs=1e-5)
    data = episodes(mdp, behaviour, 12_000, random)
    entries = np.concatenate([t.observations[:-1] * ACTIONS + t.actions for t in data])
    means = np.bincount(entries, run.targets(data).targets) / np.bincount(entries)
    assert means == approx(exact.retrace(mdp, backups.greedy(q), behaviour, 0.9, q).ravel().numpy(), abs=0.08)


@pytest.mark.parametrize(("transform", "value"), [(None, 50), (True, 29.75)])
def test_values_are_unbiased_by_default_as_the_transform_is_off(table, transform, value):
    run = table(rule="retrace", value_transform=transform, learning_rate=1)
    run.update([Trajectory([0, 1], [0], [reward], True, [0]) for reward in (0, 100)])
    assert run.values([0]).q[0, 0] == approx(value, abs=0.01)


@pytest.mark.parametrize(
    "settings", [{"rule": "retrace"}, {"rule": "retrace", "value_transform": True}, {"rule": "td"}]
)
def test_two_heads_learn_what_one_would_from_the_mixed_reward(table, settings):
    random = np.random.default_rng(1)
    split, whole = (table(12, 3, learning_rate=1, intrinsic_weight=beta, **settings) for beta in (0.3, None))
    for _ in range(20):
        # No entry is visited twice in an update, as a mean would be taken in h-space.
        steps = {
            "observations": random.permutation(12),
            "actions": random.integers(3, size=11),
            "log_probs": [-1] * 11,
        }
        extrinsic, intrinsic = random.normal(0, 5, (2, 11))
        split.update([Trajectory(**steps, rewards=extrinsic, intrinsic_rewards=intrinsic)])
        whole.update([Trajectory(**steps, rewards=extrinsic + 0.3 * intrinsic)])
    values = split.values(range(12))
    assert values.q == approx(whole.values(range(12)).q, abs=1e-3)
    assert values.q == approx(values.extrinsic_q + 0.3 * values.intrinsic_q, abs=1e-4)
    assert (values.extrinsic_q.argmax(1) != values.q.argmax(1)).any()


def test_intrinsic_rewards_can_be_stepped_and_stay_out_of_the_reported_return(table):
    run = table(rule="monte_carlo", critic="v", intrinsic_weight=0.5, learning="lockstep")
    with run.agent() as agent:
        agent.reset(0)
        agent.step(1, 1, True, intrinsic_reward=4)
    values = run.values([0])
    assert (values.v, values.extrinsic_v, values.intrinsic_v, run.info().mean_return) == (3, 1, 4, 1)
    with invalid("no intrinsic_weight"):
        table().send([Trajectory([0, 1], [0], [0], True, [0], intrinsic_rewards=[1])])


def test_the_one_step_actor_critic_weights_the_score_by_the_td_error(table):
    run = table(horizon=1, learning="lockstep", learning_rate=0.1, critic_learning_rate=0.5)
    set_table(run, [7, 10, 0])
    with run.agent() as agent:
        action = agent.reset(0)
        agent.step(1, 1)
    delta = 1 + 0.9 * 10 - 7
    assert logits_of(run)[0] == approx(0.1 * delta * (np.eye(2)[action] - 0.5))
    assert run.values([0]).v == approx([7 + 0.5 * delta])


def test_a_q_critic_weights_the_score_by_q_less_its_mean(table):
    run = table(critic="q", learning_rate=0.1)
    set_table(run, [[1, 5], [0, 0], [0, 0]])
    run.update([Trajectory([0, 1], [1], [-100], True, [HALF])])
    assert logits_of(run)[0] == approx(0.1 * (5 - 3) * np.array([-0.5, 0.5]))


@pytest.mark.parametrize(("settings", "gradient"), [({"gamma": 1}, 0.25), ({"gamma": 0.5}, -0.1875)])
def test_reinforce_does_not_divide_an_episode_by_its_length(table, settings, gradient):
    """Reward 1 after one step, or 2 after four. Dividing by the length would make the first −0.125."""
    run = table(rule="policy_gradient", critic="none", learning_rate=1e-4, **settings)
    short = Trajectory([0, 2], [0], [1], True, [HALF])
    long = Trajectory([0, 1, 1, 1, 2], [1, 0, 0, 0], [0, 0, 0, 2], True, [HALF] * 4)
    run.update([short, long])
    assert logits_of(run)[0, 1] / (2 * 1e-4) == approx(gradient, rel=1e-3)


def test_reinforce_weights_later_steps_by_gamma_to_the_t_only_if_asked(table):
    plain, discounted = (
        table(rule="policy_gradient", critic="none", discount_gradient=on) for on in (False, True)
    )
    for run in (plain, discounted):
        run.update([Trajectory([0, 1, 2, 0], [0] * 3, [0, 0, 1], True, [HALF] * 3)])
    assert logits_of(discounted)[:, 0] / logits_of(plain)[:, 0] == approx([1, 0.9, 0.81])


def test_with_no_critic_a_cut_return_stops_and_is_counted(table):
    run, cut = (
        table(rule="policy_gradient", critic="none"),
        Trajectory([0, 1, 1], [0, 0], [1, 1], False, [HALF] * 2),
    )
    assert run.targets([cut]).returns == approx([1.9, 1])
    run.update([cut, Trajectory([0, 1], [0], [1], True, [HALF])], steps=2)
    assert run.info().cut_episodes == 1
    with refused("FAILED_PRECONDITION", "no critic"):
        run.values([0])


@pytest.mark.parametrize(("first_visit", "value"), [(False, (3 + 1 + 8) / 3), (True, (3 + 8) / 2)])
def test_monte_carlo_is_the_mean_over_every_visit_or_over_first_visits(table, first_visit, value):
    run = table(rule="monte_carlo", critic="v", gamma=1, first_visit=first_visit)
    run.update([Trajectory([0, 1, 0, 0], [0] * 3, [1, 1, 1], True), Trajectory([0, 2], [0], [8], True)])
    assert run.values([0, 1]).v == approx([value, 2])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"learning_rate": 0.3}, [0.3] * 1004),
        ({"learning_rate": 0.5, "step_size_power": 0.6}, 0.5 / np.arange(1, 1005) ** 0.6),
    ],
)
def test_many_visits_in_one_batch_go_as_far_as_that_many_steps_and_never_overshoot(table, settings, steps):
    run, visits = table(rule="td", critic="v", **settings), 0
    for count in (1, 3, 1000):
        run.update([Trajectory([0, 1], [0], [8], True)] * count)
        visits += count
        assert run.values([0]).v == approx([8 * (1 - np.prod(1 - np.array(steps[:visits])))])


@pytest.mark.parametrize(
    "variant",
    [
        {"rule": "actor_critic"},
        {"rule": "actor_critic", "critic": "q"},
        {"rule": "retrace", "target_policy": "network"},
    ],
)
def test_actions_of_another_policy_are_corrected_for(table, variant):
    """The behaviour takes action 0 three times in four. V-trace values the policy min(μ, π)."""
    run = table(
        **variant, learning_rate=1, **({} if variant["rule"] == "retrace" else {"critic_learning_rate": 1})
    )
    data = [
        Trajectory([0, 1, 2], [0, a], [0, 10 * a], True, np.log([0.5, 0.25 if a else 0.75]))
        for a in (0, 0, 0, 1)
    ]
    only_the_critic = {"learning_rate": 0, "critic_learning_rate": 1}
    run.update(data, steps=40, **({} if variant["rule"] == "retrace" else only_the_critic))
    vtrace_policy = np.minimum([0.75, 0.25], 0.5)
    assert run.values([1]).v == approx(
        [
            5
            if "network" in variant.values() or "q" in variant.values()
            else 10 * vtrace_policy[1] / vtrace_policy.sum()
        ],
        abs=1e-3,
    )


@every_variant
def test_the_lag_of_actions_is_bounded_and_shown(table, variant):
    run, lags = table(**variant, learning="auto", horizon=1, batch_size=1), []
    with run.agents() as agents:
        for _ in range(30):
            agents.reset([0] * 32)
            before = run.info()
            agents.step([1] * 32, [1] * 32, terminated=True)
            lags.append(run.info().steps - before.learned)
    # What has been stepped is at most the batch just sent and two before it ahead of what has been learned.
    assert max(lags) <= 3 * 32
    run.checkpoint()
    run.send([Trajectory([0, 1], [0], [1], True, [HALF])], version=(version := run.info().version) - 7)
    run.checkpoint()
    assert (version >= 29, run.info().metrics["policy_lag"]) == (True, 7)


@pytest.mark.parametrize(
    ("variant", "actions"),
    [(variant, Discrete(3, start=5)) for variant in VARIANTS]
    + [({"rule": rule}, Box(-1, 1, (2,))) for rule in ("actor_critic", "policy_gradient")]
    + [({"critic": "q"}, Box(-1, 1, (2,)))],
    ids=str,
)
def test_uploaded_actions_with_their_log_probs_give_the_update_that_stepped_ones_do(
    new_run, variant, actions
):
    stepped, uploaded = (new_run(action_space=actions, learning="manual", **variant) for _ in range(2))
    random = np.random.default_rng(0)
    for terminated in (True, False, True):
        observations, rewards, chosen, log_probs = random.normal(size=(10, 2)), random.normal(size=9), [], []
        with stepped.agent() as agent:
            action = agent.reset(observations[0])
            for t in range(9):
                chosen.append(action)
                log_probs.append(agent.log_prob)
                action = agent.step(observations[t + 1], rewards[t], t == 8 and terminated, t == 8)
        uploaded.send([Trajectory(observations, chosen, rewards, terminated, log_probs)])
        assert stepped.update().td_errors == approx(uploaded.update().td_errors, abs=1e-5)
    ours, theirs = (safetensors.numpy.load(run.weights()) for run in (stepped, uploaded))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert ours["critic.approximator.layers.2.weight"].any()


@every_variant
def test_a_rule_that_cannot_use_the_data_says_so_and_learns_nothing(table, variant):
    run, rule = table(**variant), variant["rule"]
    for data, cause, refuses in (
        ([Trajectory([0, 1], [0], [1], True)], "without log_probs", rule not in ("td", "monte_carlo")),
        (
            Transitions([0], [0], [1], [1], [True], [HALF]),
            "loose transitions",
            rule in ("monte_carlo", "policy_gradient") or variant.get("backup") == "sarsa",
        ),
    ):
        for call in (run.send, run.update, run.targets):
            before = state(run)
            if refuses:
                with invalid(cause):
                    call(data)
            else:
                call(data)
            assert (state(run) == before) == (refuses or call == run.targets)


def test_an_update_may_name_another_rule_if_the_model_and_the_experience_suit_it(table):
    run = table(rule="td", critic="v", replay=False, learning_rate=1)
    run.send([Trajectory([0, 1, 2], [0, 0], [1, 1], True)])
    with invalid("retrace needs critic=q"):
        run.update(rule="retrace")
    with invalid("hidden_size is not one that rule td reads"):
        run.update(hidden_size=3)
    with refused("FAILED_PRECONDITION", "without log_probs"):
        run.update(rule="actor_critic")
    update = run.update(rule="monte_carlo")
    assert run.values([0, 1]).v == approx([1.9, 1])
    assert update.metrics["critic_loss"] == approx((1.9**2 + 1) / 4)
    assert update.metrics["gradient_norm"] == approx(math.hypot(1.9, 1) / 2)
    assert (update.td_errors, update.version) == (approx([1, 1]), 1)


def test_a_q_critic_values_given_continuous_actions_and_leads_the_policy_to_the_best(new_run):
    run = new_run(
        Discrete(1), Box(shape=(1,)), critic="q", horizon=1, learning="lockstep", critic_learning_rate=0.002
    )
    with run.agents() as agents:
        for _ in range(400):
            agents.step([0] * 128, -((agents.reset([0] * 128)[:, 0] - 1) ** 2), terminated=True)
    values = run.values([0] * 3, actions=[[0.5], [1], [1.5]])
    assert values.q == approx([-0.25, 0, -0.25], abs=0.12)
    assert values.advantages == approx(values.q - values.v)
    assert run.policy([0]).actions[0, 0] == approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("spaces", "settings", "cause"),
    [
        ((), {"rule": "td", "model": "table"}, "table needs discrete"),
        ((None, Box(-1, 1, (1,))), {"rule": "td"}, "use off_policy"),
        ((), {"rule": "retrace", "critic": "v"}, "needs critic=q"),
        ((), {"rule": "td", "clip": 0.1}, "clip would have no effect"),
        ((), {"rule": "monte_carlo", "lambda_": 0.5}, "use td"),
        ((), {"rule": "monte_carlo", "replay": True}, "whole episodes"),
        ((), {"rule": "monte_carlo", "first_visit": True}, "discrete observations"),
        ((Discrete(2),), {"rule": "td", "step_size_power": 0.3}, "would not converge"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(new_run, spaces, settings, cause):
    with invalid(cause):
        new_run(*spaces, **settings)
