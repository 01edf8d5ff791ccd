"""Encoders with no weights, for observations that are all floats or all choices."""

import functools

import torch
from torch import Tensor, nn

from bellwire.tensors import Array
from bellwire_server.models.inputs import CLIP, InputMoments


class Vectors(nn.Module):
    """Passes a row of floats on, standardised and clipped if the run normalises observations."""

    lookup = False

    def __init__(self, size: int, normalize: bool) -> None:
        super().__init__()
        self.size = size
        self.moments = InputMoments(self.size) if normalize else None

    def forward(self, observations: Tensor) -> Tensor:
        moments = self.moments
        return observations if moments is None else moments.standardize(observations).clamp_(-CLIP, CLIP)

    def observe(self, observations: Tensor, weights: Tensor, pace: Tensor) -> None:
        if self.moments is not None:
            self.moments.follow(observations, weights, pace)


class Indices(nn.Module):
    """Encodes a discrete observation as the indices of the ones in its one-hot form, without building that.

    Each element has its own block of positions. If `joint`, there is one position for each whole observation.
    """

    lookup = True
    offsets: Tensor
    strides: Tensor

    def __init__(self, counts: Array, joint: bool) -> None:
        super().__init__()
        sizes = torch.tensor(counts)
        self.joint = joint
        self.size = states_in(counts) if joint else int(sizes.sum())
        self.register_buffer("offsets", sizes.cumsum(0) - sizes, persistent=False)
        strides = torch.cat([sizes[1:], sizes.new_ones(1)]).flip(0).cumprod(0).flip(0)
        self.register_buffer("strides", strides, persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        if observations.shape[1] == 1:
            return observations
        return self.states(observations) if self.joint else observations + self.offsets

    def states(self, observations: Tensor) -> Tensor:
        """Gives each whole observation one number, counting in row-major order."""
        return (observations * self.strides).sum(1, keepdim=True)

    def observe(self, observations: Tensor, weights: Tensor, pace: Tensor) -> None:
        """Indices need no scaling."""


def states_in(sizes: Array) -> int:
    """How many different observations there are, or 2⁶² if there are more."""
    return int(functools.reduce(lambda states, size: min(states * size, 2**62), sizes.tolist(), 1))
