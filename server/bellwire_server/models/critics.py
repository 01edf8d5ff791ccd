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
        return self.moments.restore(self.network.forward(features))[:, 0]

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """δ²/2 for each row, in standardised units."""
        return 0.5 * (self.network.forward(features)[:, 0] - self.moments.standardize(targets)).square()

    def observe(self, targets: Tensor, errors: Tensor, weights: Tensor) -> None:
        """Moves the scale toward that of `targets`, and leaves every estimate as it was.

        This is PopArt (van Hasselt et al. 2016), but for counting the errors into the scale.
        Without them, targets that are all alike would shrink it until no step could reach them.
        """
        if self.normalize:
            moments = self.moments
            mean, std = moments.mean.clone(), moments.std.clone()
            moments.observe(targets[:, None], weights, slack=errors[:, None])
            self.network.rescale(std / moments.std, (mean - moments.mean) / moments.std)
