"""The normaliser of observations, which no wild row, constant input or change of units can ruin."""

import torch
from torch import Tensor

from bellwire_server.models.moments import Moments

# A row counts as lying no more than this many deviations from the mean.
REACH = 10.0
# The same for a column's first batch, in median distances from that batch's median.
FIRST_REACH = 300.0
# A column that has been constant for this many rows keeps a floor under its deviation for good.
CONSTANT_ROWS = 1000
CONSTANT_FLOOR = 1e-3
# A change of scale is lasting once it has held for this many rows, and for a tenth of all so far.
LASTING_ROWS = 8000
SHRUNKEN = 30.0
# An anchored column that widens does so by a factor of e in this many rows.
WIDENING_ROWS = 100_000


class InputMoments(Moments):
    """`mean` and `std` are what the network's inputs are scaled by. They follow the data's own statistics.

    Those are in `statistics`, which only the learner has and which is no part of a version. Its rows are
    each column's count, mean and variance, the floor under its deviation, the rows for which its scale
    has been another, whether it is anchored, and whether it may widen. An anchored column does not follow
    the data. It only widens, slowly, while the data runs past the range for which it was measured.
    """

    statistics: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__(columns, memory=1e7)
        self.register_buffer("statistics", torch.zeros(7, columns, dtype=torch.float64), persistent=False)

    def anchor(self) -> None:
        """Keeps the scale that loaded weights were made for, until the data's scale changes."""
        *_, anchored, may_widen = self.statistics.zero_().unbind()
        # A deviation at its floor was that of a constant, and would blow any noise up.
        anchored.copy_(self.std > 1.01 * self.least_std(self.mean))
        may_widen.copy_(self.count > 0)

    def follow(self, x: Tensor, weights: Tensor, pace: float, within: Tensor | None = None) -> None:
        """Takes in rows by their weights, and moves `pace` of the way to the data's statistics.

        A row may be the mean of an image's pixels, and `within` is then their deviation.
        """
        count, mean, variance, floor, streak, anchored, may_widen = self.statistics.unbind()
        rows, x = weights.sum(), x.double()
        shares = weights.ravel().double() / rows.clamp(min=1e-9)
        clipped = shares @ ((x - self.mean).abs_() > REACH * self.std).double()

        centre, reach = mean, REACH * self._deviation(mean, variance, floor)
        # A GPU cannot be asked whether any column is new, so there the medians are always taken.
        if not x.is_cpu or not count.all():
            median, distance = _medians(x, weights, within)
            centre, reach = centre.where(count > 0, median), reach.where(count > 0, FIRST_REACH * distance)
        x = x.clamp(centre - reach, centre + reach)
        batch_mean = shares @ x
        squares = (x - batch_mean).square_()
        batch_variance = shares @ (squares if within is None else squares + within.minimum(reach).square())

        # A change of units shows as inputs that the network cannot tell apart: all clipped, or all near 0.
        shrunken = SHRUNKEN**2 * (batch_mean.square() + batch_variance) < mean.square() + variance
        strange = (clipped > 0.9) | (shrunken & ~_constant(batch_mean, batch_variance))
        streak.add_(rows).mul_(strange)
        lasting = streak > (count / 10).clamp(min=LASTING_ROWS)

        rate, moved = rows / (count + rows).clamp(min=1e-9), batch_mean - mean
        variance.copy_(torch.lerp(variance + rate * moved.square(), batch_variance, rate))
        mean.add_(rate * moved)
        count.add_(rows).clamp_(max=self.memory)
        long_constant = _constant(mean, variance) & (count >= CONSTANT_ROWS)
        floor.copy_(floor.where(~long_constant, (1e-4 * mean.abs()).clamp(min=CONSTANT_FLOOR)))

        # Before its first batch a network ignores its inputs, so that move may be a whole one at any pace.
        share = (1 - anchored) * (self.count == 0).double().clamp(min=pace)
        self.mean.copy_(torch.lerp(self.mean.double(), mean, share))
        self.std.copy_(torch.lerp(self.std.double(), self._deviation(mean, variance, floor), share))
        self.std.mul_(
            1 + anchored * may_widen * (clipped > 0.02) * (pace * rows / WIDENING_ROWS).clamp(max=0.1)
        )
        self.count.add_(rows).clamp_(max=self.memory)
        # After a lasting change the column starts afresh with the next batch.
        for statistic in (count, streak, anchored):
            statistic.mul_(~lasting)

    def _deviation(self, mean: Tensor, variance: Tensor, floor: Tensor) -> Tensor:
        """A constant has no scale of its own, and is given one at which a small move means nothing."""
        deviation = variance.sqrt().maximum(floor).maximum(self.least_std(mean))
        return deviation.where(~_constant(mean, variance), mean.abs().clamp(min=1))


def _constant(mean: Tensor, variance: Tensor) -> Tensor:
    """Whether a column varies by no more than float32's rounding."""
    return variance.sqrt() <= 1e-8 + 1e-7 * mean.abs()


def _medians(x: Tensor, weights: Tensor, within: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each column's median, and the median distance from it of the rows that are elsewhere."""
    x = x.where(weights > 0, torch.nan)
    median = x.nanmedian(0).values
    distances = (x - median).abs_() + (0 if within is None else within)
    return median.nan_to_num(), distances.where(distances > 0, torch.nan).nanmedian(0).values.nan_to_num()
