"""The approximator that gives a distribution over actions."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.spaces import Box
from bellwire.tensors import Array
from bellwire_server.models.approximators import Shape, limit
from bellwire_server.models.distributions import (
    NEVER,
    Categorical,
    ClippedNormal,
    Distribution,
    Factored,
    Joint,
)
from bellwire_server.models.layout import Layout, inner_bounds

# Bounds beyond this are stand-ins for infinity, and no guide to an action's scale.
WIDEST = 1e9


class Policy(nn.Module):
    """A policy network. It gives a logit for each value of each choice, and a mean for each float.

    Means are in units where the bounds are ±1. The deviation is learned, and is the same in every state.
    """

    bounds: Tensor  # Of the float actions, as `bounds_of` gives them.
    places: Tensor
    sources: Tensor

    def __init__(self, shape: Shape, actions: Layout, scale: float | None = None) -> None:
        """`scale` is the run's `action_scale`."""
        super().__init__()
        self._actions = actions
        self.approximator = shape.build(actions.choices + actions.numbers)
        if actions.numbers:
            self.register_buffer("bounds", bounds_of(actions, scale), persistent=False)
            self.log_std = nn.Parameter(torch.zeros(actions.numbers))
        limit(actions.grid)
        owners = np.arange(len(actions.sizes)).repeat(actions.sizes)
        places = (np.arange(actions.choices) - actions.offsets[owners]) * len(actions.sizes) + owners
        sources = np.full(actions.grid, actions.choices)
        sources[places] = np.arange(actions.choices)
        self.register_buffer("places", torch.from_numpy(places), persistent=False)
        self.register_buffer("sources", torch.from_numpy(sources), persistent=False)

    def forward(self, features: Tensor, masks: Tensor | None) -> Distribution:
        actions, outputs = self._actions, self.approximator.forward(features)
        if not actions.numbers:
            return self.over_choices(outputs, masks)
        if not actions.indexed:
            return self._normal(outputs)
        choices = cast(Factored, self.over_choices(outputs[:, : actions.choices], masks))
        return Joint(choices, self._normal(outputs[:, actions.choices :]))

    def over_choices(self, logits: Tensor, masks: Tensor | None) -> Categorical | Factored:
        """The distribution over an action's choices that has these logits, which are in a mask's order."""
        if self._actions.one_choice:
            return Categorical(_masked(logits, masks).log_softmax(1))
        padded = nn.functional.pad(_masked(logits, masks), (0, 1), value=NEVER)
        grid = torch.unflatten(padded.index_select(1, self.sources), 1, (-1, len(self._actions.sizes)))
        return Factored(grid.log_softmax(1), self.places)

    def _normal(self, outputs: Tensor) -> ClippedNormal:
        low, high, centre, radius = self.bounds.unbind()
        mean = torch.addcmul(centre, radius, outputs)
        return ClippedNormal(mean, radius * self.log_std.clamp(-10, 10).exp(), low, high)


def bounds_of(actions: Layout, scale: float | None) -> Tensor:
    """Returns [4, floats]: each float action's low and high, and the centre and radius of its useful values.

    The radius reaches to the bounds, but is at most `scale`. Where a bound is missing it is `scale`, or 1.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = np.concatenate([inner_bounds(cast(Box, part.space)) for part in actions.numeric], 1)
        radius = np.where((low > -WIDEST) & (high < WIDEST), (high - low) / 2, scale or 1)
        radius = np.minimum(radius, scale or np.inf)
        centre = np.clip(0, low + radius, high - radius)
    return torch.from_numpy(np.stack([low, high, centre, radius]).astype(np.float32))


def noise_for(actions: Layout, rows: int, random: np.random.Generator) -> Array:
    """The noise that a distribution's `sample` takes: Gumbel for choices, and normal for floats."""
    if not actions.indexed:
        return random.standard_normal((rows, actions.numbers), np.float32)
    # Generator.gumbel takes five times as long. An exponential draw of 0 must not lift a masked action.
    gumbel: Array = -np.log(random.standard_exponential((rows, actions.grid), np.float32) + 1e-30)
    if not actions.numbers:
        return gumbel
    return np.concatenate([gumbel, random.standard_normal((rows, actions.numbers), np.float32)], 1)


def _masked(logits: Tensor, masks: Tensor | None) -> Tensor:
    return logits if masks is None else logits.where(masks, NEVER)
