"""The intrinsic reward of Never Give Up  (Badia et al. 2020)."""

from torch import Tensor

NEIGHBOURS = 10


def episodic_novelty(squared_distances: Tensor, mean: float, constant: float) -> Tensor:
    """r = 1 / (√ΣK + c), with K = 1e-4 / (d + 1e-4) and d = max(d²/d_m² − 0.008, 0).

    The distances are [rows, neighbours], and ∞ where there is none. `mean` is d_m².
    """
    d = (squared_distances / max(mean, 1e-12) - 0.008).clamp(min=0)
    novelty: Tensor = 1 / ((1e-4 / (d + 1e-4)).sum(1, keepdim=True).sqrt() + constant)
    return novelty


def lifelong_novelty(standard_errors: Tensor) -> Tensor:
    """min(max(α, 1), 5), with α = 1 + (error − mean) / std."""
    return (1 + standard_errors).clamp(1, 5)
