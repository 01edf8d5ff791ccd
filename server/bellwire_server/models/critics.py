"""The critics. The last dimension of every estimate has a value for each head of each arm."""

import numpy as np
import torch
from torch import Tensor, nn

from bellwire_server.models.approximators import Network, Pair, Shape, Table
from bellwire_server.models.arms import Arms
from bellwire_server.models.distributions import Categorical, Distribution
from bellwire_server.models.ensembles import Ensemble
from bellwire_server.models.inputs import UNITS_FACTOR
from bellwire_server.models.layout import Layout
from bellwire_server.models.moments import Moments
from bellwire_server.models.policies import bounds_of
from bellwire_server.operators import backups
from bellwire_server.operators.transforms import h, h_inverse

# For Box actions, E_π Q is the mean over this many antithetic pairs of draws.
PAIRS = 4
# A duelling critic's gains on its extrinsic and its intrinsic advantages.
# Extrinsic values differ little between actions, and at full gain the noise of learning would swamp that.
# Intrinsic ones must follow novelty quickly.
ADVANTAGE_GAINS = 0.2, 1.0


class Critic(nn.Module):
    """Estimates V(s) in reward units, and is the base class of the Q critics.

    With `transform`, its approximator learns values squashed by the value transform h. With `normalize`, the
    approximator learns standardised values.
    """

    shrunken_rows: Tensor  # For each head, how many consecutive rows had targets far below its scale.
    error_variance: Tensor  # The variance of the errors within a batch, averaged over recent batches.

    TRACKED = "shrunken_rows", "error_variance"

    def __init__(
        self, shape: Shape, arms: Arms, normalize: bool, transform: bool, outputs: int = 1, extra: int = 0
    ) -> None:
        super().__init__()
        self.heads = arms.count * arms.heads
        self.transform = transform
        self.approximator = self.build_approximator(shape, arms, outputs, extra)
        self.moments = Moments(self.heads, memory=20_000) if normalize else None
        for name in self.TRACKED:
            self.register_buffer(name, torch.zeros(self.heads, dtype=torch.float64), persistent=False)

    def build_approximator(
        self, shape: Shape, arms: Arms, outputs: int, extra: int
    ) -> Network | Pair | Table | Ensemble:
        return shape.build(outputs, extra, arms.count, arms.heads)

    def raw(self, features: Tensor, actions: Tensor | None) -> Tensor:
        """The approximator's output for these states and actions, in its own units."""
        return self.approximator.forward(features)

    def forward(self, features: Tensor, actions: Tensor | None = None) -> Tensor:
        return self.in_reward_units(self.raw(features, actions))

    def expected(self, features: Tensor, policy: Distribution) -> Tensor:
        """The value of each state, if `policy` acts next."""
        return self.forward(features)

    def loss(self, features: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        """δ²/2 for each row, in the approximator's units."""
        # With a threshold that nothing reaches, Huber's loss is δ²/2 in one operation.
        losses = nn.functional.huber_loss(self.raw(features, actions), self.inside(targets), "none", 1e30)
        return losses if self.heads == 1 else losses.sum(1, keepdim=True)

    def inside(self, values: Tensor) -> Tensor:
        """Converts values from reward units to the approximator's."""
        values = h(values) if self.transform else values
        return values if self.moments is None else self.moments.standardize(values)

    def observe(self, targets: Tensor, values: Tensor, weights: Tensor, pace: Tensor) -> None:
        """Moves the moments toward those of `targets`, and adds `pace` times the mean error to the bias.

        Moving the moments is PopArt (van Hasselt et al. 2016), which changes no estimate. The errors
        count into the scale, or targets that are all alike would shrink it until no step could reach them.

        Left to gradient steps, an error that all states share is learned through the features, as
        differences between states that do not exist. A policy then chases those. Only the part of the
        mean that chance cannot explain is taken up, or one large reward would move every value.
        """
        if self.moments is None:
            return
        if self.transform:
            targets, values = h(targets), h(values)
        moments, errors = self.moments, targets - values
        mean, std = moments.mean.clone(), moments.std.clone()
        kept = ~self._units_have_shrunk(targets, errors, weights * (pace == 1))
        moments.observe(targets, weights, slack=errors * kept, kept=kept)
        drift = pace * self._shared_error(errors, weights, kept)
        self._rescale(kept * std / moments.std, kept * (mean + drift - moments.mean) / moments.std)

    def _shared_error(self, errors: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
        """Returns each head's mean error, moved toward 0 by two standard errors, or more in a small batch.

        The standard error also uses the error variance of earlier batches, or a batch that lacks a rare large
        reward would seem certain. This method updates that variance, and restarts it for a head not `kept`.
        """
        assert self.moments is not None
        rows, errors = weights.sum(), errors.double()
        total = (errors * weights).sum(0)
        variance = ((errors - total / rows.clamp(min=1e-9)).square() * weights).sum(0) / rows.clamp(min=1)
        rate = (rows / self.moments.count).double().clamp(max=1)
        self.error_variance.copy_(torch.lerp(self.error_variance * kept, variance, rate))
        chance = 2 * (variance.maximum(self.error_variance) / (rows + 8)).sqrt() * rows / (rows + 32)
        mean = total / (rows + 8)
        return (mean - mean.clamp(-chance, chance)).float()

    def _units_have_shrunk(self, targets: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
        """For each head, whether its targets have long been so far below its scale that it cannot fit them.

        That head's last layer then starts afresh, as rescaling it would magnify the other layers' noise.
        """
        assert self.moments is not None
        rows, scale = weights.sum(), self.moments.mean.hypot(self.moments.std)
        size, error = (((each / scale).square() * weights).sum(0) for each in (targets, errors))
        shrunken = (UNITS_FACTOR**2 * size < rows) & (UNITS_FACTOR**2 * error > size)
        lasting = self.shrunken_rows.add_(rows).mul_(shrunken) > self.moments.memory
        self.shrunken_rows.mul_(~lasting)
        return lasting

    def rescale_to(self, other: "Critic") -> Tensor:
        """Takes on the `other`'s moments, and rescales the last layer so that no estimate here changes.

        Returns each head's old deviation divided by its new one, or 1 if either critic has no moments.
        """
        ours, theirs = self.moments, other.moments
        if ours is None or theirs is None:
            return torch.ones(1)
        gain = ours.std / theirs.std
        self._rescale(gain, (ours.mean - theirs.mean) / theirs.std)
        for mine, its in zip(ours.buffers(), theirs.buffers(), strict=True):
            mine.copy_(its)
        return gain

    @torch.no_grad()
    def move_toward(self, other: "Critic", share: float) -> None:
        """Moves its weights that share of the way to the `other`'s, as a slow target network does."""
        self.rescale_to(other)
        for ours, theirs in zip(self.parameters(), other.parameters(), strict=True):
            ours.lerp_(theirs, share)

    def _rescale(self, gain: Tensor, shift: Tensor) -> None:
        """Changes the last layer so that each head's raw value y becomes gain × y + shift."""
        self.approximator.rescale(gain, shift)

    def in_reward_units(self, raw: Tensor) -> Tensor:
        """The inverse of `inside`."""
        values = raw if self.moments is None else self.moments.restore(raw)
        return h_inverse(values) if self.transform else values


class DiscreteQ(Critic):
    """Q(s, ·), with an output for each action. If `duelling`, the outputs are V(s) and the advantages."""

    gains: Tensor

    def __init__(
        self, shape: Shape, arms: Arms, normalize: bool, transform: bool, actions: Layout, duelling: bool
    ) -> None:
        super().__init__(shape, arms, normalize, transform, outputs=actions.choices + duelling)
        self._duelling = duelling
        gains = torch.tensor([ADVANTAGE_GAINS[: arms.heads]])
        self.register_buffer("gains", arms.by_head(gains), persistent=False)

    def all(self, features: Tensor) -> Tensor:
        """Q of every action, as [rows, actions, heads]."""
        return self.in_reward_units(self._raw_all(features))

    def raw(self, features: Tensor, actions: Tensor | None) -> Tensor:
        assert actions is not None
        return backups.taken(self._raw_all(features), actions)

    def expected(self, features: Tensor, policy: Distribution) -> Tensor:
        assert isinstance(policy, Categorical)
        return backups.expectation(self.all(features), policy.log_probs.exp())

    def _raw_all(self, features: Tensor) -> Tensor:
        outputs = torch.unflatten(self.approximator.forward(features), 1, (-1, self.heads))
        if not self._duelling:
            return outputs
        value, advantages = outputs.tensor_split([1], 1)
        return torch.addcmul(value, self.gains, advantages - advantages.mean(1, keepdim=True))


class BoxQ(Critic):
    """Q(s, a), with the action as an input."""

    bounds: Tensor
    noise: Tensor

    def __init__(
        self, shape: Shape, arms: Arms, normalize: bool, transform: bool, actions: Layout, scale: float | None
    ) -> None:
        super().__init__(shape, arms, normalize, transform, extra=actions.numbers)
        self.register_buffer("bounds", bounds_of(actions, scale), persistent=False)
        self.register_buffer("noise", fixed_draws(actions.numbers), persistent=False)

    def raw(self, features: Tensor, actions: Tensor | None) -> Tensor:
        assert actions is not None
        _, _, centre, radius = self.bounds.unbind()
        return self.approximator.forward(features, (actions - centre) / radius)

    def expected(self, features: Tensor, policy: Distribution) -> Tensor:
        return torch.stack([self.forward(features, policy.sample(noise)) for noise in self.noise]).mean(0)


def fixed_draws(floats: int) -> Tensor:
    """Normal draws as [draws, 1, floats], with mean 0 and variance 1 exactly.

    They are the same every time, so that a query is repeatable.
    """
    noise = np.random.default_rng(0).standard_normal((PAIRS, 1, floats), np.float32)
    noise = np.concatenate([noise, -noise])
    return torch.from_numpy(noise / noise.std(0))
