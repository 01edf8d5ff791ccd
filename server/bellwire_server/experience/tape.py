"""The one form that all experience takes, stepped or uploaded."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A row's role. Nothing is learned from a row whose role is 0, so rows of zeros can pad a tape.
CUT = 0  # A last observation, to bootstrap from.
TERMINAL = 1  # A last observation with no future.
PAUSE = 2  # A last observation to bootstrap from, with an action whose outcome is not on this tape.
STEP = 3  # The action led to the reward and to the next row.

# Stands in for the log-probability of an action whose probability is unknown. It makes the ratio π/μ zero.
UNKNOWN = 1e30


class Lacks(enum.IntFlag):
    """What a sequence may lack, and some rule needs."""

    NOTHING = 0
    LOG_PROBS = 1
    ORDER = 2  # The sequence is a loose transition.
    ENDING = 4  # The sequence's episode goes on in another.


# What an upload with each lack is called in an error, and what to do about it.
REMEDIES = {
    Lacks.ORDER: "loose transitions; send trajectories, or use td with another backup than sarsa",
    Lacks.ENDING: "parts of episodes; give it whole ones, or make it the run's own rule",
    Lacks.LOG_PROBS: "actions without log_probs; send the log of the probability with which each was chosen",
}


def objection(needs: Lacks, lacks: Lacks) -> str | None:
    """Returns why a rule with these needs cannot learn from experience with these lacks, or else None."""
    return next((remedy for lack, remedy in REMEDIES.items() if lack & lacks & needs), None)


class Tape:
    """Holds experience as sequences laid end to end, with one row for each observation.

    A sequence is some STEP rows, and then one last row whose role is CUT, TERMINAL or PAUSE. Any number of
    agents, with episodes of any length, fit in the same few columns. The columns are NumPy arrays on the way
    to the learner and tensors inside a rule. All are [rows, width].

    Every tape has the columns below. It may have others, which travel with their rows through buffers
    and files, and which a rule reads by name: `tape["noise"]`.
    """

    roles: Any
    lacks: Any  # A `Lacks`, marked on a sequence's last row at least.
    versions: Any  # The version that chose the action.
    episodes: Any  # A number that no other open episode has.
    observations: Any  # Observations and actions are each stored as the rows of their `Layout`.
    masks: Any  # A column for each value of each choice.
    actions: Any
    log_probs: Any  # Of the action, under the policy that chose it.
    rewards: Any  # One for each head.
    states: Any  # The recurrent state before the observation.

    def __init__(self, **columns: Any) -> None:
        self.__dict__ = columns

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    @property
    def columns(self) -> Mapping[str, Any]:
        """All columns by name. Files store them under these names."""
        return self.__dict__

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.roles == STEP))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def lacking(self) -> Lacks:
        return Lacks(int(np.bitwise_or.reduce(self.lacks, None)))

    def blank(self, rows: int) -> "Tape":
        """A tape with the same columns, and that many rows of zeros whose masks allow every action."""
        zeros = {name: np.zeros((rows, each.shape[1]), each.dtype) for name, each in self.columns.items()}
        zeros["masks"][:] = True
        return Tape(**zeros)

    def with_columns(self, **columns: Any) -> "Tape":
        """A tape in which these columns are added or replaced."""
        return Tape(**{**self.columns, **columns})

    def rows(self, which: Any) -> "Tape":
        return Tape(**{name: column[which] for name, column in self.columns.items()})

    def weights(self) -> Tensor:
        """1 for the rows that are transitions, and 0 for the rest."""
        weights: Tensor = (self.roles == STEP).float()
        return weights

    def known(self) -> Tensor:
        """True for the rows whose action has a known probability."""
        known: Tensor = self.log_probs < UNKNOWN / 2
        return known

    def discounts(self, gamma: Tensor | float) -> Tensor:
        """Each row's discount: γ, or 0 if its step terminates or it has no step."""
        return gamma * following(self.roles != TERMINAL) * self.weights()

    def lambdas(self, lambda_: float | None) -> Tensor:
        """λ, which is 1 if not set. It is 0 at a sequence's last step, so nothing leaks in from the next."""
        return (1 if lambda_ is None else lambda_) * following(self.weights())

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
    new: int = 0  # How many transitions this draw adds to the run's count of those learned from.
    importance: Any = None  # Each row's weight in the loss, if not all are 1.


def following(column: Tensor) -> Tensor:
    """Shifts a column up by one row. A tape's last row is never a STEP, so the wrapped value is not used."""
    return column.roll(-1, 0)


def join(tapes: Sequence[Tape]) -> Tape:
    if len(tapes) == 1:
        return tapes[0]
    return Tape(**{name: np.concatenate([tape[name] for tape in tapes]) for name in tapes[0].columns})
