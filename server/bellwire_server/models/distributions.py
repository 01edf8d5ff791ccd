"""Distributions over actions, for a batch of rows. Every result is [rows, columns].

Sampling takes its noise as an argument. That makes acting a pure function, which a CUDA graph can
hold, and which gives the same actions on any device.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The log-probability of a masked action. Its exponential is 0, and unlike −∞ it makes no NaN.
NEVER = -1e30


class Categorical(NamedTuple):
    log_probs: Tensor

    def sample(self, gumbel: Tensor) -> Tensor:
        return (self.log_probs + gumbel).argmax(1, keepdim=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(1, actions)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1, keepdim=True)

    def describe(self) -> dict[str, Tensor]:
        return {"actions": self.log_probs.argmax(1, keepdim=True), "probs": self.log_probs.exp()}


class ClippedNormal(NamedTuple):
    """A normal draw, clipped to the bounds (Fujita and Maeda 2018).

    A bound carries all the mass beyond it. So the action that a simulator saw has an exact
    probability, and no unclipped twin of it has to be kept.
    """

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    def sample(self, normal: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.std, normal).clamp(self.low, self.high)

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) / self.std
        inside = -0.5 * z.square() - (self.std * math.sqrt(math.tau)).log()
        below, above = actions <= self.low, actions >= self.high
        beyond = torch.special.log_ndtr(torch.where(below, z, -z).clamp(min=-1e3))
        return torch.where(below | above, beyond, inside).sum(1, keepdim=True)

    def entropy(self) -> Tensor:
        """That of the draw before it is clipped."""
        return (self.std * math.sqrt(math.tau * math.e)).log().sum().expand(len(self.mean), 1)

    def overshoot(self) -> Tensor:
        """The squared distance of the mean beyond the bounds, in deviations.

        Far out there every draw is clipped, so nothing else could ever bring the mean back.
        """
        beyond = self.mean - self.mean.clamp(self.low, self.high)
        return (beyond / self.std.detach()).square().sum(1, keepdim=True)

    def describe(self) -> dict[str, Tensor]:
        greedy = self.mean.clamp(self.low, self.high)
        return {"actions": greedy, "mean": self.mean, "std": self.std.expand_as(self.mean)}


Distribution = Categorical | ClippedNormal
