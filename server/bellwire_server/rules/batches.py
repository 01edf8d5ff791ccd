"""Reads a tape for a model, and splits a batch into minibatches."""

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.experience.tape import Tape
from bellwire_server.models.model import Model
from bellwire_server.settings.table import Settings

Columns = dict[str, Tensor]


def features_of(model: Model, tape: Tape) -> Tensor:
    """The input of the policy and the critic, for each row."""
    return model.unroll(tape.observations, tape.states, tape.firsts())


def rewards_and_discounts(model: Model, tape: Tape, gamma: float) -> tuple[Tensor, Tensor]:
    """Returns the tape's rewards and discounts, laid out to broadcast against a critic's values."""
    return model.arms.by_head(tape.rewards), tape.discounts(model.arms.gammas(gamma))


class Minibatch(dict[str, Tensor]):
    """Some rows of a batch. A column is gathered when a rule first asks for it.

    It also has the model's "features" with their gradient, and each row's "shares" of the mean loss.
    """

    def __init__(self, batch: Columns, rows: Tensor, policy_turn: bool) -> None:
        self.policy_turn = policy_turn
        self._batch = batch
        self._rows = rows

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self._batch[name].index_select(0, self._rows))


@torch.no_grad()
def means(rows: Minibatch, **columns: Tensor) -> Columns:
    """The mean of each column over the rows, weighted as the loss is."""
    stacked = torch.cat(list(columns.values()), 1).t() @ rows["shares"]
    return dict(zip(columns, stacked.unbind(), strict=True))


def split_into_minibatches(
    weights: Array, lane: int, settings: Settings, random: np.random.Generator
) -> list[tuple[Array, Array]]:
    """Shuffles the rows that have weight, and returns each minibatch's rows and their shares of its loss.

    Each `lane` of that many adjacent rows stays together, so that a recurrent core can run along it.
    """
    counted = np.flatnonzero(weights)
    lanes = np.unique(counted // lane) if lane > 1 else counted
    count = min(max(round(len(counted) / settings.minibatch_size), 1), settings.max_minibatches, len(lanes))
    if count > 1:
        lanes = random.permutation(lanes)
    # The last lane may run past the tape. It then repeats the tape's last row, which has no weight.
    rows = np.minimum(lanes[:, None] * lane + np.arange(lane), len(weights) - 1)
    pieces = [(piece, weights[piece]) for piece in map(np.ravel, np.array_split(rows, count))]
    return [(piece, shares / np.float32(np.count_nonzero(shares))) for piece, shares in pieces]
