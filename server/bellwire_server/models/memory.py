"""The recurrent core."""

import numpy as np
import torch
from torch import Tensor, nn

from bellwire.tensors import Array
from bellwire_server.models.approximators import Network, limit

# The GRU units' initial time constants are spread up to this many steps (Tallec and Ollivier 2018).
LONGEST_MEMORY = 100


class Memory(nn.Module):
    """A dense layer and then a GRU. Its output is that layer's output beside the GRU's new state.

    A row's state is the one that its agent had before it saw the row's observation.
    """

    def __init__(self, inputs: int, lookup: bool, hidden: int, size: int) -> None:
        super().__init__()
        limit(3 * size * (hidden + size))
        self.stem = Network([inputs, hidden], lookup, 0)
        self.cell = nn.GRUCell(hidden, size)
        self.size = hidden + size

    def initialize(self, random: np.random.Generator) -> None:
        self.stem.initialize(random, last=True)
        size = self.cell.hidden_size
        for weight in (self.cell.weight_ih, self.cell.weight_hh):
            weight.data.copy_(torch.from_numpy(random.normal(0, weight.shape[1] ** -0.5, weight.shape)))
        self.cell.bias_ih.data.zero_()
        self.cell.bias_hh.data.zero_()[size : 2 * size] = torch.linspace(-1, np.log(LONGEST_MEMORY), size)

    def see(self, features: Tensor) -> Tensor:
        return nn.functional.hardtanh_(self.stem.forward(features))

    def step(self, features: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one observation's features for each agent, and returns the output and the next states."""
        inputs = self.see(features)
        states = self.cell.forward(inputs, states)
        return torch.cat([inputs, states], 1), states

    def unroll(self, features: Tensor, states: Tensor, starts: Tensor, lane: int) -> tuple[Tensor, Tensor]:
        """Runs `step` along sequences that lie end to end, cut into parallel lanes of `lane` rows.

        A row that `starts` a sequence or a lane uses its stored state. Any other uses the GRU's last state.
        """
        inputs, rows = self.see(features), len(features)
        lane = min(lane, rows)
        columns = (
            nn.functional.pad(column, (0, 0, 0, -rows % lane)).view(-1, lane, column.shape[1]).unbind(1)
            for column in (inputs, states, starts)
        )
        made: list[Tensor] = []
        for seen, stored, start in zip(*columns, strict=True):
            made.append(self.cell.forward(seen, stored.where(start, made[-1]) if made else stored))
        states = torch.stack(made, 1).flatten(0, 1)[:rows]
        return torch.cat([inputs, states], 1), states

    @torch.no_grad()
    def recall(self, features: Tensor, lengths: Array, first: Array) -> Array:
        """Works out every row's state, for sequences of these lengths and these first states."""
        # Lanes of twice the longest sequence can hold each one whole, in the lane in which it begins.
        longest, begins = int(lengths.max()), lengths.cumsum() - lengths
        lane = min(2 * longest, len(features))
        places = np.arange(len(features)) + (begins // longest * (lane - longest)).repeat(lengths)
        sources = np.zeros(places[-1] + 1, np.int64)
        sources[places] = np.arange(len(features))
        states, starts = (
            np.zeros((len(sources), first.shape[1]), np.float32),
            np.zeros((len(sources), 1), bool),
        )
        states[places[begins]], starts[places[begins]] = first, True
        order, stored, begun = (
            torch.from_numpy(array).to(features.device) for array in (sources, states, starts)
        )
        recalled: Array = self.unroll(features[order], stored, begun, lane)[1].cpu().numpy()[places - 1]
        recalled[begins] = first
        return recalled
