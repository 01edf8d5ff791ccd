"""The least and the most that any return can be, given the rewards that a run has seen."""

import torch
from torch import Tensor, nn

# Stands in for infinity, which a weights file may not hold.
UNBOUNDED = 1e38


def return_if_repeated(rewards: Tensor, discounts: Tensor | float) -> Tensor:
    """r / (1 − γ), the return of a step that repeats for ever. A step that terminates has γ = 0."""
    return rewards / (1 - discounts + 1e-12)


class ValueRange(nn.Module):
    """The range to which each head of a critic is clamped. Until the first update it clamps nothing.

    A standardised critic's noise grows with its values, and a greedy backup turns noise into more value.
    Where rewards are rare or actions were never tried, nothing else stops that.
    """

    low: Tensor
    high: Tensor
    pending: Tensor  # Bounds that the next update takes in, beside those of its own rewards. Usually zeros.

    TRACKED = ("pending",)

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.register_buffer("low", torch.full((heads,), UNBOUNDED))
        self.register_buffer("high", torch.full((heads,), -UNBOUNDED))
        self.register_buffer("pending", torch.zeros(2, heads), persistent=False)

    def cover(self, rewards: Tensor, discounts: Tensor) -> None:
        """Widens the range for these steps. V lies between the least and the greatest r / (1 − γ)."""
        least, most = torch.cat([return_if_repeated(rewards, discounts), self.pending]).aminmax(dim=0)
        self.low.copy_(self.low.minimum(least))
        self.high.copy_(self.high.maximum(most))

    def open(self) -> None:
        """Stops clamping for good, as is right for a critic that learned from unknown rewards."""
        self.low.fill_(-UNBOUNDED)
        self.high.fill_(UNBOUNDED)

    def clamp(self, values: Tensor) -> Tensor:
        # An empty range has low = +∞ and high = −∞. With its ends put in order, it clamps nothing.
        return values.clamp(self.low.minimum(self.high), self.high.maximum(self.low))

    def clamp_q(self, q: Tensor, greedy: Tensor) -> Tensor:
        """Clamps Q, but keeps the `greedy` action just above the others, so that it is still the argmax."""
        margin = 1e-6 * self.low.abs().maximum(self.high.abs())
        return q.clamp(
            self.low.minimum(self.high) + margin * greedy, self.high.maximum(self.low) - margin * (1 - greedy)
        )
