"""Step messages in, tapes out."""

from typing import Any, NamedTuple

import numpy as np

from bellwire.agents import MID, TERMINATED, TRUNCATED
from bellwire.tensors import Array
from bellwire_server.experience.roster import NONE, Moves
from bellwire_server.experience.tape import CUT, PAUSE, STEP, TERMINAL, Tape

ROLE_OF_LAST = np.full(TRUNCATED + 1, PAUSE, np.uint8)
ROLE_OF_LAST[[TERMINATED, TRUNCATED]] = TERMINAL, CUT

# About what Python spends on holding one message's arrays.
MESSAGE_BYTES = 2000


class Rows(NamedTuple):
    """The rows of a step message, with the reply to them."""

    episodes: Array
    kinds: Array
    observations: Array
    rewards: Array  # That came with the observation, and so belong to the episode's row before.
    actions: Array
    log_probs: Array
    masks: Any  # None allows every action.
    versions: Any  # One for all rows, or one for each.


class Collector:
    """Keeps messages as they come, and sorts their rows by episode only once for each batch."""

    def __init__(self, horizon: int, batch_size: int, max_bytes: int, choices: int) -> None:
        """`choices` is the width of a mask."""
        self._choices = choices
        self._horizon, self._batch_size, self._max_bytes = horizon, batch_size, max_bytes
        self._log: list[Rows] = []
        self._abandoned = [NONE]
        self._agents: dict[str, int] = {}
        self._all_agents = self._rows = self._bytes = 0
        self.transitions = 0

    def add(self, rows: Rows, moves: Moves, simulator: str, agents: int) -> None:
        """Adds a message from a simulator that now has `agents` open episodes."""
        self._log.append(rows)
        self.transitions += moves.transitions
        if len(moves.abandoned):
            self._abandoned.append(moves.abandoned)
        self._rows += len(rows.kinds)
        self._bytes += MESSAGE_BYTES + rows.observations.nbytes + (50 + self._choices) * len(rows.kinds)
        self._all_agents += agents - self._agents.get(simulator, 0)
        self._agents[simulator] = agents

    def leave(self, simulator: str, episodes: Array) -> None:
        """Says that a simulator has gone, and so its open episodes will have no more rows."""
        self._all_agents -= self._agents.pop(simulator, 0)
        if len(episodes):
            self._abandoned.append(episodes)

    @property
    def due(self) -> bool:
        long_enough = self._rows > (self._horizon - 1) * self._all_agents
        return (long_enough and self.transitions >= self._batch_size) or self._bytes >= self._max_bytes

    def take(self) -> Tape | None:
        """Returns the transitions so far. The last row of each open episode stays, to begin the next tape."""
        if not self._log:
            return None
        rows = self._joined()
        order = rows.episodes.argsort(kind="stable")
        episodes, kinds = rows.episodes[order], rows.kinds[order]
        linked = np.append(episodes[1:] == episodes[:-1], False)
        held = ~linked & (kinds <= MID)
        held[held] = ~np.isin(episodes[held], np.concatenate(self._abandoned))
        sent = linked | np.roll(linked, 1)

        self._log = [Rows(*(column[order[held]] for column in rows))] if held.any() else []
        self._abandoned = [NONE]
        self._agents.clear()
        self._all_agents = self._rows = self._bytes = self.transitions = 0
        if not sent.any():
            return None

        order, linked = order[sent], linked[sent]
        return Tape(
            roles=np.where(linked, np.uint8(STEP), ROLE_OF_LAST[kinds[sent]])[:, None],
            observations=rows.observations.take(order, 0),
            masks=rows.masks.take(order, 0),
            actions=rows.actions.take(order, 0),
            log_probs=rows.log_probs.take(order, 0),
            rewards=(rows.rewards[np.roll(order, -1)] * linked).astype(np.float32)[:, None],
            versions=rows.versions[order][:, None],
        )

    def _joined(self) -> Rows:
        *columns, masks, versions = zip(*self._log, strict=True)
        sizes = [len(kinds) for kinds in columns[1]]
        allowed = np.ones((sum(sizes), self._choices), bool)
        chosen_by = np.empty(sum(sizes), np.int64)
        start = 0
        for size, mask, version in zip(sizes, masks, versions, strict=True):
            span = slice(start, start := start + size)
            chosen_by[span] = version
            if mask is not None:
                allowed[span] = mask
        return Rows._make([*map(np.concatenate, columns), allowed, chosen_by])
