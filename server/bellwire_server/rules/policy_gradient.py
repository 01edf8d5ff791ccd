"""REINFORCE: ∇J = E Σ_t γ^t (G_t − b(s_t)) ∇log π(a_t|s_t)  (Sutton and Barto, ch. 13).

The baseline b is the critic, if there is one. The sum is divided by a whole batch's rows, never by
each episode's length.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bellwire.errors import invalid
from bellwire_server.experience.tape import Lacks, Tape
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.operators.losses import score_loss
from bellwire_server.rules.policies import PolicyRule
from bellwire_server.rules.rule import Columns, features_of


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(PolicyRule):
    critics = "v", "none"

    learning_rate: float = 1e-3
    max_minibatches: int = 2
    lambda_: float = 1.0
    discount_gradient: bool = False

    def check(self, model: ModelSettings, discrete_observations: bool) -> None:
        super().check(model, discrete_observations)
        if self.lambda_ != 1:
            raise invalid("policy_gradient looks to the episode's end, so its lambda_ is 1; use actor_critic")

    def needs(self) -> Lacks:
        return super().needs() | Lacks.ORDER | Lacks.ENDING

    def targets(self, model: Model, target: Model, tape: Tape) -> Columns:
        features = features_of(model, tape)
        ratios = self.ratios(model.distribution(features, tape.masks).log_prob(tape.actions), tape)
        if model.critic is None:
            # V-trace clips ratios at 1 and leaves the rest to the critic. Without one they count in full,
            # and the return runs on through a step whose μ is unknown, as nothing could stand in for it.
            rhos = ratios.where(tape.known(), 1)
            columns = self.state_targets(model, tape, torch.zeros_like(tape.rewards), rhos)
        else:
            columns = self.state_targets(model, tape, model.critic(features), ratios.clamp(max=1))
        emphasis = ratios
        if self.discount_gradient:
            times = torch.arange(len(ratios), device=ratios.device)[:, None] - tape.starts()
            emphasis = ratios * torch.full_like(ratios, self.gamma) ** times
        return columns | {"ratios": ratios, "emphasis": emphasis}

    def policy_loss(self, log_probs: Tensor, advantages: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        return score_loss(log_probs, advantages)
