"""Policy losses, one number for each step."""

import torch
from torch import Tensor


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """−min(r A, clip(r, 1 − ε, 1 + ε) A)  (Schulman et al. 2017). At r = 1 its gradient is −A ∇log π."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def score_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """−A log π(a|s), whose gradient is the negative of the policy gradient."""
    return -advantages * log_probs
