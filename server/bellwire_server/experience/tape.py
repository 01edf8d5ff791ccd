"""The one form that all experience takes, stepped or uploaded."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A row's role. Zero teaches nothing, so rows of zeros can pad a tape.
CUT = 0  # A last observation, to bootstrap from.
TERMINAL = 1  # A last observation with no future.
PAUSE = 2  # As CUT, and an action was chosen whose outcome is not on this tape.
STEP = 3  # The action led to the reward and to the next row.

# The log-probability of an action that someone else chose. It makes the ratio π/μ zero.
UNKNOWN = 1e30


class Lacks(enum.IntFlag):
    """What a sequence does not have, and some rule needs."""

    NOTHING = 0
    LOG_PROBS = 1
    ORDER = 2  # It is a loose transition.
    ENDING = 4  # Its episode goes on elsewhere.


class Tape(NamedTuple):
    """Sequences laid end to end, one row for each observation. A sequence is STEP rows and one other.

    Any number of agents, with episodes of any length, fit in the same few columns. These are NumPy
    arrays on the way to the learner and tensors inside a rule. All are [rows, width].
    """

    roles: Any
    lacks: Any  # Marked on a sequence's last row at least.
    versions: Any  # That chose the action.
    episodes: Any  # A number that no other open episode has.
    observations: Any  # As their Layout has them. So are actions.
    masks: Any  # A column for each value of each choice.
    actions: Any
    log_probs: Any  # Of the action, under the policy that chose it.
    rewards: Any  # One for each head.
    states: Any  # Of the recurrent core, before the observation.

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.roles == STEP))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self)

    def lacking(self) -> Lacks:
        return Lacks(int(np.bitwise_or.reduce(self.lacks, None)))

    def rows(self, which: Any) -> "Tape":
        return Tape(*(column[which] for column in self))

    def weights(self) -> Tensor:
        """1 for the rows that are transitions, and 0 for the rest."""
        weights: Tensor = (self.roles == STEP).float()
        return weights

    def known(self) -> Tensor:
        """Where the action's probability is known."""
        known: Tensor = self.log_probs < UNKNOWN / 2
        return known

    def discounts(self, gamma: Tensor | float) -> Tensor:
        """γ, or 0 where the step terminates."""
        return gamma * following(self.roles != TERMINAL) * self.weights()

    def lambdas(self, lambda_: float) -> Tensor:
        """λ, or 0 where the sequence has no further step, so nothing leaks in from the next one."""
        return lambda_ * following(self.weights())

    def firsts(self) -> Tensor:
        """True for the rows that begin a sequence."""
        firsts: Tensor = (self.roles != STEP).roll(1, 0)
        return firsts

    def starts(self) -> Tensor:
        """For each row, the row at which its sequence begins."""
        rows = torch.arange(len(self.roles), device=self.roles.device)[:, None]
        starts: Tensor = (rows * self.firsts()).cummax(0).values
        return starts


class Draw(NamedTuple):
    """What an update learns from."""

    tape: Tape
    new: int = 0  # Transitions that no update had the chance of before.
    importance: Any = None  # Each row's weight in the loss, if not all are 1.


def following(column: Tensor) -> Tensor:
    """Each row's successor. The last row is never a STEP, so what wraps around is never used."""
    return column.roll(-1, 0)


def join(tapes: Sequence[Tape]) -> Tape:
    return tapes[0] if len(tapes) == 1 else Tape(*map(np.concatenate, zip(*tapes, strict=True)))
