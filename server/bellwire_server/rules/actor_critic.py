"""Actor-critic: θ += α δ ∇log π(a|s), with a critic that minimises δ²/2 (Sutton and Barto, ch. 13).

That is the rule at horizon 1 and one epoch. A longer horizon turns δ into a λ advantage, V-trace
corrects it for actions that another policy chose, and clipped ratios make several epochs safe.
"""

from dataclasses import dataclass

import torch

from bellwire_server.experience.tape import Tape, following
from bellwire_server.models.model import Model
from bellwire_server.operators.losses import clipped_surrogate
from bellwire_server.operators.returns import td_errors, vtrace
from bellwire_server.rules.rule import Columns, Rule


@dataclass(frozen=True, kw_only=True)
class ActorCritic(Rule):
    lambda_: float = 0.9
    epochs: int = 2
    clip: float = 0.2
    entropy_weight: float = 0.0
    vtrace: bool = True
    normalize_advantages: bool = True

    def targets(self, model: Model, tape: Tape) -> Columns:
        features = model.encoder(tape.observations)
        values = model.critic(features)
        log_probs = model.distribution(features, tape.masks).log_prob(tape.actions)
        ratios = (log_probs - tape.log_probs).exp() if self.vtrace else torch.ones_like(log_probs)
        discounts = tape.discounts(self.gamma)
        errors = td_errors(values, tape.rewards, discounts, following(values))
        advantages = vtrace(errors, discounts, tape.lambdas(self.lambda_), ratios)
        return {
            "values": values,
            "td_errors": errors,
            "targets": values + advantages,
            "advantages": advantages,
            "log_probs": log_probs,
        }

    def losses(self, model: Model, rows: Columns) -> Columns:
        policy = model.distribution(rows["features"], rows["masks"])
        # V-trace has corrected for the policy that acted, so ratios are to the one that began the batch.
        ratios = (policy.log_prob(rows["actions"]) - rows["log_probs"]).clamp(max=20).exp()
        advantages = rows["advantages"]
        if self.normalize_advantages:
            advantages = model.advantages.standardize(advantages)
        policy_loss = clipped_surrogate(ratios, advantages, self.clip or torch.inf)
        critic_loss = model.critic.loss(rows["features"], rows["targets"])
        entropy = policy.entropy()
        loss = policy_loss + critic_loss
        return {
            "loss": loss - self.entropy_weight * entropy if self.entropy_weight else loss,
            "policy_loss": policy_loss,
            "critic_loss": critic_loss,
            "entropy": entropy,
        }
