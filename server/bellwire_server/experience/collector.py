"""Step messages in, tapes out."""

from typing import Any, NamedTuple

import numpy as np

from bellwire.agents import MID, TERMINATED, TRUNCATED
from bellwire.tensors import Array
from bellwire_server.experience.roster import NONE, Moves
from bellwire_server.experience.tape import CUT, PAUSE, STEP, TERMINAL, Lacks, Tape

ROLE_OF_LAST = np.full(TRUNCATED + 1, CUT, np.uint8)
ROLE_OF_LAST[TERMINATED] = TERMINAL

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
    states: Any = None  # If there is a recurrent core.


class Overrides(NamedTuple):
    """What was done in place of the action of the row before, for some rows of a message."""

    rows: Array
    actions: Array
    log_probs: Array


class Collector:
    """Keeps messages as they come, and sorts their rows by episode only once for each batch.

    `choices` is the width of a mask. With `whole_episodes`, an episode stays until it has ended, or
    until there is no more room.
    """

    def __init__(
        self, horizon: int, batch_size: int, max_bytes: int, choices: int, whole_episodes: bool
    ) -> None:
        self._horizon, self._batch_size, self._max_bytes = horizon, batch_size, max_bytes
        self._choices, self._whole_episodes = choices, whole_episodes
        self._log: list[Rows] = []
        self._overrides: list[Overrides] = []
        self._abandoned = [NONE]
        self._agents: dict[str, int] = {}
        self._all_agents = self._rows = self._logged = self._bytes = 0
        self._some_ended = False
        self.transitions = 0

    def add(self, rows: Rows, moves: Moves, simulator: str, agents: int) -> None:
        """Adds a message from a simulator that now has `agents` open episodes."""
        # Agents that have fallen silent must not hold a batch up, so no more count than a message has had.
        counted = self._agents.get(simulator, 0)
        agents = min(agents, max(len(rows.kinds), counted))
        self._keep(rows)
        self.transitions += moves.transitions
        self._rows += len(rows.kinds)
        self._all_agents += agents - counted
        self._agents[simulator] = agents
        self._some_ended |= moves.ended
        self.abandon(moves.abandoned)

    def override(self, overrides: Overrides) -> None:
        """For the message that is added next."""
        self._overrides.append(overrides._replace(rows=overrides.rows + self._logged))

    def leave(self, simulator: str) -> None:
        self._all_agents -= self._agents.pop(simulator, 0)

    def abandon(self, episodes: Array) -> None:
        """Says that these episodes will have no more rows."""
        if len(episodes):
            self._abandoned.append(episodes)
            self._some_ended = True

    @property
    def due(self) -> bool:
        enough = self.transitions >= self._batch_size and self._rows > (self._horizon - 1) * self._all_agents
        return (enough and (self._some_ended or not self._whole_episodes)) or self._bytes >= self._max_bytes

    def take(self) -> Tape | None:
        """Returns the transitions so far. An open episode's last row stays, to begin its next sequence."""
        if not self._log:
            return None
        rows = self._joined()
        order = rows.episodes.argsort(kind="stable")
        episodes, kinds = rows.episodes[order], rows.kinds[order]
        linked = np.append(episodes[1:] == episodes[:-1], False)
        if self._overrides:
            self._amend(rows, order, linked)
        held = ~linked & (kinds <= MID)
        held[held] = ~np.isin(episodes[held], np.concatenate(self._abandoned))
        roles = np.where(linked, np.uint8(STEP), np.where(held, np.uint8(PAUSE), ROLE_OF_LAST[kinds]))
        sent = linked | np.roll(linked, 1)
        if self._whole_episodes:
            still_open = np.isin(episodes, episodes[held])
            if np.count_nonzero(still_open) * self._row_bytes(rows) < self._max_bytes / 2:
                held, sent = still_open, sent & ~still_open

        self._log, self._abandoned, self._agents = [], [NONE], {}
        self._all_agents = self._rows = self._logged = self._bytes = 0
        self._some_ended = False
        self.transitions = int(np.count_nonzero(linked & ~sent))
        if held.any():
            self._keep(Rows(*(column[order[held]] for column in rows)))
        if not sent.any():
            return None

        order, roles = order[sent], roles[sent, None]
        return Tape(
            roles=roles,
            lacks=(roles == PAUSE) * np.uint8(Lacks.NOTHING if self._whole_episodes else Lacks.ENDING),
            versions=rows.versions[order, None],
            episodes=episodes[sent, None],
            states=rows.states.take(order, 0),
            observations=rows.observations.take(order, 0),
            masks=rows.masks.take(order, 0),
            actions=rows.actions.take(order, 0),
            log_probs=rows.log_probs.take(order, 0),
            rewards=(rows.rewards.take(np.roll(order, -1), 0) * (roles == STEP)).astype(np.float32),
        )

    def _amend(self, rows: Rows, order: Array, linked: Array) -> None:
        reported, actions, log_probs = map(np.concatenate, zip(*self._overrides, strict=True))
        before = np.full(len(order), -1)
        before[order[1:][linked[:-1]]] = order[:-1][linked[:-1]]
        acted = before[reported]
        rows.actions[acted[acted >= 0]] = actions[acted >= 0]
        rows.log_probs[acted[acted >= 0]] = log_probs[acted >= 0]
        self._overrides = []

    def _keep(self, rows: Rows) -> None:
        self._log.append(rows)
        self._logged += len(rows.kinds)
        self._bytes += MESSAGE_BYTES + len(rows.kinds) * self._row_bytes(rows)

    def _row_bytes(self, rows: Rows) -> int:
        states = 0 if rows.states is None else rows.states.nbytes
        return (
            (rows.observations.nbytes + rows.actions.nbytes + states) // len(rows.kinds) + self._choices + 40
        )

    def _joined(self) -> Rows:
        *columns, masks, versions, states = zip(*self._log, strict=True)
        sizes = [len(kinds) for kinds in columns[1]]
        allowed = np.ones((sum(sizes), self._choices), bool)
        chosen_by = np.empty(sum(sizes), np.int64)
        start = 0
        for size, mask, version in zip(sizes, masks, versions, strict=True):
            span = slice(start, start := start + size)
            chosen_by[span] = version
            if mask is not None:
                allowed[span] = mask
        recurrent = (
            np.zeros((sum(sizes), 0), np.float32)
            if states[0] is None or not states[0].size
            else np.concatenate(states)
        )
        return Rows._make([*map(np.concatenate, columns), allowed, chosen_by, recurrent])
