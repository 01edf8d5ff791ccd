"""What the theory promises, on random MDPs."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import exact
from bellwire import Discrete
from bellwire_server.devices import Graphs
from bellwire_server.experience.tape import STEP, TERMINAL, Tape
from bellwire_server.models.networks import Networks
from bellwire_server.operators import backups
from bellwire_server.operators.transforms import h, h_inverse, mix
from bellwire_server.settings.spec import RunSpec
from mdps import ACTIONS, STATES, optimal_q, random_mdp, random_policy, random_q

RANDOM, LAMBDAS = st.integers(0, 2**32).map(np.random.default_rng), st.floats(0, 1)


def distance(a, b):
    return (a - b).abs().max().item()


def iterate(operator, q, times=150):
    for _ in range(times):
        q = operator(q)
    return q


@given(RANDOM, LAMBDAS)
def test_bellman_and_retrace_contract_by_gamma(random, lambda_):
    mdp, policy, a, b = (
        random_mdp(random, ending=0),
        random_policy(random),
        random_q(random),
        random_q(random),
    )
    for operator in (
        partial(exact.bellman, mdp, policy),
        lambda q: exact.bellman(mdp, backups.greedy(q), q),
        partial(exact.retrace, mdp, policy, random_policy(random), lambda_),
    ):
        assert distance(operator(a), operator(b)) <= mdp.gamma * distance(a, b) + 1e-9


@given(RANDOM, LAMBDAS)
def test_the_fixed_points_are_q_pi_and_its_transform(random, lambda_):
    mdp, policy = random_mdp(random), random_policy(random)
    truth = exact.action_values(mdp, policy)
    retrace = partial(exact.retrace, mdp, policy, random_policy(random), lambda_)
    for operator in (partial(exact.bellman, mdp, policy), retrace):
        assert distance(iterate(operator, random_q(random), 100), truth) < 1e-6
        assert distance(iterate(partial(exact.transformed, operator), random_q(random), 100), h(truth)) < 1e-5


@given(RANDOM, LAMBDAS)
def test_greedy_retrace_reaches_q_star_under_any_behaviour_that_tries_every_action(random, lambda_):
    mdp, behaviour = random_mdp(random), random_policy(random)
    q = iterate(lambda q: exact.retrace(mdp, backups.greedy(q), behaviour, lambda_, q), random_q(random))
    assert distance(q, optimal_q(mdp)) < 1e-6


@given(RANDOM, st.floats(0, 2))
def test_two_transformed_heads_under_one_policy_are_one_head_on_the_mixed_reward(random, beta):
    extrinsic, behaviour = random_mdp(random), random_policy(random)
    intrinsic = extrinsic._replace(rewards=random_q(random))
    both = extrinsic._replace(rewards=extrinsic.rewards + beta * intrinsic.rewards)
    heads = torch.stack([random_q(random), random_q(random)], 2)
    single = h(mix(h_inverse(heads), beta)[..., 0])

    def improved(mdp, policy, q):
        return exact.transformed(partial(exact.retrace, mdp, policy, behaviour, 0.9), q)

    for _ in range(5):
        shared = backups.greedy(mix(h_inverse(heads), beta)[..., 0])
        heads = torch.stack(
            [improved(extrinsic, shared, heads[..., 0]), improved(intrinsic, shared, heads[..., 1])], 2
        )
        single = improved(both, backups.greedy(single), single)
        assert distance(h(mix(h_inverse(heads), beta)[..., 0]), single) < 1e-8


def all_episodes(mdp, policy, state=0):
    """Each as (probability, [(state, action), ...]), for an MDP whose states only rise."""
    for action in range(ACTIONS):
        chance, onward = policy[state, action].item(), mdp.transitions[state, action].tolist()
        yield chance * (1 - sum(onward)), [(state, action)]
        for later in np.flatnonzero(onward):
            for rest_chance, rest in all_episodes(mdp, policy, later):
                yield chance * onward[later] * rest_chance, [(state, action), *rest]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("critic", "off_policy"), [("none", False), ("v", False), ("none", True)])
def test_the_rules_expected_gradient_is_that_of_finite_differences(seed, critic, off_policy):
    random = np.random.default_rng(seed)
    mdp, logits = random_mdp(random, gamma=0.8), random_q(random) / 20
    mdp = mdp._replace(transitions=mdp.transitions * torch.ones(STATES, STATES).triu(1)[:, None])
    behaviour = random_policy(random) if off_policy else logits.softmax(1)
    settings = {"rule": "policy_gradient", "model": "table", "critic": critic, "gamma": 0.8, "max_ratio": 1e6}
    spec = RunSpec.create(Discrete(STATES), Discrete(ACTIONS), settings | {"discount_gradient": True})
    cpu = torch.device("cpu")
    rule = spec.rule(spec.settings, Networks(), lambda: spec.build_model(cpu), Graphs(cpu), random)
    model = rule.model
    model.flat.copy_(torch.from_numpy(random.normal(size=len(model.flat))))  # Any baseline will do.
    model.policy.approximator.entries.data.copy_(logits)

    # Under another behaviour, an episode's share of the states that it reaches is corrected here, as
    # the rule corrects only for the action and for what follows it.
    rows = []
    for chance, steps in all_episodes(mdp, behaviour):
        for state, action in steps:
            rows.append(
                (STEP, state, action, behaviour[state, action].log(), mdp.rewards[state, action], chance)
            )
            chance *= (logits.softmax(1) / behaviour)[state, action].item()
        rows.append((TERMINAL, 0, 0, 0.0, 0.0, 0.0))
    roles, states, actions, *numbers = (torch.tensor(column)[:, None] for column in zip(*rows, strict=True))
    log_probs, rewards, chances = (column.float() for column in numbers)
    tape = Tape(
        roles=roles,
        observations=states,
        masks=None,
        actions=actions,
        log_probs=log_probs,
        rewards=rewards,
        states=None,
    )
    with torch.no_grad():
        batch = rule.targets(tape)
    # At a rate of 1, a table's first step moves each logit by its gradient over its state's visits.
    rule.configure(dataclasses.replace(spec.settings, learning_rate=1.0))
    shares = 1000 * chances / len(states)  # A large step loses less to rounding.
    rule.gradient_step(batch | {"features": states, "masks": None, "actions": actions, "shares": shares})
    visits = torch.bincount(states[roles == STEP], minlength=STATES)[:, None]
    gradient = (model.policy.approximator.entries.detach() - logits) * visits / 1000

    def value(logits):
        return (logits.softmax(1) * exact.action_values(mdp, logits.softmax(1)))[0].sum()

    nudges = 1e-6 * torch.eye(logits.numel(), dtype=torch.float64).view(-1, STATES, ACTIONS)
    differences = [(value(logits + nudge) - value(logits - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(gradient.ravel(), differences, atol=1e-5)


def test_h_keeps_its_precision_in_float32_from_a_millionth_to_a_million():
    z = torch.logspace(-6, 6, 1000) * torch.tensor([1, -1]).repeat(500)
    assert ((h_inverse(h(z)) - z) / z).abs().max() < 1e-6
