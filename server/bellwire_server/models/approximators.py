"""The function approximators under every policy and critic: a network, or a table."""

import itertools
from typing import NamedTuple, cast

import grpc
import numpy as np
import torch
from torch import Tensor, nn

from bellwire.errors import Error

MAX_WEIGHTS = 25_000_000


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))


class Network(nn.Module):
    """A multi-layer perceptron with layers of these `sizes`, and ReLU after each hidden layer.

    If it is the `first` network that an observation passes through, its first hidden layer has hard tanh
    instead. With `lookup`, its input is the indices of a one-hot vector's ones. It also takes `extra`
    floats, such as an action, as further inputs to its first layer.
    """

    def __init__(self, sizes: list[int], lookup: bool, extra: int, first: bool = True) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        limit(sum(inputs * outputs for inputs, outputs in shapes) + extra * sizes[1])
        self.lookup = lookup
        self._first = first
        self.layers = nn.ModuleList(Layer(*shape) for shape in shapes)
        self.extra = nn.Parameter(torch.zeros(extra, sizes[1])) if extra else None
        # On a few rows, finding a parameter through its modules takes longer than using it.
        self._pairs = [(layer.weight, layer.bias) for layer in cast(list[Layer], self.layers)]

    def forward(self, x: Tensor, extra: Tensor | None = None) -> Tensor:
        (weight, bias), *rest = self._pairs
        x = summed_rows(weight, x) + bias if self.lookup else _affine(x, weight, bias)
        if extra is not None and self.extra is not None:
            x = x.addmm(extra, self.extra)
        for depth, (weight, bias) in enumerate(rest):
            x = _affine(nn.functional.hardtanh_(x) if self._first and not depth else x.relu_(), weight, bias)
        return x

    def initialize(self, random: np.random.Generator, last: bool = False) -> None:
        """Draws the weights. Without `last` the last layer stays 0, so a new policy is uniform."""
        for depth, (weight, bias) in enumerate(self._pairs if last else self._pairs[:-1]):
            draw(weight, random, 0.6 if self.lookup and not depth else 0.6 * len(weight) ** -0.5)
            # Without biases hard tanh makes only odd functions, and a value is often an even one.
            draw(bias, random, 0.4)
            if self.extra is not None and not depth:
                draw(self.extra, random, 0.6 * len(self.extra) ** -0.5)

    def is_blank(self) -> bool:
        return not any(tensor.any() for tensor in self._pairs[-1])

    def rescale(self, gain: Tensor, shift: Tensor) -> None:
        """Changes the last layer so that each head's output y becomes its gain × y + its shift."""
        weight, bias = self._pairs[-1]
        weight.data.view(-1, len(gain)).mul_(gain)
        bias.data.view(-1, len(gain)).mul_(gain).add_(shift)
        if self.extra is not None and len(self._pairs) == 1:
            self.extra.data.mul_(gain)


class Pair(nn.Module):
    """A network for the extrinsic values and one for the intrinsic, which share no weights.

    The result has `outputs` groups, one for each action, with the extrinsic values first in each.
    """

    def __init__(self, extrinsic: Network, intrinsic: Network, outputs: int) -> None:
        super().__init__()
        self.extrinsic = extrinsic
        self.intrinsic = intrinsic
        self._outputs = outputs

    def forward(self, x: Tensor, extra: Tensor | None = None) -> Tensor:
        halves = (network.forward(x, extra) for network in (self.extrinsic, self.intrinsic))
        return torch.cat([torch.unflatten(half, 1, (self._outputs, -1)) for half in halves], 2).flatten(1)

    def rescale(self, gain: Tensor, shift: Tensor) -> None:
        for network, *halves in zip(
            (self.extrinsic, self.intrinsic), gain.chunk(2), shift.chunk(2), strict=True
        ):
            network.rescale(*halves)


class Table(nn.Module):
    """One row of numbers for each state."""

    def __init__(self, states: int, outputs: int) -> None:
        super().__init__()
        limit(states * outputs)
        self.entries = nn.Parameter(torch.zeros(states, outputs))

    def forward(self, states: Tensor, extra: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() and self.entries.requires_grad:
            # In float32, the sum over an entry's many visits would lose digits.
            return self.entries.double().index_select(0, states[:, 0]).float()
        return self.entries.index_select(0, states[:, 0])

    def is_blank(self) -> bool:
        return not self.entries.any()

    def rescale(self, gain: Tensor, shift: Tensor) -> None:
        self.entries.data.view(-1, len(gain)).mul_(gain).add_(shift)


class Shape(NamedTuple):
    """An approximator's inputs and hidden layers, as `Network` takes them. A table has no `hidden`."""

    inputs: int
    lookup: bool
    hidden: list[int] | None
    first: bool = True

    def build(self, outputs: int, extra: int = 0, arms: int = 1, heads: int = 1) -> Network | Pair | Table:
        """Builds an approximator that gives `outputs` numbers for each head of each arm."""
        if self.hidden is None:
            return Table(self.inputs, outputs * arms * heads)
        sizes = [self.inputs, *self.hidden, outputs * arms]
        network, *others = (Network(sizes, self.lookup, extra, self.first) for _ in range(heads))
        return Pair(network, others[0], outputs) if others else network


def served_on_cpu(tensor: Tensor) -> bool:
    """Whether the tensor is being computed eagerly on a CPU, and not traced for ONNX."""
    return tensor.is_cpu and not torch.compiler.is_exporting()


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # For many rows and a few outputs, MKL is up to five times as fast if the weights lie column by column.
    if 1 < weight.shape[1] < 16 and served_on_cpu(x) and x.numel() > 8192:
        weight = weight.t().contiguous().t()
    return torch.addmm(bias, x, weight)


def summed_rows(weight: Tensor, indices: Tensor) -> Tensor:
    """For each row of `indices`, the sum of those rows of `weight`."""
    # The fused form is ten times as fast for many indices, but becomes a loop in ONNX.
    if indices.shape[1] > 1 and served_on_cpu(indices):
        return nn.functional.embedding_bag(indices, weight, mode="sum")
    return weight[indices].sum(1)


def draw(tensor: Tensor, random: np.random.Generator, deviation: float) -> None:
    tensor.data.copy_(torch.from_numpy(random.normal(0, deviation, tensor.shape)))


def limit(weights: int) -> None:
    """Refuses a part of a model that would have too many weights."""
    if weights > MAX_WEIGHTS:
        raise Error(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"a part of the model would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}; "
            "make the spaces, hidden_size or hidden_layers smaller",
            ("settings.hidden_size", "settings.hidden_layers"),
        )
