"""Bounds how far one update moves a policy network."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices import Graphs
from bellwire_server.models.model import Model
from bellwire_server.rules.rule import Columns

# The divergence is measured on this many rows.
SAMPLE = 128
MAX_BACKTRACKS = 10


class TrustRegion:
    """Shortens an update until the policy is within a KL divergence of the old  (Schulman et al. 2015).

    Clipped ratios alone do not do that. Adam's steps keep their size while a policy's deviation shrinks,
    until one step moves the mean by many deviations and a solved task is lost.
    """

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._weights = [flat for part, (_, flat) in model.parts().items() if part != "critic"]
        self._describe = Graphs(device).wrap(self._describe_policy)

    @contextlib.contextmanager
    def bounding(
        self, max_kl: float, batch: Columns, rows: Array, metrics: dict[str, float]
    ) -> Iterator[None]:
        """Holds the gradient steps in the block to `max_kl`, and adds their "kl" to `metrics`."""
        rows = rows[:SAMPLE]
        start = [weights.clone() for weights in self._weights]
        before = self._describe.fetch(batch, rows, rows=len(rows))
        yield
        for _ in range(MAX_BACKTRACKS):
            metrics["kl"] = kl = divergence(before, self._describe.fetch(batch, rows, rows=len(rows)))
            if not max_kl < kl < math.inf:
                break
            # Near the old policy, the divergence grows as the square of the step.
            for weights, old in zip(self._weights, start, strict=True):
                weights.lerp_(old, 1 - 0.95 * max(math.sqrt(max_kl / kl), 0.01))

    @torch.no_grad()
    def _describe_policy(self, batch: Columns, rows: Tensor) -> Columns:
        observations, states, firsts, masks = (
            batch[name].index_select(0, rows) for name in ("observations", "states", "firsts", "masks")
        )
        return self._model.distribution(self._model.unroll(observations, states, firsts), masks).describe()


def divergence(old: Mapping[str, Array], new: Mapping[str, Array]) -> float:
    """The mean over rows of KL(old ‖ new), for policies as `Distribution.describe` gives them."""
    total = 0.0
    if "probs" in old:
        total += (old["probs"] * (np.log(old["probs"] + 1e-30) - np.log(new["probs"] + 1e-30))).sum()
    if "std" in old:
        ratios, moves = old["std"] / new["std"], (old["mean"] - new["mean"]) / new["std"]
        total += ((ratios**2 + moves**2 - 1) / 2 - np.log(ratios)).sum()
    return max(float(total) / len(old["actions"]), 0)
