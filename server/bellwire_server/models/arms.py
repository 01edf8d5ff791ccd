"""A family of policies in one model, each with its own intrinsic weight β and γ  (Badia et al. 2020)."""

import numpy as np
import torch
from torch import Tensor, nn

from bellwire_server.operators import transforms


class Arms(nn.Module):
    """Holds each arm's β and γ. A run has one arm unless it asks for more.

    A critic's last dimension has every arm's extrinsic value and then, if `beta` is set, every arm's
    intrinsic value. All arms learn from every step, whichever of them took it.
    """

    betas: Tensor
    ranks: Tensor

    def __init__(self, count: int, beta: float | None, gamma_min: float) -> None:
        super().__init__()
        self.count = count
        self.heads = 1 if beta is None else 2
        self._gamma_min = gamma_min
        j = np.arange(count)
        shares = 1 / (1 + np.exp(-10 * (2 * j - (count - 2)) / max(count - 2, 1)))
        shares[0], shares[-1] = 0, 1
        self.register_buffer(
            "betas", torch.tensor((beta or 0) * shares, dtype=torch.float32), persistent=False
        )
        ranks = np.tile(j / max(count - 1, 1), self.heads)
        self.register_buffer("ranks", torch.tensor(ranks, dtype=torch.float32), persistent=False)

    def gammas(self, gamma: float) -> Tensor | float:
        """Returns the discount of each arm j of N, laid out to match a critic's values, or `gamma` if N is 1.

        γ_j = 1 − (1 − γ)^(1 − f) (1 − γ_min)^f, where f = j / (N − 1).
        """
        if self.count == 1:
            return gamma
        first, last = (torch.full_like(self.ranks, 1 - each) for each in (gamma, self._gamma_min))
        gammas: Tensor = 1 - first ** (1 - self.ranks) * last**self.ranks
        return gammas

    def mix(self, values: Tensor) -> Tensor:
        """Extrinsic + β intrinsic, for each arm. That is the value that the arm's policy follows."""
        return transforms.mix(values, self.betas if self.heads == 2 else None)

    def by_head(self, column: Tensor) -> Tensor:
        """Lays out a column that has a number for each head, such as a reward, to match a critic's values."""
        return column if self.count == 1 else column[..., None].expand(-1, -1, self.count).flatten(1)

    def by_arm(self, column: Tensor) -> Tensor:
        """Lays out a column that has a number for each arm, such as π, to match a critic's values."""
        return column if self.count == 1 or self.heads == 1 else torch.cat([column, column], -1)
