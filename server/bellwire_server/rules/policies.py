"""What the policy-gradient rules share: V-trace, the terms around the policy's loss, and their defaults."""

import torch
from torch import Tensor

from bellwire_server.experience.tape import Tape, following
from bellwire_server.models.distributions import ClippedNormal, Distribution, Joint
from bellwire_server.operators.backups import td_errors
from bellwire_server.operators.returns import vtrace
from bellwire_server.rules.batches import Columns, Minibatch, means
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft, Settings

# The weight of the penalty on a mean action that lies beyond its bounds.
OVERSHOOT_WEIGHT = 0.02


def policy_defaults(run: Draft, learning_rate: float, max_minibatches: int) -> Defaults:
    """Returns the default settings that the policy-gradient rules share.

    `learning_rate` and `max_minibatches` are the calling rule's defaults for a network. A table ignores them.
    """
    defaults: Defaults = {
        "critic": "v",
        "entropy_weight": 0.0,
        "vtrace": True,
        "max_ratio": 3.0,
        "max_kl": 0.05,
        "normalize_advantages": True,
    }
    if run.tabular:
        return defaults | {"learning_rate": 0.1, "critic_learning_rate": run.learning_rate}
    return defaults | {
        "learning_rate": learning_rate,
        "critic_learning_rate": min(round(3 * (run.learning_rate or 0.0), 15), 1.0),
        "max_minibatches": max_minibatches,
    }


def importance_ratios(log_probs: Tensor, tape: Tape, settings: Settings) -> Tensor:
    """π/μ, up to `max_ratio`, or 1 without V-trace. Where μ is unknown it is 0, and nothing is learned."""
    if not settings.vtrace:
        return tape.known().float()
    return torch.exp(log_probs - tape.log_probs).clamp(max=settings.max_ratio)


def vtrace_targets(rule: Rule, tape: Tape, values: Tensor, rhos: Tensor) -> Columns:
    """V-trace's targets and advantages, from each row's V(s) and clipped ratio ρ."""
    model = rule.model
    discounts = tape.discounts(rule.settings.gamma)
    lambdas = tape.lambdas(rule.settings.lambda_)
    bounded = model.bounded(values)
    next_values = following(bounded)
    errors = td_errors(bounded, tape.rewards, discounts, next_values)
    corrections, advantages = vtrace(errors, discounts, lambdas, rhos, rhos)
    return {
        "values": values,
        "next_values": next_values,
        "targets": bounded + corrections,
        "advantages": model.arms.mix(advantages),
        "traces": lambdas * following(rhos),
    }


def weighted_advantages(rule: Rule, rows: Minibatch) -> Tensor:
    """The advantages, standardised if the run asks for that, times their importance weights."""
    advantages = rows["advantages"]
    # Centre the advantages before importance weighting, or the baseline is biased.
    if rule.settings.normalize_advantages and rule.model.advantages is not None:
        advantages = rule.model.advantages.standardize(advantages)
    return rows["importance_weights"] * advantages


def descend_with_critic(rule: Rule, rows: Minibatch, policy: Distribution, policy_loss: Tensor) -> Columns:
    """A gradient step on the policy's loss, the entropy bonus and the critic's loss, if there is a critic."""
    critic = rule.model.critic
    columns = {"policy_loss": policy_loss, "entropy": policy.entropy(), "importance_weight": rows["ratios"]}
    loss = policy_loss
    if rule.settings.entropy_weight:
        loss = loss - rule.settings.entropy_weight * columns["entropy"]
    if isinstance(policy, ClippedNormal | Joint):
        loss = loss + OVERSHOOT_WEIGHT * policy.overshoot()
    if critic is not None:
        critic_loss = critic.loss(rows["features"], rows["actions"], rows["targets"])
        loss = loss + critic_loss
        columns["critic_loss"] = critic_loss
    norm = rule.descend(loss, rows)
    return means(rows, loss=loss, **columns) | {"gradient_norm": norm}
