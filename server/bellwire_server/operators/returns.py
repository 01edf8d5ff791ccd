"""Multi-step targets, all over one backward recurrence."""

import torch
from torch import Tensor


def backward_scan(a: Tensor, b: Tensor) -> Tensor:
    """Solves y_t = a_t + b_t y_{t+1} with y_T = 0, in log₂T doubling steps."""
    span = 1
    while span < len(a):
        near = b[:-span]
        a = torch.cat([torch.addcmul(a[:-span], near, a[span:]), a[-span:]])
        b = torch.cat([near * b[span:], b[-span:]])
        span *= 2
    return a


def td_errors(values: Tensor, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """δ_t = r_t + γ_t V(s_{t+1}) − V(s_t)."""
    return rewards + discounts * next_values - values


def vtrace(errors: Tensor, discounts: Tensor, lambdas: Tensor, ratios: Tensor) -> tuple[Tensor, Tensor]:
    """Returns v_t − V(s_t) and the advantage A_t  (Espeholt et al. 2018). With π = μ both are GAE.

    A_t = δ_t + γ_t λ_t (v_{t+1} − V(s_{t+1})),   v_t − V(s_t) = min(1, π/μ) A_t
    """
    rhos = ratios.clamp(max=1)
    advantages = backward_scan(errors, discounts * lambdas * rhos.roll(-1, 0))
    return rhos * advantages, advantages
