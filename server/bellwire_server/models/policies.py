"""Approximators that give a distribution over actions."""

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import invalid
from bellwire.spaces import Box, Discrete
from bellwire.tensors import Array
from bellwire_server.models.approximators import Shape
from bellwire_server.models.distributions import NEVER, Categorical, ClippedNormal

# Bounds beyond this are stand-ins for infinity, and no guide to an action's scale.
WIDEST = 1e9


class SoftmaxPolicy(nn.Module):
    def __init__(self, shape: Shape, space: Discrete) -> None:
        super().__init__()
        self.approximator = shape.build(space.n)

    def forward(self, features: Tensor, masks: Tensor | None) -> Categorical:
        logits = self.approximator.forward(features)
        return Categorical((logits if masks is None else logits.where(masks, NEVER)).log_softmax(1))


class NormalPolicy(nn.Module):
    """The network works in units where the bounds are ±1. The deviation is the same in every state."""

    bounds: Tensor

    def __init__(self, shape: Shape, space: Box) -> None:
        super().__init__()
        self.register_buffer("bounds", bounds_of(space), persistent=False)
        self.approximator = shape.build(space.size)
        self.log_std = nn.Parameter(torch.zeros(space.size))

    def forward(self, features: Tensor, masks: Tensor | None) -> ClippedNormal:
        low, high, centre, radius = self.bounds.unbind()
        mean = torch.addcmul(centre, radius, self.approximator.forward(features))
        return ClippedNormal(mean, radius * self.log_std.clamp(-10, 10).exp(), low, high)


def bounds_of(space: Box) -> Tensor:
    """Each element's low, high, centre and radius. Where a bound is missing, the radius is 1."""
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = (bound.ravel().astype(np.float32) for bound in (space.low, space.high))
        if space.dtype.kind != "f" or not np.all(low < high):
            raise invalid(f"a Box of actions needs a float dtype and low < high, but this is {space!r:.200}")
        bounded = (low > -WIDEST) & (high < WIDEST)
        start = np.where(bounded, low, np.clip(-1, low, high - 2))
        radius = np.where(bounded, (high - start) / 2, 1)
    return torch.from_numpy(np.stack([low, high, start + radius, radius]).astype(np.float32))


def noise_for(space: Box | Discrete, rows: int, random: np.random.Generator) -> Array:
    """What `sample` needs to draw an action for each row."""
    if isinstance(space, Box):
        return random.standard_normal((rows, space.size), np.float32)
    return random.gumbel(size=(rows, space.n)).astype(np.float32)
