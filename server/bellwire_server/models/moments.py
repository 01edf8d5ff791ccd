"""Running means and deviations, for scaling what goes into a network and what comes out."""

import torch
from torch import Tensor, nn


class Moments(nn.Module):
    """The mean and deviation of each column, over about the last `memory` rows."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, columns: int, memory: float) -> None:
        super().__init__()
        self.memory = memory
        self.register_buffer("count", torch.zeros(1))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("std", torch.ones(columns))

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def restore(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.mean, x, self.std)

    def observe(
        self, x: Tensor, weights: Tensor, slack: Tensor | None = None, kept: Tensor | None = None
    ) -> None:
        """Adds the rows of `x` by their weights. The mean square of `slack` is added to the variance.

        A column that is not `kept` forgets all earlier rows.
        """
        x, rows = x.double(), weights.sum()
        shares = weights.ravel().double() / rows.clamp(min=1)
        mean = shares @ x
        squares = (x - mean).square()
        variance = shares @ (squares if slack is None else squares + slack.double().square())
        count = self.count + rows
        rate, moved = rows / count.double().clamp(min=1), mean - self.mean
        rate = rate if kept is None else rate.where(kept, 1)
        variance = torch.lerp(self.std.double().square() + rate * moved.square(), variance, rate)
        self.mean.copy_(self.mean + rate * moved)
        self.std.copy_(torch.maximum(variance.sqrt(), self.least_std(self.mean)))
        self.count.copy_(count.clamp(max=self.memory))

    @staticmethod
    def least_std(mean: Tensor) -> Tensor:
        """The floor that keeps float32's rounding from being blown up into a signal."""
        return 1e-8 + 1e-5 * mean.abs()
