"""Draws in proportion to priority  (Schaul et al. 2016)."""

import numpy as np

from bellwire.tensors import Array


class Priorities:
    """Keeps priorities in a square matrix with each row's sum, so that a draw takes O(√count)."""

    def __init__(self, count: int) -> None:
        side = int(count**0.5) + 1
        self.values = np.zeros((side, side), np.float32)
        self._sums = np.zeros(side)

    def __copy__(self) -> "Priorities":
        twin = Priorities(0)
        twin.values, twin._sums = self.values.copy(), self._sums.copy()
        return twin

    def set(self, places: Array, values: Array | float) -> None:
        self.values.ravel()[places] = values
        rows = np.unique(places // len(self.values))
        self._sums[rows] = self.values[rows].sum(1, float)

    def draw(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Draws `count` places in proportion to their priorities. Returns them, and their priorities."""
        rows = random.choice(len(self._sums), count, p=self._sums / self._sums.sum())
        totals = self.values[rows].cumsum(1, float)
        columns = (totals <= random.random((count, 1)) * totals[:, -1:]).sum(1)
        return rows * len(self.values) + columns, self.values[rows, columns]
