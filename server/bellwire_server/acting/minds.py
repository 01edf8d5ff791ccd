"""What the server keeps for each open episode: its arm, its share of ε and its recurrent state."""

from typing import NamedTuple

import numpy as np

from bellwire.agents import MID
from bellwire.tensors import Array
from bellwire_server.experience.roster import Moves
from bellwire_server.exploration.bandit import Bandit
from bellwire_server.recent import REMEMBERED, Recent
from bellwire_server.settings.spec import RunSpec


class Mind(NamedTuple):
    """A row for each of some episodes."""

    arms: Array
    levels: Array  # Which of the model's ε it has.
    states: Array


class Minds:
    """They are sorted by episode, and the bandit hears how each episode ended."""

    def __init__(self, spec: RunSpec, levels: int, random: np.random.Generator) -> None:
        self._levels, self._random = levels, random
        self.bandit = Bandit(spec.settings.arms, spec.settings)
        self._episodes = np.zeros(0, np.int64)
        self._all = Mind(np.zeros((0, 1), np.int64), np.zeros((0, 1), np.int64), spec.blank_tape(0).states)
        self._silent = Recent()

    def advance(self, simulator: str, ids: Array, kinds: Array, moves: Moves, evaluating: bool) -> Mind:
        """The minds for a message's rows. The bandit has no part in an evaluation."""
        if moves.begun:
            self._begin(np.setdiff1d(moves.episodes, self._episodes, assume_unique=True), evaluating)
        places = self._episodes.searchsorted(moves.episodes)
        for row in moves.picked_up if self._silent else ():
            for column, kept in zip(self._all, self._silent.pop(f"{ids[row]} {simulator}", ()), strict=False):
                column[places[row]] = kept
        mind = Mind(*(column[places] for column in self._all))
        if moves.ended or len(moves.abandoned):
            if not evaluating:
                self.bandit.record(
                    self._all.arms[self._episodes.searchsorted(moves.finished), 0], moves.returns
                )
            self.drop(np.concatenate([moves.episodes[kinds > MID], moves.abandoned]))
        return mind

    def remember(self, episodes: Array, kinds: Array, states: Array) -> None:
        going = kinds <= MID
        self._all.states[self._episodes.searchsorted(episodes[going])] = states[going]

    def set_aside(self, simulator: str, ids: Array, episodes: Array) -> None:
        """Keeps the minds of agents that have fallen silent, for when they go on with their episodes."""
        for agent, place in zip(ids[:REMEMBERED], self._episodes.searchsorted(episodes), strict=False):
            self._silent.add(f"{agent} {simulator}", [column[place].copy() for column in self._all])

    def drop(self, episodes: Array) -> None:
        kept = ~np.isin(self._episodes, episodes)
        self._episodes, self._all = self._episodes[kept], Mind(*(column[kept] for column in self._all))

    def save(self) -> dict[str, Array]:
        return {
            "episodes": self._episodes,
            **{name: column.copy() for name, column in self._all._asdict().items()},
        }

    def restore(self, tensors: dict[str, Array]) -> None:
        self._episodes, self._all = (
            tensors["episodes"],
            Mind(*(tensors[name].copy() for name in Mind._fields)),
        )

    def _begin(self, episodes: Array, evaluating: bool) -> None:
        """New episodes have the highest numbers so far."""
        count = len(episodes)
        arms = levels = np.zeros(count, np.int64)
        if not evaluating:
            arms, levels = (
                self.bandit.choose(count, self._random),
                self._random.integers(self._levels, size=count),
            )
        new = Mind(arms[:, None], levels[:, None], np.zeros((count, self._all.states.shape[1]), np.float32))
        self._episodes = np.concatenate([self._episodes, episodes])
        self._all = Mind(*(np.concatenate(both) for both in zip(self._all, new, strict=True)))
