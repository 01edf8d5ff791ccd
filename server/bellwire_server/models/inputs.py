"""The normaliser of observations. It withstands outliers, constant inputs and changes of units."""

import torch
from torch import Tensor

from bellwire_server.models.moments import Moments

# Inputs are clipped at this many deviations from the mean.
CLIP = 10.0
# In a column's first batch, a value is limited to this many median distances from the batch's median.
FIRST_LIMIT = 300.0
# Values beyond a column's limit are taken as real, and widen it, if more than this share of rows has them.
RARE_SHARE = 0.002
# A row counts toward RARE_SHARE only if its largest element is at most this many times a usual row's.
RARE_FACTOR = 1000.0
# A column that has been constant for this many rows keeps a floor under its deviation for good.
CONSTANT_ROWS = 1000
CONSTANT_FLOOR = 1e-3
# Values that have become this many times smaller are in other units.
UNITS_FACTOR = 30.0
# A change of units is lasting once it has held for this many rows, and for a tenth of the rows so far.
LASTING_ROWS = 8000
# An anchored column that widens does so by a factor of e in this many rows.
WIDENING_ROWS = 100_000


class InputMoments(Moments):
    """Standardises a network's inputs by `mean` and `std`, which follow the data's own running moments.

    An anchored column has the scale that loaded weights were made for, and does not follow the data.
    """

    data_rows: Tensor
    data_mean: Tensor
    data_variance: Tensor
    limit: Tensor  # Values are clamped to this distance from the mean before they enter the moments.
    floor: Tensor  # The least deviation.
    changed_rows: Tensor  # How many consecutive rows have seemed to be in other units.
    anchored: Tensor
    may_widen: Tensor  # Whether an anchored scale was measured, and so may widen when the data runs past it.

    TRACKED = (
        "data_rows",
        "data_mean",
        "data_variance",
        "limit",
        "floor",
        "changed_rows",
        "anchored",
        "may_widen",
    )

    def __init__(self, columns: int) -> None:
        super().__init__(columns, memory=1e7)
        for name in self.TRACKED:
            self.register_buffer(name, torch.zeros(columns, dtype=torch.float64), persistent=False)

    def anchor(self) -> None:
        """Holds the present scale until the units change, and restarts the data's moments from it."""
        for name in self.TRACKED:
            self.get_buffer(name).zero_()
        measured = self.count > 0
        # Loaded weights may give a constant column the least deviation, which would blow any noise up.
        least = self.std <= 1.01 * self.least_std(self.mean)
        constant = least | (self.std == _scale_of_constant(self.mean))
        self.data_rows.copy_(self.count)
        self.data_mean.copy_(self.mean * measured)
        self.data_variance.copy_(self.std.double().square() * (measured & ~constant))
        self.floor.copy_(_floor_of_constant(self.mean) * (measured & constant))
        self.anchored.copy_(~least)
        self.may_widen.copy_(measured)

    def follow(self, x: Tensor, weights: Tensor, pace: Tensor, pixel_stds: Tensor | None = None) -> None:
        """Adds the weighted rows to the data's moments, and moves the scale `pace` of the way to those.

        The first batch moves the scale all the way. An anchored column keeps its scale, except that its
        deviation may widen while its values are clipped. A lasting change of units restarts a column's
        moments, and ends its anchoring.

        A row may hold the means of an image's channels, and `pixel_stds` then has their deviations.
        """
        rows, x = weights.sum(), x.double()
        shares = weights.ravel().double() / rows.clamp(min=1e-9)
        clipped = shares @ ((x - self.mean).abs_() > CLIP * self.std).double()
        mean, variance = self._limited_moments(x, shares, rows, pixel_stds)

        # A change of units shows as inputs that the network cannot tell apart: all clipped, or all near 0.
        shrunken = UNITS_FACTOR**2 * (mean.square() + variance) < self.data_mean.square() + self.data_variance
        self.changed_rows.add_(rows).mul_((clipped > 0.9) | (shrunken & ~_is_constant(mean, variance)))
        lasting = self.changed_rows > (self.data_rows / 10).clamp(min=LASTING_ROWS)
        self._merge(mean, variance, rows)

        # Before its first batch a network ignores its inputs, so that move may be a whole one at any pace.
        share = (1 - self.anchored) * (self.count == 0).double().clamp(min=pace)
        widening = self.anchored * self.may_widen * (clipped > 0.02) * (pace * rows / WIDENING_ROWS)
        self.mean.copy_(torch.lerp(self.mean.double(), self.data_mean, share))
        self.std.copy_(torch.lerp(self.std.double(), self._data_std(), share) * (1 + widening.clamp(max=0.1)))
        self.count.add_(rows).clamp_(max=self.memory)
        # After a lasting change of units, the column is measured afresh from the next batch on.
        for tracked in (self.data_rows, self.limit, self.changed_rows, self.anchored):
            tracked.mul_(~lasting)

    def _limited_moments(
        self, x: Tensor, shares: Tensor, rows: Tensor, pixel_stds: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the batch's mean and variance with values clamped to their limits, and updates `limit`."""
        centre, limit = self.data_mean, self.limit.maximum(CLIP * self._data_std())
        # A CUDA graph cannot branch on whether any column is new, so on a GPU the medians are always taken.
        if not x.is_cpu or not self.data_rows.all():
            median, distance = _medians(x, shares, pixel_stds)
            centre = centre.where(self.data_rows > 0, median)
            limit = limit.where(self.data_rows > 0, FIRST_LIMIT * distance)
        distances = (x - centre).abs_() if pixel_stds is None else (x - centre).abs_().maximum(pixel_stds)
        # The limit tracks a high quantile: each row beyond it raises it, and all rows lower it a little.
        beyond = (shares * _is_plausible(x, shares)) @ (distances > limit).double()
        self.limit.copy_(
            limit * (0.3 * rows * (beyond - RARE_SHARE)).clamp(-1, 1).exp() * (self.data_rows > 0)
        )

        x = x.clamp(centre - limit, centre + limit)
        mean = shares @ x
        squares = (x - mean).square_()
        return mean, shares @ (
            squares if pixel_stds is None else squares + pixel_stds.minimum(limit).square()
        )

    def _merge(self, mean: Tensor, variance: Tensor, rows: Tensor) -> None:
        rate, moved = rows / (self.data_rows + rows).clamp(min=1e-9), mean - self.data_mean
        self.data_variance.copy_(torch.lerp(self.data_variance + rate * moved.square(), variance, rate))
        self.data_mean.add_(rate * moved)
        self.data_rows.add_(rows).clamp_(max=self.memory)
        long_constant = _is_constant(self.data_mean, self.data_variance) & (self.data_rows >= CONSTANT_ROWS)
        self.floor.copy_(_floor_of_constant(self.data_mean).where(long_constant, self.floor))

    def _data_std(self) -> Tensor:
        std = self.data_variance.sqrt().maximum(self.floor).maximum(self.least_std(self.data_mean))
        return _scale_of_constant(self.data_mean).where(_is_constant(self.data_mean, self.data_variance), std)


def _is_constant(mean: Tensor, variance: Tensor) -> Tensor:
    """Whether a column varies by no more than float32's rounding."""
    return variance.sqrt() <= 1e-8 + 1e-7 * mean.abs()


def _scale_of_constant(mean: Tensor) -> Tensor:
    """Returns the deviation to use for a constant column: one so large that a small change stays small."""
    return mean.abs().clamp(min=1)


def _floor_of_constant(mean: Tensor) -> Tensor:
    return (1e-4 * mean.abs()).clamp(min=CONSTANT_FLOOR)


def _is_plausible(x: Tensor, shares: Tensor) -> Tensor:
    """Whether each row's size is at most RARE_FACTOR times the geometric mean of the rows' nonzero sizes.

    A row's size is its largest absolute element. `shares` are the rows' weights in the mean.
    """
    sizes = x.abs().amax(1)
    counted = shares * (sizes > 0)
    usual = (counted @ sizes.clamp(min=1e-300).log() / counted.sum().clamp(min=1e-9)).exp()
    return sizes <= RARE_FACTOR * usual


def _medians(x: Tensor, shares: Tensor, pixel_stds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each column's median, and the median distance from it among the rows that differ from it."""
    x = x.where(shares[:, None] > 0, torch.nan)
    median = x.nanmedian(0).values
    distances = (x - median).abs_() + (0 if pixel_stds is None else pixel_stds)
    return median.nan_to_num(), distances.where(distances > 0, torch.nan).nanmedian(0).values.nan_to_num()
