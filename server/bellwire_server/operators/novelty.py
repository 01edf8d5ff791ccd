"""The intrinsic reward of Never Give Up  (Badia et al. 2020)."""

from torch import Tensor

NEIGHBOURS = 10


def episodic_novelty(squared_distances: Tensor, mean: float, constant: float) -> Tensor:
    """Returns each row's episodic reward, 1 / (√ΣK + `constant`), where the sum is over its neighbours.

    K = 1e-4 / (d + 1e-4), and d = max(squared distance / `mean` − 0.008, 0). `mean` is the running mean of
    the squared distances. `squared_distances` is [rows, neighbours], with ∞ where a neighbour is missing.
    """
    d = (squared_distances / max(mean, 1e-12) - 0.008).clamp(min=0)
    novelty: Tensor = 1 / ((1e-4 / (d + 1e-4)).sum(1, keepdim=True).sqrt() + constant)
    return novelty


def lifelong_novelty(standard_errors: Tensor) -> Tensor:
    """Returns the lifelong factor on the episodic reward: 1 + `standard_errors`, clamped to [1, 5].

    `standard_errors` are the standardised errors of random network distillation, (error − mean) / std.
    """
    return (1 + standard_errors).clamp(1, 5)
