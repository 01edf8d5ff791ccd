"""The operators on every case in tests/maths/vectors. Each adapter turns rlax's conventions into ours."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from bellwire_server.operators import backups, losses, returns, transforms

FILES = [json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("vectors").glob("*.json"))]
CASES = [
    pytest.param(file["function"], case, id=f"{file['function']}-{number}")
    for file in FILES
    for number, case in enumerate(file["cases"])
]


def one_row(q):
    return q[None, :, None]


def q_error(q_tm1, a_tm1, r_t, discount_t, next_value):
    return backups.td_errors(backups.taken(one_row(q_tm1), a_tm1.view(1, 1)), r_t, discount_t, next_value)


def expected_sarsa(q_t, probs_a_t, **step):
    return q_error(**step, next_value=backups.expectation(one_row(q_t), probs_a_t.view(1, -1)))


def double_q_learning(q_t_value, q_t_selector, **step):
    return expected_sarsa(q_t_value, backups.greedy(q_t_selector[None]), **step)


def retrace(q_tm1, q_t, a_tm1, a_t, r_t, discount_t, pi_t, mu_t, lambda_, eps, tx_pair=None):
    a_t = a_t[:, None]
    traces = returns.retrace_traces(lambda_, pi_t.gather(1, a_t)[:, 0] / (mu_t + eps))
    assert tx_pair in (None, "SIGNED_HYPERBOLIC_PAIR")
    # A critic with value_transform applies h⁻¹ to its outputs, and h to its targets.
    q_t = transforms.h_inverse(q_t) if tx_pair else q_t
    expected, taken = backups.expectation(q_t[..., None], pi_t), backups.taken(q_t[..., None], a_t)
    targets = returns.traced_returns(r_t, discount_t, expected[:, 0], taken[:, 0], traces)
    targets = transforms.h(targets) if tx_pair else targets
    return targets - backups.taken(q_tm1[..., None], a_tm1[:, None])[:, 0]


def vtrace(v_tm1, v_t, r_t, discount_t, rho_tm1, lambda_, clip_rho_threshold, clip_pg_rho_threshold):
    errors, rhos = backups.td_errors(v_tm1, r_t, discount_t, v_t), rho_tm1.clamp(max=clip_rho_threshold)
    corrections, advantages = returns.vtrace(errors, discount_t, lambda_, rhos, rho_tm1.clamp(max=1))
    weighted = rho_tm1.clamp(max=clip_pg_rho_threshold) * advantages
    return {"errors": corrections, "pg_advantage": weighted, "q_estimate": v_tm1 + advantages}


def policy_gradient_loss(logits_t, a_t, adv_t, w_t):
    log_probs = logits_t.requires_grad_().log_softmax(1).gather(1, a_t[:, None])[:, 0]
    loss = (w_t * losses.score_loss(log_probs, adv_t)).mean()
    return {"loss": loss.detach(), "grad_logits_t": torch.autograd.grad(loss, logits_t)[0]}


def n_step(r_t, discount_t, v_t, lambda_t, n=0):
    return returns.lambda_returns(r_t, discount_t, v_t.expand_as(r_t), lambda_t.expand_as(r_t), int(n))


ADAPTERS = {
    "clipped_surrogate_pg_loss": lambda prob_ratios_t, adv_t, epsilon: losses.clipped_surrogate(
        prob_ratios_t, adv_t, epsilon.item()
    ).mean(),
    "discounted_returns": lambda **inputs: n_step(**inputs, lambda_t=torch.ones(1)),
    "double_q_learning": double_q_learning,
    "expected_sarsa": expected_sarsa,
    "lambda_returns": lambda lambda_, **inputs: n_step(**inputs, lambda_t=lambda_),
    "n_step_bootstrapped_returns": n_step,
    "policy_gradient_loss": policy_gradient_loss,
    "q_learning": lambda q_t, **step: double_q_learning(q_t, q_t, **step),
    "retrace": retrace,
    "sarsa": lambda q_t, a_t, **step: q_error(**step, next_value=backups.taken(one_row(q_t), a_t.view(1, 1))),
    "signed_hyperbolic": lambda x, eps: transforms.h(x, eps.item()),
    "signed_parabolic": lambda x, eps: transforms.h_inverse(x, eps.item()),
    "td_learning": lambda v_tm1, r_t, discount_t, v_t: backups.td_errors(v_tm1, r_t, discount_t, v_t),
    "transformed_retrace": retrace,
    "truncated_generalized_advantage_estimation": lambda r_t, discount_t, lambda_, values: returns.gae(
        backups.td_errors(values[:-1], r_t, discount_t, values[1:]), discount_t, lambda_
    ),
    "vtrace_td_error_and_advantage": vtrace,
}


def as_input(name, value):
    dtype = torch.int64 if name in ("a_t", "a_tm1") else torch.float64
    return value if isinstance(value, str) else torch.tensor(value, dtype=dtype)


@pytest.mark.parametrize(("function", "case"), CASES)
def test_an_operator_gives_what_rlax_gave(function, case):
    ours = ADAPTERS[function](**{name: as_input(name, value) for name, value in case["inputs"].items()})
    theirs = case["expected"]
    pairs = [(ours[name], theirs[name]) for name in theirs] if isinstance(theirs, dict) else [(ours, theirs)]
    for result, expected in pairs:
        np.testing.assert_allclose(result.reshape(np.shape(expected)), expected, rtol=1e-9, atol=1e-9)


def test_the_vectors_are_there():
    assert CASES
