"""A run's counts of steps and episodes, and the episodes that SQL has yet to be given."""

from collections import deque
from typing import Any

import numpy as np

from bellwire.tensors import Array
from bellwire_storage.records import Episode

RECENT = 100
# Of the episodes between two writes, this many of the latest stay whole. The others are averaged.
WHOLE = 1000


class History:
    def __init__(self) -> None:
        self.steps = self.episodes = 0
        self.recent: deque[float] = deque(maxlen=RECENT)
        self._unwritten: list[tuple[Array, Array, int]] = []

    @property
    def mean_return(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    def save(self) -> dict[str, Any]:
        return {"steps": self.steps, "episodes": self.episodes, "recent": list(self.recent)}

    def restore(self, facts: dict[str, Any]) -> None:
        self.steps, self.episodes = facts["steps"], facts["episodes"]
        self.recent.extend(facts["recent"])

    def count(self, transitions: int, returns: Array, lengths: Array) -> None:
        """Counts transitions, and the episodes that they finished."""
        self.steps += transitions
        if len(returns):
            self.episodes += len(returns)
            self.recent.extend(returns[-RECENT:].tolist())
            self._unwritten.append((returns, lengths, self.steps))

    def drain(self) -> list[Episode]:
        """The episodes since the last call, in a bounded number of records."""
        if not self._unwritten:
            return []
        returns, lengths, steps = zip(*self._unwritten, strict=True)
        self._unwritten = []
        ended_at = np.repeat(steps, [len(group) for group in returns])
        total = len(ended_at)
        older = max(total - WHOLE, 0)
        starts = np.concatenate([np.arange(0, older, older // 100 + 1), np.arange(older, total)])
        ends = np.append(starts[1:], total)
        means = [
            np.add.reduceat(np.concatenate(column), starts) / (ends - starts) for column in (returns, lengths)
        ]
        columns = self.episodes - total + ends, ends - starts, *means, ended_at[ends - 1]
        return list(map(Episode, *(column.tolist() for column in columns)))
