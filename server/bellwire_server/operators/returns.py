"""Multi-step targets. All of them are solved by one backward recurrence."""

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


def traced_returns(
    rewards: Tensor, discounts: Tensor, next_values: Tensor, next_taken: Tensor, traces: Tensor, n: int = 0
) -> Tensor:
    """G_t = r_t + γ_t (E_π Q(s_{t+1}, ·) + c_t (G_{t+1} − Q(s_{t+1}, a_{t+1})))  (Munos et al. 2016).

    The traces c decide what this is: Retrace, tree backup, Watkins's Q(λ) or SARSA(λ). If `n` is not
    0, it looks no further than n steps ahead.
    """
    one_step = rewards + discounts * next_values
    carry = discounts * torch.cat([traces[:-1], torch.zeros_like(traces[-1:])])
    if not n:
        return backward_scan(one_step - carry * next_taken, carry)
    returns = one_step
    for _ in range(n - 1):
        returns = one_step + carry * (returns.roll(-1, 0) - next_taken)
    return returns


def lambda_returns(
    rewards: Tensor, discounts: Tensor, next_values: Tensor, lambdas: Tensor, n: int = 0
) -> Tensor:
    """G_t = r_t + γ_t ((1 − λ_t) V(s_{t+1}) + λ_t G_{t+1})  (Sutton and Barto, ch. 12).

    At λ = 1 it is the discounted return, or with `n` the n-step return.
    """
    return traced_returns(rewards, discounts, next_values, next_values, lambdas, n)


def gae(errors: Tensor, discounts: Tensor, lambdas: Tensor) -> Tensor:
    """A_t = δ_t + γ_t λ_t A_{t+1}  (Schulman et al. 2016)."""
    return backward_scan(errors, discounts * lambdas)


def retrace_traces(lambdas: Tensor, next_ratios: Tensor) -> Tensor:
    """c_t = λ_t min(1, π/μ) for the action at s_{t+1}."""
    return lambdas * next_ratios.clamp(max=1)


def vtrace(
    errors: Tensor, discounts: Tensor, lambdas: Tensor, rhos: Tensor, cs: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns v_t − V(s_t) and the advantage A_t  (Espeholt et al. 2018). With π = μ both are GAE.

    v_t − V(s_t) = ρ_t δ_t + γ_t λ_t c_t (v_{t+1} − V(s_{t+1}))       ρ and c are π/μ, clipped
    A_t = δ_t + γ_t λ_t (v_{t+1} − V(s_{t+1}))
    """
    corrections = gae(rhos * errors, discounts, lambdas * cs)
    ahead = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return corrections, errors + discounts * lambdas * ahead
