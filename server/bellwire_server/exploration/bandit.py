"""The meta-controller: a sliding-window UCB bandit over the arms  (Badia et al. 2020)."""

import numpy as np

from bellwire.tensors import Array
from bellwire_server.settings.table import Settings


class Bandit:
    """Picks arms by their recent returns. `window` has each recent episode's arm and extrinsic return."""

    def __init__(self, arms: int, settings: Settings) -> None:
        self._arms = arms
        self._settings = settings
        self.window = np.zeros((0, 2))

    def record(self, arms: Array, returns: Array) -> None:
        self.window = np.concatenate([self.window, np.column_stack([arms, returns])])[
            -self._settings.bandit_window :
        ]

    def standings(self) -> tuple[Array, Array]:
        """Each arm's episodes in the window, and their mean return."""
        arms, returns = self.window.T
        counts = np.bincount(arms.astype(int), minlength=self._arms)
        return counts, np.bincount(arms.astype(int), returns, self._arms) / np.maximum(counts, 1)

    def choose(self, episodes: int, random: np.random.Generator) -> Array:
        """Picks an arm for each new episode: the best by mean + bonus / √count, or any with probability ε.

        An arm with no episode in the window counts as the best.
        """
        counts, means = self.standings()
        bounds = np.where(
            counts > 0, means + self._settings.bandit_bonus / np.sqrt(np.maximum(counts, 1)), np.inf
        )
        best = random.choice(np.flatnonzero(bounds == bounds.max()), episodes)
        at_random = random.random(episodes) < self._settings.bandit_epsilon
        return np.where(at_random, random.integers(self._arms, size=episodes), best)
