"""Which episode each row of a simulator's message belongs to."""

from typing import NamedTuple

import numpy as np

from bellwire.agents import FIRST, MID
from bellwire.errors import invalid, not_now, too_much
from bellwire.tensors import Array

NONE = np.zeros(0, np.int64)


class Moves(NamedTuple):
    """What a message did to a simulator's episodes."""

    episodes: Array  # For each row, a number that no other episode of the run has.
    transitions: int
    begun: int = 0
    ended: bool = False
    returns: Array = NONE  # Of the episodes that finished...
    lengths: Array = NONE  # ...and their transitions.
    finished: Array = NONE  # Their numbers.
    abandoned: Array = NONE  # Episodes that will have no more rows, but did not finish.
    picked_up: Array = NONE  # The rows of agents that were in mid-episode, and had no open one here.


class Roster:
    """A simulator's open episodes, in columns sorted by agent id.

    A `resumed` simulator has episodes whose beginnings the server does not know. They are picked up
    from their next observation, and their returns, being partial, are not reported.
    """

    def __init__(self, resumed: bool, max_agents: int) -> None:
        self.resumed, self._max_agents = resumed, max_agents
        self.ids = self.episodes = self._lengths = NONE
        self._returns = self._heard = np.zeros(0)
        self._all_heard = -np.inf

    def advance(
        self,
        ids: Array,
        kinds: Array,
        rewards: Array,
        next_episode: int,
        now: float,
        parked: Array | None = None,
    ) -> Moves:
        """Takes in a message, numbering new episodes from `next_episode`. A refusal changes nothing.

        `parked` is sorted agent ids over their episodes from before a stop. These keep their numbers.
        """
        if kinds.tobytes().count(MID) == len(ids) and ids.tobytes() == self.ids.tobytes():
            # Most messages are like this: the same agents, all in mid-episode.
            self._lengths += 1
            self._returns += rewards
            self._all_heard = now
            return Moves(self.episodes, len(ids))

        # List the open episodes and then the rows, and find for each entry the same agent's one before.
        known = len(self.ids)
        everyone = np.concatenate([self.ids, ids])
        order = everyone.argsort(kind="stable")
        in_order = everyone[order]
        again = in_order[1:] == in_order[:-1]
        before = np.full(len(everyone), -1)
        before[order[1:][again]] = order[:-1][again]
        before = before[known:]

        first, ending = kinds == FIRST, kinds > MID
        twice = (before >= known).nonzero()[0]
        if len(wrong := twice[~(first[twice] & ending[before[twice] - known])]):
            raise invalid(
                f"agent {ids[wrong[0]]} has more than one row; "
                "only the ending of an episode and then the first row of the next may share a message"
            )
        new = first | (before < 0)
        picked_up = (new & ~first).nonzero()[0]
        if not self.resumed and len(lost := ids[picked_up]):
            raise not_now(f"agent {lost[0]} has no open episode; begin one with reset, a FIRST row")

        going = (~new).nonzero()[0]
        source = before[going]
        episodes = next_episode - 1 + new.cumsum()
        if parked is not None:
            back = picked_up[np.isin(ids[picked_up], parked[0])]
            episodes[back] = parked[1, parked[0].searchsorted(ids[back])]
        lengths = np.zeros(len(ids), np.int64)
        returns = np.where(first, 0.0, np.nan)
        episodes[going] = self.episodes[source]
        lengths[going] = self._lengths[source] + 1
        returns[going] = self._returns[source] + rewards[going]
        finished = ending & ~np.isnan(returns)
        abandoned = self.episodes[before[first & (before >= 0) & (before < known)]]

        latest = order[np.concatenate([~again, [True]])]
        kept = latest[np.concatenate([np.ones(known, bool), ~ending])[latest]]
        if len(kept) > self._max_agents:
            raise too_much(
                f"a simulator may have {self._max_agents:,} open episodes; end some, or use their ids again"
            )
        self.ids = everyone[kept]
        self.episodes = np.concatenate([self.episodes, episodes])[kept]
        self._lengths = np.concatenate([self._lengths, lengths])[kept]
        self._returns = np.concatenate([self._returns, returns])[kept]
        self._heard = np.concatenate([self._heard, np.full(len(ids), now)])[kept]
        return Moves(
            episodes,
            len(going),
            len(ids) - len(going),
            bool(ending.any()),
            returns[finished],
            lengths[finished],
            episodes[finished],
            abandoned,
            picked_up,
        )

    def expire(self, cutoff: float) -> tuple[Array, Array]:
        """Cuts the episodes whose agents were last heard before `cutoff`, and returns the ids and them."""
        kept = np.maximum(self._heard, self._all_heard) >= cutoff
        cut = self.ids[~kept], self.episodes[~kept]
        self.resumed |= not kept.all()
        self.ids, self.episodes, self._heard = self.ids[kept], self.episodes[kept], self._heard[kept]
        self._lengths, self._returns = self._lengths[kept], self._returns[kept]
        return cut
