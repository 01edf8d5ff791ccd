"""Observations, as the wire has them, to the inputs of a network."""

from torch import Tensor, nn

from bellwire.spaces import Box, Space
from bellwire_server.models.moments import Moments

CLIP = 10.0


class Vectors(nn.Module):
    """A Box as a row of floats, standardised if asked."""

    lookup = False

    def __init__(self, space: Box, normalize: bool) -> None:
        super().__init__()
        self.size = space.size
        self.moments = Moments(self.size, memory=1e7) if normalize else None

    def forward(self, observations: Tensor) -> Tensor:
        moments = self.moments
        return observations if moments is None else moments.standardize(observations).clamp_(-CLIP, CLIP)

    def observe(self, observations: Tensor, weights: Tensor) -> None:
        if self.moments is not None:
            self.moments.observe(observations, weights)


class Indices(nn.Module):
    """A discrete observation as the position of the 1 in its one-hot form, which is never built."""

    lookup = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, observations: Tensor) -> Tensor:
        return observations

    def observe(self, observations: Tensor, weights: Tensor) -> None:
        """Indices need no scaling."""


def encoder_for(space: Space, normalize: bool) -> Vectors | Indices:
    return Vectors(space, normalize) if isinstance(space, Box) else Indices(space.n)
