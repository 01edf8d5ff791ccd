"""Soft actor-critic, for float actions  (Haarnoja et al. 2018).

    y = r + γ (min_i Q̄_i(s', a') − α log π(a'|s'))     a' ~ π(·|s')
    critics:      minimise (Q_i(s, a) − y)² / 2
    policy:       minimise α log π(a|s) − min_i Q_i(s, a)     a ~ π(·|s), reparameterised
    temperature:  minimise −log α (log π(a|s) + H̄)
    targets:      Q̄_i ← (1 − τ) Q̄_i + τ Q_i

Here r is the reward divided by `reward_scale`, the greatest typical size that a batch's rewards have had.
So α starts at a useful size whatever the rewards' units are.

The two soft critics hold future entropy, and the lesser of them is biased low. So queries are answered by a
third critic, the model's own, which learns the plain expected return of the same policy.
"""

import math
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.settings import bad_settings
from bellwire.tensors import Array
from bellwire_server.experience.tape import Tape, following
from bellwire_server.models.approximators import Shape
from bellwire_server.models.arms import Arms
from bellwire_server.models.critics import BoxQ
from bellwire_server.models.layout import Layout
from bellwire_server.models.model import Model
from bellwire_server.models.policies import BasePolicy, noise_for
from bellwire_server.rules.batches import Columns, Minibatch, features_of, means
from bellwire_server.rules.rule import Defaults, Rule
from bellwire_server.settings.table import Draft

FIRST_TEMPERATURE = 0.15


class SquashedNormal(NamedTuple):
    """a = centre + radius tanh(u), for a normal u."""

    mean: Tensor
    log_std: Tensor
    bounds: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self._squash(self.mean + self.log_std.exp() * noise)

    def log_prob_of_sample(self, noise: Tensor) -> Tensor:
        """log π of `sample(noise)`, in units in which the actions lie from −1 to 1."""
        u = self.mean + self.log_std.exp() * noise
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
        return (-0.5 * (noise.square() + math.log(math.tau)) - self.log_std - log_slope).sum(1, keepdim=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        _, _, centre, radius = self.bounds.unbind()
        # An action may lie on a bound, where u is infinite.
        u = ((actions - centre) / radius).clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self.log_prob_of_sample((u - self.mean) / self.log_std.exp()) - radius.log().sum()

    def describe(self) -> dict[str, Tensor]:
        """Returns the squashed mean as "actions" and "mean", and an approximate "std" of the action.

        That deviation is u's, times the slope of the squashing at the mean.
        """
        greedy = self._squash(self.mean)
        std = self.bounds[3] * (1 - self.mean.tanh().square()) * self.log_std.exp()
        return {"actions": greedy, "mean": greedy.clone(), "std": std}

    def _squash(self, u: Tensor) -> Tensor:
        low, high, centre, radius = self.bounds.unbind()
        return torch.addcmul(centre, radius, u.tanh()).clamp(low, high)


class SquashedPolicy(BasePolicy):
    """Gives a mean and a deviation for each action, in each state."""

    def __init__(self, shape: Shape, actions: Layout, scale: float | None = None) -> None:
        super().__init__(shape, actions, scale)
        self.approximator = shape.build(2 * actions.numbers)

    def forward(self, features: Tensor, masks: Tensor | None = None) -> SquashedNormal:
        mean, log_std = self.approximator.forward(features).chunk(2, 1)
        return SquashedNormal(mean, log_std.clamp(-10, 2), self.bounds)


class SoftModel(Model):
    """Adds two soft Q networks and the temperature to a model, so that its weights are enough to learn on."""

    reward_scale: Tensor

    def build_policy(self) -> SquashedPolicy:
        return SquashedPolicy(self.shape, self.actions, self.settings.action_scale)

    def add_parts(self) -> None:
        self.first_soft, self.second_soft = (
            BoxQ(self.shape, Arms(1, None, 0), False, False, self.actions, self.settings.action_scale)
            for _ in range(2)
        )
        self.temperature = nn.ParameterDict({"log_alpha": torch.tensor([math.log(FIRST_TEMPERATURE)])})
        self.register_buffer("reward_scale", torch.zeros(1))

    def squashed_policy(self, features: Tensor) -> SquashedNormal:
        return cast(SquashedPolicy, self.policy).forward(features)

    def soft_q(self, features: Tensor, actions: Tensor) -> Tensor:
        """The lesser of the two soft critics' estimates."""
        return self.first_soft.forward(features, actions).minimum(self.second_soft.forward(features, actions))


class SAC(Rule):
    critics = ("q",)
    trains_policy = True
    model_class = SoftModel
    has_slow_target = True

    model: SoftModel
    target: SoftModel

    @classmethod
    def defaults(cls, run: Draft) -> Defaults:
        # As in the paper, each step leads to one update on 256 single transitions.
        replay = {"replay": True, "sequence_length": 1, "replay_sequences": 256, "samples_per_insert": 256.0}
        others = {"critic": "q", "hidden_size": 128, "horizon": 1, "batch_size": 16}
        return replay | others | {"target_update_share": 0.005, "target_entropy": -1.0}

    @classmethod
    def check(cls, run: Draft) -> None:
        if run.discrete_actions or run.state_size:
            message = "rule sac needs actions that are all floats, and no memory; use actor_critic"
            raise bad_settings(message, "rule")

    def learning_rates(self) -> dict[str, float]:
        rates = super().learning_rates()
        return rates | dict.fromkeys(("first_soft", "second_soft", "temperature"), rates["critic"])

    def noise(self, rows: int, random: np.random.Generator) -> dict[str, Array]:
        return {
            name: noise_for(self.model.actions, rows, random) for name in ("target_noise", "policy_noise")
        }

    def targets(self, tape: Tape) -> Columns:
        model, target = self.model, self.target
        assert model.critic is not None and target.critic is not None  # noqa: PT018
        features = features_of(model, tape)
        policy = model.squashed_policy(features)
        actions = policy.sample(tape["target_noise"])
        discounts = tape.discounts(self.settings.gamma)

        rewards = model.arms.mix(tape.rewards)
        # On a GPU, the rows that pad a sample have no weight, but their rewards need not be 0.
        reward_scale = model.reward_scale.maximum(_typical_size(rewards * tape.weights()))
        entropy_bonus = -model.temperature["log_alpha"].exp() * policy.log_prob_of_sample(
            tape["target_noise"]
        )
        next_soft_values = following(target.soft_q(features, actions) + entropy_bonus)

        q = model.critic.forward(features, tape.actions)
        next_values = following(model.bounded(target.critic.forward(features, actions)))
        return {
            "reward_scale": reward_scale.expand_as(rewards),
            "soft_targets": rewards / reward_scale.clamp(min=1e-30) + discounts * next_soft_values,
            "targets": tape.rewards + discounts * next_values,
            "values": q,
            "next_values": next_values,
            "advantages": model.arms.mix(q - model.critic.forward(features, actions)),
            "traces": tape.lambdas(0),
        }

    def gradient_step(self, rows: Minibatch) -> Columns:
        model, target = self.model, self.target
        assert model.critic is not None and target.critic is not None  # noqa: PT018
        features, taken = rows["features"], rows["actions"]
        critic_loss = model.critic.loss(features, taken, rows["targets"])
        first_loss = model.first_soft.loss(features, taken, rows["soft_targets"])
        second_loss = model.second_soft.loss(features, taken, rows["soft_targets"])
        parts = "encoder", "critic", "first_soft", "second_soft"
        norm = self.descend(critic_loss + first_loss + second_loss, rows, parts)

        # Only the critics train the encoder.
        features = features.detach()
        policy = model.squashed_policy(features)
        log_probs = policy.log_prob_of_sample(rows["policy_noise"])
        log_alpha = model.temperature["log_alpha"]
        alpha = log_alpha.detach().exp()
        policy_loss = alpha * log_probs - model.soft_q(features, policy.sample(rows["policy_noise"]))
        self.descend(policy_loss, rows, ("policy",))

        target_entropy = self.settings.target_entropy * model.actions.numbers
        self.descend(-log_alpha * (log_probs.detach() + target_entropy), rows, ("temperature",))

        if self.learns:
            share = self.settings.target_update_share
            target.critic.move_toward(model.critic, share)
            target.first_soft.move_toward(model.first_soft, share)
            target.second_soft.move_toward(model.second_soft, share)
            model.reward_scale.copy_(rows["reward_scale"][0])
        entropy = policy.bounds[3].log().sum() - log_probs
        metrics = means(rows, critic_loss=critic_loss, policy_loss=policy_loss, entropy=entropy)
        return metrics | {"temperature": alpha, "gradient_norm": norm}


def _typical_size(rewards: Tensor) -> Tensor:
    """The geometric mean of the sizes of the rewards that are not 0, which one glitch hardly moves."""
    nonzero = rewards != 0
    logs = rewards.abs().where(nonzero, 1).log()
    return (logs.sum() / nonzero.sum().clamp(min=1)).exp() * nonzero.any()
