"""REINFORCE: ∇J = E Σ_t γ^t (G_t − b(s_t)) ∇log π(a_t|s_t)  (Sutton and Barto, ch. 13).

The baseline b is the critic, if there is one. The sum is divided by a whole batch's rows, never by
each episode's length.
"""

import torch

from bellwire.settings import bad_settings
from bellwire_server.experience.tape import Lacks, Tape
from bellwire_server.operators.losses import score_loss
from bellwire_server.rules import policies
from bellwire_server.rules.batches import Columns, Minibatch, features_of
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft, Settings


class PolicyGradient(Rule):
    critics = "v", "none"
    trains_policy = True

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        defaults = policies.policy_defaults(run, learning_rate=1e-3, max_minibatches=2)
        return defaults | {"lambda_": 1.0, "discount_gradient": False}

    @classmethod
    def check(cls, run: Draft) -> None:
        if run.lambda_ != 1:
            message = "policy_gradient looks to the episode's end, so its lambda_ is 1; use actor_critic"
            raise bad_settings(message, "lambda_")

    @classmethod
    def needs(cls, settings: Settings) -> Lacks:
        return Lacks.ORDER | Lacks.ENDING | (Lacks.LOG_PROBS if settings.vtrace else Lacks.NOTHING)

    def targets(self, tape: Tape) -> Columns:
        model, settings = self.model, self.settings
        features = features_of(model, tape)
        log_probs = model.distribution(features, tape.masks).log_prob(tape.actions)
        ratios = policies.importance_ratios(log_probs, tape, settings)
        if model.critic is None:
            # V-trace clips ratios at 1, and bootstraps from the critic for the rest. With no critic they
            # count in full, and the return runs on through a step whose μ is unknown.
            baselines, rhos = torch.zeros_like(tape.rewards), ratios.where(tape.known(), 1)
        else:
            baselines, rhos = model.critic(features), ratios.clamp(max=1)
        weights = ratios
        if settings.discount_gradient:
            times = torch.arange(len(ratios), device=ratios.device)[:, None] - tape.starts()
            weights = ratios * torch.full_like(ratios, settings.gamma) ** times
        columns = policies.vtrace_targets(self, tape, baselines, rhos)
        return columns | {"ratios": ratios, "importance_weights": weights}

    def gradient_step(self, rows: Minibatch) -> Columns:
        policy = self.model.distribution(rows["features"], rows["masks"])
        policy_loss = score_loss(policy.log_prob(rows["actions"]), policies.weighted_advantages(self, rows))
        return policies.descend_with_critic(self, rows, policy, policy_loss)
