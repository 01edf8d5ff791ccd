"""Actor-critic: θ += α δ ∇log π(a|s), with a critic that minimises δ²/2 (Sutton and Barto, ch. 13).

That is the rule at horizon 1 and one epoch. A longer horizon turns δ into a λ advantage, V-trace
corrects it for actions that another policy chose, and clipped ratios make several epochs safe.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from bellwire_server.experience.tape import Tape, following
from bellwire_server.models.distributions import ClippedNormal
from bellwire_server.models.model import Model
from bellwire_server.operators.losses import clipped_surrogate
from bellwire_server.operators.returns import td_errors, vtrace
from bellwire_server.rules.rule import Columns, Rule

OVERSHOOT_WEIGHT = 0.02


@dataclass(frozen=True, kw_only=True)
class ActorCritic(Rule):
    critic_learning_rate: float
    lambda_: float = 0.95
    clip: float = 0.2
    entropy_weight: float = 0.0
    vtrace: bool = True
    max_ratio: float = 3.0
    normalize_advantages: bool = True

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"critic_learning_rate": min(3 * given.get("learning_rate", cls.learning_rate), 1)}

    def rate(self, part: str) -> float:
        return self.critic_learning_rate if part == "critic" else self.learning_rate

    def targets(self, model: Model, tape: Tape) -> Columns:
        features = model.encoder(tape.observations)
        values = model.critic(features)
        log_probs = model.distribution(features, tape.masks).log_prob(tape.actions)
        ratios = (log_probs - tape.log_probs).exp() if self.vtrace else torch.ones_like(log_probs)
        discounts, lambdas = tape.discounts(self.gamma), tape.lambdas(self.lambda_)
        errors = td_errors(values, tape.rewards, discounts, following(values))
        corrections, advantages = vtrace(errors, discounts, lambdas, ratios)
        return {
            "values": values,
            "td_errors": errors,
            "targets": values + corrections,
            "advantages": advantages,
            "ratios": ratios.clamp(max=self.max_ratio),
            "log_probs": log_probs,
        }

    def losses(self, model: Model, rows: Columns) -> Columns:
        policy = model.distribution(rows["features"], rows["masks"])
        # V-trace has corrected for the policy that acted, so ratios are to the one that began the batch.
        ratios = (policy.log_prob(rows["actions"]) - rows["log_probs"]).clamp(max=20).exp()
        advantages = rows["advantages"]
        if self.normalize_advantages:
            advantages = model.advantages.standardize(advantages)
        # The mean comes off first: it is a baseline only under the policy that the ratios lead to.
        policy_loss = clipped_surrogate(ratios, rows["ratios"] * advantages, self.clip or torch.inf)
        critic_loss = model.critic.loss(rows["features"], rows["targets"])
        entropy = policy.entropy()
        loss = policy_loss + critic_loss
        if isinstance(policy, ClippedNormal):
            loss = loss + OVERSHOOT_WEIGHT * policy.overshoot()
        return {
            "loss": loss - self.entropy_weight * entropy if self.entropy_weight else loss,
            "policy_loss": policy_loss,
            "critic_loss": critic_loss,
            "entropy": entropy,
        }
