"""Collects step messages, and turns them into tapes."""

from typing import NamedTuple

import numpy as np

from bellwire.agents import MID, TERMINATED, TRUNCATED
from bellwire.tensors import Array
from bellwire_server.experience.tape import CUT, PAUSE, STEP, TERMINAL, Lacks, Tape

# The role of a sequence's last row, by that row's kind.
ROLE_OF_LAST = np.full(TRUNCATED + 1, CUT, np.uint8)
ROLE_OF_LAST[TERMINATED] = TERMINAL

# About what Python spends on holding one message's arrays.
MESSAGE_BYTES = 2000
# About what a row takes besides its named columns and its mask.
ROW_BYTES = 28


class Message(NamedTuple):
    """The rows of a step message, with the actions that were chosen for them.

    Each of the `columns` is [rows, width], and reaches the tape under its name. They must include
    "observations", "actions", "log_probs" and "rewards". A message that lacks another column gets zeros in
    it, except that missing "masks" allow every action. Only the rewards change rows on the way, since a
    reward comes with the observation after the action that earned it.
    """

    episodes: Array
    kinds: Array
    versions: Array | int  # The version that chose the actions: one for all rows, or one for each.
    columns: dict[str, Array]


class Overrides(NamedTuple):
    """The actions that a simulator took in place of those that it was given.

    `rows` are the rows of a message that report them, so each action belongs to its episode's row before.
    """

    rows: Array
    actions: Array
    log_probs: Array


class Collector:
    """Keeps messages as they come, and sorts their rows by episode only once for each batch.

    With `whole_episodes`, an episode is held back until it has ended, or until there is no more room.
    """

    def __init__(
        self, *, horizon: int, batch_size: int, max_bytes: int, mask_width: int, whole_episodes: bool
    ) -> None:
        self._horizon = horizon
        self._batch_size = batch_size
        self._max_bytes = max_bytes
        self._mask_width = mask_width
        self._whole_episodes = whole_episodes
        self._clear()

    def _clear(self) -> None:
        self.transitions = 0
        self._messages: list[Message] = []
        self._overrides: list[Overrides] = []
        self._abandoned: list[Array] = []
        self._agents: dict[str, int] = {}  # How many agents of each simulator contribute to this batch.
        self._all_agents = 0
        self._rows = 0
        self._new_rows = 0  # The rows that were not carried over from the last batch.
        self._bytes = 0
        self._some_ended = False

    def add(
        self, message: Message, *, simulator: str, transitions: int, open_episodes: int, ended: bool
    ) -> None:
        """Adds a message that completed some `transitions`, and perhaps `ended` an episode."""
        # Silent agents must not delay a batch, so a simulator counts as having no more agents than its
        # largest message in this batch had rows.
        counted = self._agents.get(simulator, 0)
        agents = min(open_episodes, max(len(message.kinds), counted))
        self._agents[simulator] = agents
        self._all_agents += agents - counted
        self._keep(message)
        self._new_rows += len(message.kinds)
        self.transitions += transitions
        self._some_ended |= ended

    def override(self, overrides: Overrides) -> None:
        """Notes the overridden actions that the next message reports."""
        self._overrides.append(overrides._replace(rows=overrides.rows + self._rows))

    def leave(self, simulator: str) -> None:
        """Stops waiting for a simulator's agents to fill the batch."""
        self._all_agents -= self._agents.pop(simulator, 0)

    def abandon(self, episodes: Array) -> None:
        """Notes that these episodes will have no more rows."""
        if len(episodes):
            self._abandoned.append(episodes)
            self._some_ended = True

    @property
    def due(self) -> bool:
        """Whether a batch should be taken now, because it is complete or because there is no room for more.

        A complete batch has `batch_size` transitions, and about `horizon` rows for each agent on average.
        With `whole_episodes`, an episode must also have ended.
        """
        if self._bytes >= self._max_bytes:
            return True
        if self.transitions < self._batch_size or (self._whole_episodes and not self._some_ended):
            return False
        return self._new_rows > (self._horizon - 1) * self._all_agents

    def take(self) -> Tape | None:
        """Returns the transitions so far. An open episode's last row stays, to begin its next sequence."""
        if not self._messages:
            return None
        rows = self._joined()
        # The masks below are over the rows in this order, which puts each episode's rows together.
        order = rows.episodes.argsort(kind="stable")
        episodes = rows.episodes[order]
        kinds = rows.kinds[order]
        has_next = np.append(episodes[1:] == episodes[:-1], False)
        if self._overrides:
            self._apply_overrides(rows, order, has_next)
        held = ~has_next & (kinds <= MID)
        if self._abandoned:
            held[held] = ~np.isin(episodes[held], np.concatenate(self._abandoned))
        roles = np.where(has_next, np.uint8(STEP), np.where(held, np.uint8(PAUSE), ROLE_OF_LAST[kinds]))
        sent = has_next | np.roll(has_next, 1)
        if self._whole_episodes:
            still_open = np.isin(episodes, episodes[held])
            if still_open.mean() * self._nbytes(rows) < self._max_bytes / 2:
                held = still_open
                sent &= ~still_open

        self._clear()
        self.transitions = int(np.count_nonzero(has_next & ~sent))
        if held.any():
            self._keep(_select(rows, order[held]))
        return self._tape(_select(rows, order[sent]), roles[sent, None]) if sent.any() else None

    def _tape(self, rows: Message, roles: Array) -> Tape:
        lack = Lacks.NOTHING if self._whole_episodes else Lacks.ENDING
        rewards = np.roll(rows.columns["rewards"], -1, 0) * (roles == STEP)
        return Tape(
            roles=roles,
            lacks=(roles == PAUSE) * np.uint8(lack),
            versions=np.reshape(rows.versions, (-1, 1)),
            episodes=rows.episodes[:, None],
            **rows.columns | {"rewards": rewards.astype(np.float32)},
        )

    def _apply_overrides(self, rows: Message, order: Array, has_next: Array) -> None:
        """Writes each overridden action into the row before the one that reported it."""
        previous = np.full(len(order), -1)
        previous[order[1:][has_next[:-1]]] = order[:-1][has_next[:-1]]
        acted = previous[np.concatenate([each.rows for each in self._overrides])]
        actions = np.concatenate([each.actions for each in self._overrides])
        log_probs = np.concatenate([each.log_probs for each in self._overrides])
        found = acted >= 0
        rows.columns["actions"][acted[found]] = actions[found]
        rows.columns["log_probs"][acted[found]] = log_probs[found]

    def _keep(self, message: Message) -> None:
        self._messages.append(message)
        self._rows += len(message.kinds)
        self._bytes += MESSAGE_BYTES + self._nbytes(message)

    def _nbytes(self, message: Message) -> int:
        size = len(message.kinds) * (ROW_BYTES + self._mask_width)
        for name, column in message.columns.items():
            if name != "masks":
                size += column.nbytes
        return size

    def _joined(self) -> Message:
        """Returns all messages as one, with every column that a tape has."""
        messages = self._messages
        versions = np.empty(self._rows, np.int64)
        spans = []
        start = 0
        for message in messages:
            span = slice(start, start + len(message.kinds))
            versions[span] = message.versions
            spans.append(span)
            start = span.stop

        columns = {
            "masks": np.ones((self._rows, self._mask_width), bool),
            "states": np.zeros((self._rows, 0), np.float32),
        }
        for name in dict.fromkeys(name for message in messages for name in message.columns):
            parts = [message.columns[name] for message in messages if name in message.columns]
            if len(parts) == len(messages):
                columns[name] = np.concatenate(parts)
                continue
            if name != "masks":
                columns[name] = np.zeros((self._rows, parts[0].shape[1]), parts[0].dtype)
            for message, span in zip(messages, spans, strict=True):
                if name in message.columns:
                    columns[name][span] = message.columns[name]
        episodes = np.concatenate([message.episodes for message in messages])
        kinds = np.concatenate([message.kinds for message in messages])
        return Message(episodes, kinds, versions, columns)


def _select(rows: Message, places: Array) -> Message:
    columns = {name: column.take(places, 0) for name, column in rows.columns.items()}
    return Message(rows.episodes[places], rows.kinds[places], np.take(rows.versions, places), columns)
