"""Networks that estimate returns."""

from torch import Tensor, nn

from bellwire_server.models.moments import Moments
from bellwire_server.models.network import Network


class Critic(nn.Module):
    """V(s). The network learns standardised values, and everything outside it sees reward units."""

    def __init__(self, sizes: list[int], lookup: bool, normalize: bool) -> None:
        super().__init__()
        self.network = Network([*sizes, 1], lookup)
        self.moments = Moments(1, memory=20_000)
        self.normalize = normalize

    def forward(self, features: Tensor) -> Tensor:
        return self.moments.restore(self.network.forward(features))

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """δ²/2 for each row, in standardised units."""
        return 0.5 * (self.network.forward(features) - self.moments.standardize(targets)).square()

    def observe(self, targets: Tensor, errors: Tensor, weights: Tensor) -> None:
        """Moves the scale toward that of `targets`, and lets the bias take up the errors' mean.

        The first is PopArt (van Hasselt et al. 2016), which changes no estimate. The errors count into
        the scale, or targets that are all alike would shrink it until no step could reach them.

        Left to gradient steps, an error that all states share is learned through the features, as
        differences between states that do not exist. A policy then chases those.
        """
        if self.normalize:
            moments = self.moments
            mean, std = moments.mean.clone(), moments.std.clone()
            moments.observe(targets, weights, slack=errors)
            drift = (errors * weights).sum(0) / (weights.sum() + 8)
            self.network.rescale(std / moments.std, (mean + drift - moments.mean) / moments.std)
