"""Retrace: multi-step Q targets from any behaviour  (Munos et al. 2016; Badia et al. 2020).

    R Q(x, a) = Q(x, a) + Σ_t γ^t (Π_{s=1..t} c_s) δ_t       c = λ min(1, π/μ)
    δ_t = r_t + γ E_π Q(x_{t+1}, ·) − Q(x_t, a_t)

Q is the target network's, and π follows the online one. Two heads learn under that one π.
"""

from dataclasses import dataclass
from typing import Any

from bellwire.errors import invalid
from bellwire_server.experience.tape import Lacks, Tape, following
from bellwire_server.models.model import Model, ModelSettings
from bellwire_server.operators.returns import retrace_traces, traced_returns
from bellwire_server.rules.rule import Columns, Given, Rule, rewards_of
from bellwire_server.rules.values import estimate, replay_defaults


@dataclass(frozen=True, kw_only=True)
class Retrace(Rule):
    critics = ("q",)

    lambda_: float = 0.95
    target_policy: str = "greedy"

    @classmethod
    def defaults(cls, given: Given) -> dict[str, Any]:
        policy = "network" if given.get("target_policy") == "network" else "epsilon_greedy"
        return super().defaults(given) | replay_defaults(given) | {"replay": True, "policy": policy}

    def check(self, model: ModelSettings, discrete_observations: bool) -> None:
        super().check(model, discrete_observations)
        if self.target_policy not in ("greedy", model.policy):
            raise invalid(f"target_policy={self.target_policy} needs policy={self.target_policy}")

    def needs(self) -> Lacks:
        return Lacks.LOG_PROBS if self.lambda_ else Lacks.NOTHING

    def off_policy(self, model: ModelSettings) -> bool:
        return model.policy == "epsilon_greedy"

    def evaluated(self, model: ModelSettings) -> str:
        return self.target_policy

    def targets(self, model: Model, target: Model, tape: Tape) -> Columns:
        critic = estimate(model, target, tape, self.target_policy)
        ratios = (critic.chances.log() - tape.log_probs).exp()
        traces = retrace_traces(tape.lambdas(self.lambda_), following(ratios))
        next_values = following(critic.expected)
        targets = traced_returns(
            *rewards_of(model, tape, self.gamma), next_values, following(critic.taken), traces
        )
        return critic.columns(model, next_values, targets, traces)
