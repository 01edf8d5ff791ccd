"""An off-policy actor-critic for every space, after soft actor-critic (Haarnoja et al. 2018).

    plain value:    y = r + γ mean_i Q̄_i(s', a')                              a' ~ π
    control value:  y = Σ_{k<n} γ^k r_{t+k} + γ^n (min_i Q̄_i(s_{t+n}, a') + d)
                    d = ½ E (mean_i Q̄_i − min_i Q̄_i) if there are floats, and otherwise 0
    floats:         maximise min_i Q_i(s, a) + α H(π)                          a ~ π, reparameterised
    choices:        minimise the cross-entropy from softmax(Q(s, ·) / α) to π
    temperatures:   each α holds an entropy at a target, which falls over `exploration_steps`
    target critic:  Q̄ ← (1 − τ) Q̄ + τ Q

The policy climbs the control value, and queries get the plain one. Neither includes entropy. If the actions
are all choices, the plain value looks n steps ahead too, with Retrace's correction, and the control target
gains a share of the action's advantage.
"""

import math
from collections.abc import Generator, Set
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.settings import bad_settings
from bellwire.tensors import Array
from bellwire_server.experience.tape import Draw, Tape, following
from bellwire_server.models.distributions import Categorical, ClippedNormal, Factored, choices_and_floats
from bellwire_server.models.ensembles import Ensemble
from bellwire_server.models.model import Model
from bellwire_server.models.policies import Policy
from bellwire_server.models.torsos import Torso
from bellwire_server.models.twin_critic import CONTROL, PLAIN, TwinQ
from bellwire_server.operators.returns import lambda_returns, retrace_traces, traced_returns
from bellwire_server.rules.batches import Columns, Minibatch, features_of, means
from bellwire_server.rules.policies import OVERSHOOT_WEIGHT
from bellwire_server.rules.rule import Defaults, Outcome, Rule
from bellwire_server.settings.table import Draft

# The places of the two temperatures.
FLOATS, CHOICES = 0, 1
# In units of the values' deviation. It is also the highest that α may be once the exploration has ended, or a
# task that needs precision would never get it.
FIRST_TEMPERATURE = 0.05
# The temperatures learn this many times as fast as the policy.
TEMPERATURE_GAIN = 10.0
# The first and last target of a float's entropy, for bounds of ±1. They are deviations of 0.33 and 0.15.
FLOAT_ENTROPY = 0.3, -0.5
# The same for choices, as shares of the entropy of a uniform choice among those that the mask allows.
CHOICE_ENTROPY = 0.4, 0.15
# A choice's control target gains this share of its advantage (Bellemare et al. 2016). That widens the gaps
# between choices, which the critic's noise would hide, and leaves their mean as it is.
GAP_SHARE = 0.7
# The lesser of two critics is a cost on every step. With floats, it is large enough to teach an agent to end
# its episodes, so this share of its mean is given back. With choices alone, it keeps an agent from dawdling.
REFUND = 0.5
# Agents hold their noise for this share of the exploration. Later it would bias the n-step returns.
HOLDING_SHARE = 0.2
# They hold it only while the floats' means average less than this, for bounds of ±1. A policy that pushes
# harder has a direction of its own, and held noise would only knock it over.
WEAK_PUSH = 0.4
# This many samples also count as a step of exploration, so that learning from a log ends it too.
SAMPLES_PER_STEP = 512
# An update counts no more new steps than this, or a crowd of agents would end the exploration unlearned from.
MOST_EXPLORED = 512
# The steps in a sample, unless an observation has more numbers than LARGE_OBSERVATION.
SAMPLE_STEPS = 1024
LARGE_OBSERVATION = 2**15


class OffPolicyModel(Model):
    """Holds all that the rule learns, so that a run can go on from its weights alone."""

    scales_advantages = False

    policy: Policy
    critic: TwinQ
    explored: Tensor  # The share of `exploration_steps` that has passed.
    push: Tensor  # The average size of the floats' means in the latest minibatch, for bounds of ±1.

    def build_policy(self) -> Policy:
        """The policy is half as wide as the critic, and so takes actor_critic's policy weights by default."""
        hidden = [(size + 1) // 2 for size in self.shape.hidden or []]
        return Policy(self.shape._replace(hidden=hidden), self.actions, self.settings.action_scale)

    def build_critic(self) -> TwinQ:
        settings = self.settings
        scaling = settings.normalize_returns, settings.value_transform
        return TwinQ(self.shape, self.arms, *scaling, self.actions, settings.action_scale)

    def add_parts(self) -> None:
        # The logarithm of each α / FIRST_TEMPERATURE.
        self.temperatures = nn.ParameterDict({"logs": torch.zeros(2)})
        self.register_buffer("explored", torch.zeros(1))
        self.register_buffer("push", torch.zeros(1))

    def holds_noise(self) -> bool:
        early = self.settings.noise_hold > 1 and self.explored.item() < HOLDING_SHARE
        return early and self.push.item() < WEAK_PUSH

    def entropy_target(self, ends: tuple[float, float]) -> Tensor:
        first, last = ends
        return first + (last - first) * self.explored


class OffPolicy(Rule):
    critics = ("q",)
    trains_policy = True
    model_class = OffPolicyModel
    has_slow_target = True
    allows_bfloat16 = True
    policy_period = 2

    model: OffPolicyModel
    target: OffPolicyModel

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        length = max(12 if run.state_size else 4, run.n_steps)
        sampled = SAMPLE_STEPS // math.ceil(run.observation_size / LARGE_OBSERVATION)
        least_pace = 8.0 if run.has_images or run.state_size else 2.0
        pinned = "samples_per_insert" in run.customized
        return {
            "critic": "q",
            "replay": True,
            "hidden_size": 128,
            "image_shift": 0.03,
            "n_steps": 3,
            "sequence_length": length,
            "replay_sequences": max(sampled // length, 1),
            "minibatch_size": 256 if run.state_size else 128,
            "burn_in": 2,
            "recent_share": 0.0 if run.learning == "manual" else 0.5,
            "samples_per_insert": 32.0 if run.learning == "lockstep" else least_pace,
            "max_samples_per_insert": run.samples_per_insert if pinned else 1024.0,
            "min_replay_size": 200,
            "horizon": 16,
            "batch_size": 16,
            "target_update_share": 0.15,
            "exploration_steps": 20_000,
            "noise_hold": 32,
            "max_grad_norm": 0.0,
        }

    @classmethod
    def check(cls, run: Draft) -> None:
        if run.tabular:
            raise bad_settings("off_policy needs a network; for a table, use td or actor_critic", "model")
        if not run.replay:
            raise bad_settings("off_policy needs a replay; to do without one, use actor_critic", "replay")
        if not run.normalize_returns:
            raise bad_settings("off_policy learns only standardised values", "normalize_returns")
        if run.duelling:
            raise bad_settings("off_policy's critic is always a value plus advantages", "duelling")

    @classmethod
    def check_change(cls, before: Draft, after: Draft, changed: Set[str]) -> None:
        super().check_change(before, after, changed)
        if "n_steps" in changed and after.n_steps > after.sequence_length:
            raise bad_settings(
                f"no target looks past its sequence, whose length in this run is {after.sequence_length}; "
                "create a new run with this n_steps, and give it this one's weights",
                "n_steps",
            )

    def learning_rates(self) -> dict[str, float]:
        rates = super().learning_rates()
        return rates | {"temperatures": TEMPERATURE_GAIN * rates["policy"]}

    def noise(self, rows: int, random: np.random.Generator) -> dict[str, Array]:
        columns = {}
        if floats := self.model.actions.numbers:
            for name in ("target_noise", "policy_noise"):
                columns[name] = random.standard_normal((rows, floats), np.float32)
        if self.settings.image_shift:
            columns["shift_noise"] = random.random((rows, 2), np.float32)
        return columns

    def update(self, draw: Draw, number: int) -> Generator[None, None, Outcome]:
        model, settings = self.model, self.settings
        if self.learns:
            steps = min(draw.new, MOST_EXPLORED) + draw.tape.transitions / SAMPLES_PER_STEP
            model.explored.add_(steps / settings.exploration_steps).clamp_(0, 1)
        outcome = yield from super().update(draw, number)
        if self.learns:
            cast(Ensemble, model.critic.approximator).normalize_weights()
            self.target.critic.move_toward(model.critic, settings.target_update_share)
        return outcome

    def targets(self, tape: Tape) -> Columns:
        model, critic = self.model, self.target.critic
        features = features_of(model, tape)
        choices, floats = choices_and_floats(model.distribution(features, tape.masks))
        terms = critic.terms(features, None if floats is None else floats.sample(tape["target_noise"]))

        def slow_q(probs: Tensor | None) -> Tensor:
            """The target critic's values, for choices of these probabilities."""
            return model.bounded(critic.in_reward_units(critic.total(terms, probs)))

        q = slow_q(None if choices is None else choices.probs())
        values = q[:, :, PLAIN].mean(0)
        cautious = _cautious(q[:, :, CONTROL], tape.weights(), 0.0 if floats is None else REFUND)
        next_values, next_control = following(values), following(cautious)
        rewards, discounts, n = tape.rewards, tape.discounts(self.settings.gamma), self.settings.n_steps
        control = lambda_returns(rewards, discounts, next_control, tape.lambdas(1), n)
        if choices is not None and floats is None:
            # Where μ is unknown it counts as 1, which makes Retrace the tree backup.
            ratios = (choices.log_prob(tape.actions) - tape.log_probs * tape.known()).exp()
            traces = retrace_traces(tape.lambdas(1), following(ratios))
            taken = slow_q(critic.split(tape.actions)[0]).mean(0)
            targets = traced_returns(rewards, discounts, next_values, following(taken[:, PLAIN]), traces, n)
            control = control + GAP_SHARE * (taken - q.mean(0))[:, CONTROL]
        else:
            traces = tape.lambdas(0)
            targets = rewards + discounts * next_values
        return {
            "features": features,
            "targets": targets,
            "control_targets": control,
            "values": values,
            "next_values": next_values,
            "traces": traces,
        }

    def td_columns(self, tape: Tape, batch: Columns) -> Columns:
        model, features = self.model, batch["features"]
        q = model.critic.forward(features, tape.actions)
        values = model.critic.expected(features, model.distribution(features, tape.masks))
        return {"values": q, "advantages": model.arms.mix(q - values)}

    def inputs(self, rows: Minibatch) -> Tensor:
        """Shifts any images (Kostrikov et al. 2021). One shift for a whole minibatch is enough."""
        if not (share := self.settings.image_shift):
            return rows["observations"]
        return cast(Torso, self.model.encoder).shift_images(
            rows["observations"], rows["shift_noise"][0], share
        )

    def gradient_step(self, rows: Minibatch) -> Columns:
        targets = torch.stack([rows["targets"], rows["control_targets"]], 1)
        critic_loss, terms = self.model.critic.losses(rows["features"], rows["actions"], targets)
        norm = self.descend(critic_loss, rows, ("encoder", "memory", "critic"))
        metrics = means(rows, critic_loss=critic_loss) | {"gradient_norm": norm}
        return metrics | self._policy_step(rows, terms) if rows.policy_turn else metrics

    def _policy_step(self, rows: Minibatch, terms: Tensor) -> Columns:
        """Steps the policy and the temperatures. `terms` are the critic's, for the actions taken."""
        model = self.model
        # Only the critic trains the encoder.
        features = rows["features"].detach()
        policy = model.distribution(features, rows["masks"])
        choices, floats = choices_and_floats(policy)
        logs = model.temperatures["logs"]
        alphas = FIRST_TEMPERATURE * logs.detach().exp()
        losses = []
        if floats is not None:
            terms = model.critic.terms(features, floats.sample(rows["policy_noise"]))
            q = model.critic.total(terms, None if choices is None else choices.probs().detach())
            losses.append(self._float_losses(floats, q, alphas[FLOATS], logs[FLOATS]))
        if choices is not None:
            losses.append(self._choice_losses(choices, terms.detach(), rows, alphas[CHOICES], logs[CHOICES]))
        policy_loss, temperature_loss = (cast(Tensor, sum(each)) for each in zip(*losses, strict=True))
        self.descend(policy_loss + temperature_loss, rows, ("policy", "temperatures"))
        logs.data.clamp_(min=-10).clamp_(max=3 * (1 - model.explored))
        temperature = alphas[None, CHOICES if floats is None else FLOATS]
        return means(rows, policy_loss=policy_loss, entropy=policy.entropy()) | {"temperature": temperature}

    def _float_losses(
        self, floats: ClippedNormal, q: Tensor, alpha: Tensor, log_alpha: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The losses of the policy's floats and of their temperature, given `q` of a draw from the policy."""
        model = self.model
        _, _, centre, radius = model.policy.bounds.unbind()
        if self.learns:
            model.push.copy_(((floats.mean.detach() - centre) / radius).abs().mean())
        entropy = floats.entropy() - radius.log().sum()
        objective = self._mixed(q[:, :, CONTROL].amin(0)) + alpha * entropy
        excess = entropy.detach() - model.entropy_target(FLOAT_ENTROPY) * model.actions.numbers
        return OVERSHOOT_WEIGHT * floats.overshoot() - objective, log_alpha * excess

    def _choice_losses(
        self,
        choices: Categorical | Factored,
        terms: Tensor,
        rows: Minibatch,
        alpha: Tensor,
        log_alpha: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The losses of the policy's choices and of their temperature."""
        model = self.model
        advantages = self._mixed(terms[:, :, 1:, CONTROL].mean(0))[:, :, 0]
        best = model.policy.over_choices(advantages / alpha, rows["masks"])
        uniform = model.policy.over_choices(torch.zeros_like(advantages), rows["masks"])
        cross_entropy = -(best.log_probs.exp() * choices.log_probs).flatten(1).sum(1, keepdim=True)
        excess = best.entropy() - model.entropy_target(CHOICE_ENTROPY) * uniform.entropy()
        return cross_entropy, log_alpha * excess

    def _mixed(self, raw: Tensor) -> Tensor:
        """Extrinsic + β intrinsic, in units of the extrinsic values' deviation."""
        moments = self.model.critic.moments
        if moments is not None and raw.shape[-1] > 1:
            raw = raw * (moments.std / moments.std[0])
        return self.model.arms.mix(raw)


def _cautious(q: Tensor, weights: Tensor, refund: float) -> Tensor:
    """The lesser of the two networks' estimates, plus `refund` of its usual gap to their mean."""
    lesser = q.amin(0)
    return lesser + refund * ((q.mean(0) - lesser) * weights).sum(0) / weights.sum().clamp(min=1)
