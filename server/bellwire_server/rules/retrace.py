"""Retrace: multi-step Q targets from any behaviour  (Munos et al. 2016; Badia et al. 2020).

    R Q(x, a) = Q(x, a) + Σ_t γ^t (Π_{s=1..t} c_s) δ_t       c = λ min(1, π/μ)
    δ_t = r_t + γ E_π Q(x_{t+1}, ·) − Q(x_t, a_t)

Q is the target network's, and π follows the online one. Two heads learn under that one π.
"""

from bellwire.settings import bad_settings
from bellwire_server.experience.tape import Lacks, Tape, following
from bellwire_server.operators.returns import retrace_traces, traced_returns
from bellwire_server.rules import values
from bellwire_server.rules.batches import Columns, Minibatch, rewards_and_discounts
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft, Settings


class Retrace(Rule):
    critics = ("q",)

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        return values.replay_defaults(run) | {
            "critic": "q",
            "target_policy": "greedy",
            "policy": "network" if run.target_policy == "network" else "epsilon_greedy",
            "replay": True,
            "lambda_": 0.95,
        }

    @classmethod
    def check(cls, run: Draft) -> None:
        if run.target_policy not in ("greedy", run.policy):
            message = f"target_policy={run.target_policy} needs policy={run.target_policy}"
            raise bad_settings(message, "target_policy", "policy")

    @classmethod
    def needs(cls, settings: Settings) -> Lacks:
        return Lacks.LOG_PROBS if settings.lambda_ else Lacks.NOTHING

    @classmethod
    def evaluated_policy(cls, settings: Settings) -> str:
        return settings.target_policy

    @classmethod
    def serves_arms(cls, settings: Settings) -> bool:
        return settings.policy == "epsilon_greedy"

    def targets(self, tape: Tape) -> Columns:
        critic = values.estimate(self, tape)
        ratios = (critic.probs.log() - tape.log_probs).exp()
        traces = retrace_traces(tape.lambdas(self.settings.lambda_), following(ratios))
        rewards, discounts = rewards_and_discounts(self.model, tape, self.settings.gamma)
        next_values = following(critic.expected)
        targets = traced_returns(rewards, discounts, next_values, following(critic.taken), traces)
        return critic.columns(self.model, next_values, targets, traces)

    def gradient_step(self, rows: Minibatch) -> Columns:
        return values.regress_on_targets(self, rows)
