"""Networks that give a distribution over actions."""

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import invalid
from bellwire.spaces import Box, Discrete, Space
from bellwire.tensors import Array
from bellwire_server.models.distributions import NEVER, Categorical, ClippedNormal
from bellwire_server.models.network import Network

# Bounds beyond this are stand-ins for infinity, and no guide to an action's scale.
WIDEST = 1e9


class SoftmaxPolicy(nn.Module):
    def __init__(self, space: Discrete, sizes: list[int], lookup: bool) -> None:
        super().__init__()
        self.network = Network([*sizes, space.n], lookup)

    def forward(self, features: Tensor, masks: Tensor | None) -> Categorical:
        logits = self.network.forward(features)
        return Categorical((logits if masks is None else logits.where(masks, NEVER)).log_softmax(1))


class NormalPolicy(nn.Module):
    """The network works in units where the bounds are ±1. The deviation is the same in every state."""

    bounds: Tensor

    def __init__(self, space: Box, sizes: list[int], lookup: bool) -> None:
        super().__init__()
        with np.errstate(over="ignore"):
            low, high = (bound.ravel().astype(np.float32) for bound in (space.low, space.high))
        if space.dtype.kind != "f" or not np.all(low < high):
            raise invalid(f"a Box of actions needs a float dtype and low < high, but this is {space}")
        bounded = (low > -WIDEST) & (high < WIDEST)
        start = np.where(bounded, low, np.clip(-1, low, high - 2))
        radius = np.where(bounded, (high - start) / 2, 1)
        self.network = Network([*sizes, space.size], lookup)
        self.log_std = nn.Parameter(torch.zeros(space.size))
        bounds = torch.from_numpy(np.stack([low, high, start + radius, radius]).astype(np.float32))
        self.register_buffer("bounds", bounds, persistent=False)

    def forward(self, features: Tensor, masks: Tensor | None) -> ClippedNormal:
        low, high, centre, radius = self.bounds.unbind()
        mean = torch.addcmul(centre, radius, self.network.forward(features))
        return ClippedNormal(mean, radius * self.log_std.clamp(-10, 10).exp(), low, high)


def policy_for(space: Space, sizes: list[int], lookup: bool) -> SoftmaxPolicy | NormalPolicy:
    return (
        NormalPolicy(space, sizes, lookup) if isinstance(space, Box) else SoftmaxPolicy(space, sizes, lookup)
    )


def noise_for(space: Space, rows: int, random: np.random.Generator) -> Array:
    """What `sample` needs to draw an action for each row."""
    if isinstance(space, Box):
        return random.standard_normal((rows, space.size), np.float32)
    return random.gumbel(size=(rows, space.n)).astype(np.float32)
