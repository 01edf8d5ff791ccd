"""Several networks with layer normalisation, computed side by side."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from bellwire_server.models.approximators import Shape, limit, summed_rows
from bellwire_server.models.precision import inner_dtype


class Ensemble(nn.Module):
    """Multi-layer perceptrons of one shape, with layer normalisation and ReLU after each hidden layer.

    The normalisation keeps a Q network from extrapolating wildly to actions that were never tried, which
    lets it take many updates on few steps (Ball et al. 2023). `extra` floats, such as an action, are
    further inputs to the first layer.
    """

    def __init__(self, shape: Shape, outputs: int, members: int, extra: int = 0) -> None:
        super().__init__()
        assert shape.hidden is not None
        sizes = list(itertools.pairwise([shape.inputs + extra, *shape.hidden, outputs]))
        limit(members * sum(inputs * outputs for inputs, outputs in sizes))
        self._lookup = shape.lookup
        self._inputs = shape.inputs
        self._members = members
        self.weights = nn.ParameterList(torch.zeros(members, *size) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, size[1]) for size in sizes)
        # On a few rows, finding a parameter through its list takes longer than using it.
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, x: Tensor, extra: Tensor | None = None) -> Tensor:
        """Returns [members, rows, outputs]."""
        x = self._first_layer(x, extra)
        if len(self._layers) == 1:
            return x
        dtype = inner_dtype(x)
        x = x.to(dtype)
        for weight, bias in self._layers[1:-1]:
            x = torch.baddbmm(bias.to(dtype), _activate(x), weight.to(dtype))
        weight, bias = self._layers[-1]
        return torch.baddbmm(bias, _activate(x).float(), weight)

    def _first_layer(self, x: Tensor, extra: Tensor | None) -> Tensor:
        weight, bias = self._layers[0]
        if not self._lookup:
            x = x if extra is None else torch.cat([x, extra], 1)
            return torch.baddbmm(bias, x.expand(self._members, -1, -1), weight)
        outputs: Tensor = bias + torch.stack([summed_rows(member, x) for member in weight.unbind()])
        return outputs if extra is None else outputs + extra @ weight[:, self._inputs :]

    def initialize(self, random: np.random.Generator) -> None:
        """Draws the weights. The last layer stays 0, so a new policy is uniform and a new critic says 0."""
        for depth, (weight, bias) in enumerate(self._layers[:-1]):
            bound = 1 if self._lookup and not depth else weight.shape[1] ** -0.5
            for tensor in (weight, bias):
                tensor.data.copy_(torch.from_numpy(random.uniform(-bound, bound, tensor.shape)))
        self.normalize_weights()

    def normalize_weights(self) -> None:
        """Scales each hidden unit's weights to length 1. They would otherwise grow, and slow the learning.

        A layer that looks its rows up is left alone, as an input uses only a few of them.
        """
        for weight, _ in self._layers[self._lookup : -1]:
            nn.functional.normalize(weight.data, dim=1, out=weight.data)

    def is_blank(self) -> bool:
        return not any(tensor.any() for tensor in self._layers[-1])

    def rescale(self, gain: Tensor, shift: Tensor) -> None:
        """Multiplies the first `len(gain)` outputs by `gain`, and adds `shift` to the first `len(shift)`."""
        weight, bias = self._layers[-1]
        weight.data[:, :, : len(gain)].mul_(gain)
        bias.data[:, :, : len(gain)].mul_(gain)
        bias.data[:, :, : len(shift)].add_(shift)


def _activate(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:]).relu_()
