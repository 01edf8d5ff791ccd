"""The function approximator under every policy and critic."""

import itertools
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import too_much

MAX_WEIGHTS = 25_000_000


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))


class Network(nn.Module):
    """A multi-layer perceptron, with tanh after the first hidden layer and ReLU after the others.

    With `lookup`, its inputs are the positions of the ones in a row of zeros.
    """

    def __init__(self, sizes: list[int], lookup: bool) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        if (weights := sum(inputs * outputs for inputs, outputs in shapes)) > MAX_WEIGHTS:
            raise too_much(f"a network would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}")
        self.lookup = lookup
        self.layers = nn.ModuleList(Layer(*shape) for shape in shapes)
        # On a few rows, finding a parameter through its modules takes longer than using it.
        self._pairs = [(layer.weight, layer.bias) for layer in cast(list[Layer], self.layers)]

    def forward(self, x: Tensor) -> Tensor:
        (weight, bias), *rest = self._pairs
        x = weight[x].sum(1) + bias if self.lookup else torch.addmm(bias, x, weight)
        for depth, (weight, bias) in enumerate(rest):
            x = torch.addmm(bias, x.relu_() if depth else x.tanh_(), weight)
        return x

    def initialize(self, random: np.random.Generator) -> None:
        """The last layer stays zero, so a new policy is uniform and a new critic says 0."""
        for depth, (weight, bias) in enumerate(self._pairs[:-1]):
            inputs = 1 if self.lookup and not depth else len(weight)
            weight.data.copy_(torch.from_numpy(random.normal(0, 0.6 * inputs**-0.5, weight.shape)))
            # Without biases tanh makes only odd functions, and a value is often an even one.
            bias.data.copy_(torch.from_numpy(random.normal(0, 0.4, bias.shape)))

    def rescale(self, gain: Tensor, shift: Tensor) -> None:
        """Changes the last layer so that an output y becomes gain y + shift."""
        weight, bias = self._pairs[-1]
        weight.data.mul_(gain)
        bias.data.mul_(gain).add_(shift)
