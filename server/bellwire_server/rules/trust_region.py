"""Shortens an update until the policy is within a KL divergence of the old one  (Schulman et al. 2015).

Clipped ratios alone do not do that. Adam's steps keep their size while a policy's deviation shrinks, until
one step moves the mean by many deviations and a solved task is lost.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices.graphs import Graphed
from bellwire_server.models.model import Model
from bellwire_server.rules.batches import Columns

# The divergence is measured on this many rows.
SAMPLE = 128
MAX_BACKTRACKS = 10


@contextlib.contextmanager
def bounded(
    model: Model, describe: Graphed, batch: Columns, rows: Array, max_kl: float, metrics: dict[str, float]
) -> Iterator[None]:
    """Holds the gradient steps in the block to `max_kl`, unless that is 0, and adds their "kl" to `metrics`.

    `describe` is `describe_policy` for this model.
    """
    if not max_kl:
        yield
        return
    rows = rows[:SAMPLE]
    moving = [part.weights for name, part in model.parts.items() if name != "critic"]
    start = [weights.clone() for weights in moving]
    before = describe.fetch(batch, rows, rows=len(rows))
    yield
    for _ in range(MAX_BACKTRACKS):
        metrics["kl"] = kl = divergence(before, describe.fetch(batch, rows, rows=len(rows)))
        if not max_kl < kl < math.inf:
            break
        # Near the old policy, the divergence grows as the square of the step.
        for weights, old in zip(moving, start, strict=True):
            weights.lerp_(old, 1 - 0.95 * max(math.sqrt(max_kl / kl), 0.01))


@torch.no_grad()
def describe_policy(model: Model, batch: Columns, rows: Tensor) -> Columns:
    observations, states, firsts, masks = (
        batch[name].index_select(0, rows) for name in ("observations", "states", "firsts", "masks")
    )
    return model.distribution(model.unroll(observations, states, firsts), masks).describe()


def divergence(old: Mapping[str, Array], new: Mapping[str, Array]) -> float:
    """The mean over rows of KL(old ‖ new), for policies as `Distribution.describe` gives them."""
    total = 0.0
    if "probs" in old:
        total += (old["probs"] * (np.log(old["probs"] + 1e-30) - np.log(new["probs"] + 1e-30))).sum()
    if "std" in old:
        ratios, moves = old["std"] / new["std"], (old["mean"] - new["mean"]) / new["std"]
        total += ((ratios**2 + moves**2 - 1) / 2 - np.log(ratios)).sum()
    return max(float(total) / len(old["actions"]), 0)
