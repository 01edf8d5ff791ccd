"""Actor-critic: θ += α δ ∇log π(a|s), with a critic that minimises δ²/2  (Sutton and Barto, ch. 13).

That is the rule at horizon 1 and one epoch. A longer horizon turns δ into a λ advantage, V-trace
corrects it for actions that another policy chose, and clipped ratios make several steps safe.
A Q critic learns by Retrace, and weights the score by Q(s, a) − E_π Q(s, ·).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bellwire_server.experience.tape import Tape, following
from bellwire_server.models.model import Model
from bellwire_server.operators.losses import clipped_surrogate
from bellwire_server.operators.returns import retrace_traces, traced_returns
from bellwire_server.rules.policies import PolicyRule
from bellwire_server.rules.rule import Columns, Given, features_of


@dataclass(frozen=True, kw_only=True)
class ActorCritic(PolicyRule):
    critics = "v", "q"

    lambda_: float = 0.98
    clip: float = 0.2

    @classmethod
    def defaults(cls, given: Given) -> dict[str, Any]:
        if given["model"] == "table":
            return super().defaults(given)
        # With less foresight than this, LunarLander settles for hovering. Memory brings a horizon of its own.
        horizon = {"horizon": 32} if given["memory"] == "none" else {}
        return super().defaults(given) | horizon | {"max_minibatches": 16}

    def targets(self, model: Model, target: Model, tape: Tape) -> Columns:
        assert model.critic is not None
        features = features_of(model, tape)
        policy = model.distribution(features, tape.masks)
        log_probs = policy.log_prob(tape.actions)
        ratios, values = self.ratios(log_probs, tape), model.critic.expected(features, policy)
        columns = {"old_log_probs": log_probs, "ratios": ratios, "emphasis": ratios}
        if model.settings.critic == "v":
            return columns | self.state_targets(model, tape, values, ratios.clamp(max=1))

        q, next_values = model.critic(features, tape.actions), following(model.bounded(values))
        traces = retrace_traces(tape.lambdas(self.lambda_), following(ratios))
        return columns | {
            "values": q,
            "next_values": next_values,
            "targets": traced_returns(
                tape.rewards, tape.discounts(self.gamma), next_values, following(model.bounded(q)), traces
            ),
            "advantages": model.arms.mix(q - values),
            "traces": traces,
        }

    def policy_loss(self, log_probs: Tensor, advantages: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        # The emphasis has corrected for the policy that acted, so ratios are to the one that began the batch.
        ratios = (log_probs - rows["old_log_probs"]).clamp(max=20).exp()
        return clipped_surrogate(ratios, advantages, self.clip or torch.inf)
