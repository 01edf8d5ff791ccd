"""What the rules that train a policy share: their settings, V-trace, and the loss around the policy's own."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bellwire.errors import invalid
from bellwire_server.experience.tape import Lacks, Tape, following
from bellwire_server.models.distributions import ClippedNormal, Joint
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.operators.backups import td_errors
from bellwire_server.operators.returns import vtrace
from bellwire_server.rules.rule import Columns, Given, Rule

OVERSHOOT_WEIGHT = 0.02


@dataclass(frozen=True, kw_only=True)
class PolicyRule(Rule):
    trains_policy = True

    learning_rate: float = 1.5e-3
    critic_learning_rate: float
    lambda_: float
    entropy_weight: float = 0.0
    vtrace: bool = True
    max_ratio: float = 3.0
    max_kl: float = 0.05
    normalize_advantages: bool = True

    @classmethod
    def defaults(cls, given: Given) -> dict[str, Any]:
        if given["model"] == "table":
            rate = given.get("learning_rate", 0.1)
            return {"learning_rate": rate, "critic_learning_rate": rate, "max_minibatches": 1, "max_kl": 0.0}
        return {"critic_learning_rate": min(round(3 * given.get("learning_rate", cls.learning_rate), 15), 1)}

    def check(self, model: ModelSettings, discrete_observations: bool) -> None:
        super().check(model, discrete_observations)
        if model.policy != "network":
            raise invalid("this rule trains a policy network, and so needs a run with policy=network")

    def unused(self, model: ModelSettings) -> set[str]:
        unused = {
            "normalize_advantages": model.model == "table",
            "max_kl": model.model == "table",
            "critic_learning_rate": model.critic == "none",
            "max_ratio": not self.vtrace,
        }
        return super().unused(model) | {name for name, is_unused in unused.items() if is_unused}

    def needs(self) -> Lacks:
        return Lacks.LOG_PROBS if self.vtrace else Lacks.NOTHING

    def rate(self, part: str) -> float:
        return self.critic_learning_rate if part == "critic" else self.learning_rate

    def ratios(self, log_probs: Tensor, tape: Tape) -> Tensor:
        """π/μ, up to `max_ratio`. It is 0 where μ is unknown, so such a step teaches nothing."""
        if not self.vtrace:
            return tape.known().float()
        return torch.exp(log_probs - tape.log_probs).clamp(max=self.max_ratio)

    def state_targets(self, model: Model, tape: Tape, values: Tensor, rhos: Tensor) -> Columns:
        """V-trace's targets and advantages, from each row's V(s)."""
        discounts, lambdas = tape.discounts(self.gamma), tape.lambdas(self.lambda_)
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

    @abstractmethod
    def policy_loss(self, log_probs: Tensor, advantages: Tensor, rows: Mapping[str, Tensor]) -> Tensor: ...

    def losses(self, model: Model, rows: Mapping[str, Tensor]) -> Columns:
        policy, advantages = model.distribution(rows["features"], rows["masks"]), rows["advantages"]
        if self.normalize_advantages and model.advantages is not None:
            advantages = model.advantages.standardize(advantages)
        # The mean has come off first: it is a baseline only under the policy that the emphasis leads to.
        loss = self.policy_loss(policy.log_prob(rows["actions"]), rows["emphasis"] * advantages, rows)
        losses = {"policy_loss": loss, "entropy": policy.entropy(), "importance_weight": rows["ratios"]}
        if self.entropy_weight:
            loss = loss - self.entropy_weight * losses["entropy"]
        if isinstance(policy, ClippedNormal | Joint):
            loss = loss + OVERSHOOT_WEIGHT * policy.overshoot()
        if model.critic is not None:
            losses |= super().losses(model, rows)
            loss = loss + losses["critic_loss"]
        return losses | {"loss": loss}
