"""Turns a gradient into a change of weights."""

import torch
from torch import Tensor

BETAS = 0.9, 0.999
EPSILON = 1e-5


class Adam:
    """Adam (Kingma and Ba 2015) on one flat vector.

    `torch.optim` would add the import of torch's compiler to start-up, and its bookkeeping to each
    step. A test holds this to the same results.
    """

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self.state = {
            "mean": torch.zeros_like(weights),
            "square": torch.zeros_like(weights),
            "decay": torch.zeros(2, device=weights.device),
        }
        self._rates = 1 - torch.tensor(BETAS, dtype=torch.float64, device=weights.device)

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        mean, square, decay = self.state.values()
        mean.lerp_(gradient, 1 - BETAS[0])
        square.lerp_(gradient.square(), 1 - BETAS[1])
        # 1 − β^t for both moments, which corrects their start from zero.
        first, second = decay.add_((1 - decay) * self._rates).unbind()
        self._weights.addcdiv_(
            mean, (square / second).sqrt_().add_(EPSILON).mul_(first), value=-learning_rate
        )
