"""The tabular model, which has an entry for each state, and the optimiser that updates its entries."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from bellwire_server.models.approximators import Shape
from bellwire_server.models.encoders import Indices
from bellwire_server.models.layout import Layout
from bellwire_server.models.model import Model
from bellwire_server.models.optimizers import Optimizer, Part
from bellwire_server.settings.table import Settings

Rows = Mapping[str, Tensor]


class TabularModel(Model):
    """A model whose policy and critic are tables. Its only feature is the state's index in those tables."""

    wants_gpu = False
    waits_for_full_batch = False
    scales_advantages = False

    def build_encoder(self, observations: Layout) -> Indices:
        return Indices(observations.sizes, joint=True)

    def approximator_shape(self) -> Shape:
        return Shape(self.encoder.size, lookup=True, hidden=None)

    def optimizer_for(self, part: str) -> Optimizer:
        if part == "policy":
            return TableSteps(self.parts[part], functools.partial(_row_of_state, self.choices))
        heads = self.settings.heads * self.settings.arms
        if self.settings.critic == "v":
            return TableSteps(self.parts[part], functools.partial(_row_of_state, heads))
        return TableSteps(self.parts[part], functools.partial(_row_of_action, self.choices, heads))


def _row_of_state(width: int, rows: Rows) -> Tensor:
    return rows["features"] * width + torch.arange(width)


def _row_of_action(choices: int, heads: int, rows: Rows) -> Tensor:
    return (rows["features"] * choices + rows["actions"]) * heads + torch.arange(heads)


class TableSteps(Optimizer):
    """Makes tabular updates, with step size α = learning_rate / N^step_size_power at an entry's Nth visit.

    An entry that a batch visits k times goes as far toward the mean of its targets as k steps in a
    row would: 1 − Π(1 − α) of the way. So it never overshoots, and with α = 1/N it is the sample mean.
    """

    def __init__(self, part: Part, entries_of: Callable[[Rows], Tensor]) -> None:
        """`entries_of` gives the positions of the entries that each row of a minibatch trains."""
        super().__init__(part)
        self._entries_of = entries_of
        self.slots = {"visits": torch.zeros(len(part.weights), dtype=torch.int64)}
        self.counts = {}

    def step(self, gradient: Tensor, norm: Tensor, rate: Tensor, settings: Settings, rows: Rows) -> None:
        visits = self.slots["visits"]
        shares = rows["shares"][:, 0]
        entries, counts = torch.unique(self._entries_of(rows)[shares > 0].ravel(), return_counts=True)
        # For each visit in the batch: which of the entries it is to, and its number N.
        visited = torch.repeat_interleave(counts)
        earlier = visits[entries] - (counts.cumsum(0) - counts)
        numbers = earlier[visited] + torch.arange(1, len(visited) + 1, dtype=torch.float64)
        step_sizes = rate / numbers**settings.step_size_power
        log_left = numbers.new_zeros(len(entries)).index_add_(0, visited, (-step_sizes).log1p())
        summed_gradient = gradient[entries] * len(shares)
        self.part.weights[entries] += (log_left.expm1() / counts * summed_gradient).float()
        visits[entries] += counts
