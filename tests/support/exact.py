"""The operators in their exact form, for an MDP that is known. The sampled ones are tested against them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bellwire_server.operators.transforms import h, h_inverse


class MDP(NamedTuple):
    """Q and policies are [states, actions]. What `transitions` lack of 1 is the chance to terminate."""

    transitions: Tensor  # [states, actions, next states]
    rewards: Tensor
    gamma: float


def bellman(mdp: MDP, policy: Tensor, q: Tensor) -> Tensor:
    """T^π Q(x, a) = r(x, a) + γ Σ_x' P(x'|x, a) Σ_b π(b|x') Q(x', b). With `backups.greedy(q)` it is T* Q."""
    return mdp.rewards + mdp.gamma * mdp.transitions @ (policy * q).sum(1)


def action_values(mdp: MDP, policy: Tensor) -> Tensor:
    """Q^π, by solving the linear system."""
    return _accumulate(mdp, policy, mdp.rewards)


def retrace(mdp: MDP, policy: Tensor, behaviour: Tensor, lambda_: float, q: Tensor) -> Tensor:
    """R Q = Q + E_μ Σ_t γ^t (Π_{s=1..t} c_s) δ_t, where μ c = λ min(μ, π)  (Munos et al. 2016)."""
    return q + _accumulate(mdp, lambda_ * torch.minimum(behaviour, policy), bellman(mdp, policy, q) - q)


def transformed(operator: Callable[[Tensor], Tensor], q: Tensor) -> Tensor:
    """T_h Q = h(T h⁻¹(Q)), for the Bellman operator or for Retrace."""
    return h(operator(h_inverse(q)))


def _accumulate(mdp: MDP, weights: Tensor, x: Tensor) -> Tensor:
    """(I − γ P^w)⁻¹ x, where P^w goes from (x, a) to (x', b) with weight P(x'|x, a) w(x', b)."""
    flow = (mdp.transitions[..., None] * weights).reshape(x.numel(), x.numel())
    solved: Tensor = torch.linalg.solve(torch.eye(x.numel(), dtype=x.dtype) - mdp.gamma * flow, x.ravel())
    return solved.reshape(x.shape)
