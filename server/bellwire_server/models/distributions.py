"""Distributions over actions, for a batch of rows. Every result is [rows, columns].

Sampling takes its noise as an argument. That makes acting a pure function, which a CUDA graph can
hold, and which gives the same actions on any device.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The log-probability of a masked action. Its exponential is 0, and unlike −∞ it makes no NaN.
NEVER = -1e30


class Distribution(Protocol):
    def sample(self, noise: Tensor, /) -> Tensor:
        """An action for each row, from the noise that `noise_for` draws."""

    def log_prob(self, actions: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...

    def describe(self) -> dict[str, Tensor]:
        """What GetPolicy answers: the best "actions", and "probs" or "mean" and "std"."""


class Categorical(NamedTuple):
    log_probs: Tensor

    def sample(self, gumbel: Tensor) -> Tensor:
        return (self.log_probs + gumbel).argmax(1, keepdim=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(1, actions)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1, keepdim=True)

    def probs(self) -> Tensor:
        return self.log_probs.exp()

    def describe(self) -> dict[str, Tensor]:
        return {"actions": self.log_probs.argmax(1, keepdim=True), "probs": self.probs()}


class Factored(NamedTuple):
    """A distribution over several independent choices. Each is padded to the largest with masked values."""

    log_probs: Tensor  # [rows, values, choices]
    places: Tensor  # For each column of a mask, its index in a flattened row of `log_probs`.

    def sample(self, gumbel: Tensor) -> Tensor:
        return (self.log_probs + gumbel.view_as(self.log_probs)).max(1).indices

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(1, actions[:, None]).sum(2)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).flatten(1).sum(1, keepdim=True)

    def probs(self) -> Tensor:
        """The probability of each value of each choice, in the order of a mask."""
        return self.log_probs.flatten(1).index_select(1, self.places).exp()

    def describe(self) -> dict[str, Tensor]:
        return {"actions": self.log_probs.max(1).indices, "probs": self.probs()}


class ClippedNormal(NamedTuple):
    """A normal draw, clipped to the bounds (Fujita and Maeda 2018).

    An action on a bound has all the probability that lies beyond that bound. So the action that a
    simulator saw has an exact probability, and the unclipped draw need not be kept.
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
        """The entropy of the draw before it is clipped."""
        return (self.std * math.sqrt(math.tau * math.e)).log().sum().expand(self.mean.shape[0], 1)

    def overshoot(self) -> Tensor:
        """The squared distance of the mean beyond the bounds, in deviations.

        Policy rules penalise it. Far beyond a bound every draw is clipped, so the policy gradient is 0.
        """
        beyond = self.mean - self.mean.clamp(self.low, self.high)
        return (beyond / self.std.detach()).square().sum(1, keepdim=True)

    def describe(self) -> dict[str, Tensor]:
        greedy = self.mean.clamp(self.low, self.high)
        return {"actions": greedy, "mean": self.mean, "std": self.std.expand_as(self.mean)}


class Joint(NamedTuple):
    """Discrete choices and floats, drawn independently. An action is a row of floats, choices first."""

    choices: Factored
    numbers: ClippedNormal

    def sample(self, noise: Tensor) -> Tensor:
        gumbel, normal = self._apart(noise)
        return torch.cat([self.choices.sample(gumbel).float(), self.numbers.sample(normal)], 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        choices, numbers = self._apart(actions)
        return self.choices.log_prob(choices.long()) + self.numbers.log_prob(numbers)

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def overshoot(self) -> Tensor:
        return self.numbers.overshoot()

    def describe(self) -> dict[str, Tensor]:
        choices, numbers = self.choices.describe(), self.numbers.describe()
        return choices | numbers | {"actions": torch.cat([choices["actions"].float(), numbers["actions"]], 1)}

    def _apart(self, columns: Tensor) -> tuple[Tensor, ...]:
        return columns.tensor_split([columns.shape[1] - self.numbers.mean.shape[1]], 1)


def choices_and_floats(policy: Distribution) -> tuple[Categorical | Factored | None, ClippedNormal | None]:
    """Returns the distributions of the choices and of the floats. A part that the actions lack is None."""
    choices, floats = policy if isinstance(policy, Joint) else (policy, policy)
    return (
        choices if isinstance(choices, Categorical | Factored) else None,
        floats if isinstance(floats, ClippedNormal) else None,
    )
