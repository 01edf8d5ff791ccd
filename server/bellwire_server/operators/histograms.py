"""Learns a number as the mean of a histogram, by cross-entropy (HL-Gauss; Imani and White 2018).

    atoms:   z_k = sinh(u_k) / exp(σ² / 2),   where the u_k are evenly spaced
    target:  p_k ∝ exp(−(u_k − asinh y)² / 2σ²)

The divisor makes Σ p_k z_k = y, so the mean of noisy targets is learned without bias. The atoms are dense
near 0 and reach far beyond, and one large error has no more gradient than any other.
"""

import math

import torch
from torch import Tensor

ATOMS = 51
SPACING = 0.2
# σ. With a narrower density, the target's mean would be drawn toward the nearest atom.
WIDTH = 0.75 * SPACING


def positions() -> Tensor:
    """The u_k. Their atoms reach to ±73."""
    return SPACING * (torch.arange(ATOMS) - ATOMS // 2)


def atoms() -> Tensor:
    return positions().sinh() / math.exp(WIDTH**2 / 2)


def histograms(targets: Tensor, positions: Tensor) -> Tensor:
    """The probabilities whose mean is each target, in a new last dimension."""
    return ((targets.asinh()[..., None] - positions).square() / (-2 * WIDTH**2)).softmax(-1)
