"""Turns a gradient into a change of weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bellwire.tensors import Array

EPSILON = 1e-5
ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": EPSILON,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


def gradients(loss: Tensor, parts: Mapping[str, tuple[list[nn.Parameter], Tensor]]) -> dict[str, Tensor]:
    """One flat gradient for each part of a model."""
    parameters = [parameter for each, _ in parts.values() for parameter in each]
    found = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return {part: torch.cat([next(found).ravel() for _ in each]) for part, (each, _) in parts.items()}


def state_of(optimizers: Mapping[str, "Adam | TableSteps"]) -> dict[str, Tensor]:
    return {
        f"optimizer/{part}.{name}": tensor
        for part, each in optimizers.items()
        for name, tensor in each.state.items()
    }


def restore_state(state: Mapping[str, Tensor], saved: Mapping[str, Array]) -> None:
    """A tensor that was not saved, as in format 1 or a checkpoint of weights alone, starts from zero."""
    for name, tensor in state.items():
        if name in saved:
            tensor.copy_(torch.from_numpy(saved[name]))
        else:
            tensor.zero_()


class Adam:
    """Adam (Kingma and Ba 2015) on one flat vector, by the fused kernel under `torch.optim.Adam`.

    That class would add the import of torch's compiler to start-up, and its bookkeeping to each
    step. A test holds this to the same results.
    """

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self.state = {
            "mean": torch.zeros_like(weights),
            "square": torch.zeros_like(weights),
            "steps": weights.new_zeros(1),
        }

    def step(self, gradient: Tensor, learning_rate: float, divisor: Tensor | None = None) -> None:
        """The gradient is first divided by the `divisor`."""
        mean, square, steps = self.state.values()
        tensors: Any = [self._weights], [gradient], [mean], [square], [], [steps.add_(1)]
        torch._fused_adam_(*tensors, lr=learning_rate, grad_scale=divisor, **ADAM)


class TableSteps:
    """The textbook's step, with α = learning_rate / N^ω at an entry's Nth visit.

    An entry that a batch visits k times goes as far toward the mean of its targets as k steps in a
    row would: 1 − Π(1 − α) of the way. So it never overshoots, and with α = 1/N it is the sample mean.
    """

    def __init__(self, entries: Tensor) -> None:
        self._entries = entries
        self.state = {"visits": torch.zeros(len(entries), dtype=torch.int64)}

    def step(self, gradient: Tensor, visited: Tensor, learning_rate: float, power: float) -> None:
        """`gradient` is summed over the visits, and `visited` lists an entry once for each of them."""
        entries, counts = torch.unique(visited, return_counts=True)
        owners = torch.repeat_interleave(counts)
        earlier = self.state["visits"][entries] - (counts.cumsum(0) - counts)
        numbers = earlier[owners] + torch.arange(1, len(owners) + 1, dtype=torch.float64)
        left = numbers.new_zeros(len(entries)).index_add_(
            0, owners, (-learning_rate / numbers**power).log1p()
        )
        self._entries[entries] += (left.expm1() / counts * gradient[entries]).float()
        self.state["visits"][entries] += counts
