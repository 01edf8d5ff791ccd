"""Turns a gradient into a change of weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bellwire_server.settings.table import Settings

EPSILON = 1e-5
ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": EPSILON,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Part(NamedTuple):
    """The parameters that one optimiser trains: by name, and as one flat view."""

    parameters: dict[str, nn.Parameter]
    weights: Tensor


class Optimizer(ABC):
    """Steps one part of a network."""

    # Its state: vectors with a number for each weight, and counts for the part as a whole.
    slots: dict[str, Tensor]
    counts: dict[str, Tensor]

    def __init__(self, part: Part) -> None:
        self.part = part

    @abstractmethod
    def step(
        self, gradient: Tensor, norm: Tensor, rate: Tensor, settings: Settings, rows: Mapping[str, Tensor]
    ) -> None:
        """Changes the part's weights by one step, at the learning rate `rate`.

        `gradient` is the gradient of the mean loss over the minibatch `rows`, and `norm` is its length.
        """

    def named_state(self) -> dict[str, Tensor]:
        """Views of its slots, under the name of the parameter that each is for."""
        sizes = [parameter.numel() for parameter in self.part.parameters.values()]
        return {
            f"{name}/{slot}": piece.view(parameter.shape)
            for slot, vector in self.slots.items()
            for (name, parameter), piece in zip(
                self.part.parameters.items(), torch.split(vector, sizes), strict=True
            )
        }


def gradients(loss: Tensor, optimizers: Mapping[str, Optimizer]) -> dict[str, Tensor]:
    """The loss's gradient, as one flat vector for the part of each optimiser."""
    parameters = [parameter for each in optimizers.values() for parameter in each.part.parameters.values()]
    found = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return {
        name: torch.cat([next(found).ravel() for _ in each.part.parameters])
        for name, each in optimizers.items()
    }


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015) on one flat vector, by the fused kernel under `torch.optim.Adam`.

    That class would add the import of torch's compiler to start-up, and its bookkeeping to each
    step. A test holds this one to the same results.
    """

    def __init__(self, part: Part) -> None:
        super().__init__(part)
        self.slots = {"mean": torch.zeros_like(part.weights), "square": torch.zeros_like(part.weights)}
        self.counts = {"steps": part.weights.new_zeros(1)}

    def step(
        self, gradient: Tensor, norm: Tensor, rate: Tensor, settings: Settings, rows: Mapping[str, Tensor]
    ) -> None:
        limit = settings.max_grad_norm
        self.apply(gradient, rate, divisor=(norm / limit).clamp_(min=1) if limit else None)

    def apply(self, gradient: Tensor, rate: Tensor | float, divisor: Tensor | None = None) -> None:
        """One step, for the gradient divided by `divisor`."""
        steps = self.counts["steps"].add_(1)
        tensors: Any = (
            [self.part.weights],
            [gradient],
            [self.slots["mean"]],
            [self.slots["square"]],
            [],
            [steps],
        )
        torch._fused_adam_(*tensors, lr=rate, grad_scale=divisor, **ADAM)
