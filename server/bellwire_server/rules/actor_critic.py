"""Actor-critic: θ += α δ ∇log π(a|s), with a critic that minimises δ²/2  (Sutton and Barto, ch. 13).

That is the rule at horizon 1 and one epoch. A longer horizon turns δ into a λ advantage, V-trace
corrects it for actions that another policy chose, and clipped ratios make several steps safe.
A Q critic learns by Retrace, and weights the score by Q(s, a) − E_π Q(s, ·).
"""

import torch

from bellwire.settings import bad_settings
from bellwire_server.experience.tape import Lacks, Tape, following
from bellwire_server.operators.losses import clipped_surrogate
from bellwire_server.operators.returns import retrace_traces, traced_returns
from bellwire_server.rules import policies
from bellwire_server.rules.batches import Columns, Minibatch, features_of
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft, Settings


class ActorCritic(Rule):
    critics = "v", "q"
    trains_policy = True

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        defaults = policies.policy_defaults(run, learning_rate=1.5e-3, max_minibatches=16)
        if not (run.tabular or run.state_size):
            # With a shorter horizon, LunarLander settles for hovering.
            defaults["horizon"] = 32
        return defaults | {"lambda_": 0.98, "clip": 0.2}

    @classmethod
    def check(cls, run: Draft) -> None:
        if run.critic == "q" and run.discrete_actions and not run.one_choice:
            message = "actor_critic with critic=q needs one Discrete action, or only floats; use off_policy"
            raise bad_settings(message, "critic")

    @classmethod
    def needs(cls, settings: Settings) -> Lacks:
        return Lacks.LOG_PROBS if settings.vtrace else Lacks.NOTHING

    def targets(self, tape: Tape) -> Columns:
        model, settings = self.model, self.settings
        assert model.critic is not None
        features = features_of(model, tape)
        policy = model.distribution(features, tape.masks)
        log_probs = policy.log_prob(tape.actions)
        ratios = policies.importance_ratios(log_probs, tape, settings)
        values = model.critic.expected(features, policy)
        columns = {"old_log_probs": log_probs, "ratios": ratios, "importance_weights": ratios}
        if settings.critic == "v":
            return columns | policies.vtrace_targets(self, tape, values, ratios.clamp(max=1))

        q = model.critic(features, tape.actions)
        next_values = following(model.bounded(values))
        next_q = following(model.bounded(q))
        traces = retrace_traces(tape.lambdas(settings.lambda_), following(ratios))
        return columns | {
            "values": q,
            "next_values": next_values,
            "targets": traced_returns(
                tape.rewards, tape.discounts(settings.gamma), next_values, next_q, traces
            ),
            "advantages": model.arms.mix(q - values),
            "traces": traces,
        }

    def gradient_step(self, rows: Minibatch) -> Columns:
        policy = self.model.distribution(rows["features"], rows["masks"])
        # The importance weights correct for the policy that acted, so these ratios are to the policy that
        # began the batch.
        log_probs = policy.log_prob(rows["actions"])
        ratios = (log_probs - rows["old_log_probs"]).clamp(max=20).exp()
        advantages = policies.weighted_advantages(self, rows)
        policy_loss = clipped_surrogate(ratios, advantages, self.settings.clip or torch.inf)
        return policies.descend_with_critic(self, rows, policy, policy_loss)
