"""The one form that all experience takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# A row's role. Zero teaches nothing, so rows of zeros can pad a tape.
CUT = 0  # A last observation, to bootstrap from.
PAUSE = 1  # The same, and an action was chosen whose outcome is not on this tape.
TERMINAL = 2  # A last observation with no future.
STEP = 3  # The action led to the reward and to the next row.


class Tape(NamedTuple):
    """Sequences laid end to end, one row for each observation. A sequence is STEP rows and one other.

    Any number of agents, with episodes of any length, fit in the same few columns. These are NumPy
    arrays on the way to the learner and tensors inside a rule. All are [rows, width].
    """

    roles: Any
    observations: Any  # A Box is float32, and discrete values are int64 that count from 0. So are actions.
    masks: Any  # [rows, n] for Discrete actions, and [rows, 0] for a Box.
    actions: Any
    log_probs: Any  # Of the action, under the policy that chose it.
    rewards: Any
    versions: Any  # That chose the action.

    @property
    def transitions(self) -> int:
        return int((self.roles == STEP).sum())

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self)

    def weights(self) -> Tensor:
        """1 for the rows that are transitions, and 0 for the rest."""
        weights: Tensor = (self.roles == STEP).float()
        return weights

    def discounts(self, gamma: float) -> Tensor:
        """γ, or 0 where the step terminates."""
        return gamma * following(self.roles != TERMINAL) * self.weights()

    def lambdas(self, lambda_: float) -> Tensor:
        """λ, or 0 where the sequence has no further step, so nothing leaks in from the next one."""
        return lambda_ * following(self.weights())


def following(column: Tensor) -> Tensor:
    """Each row's successor. The last row is never a STEP, so what wraps around is never used."""
    return column.roll(-1, 0)


def join(tapes: Sequence[Tape]) -> Tape:
    return tapes[0] if len(tapes) == 1 else Tape(*map(np.concatenate, zip(*tapes, strict=True)))
