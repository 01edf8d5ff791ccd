"""One-step backups, and the policies that they are taken under.

Q is [rows, actions, heads]. SARSA backs up `taken`, and expected SARSA an `expectation`. Under the
`greedy` policy of the same Q that is Q-learning, and of another Q, double Q-learning.
"""

import torch
from torch import Tensor


def td_errors(values: Tensor, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """δ_t = r_t + γ_t V(s_{t+1}) − V(s_t)."""
    return rewards + discounts * next_values - values


def taken(q: Tensor, actions: Tensor) -> Tensor:
    """Q(s, a), for actions of [rows, 1]."""
    return q.gather(1, actions.unsqueeze(2).expand(-1, 1, q.shape[2])).squeeze(1)


def expectation(q: Tensor, probs: Tensor) -> Tensor:
    """Σ_a π(a|s) Q(s, a), under one π or under one for each head."""
    return (q * (probs if probs.ndim == 3 else probs[:, :, None])).sum(1)


def greedy(scores: Tensor, masks: Tensor | None = None) -> Tensor:
    """Probability 1 for the best allowed action, and for the first of them in a tie."""
    scores = scores if masks is None else scores.where(masks, -torch.inf)
    return torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1.0)


def epsilon_greedy(scores: Tensor, masks: Tensor | None, epsilon: Tensor) -> Tensor:
    """π(a|s) of ε-greedy. Tied best actions share 1 − ε, so that a new table explores."""
    if masks is None:
        uniform: Tensor | float = 1 / scores.shape[1]
    else:
        scores, uniform = scores.where(masks, -torch.inf), masks / masks.sum(1, keepdim=True).clamp(min=1)
    best = scores == scores.amax(1, keepdim=True)
    return best * ((1 - epsilon) / best.sum(1, keepdim=True)) + epsilon * uniform
