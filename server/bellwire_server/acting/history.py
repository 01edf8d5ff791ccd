"""A run's counts of steps and episodes, and the episodes that SQL has yet to be given."""

import time
from collections import defaultdict, deque
from typing import Any

import numpy as np

from bellwire.tensors import Array
from bellwire_server.acting.peak import Peak
from bellwire_server.learning.symptoms import Precision
from bellwire_storage.records import Episode

RECENT = 100
# Of the episodes between two writes, this many of the latest stay whole. The others are averaged.
WHOLE = 1000


class Episodes:
    """Those of training, or those of evaluation."""

    def __init__(self) -> None:
        self.count, self.version = 0, -1
        self.recent: deque[float] = deque(maxlen=RECENT)
        self._unwritten: list[tuple[Array, Array, int]] = []

    @property
    def mean_return(self) -> float | None:
        return sum(self.recent) / len(self.recent) if self.recent else None

    def begin(self, version: int) -> None:
        """An evaluation begins. What older versions did says nothing of this one."""
        if version > self.version:
            self.version = version
            self.recent.clear()

    def add(self, returns: Array, lengths: Array, steps: int) -> None:
        if len(returns):
            self.count += len(returns)
            self.recent.extend(returns[-RECENT:].tolist())
            self._unwritten.append((returns, lengths, steps))

    def take(self) -> tuple[Array, Array]:
        """The returns and the lengths of the episodes since the last call, for another history to add."""
        groups, self._unwritten = self._unwritten, []
        return np.concatenate([[], *(each[0] for each in groups)]), np.concatenate(
            [[], *(each[1] for each in groups)]
        )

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
        columns = self.count - total + ends, ends - starts, *means, ended_at[ends - 1]
        return list(map(Episode, *(column.tolist() for column in columns)))


class History:
    def __init__(self) -> None:
        self.steps = 0
        self.training, self.evaluation = Episodes(), Episodes()
        self.peak = Peak()
        # Whether some episode had an overridden action, since this was last cleared.
        self.assisted = False
        self.precision: dict[str, Precision] = defaultdict(Precision)
        self._ticks: deque[tuple[float, int]] = deque(maxlen=5)

    def tick(self) -> None:
        """Is called about once a second."""
        self._ticks.append((time.monotonic(), self.steps))

    @property
    def steps_per_second(self) -> float:
        then, steps = self._ticks[0] if self._ticks else (0, self.steps)
        return (self.steps - steps) / max(time.monotonic() - then, 1e-3)

    def count(self, transitions: int, returns: Array, lengths: Array, assisted: Array | bool = False) -> None:
        """Counts stepped transitions, and the episodes that they finished.

        An episode is `assisted` if one of its actions was overridden, and then says nothing of a version.
        """
        self.steps += transitions
        if len(returns):
            self.training.add(returns, lengths, self.steps)
            if assisted is not False and np.any(assisted):
                self.assisted = True
                own = ~np.broadcast_to(assisted, len(returns))
                returns, lengths = returns[own], lengths[own]
        if len(returns):
            self.peak.add(returns, lengths, self.steps)

    def count_upload(self, transitions: int, returns: Array, lengths: Array, version: int | None) -> None:
        """An upload's episodes judge the `version` that played them. Another controller's judge none."""
        self.steps += transitions
        self.training.add(returns, lengths, self.steps)
        if len(returns) and version is not None:
            self.peak.add(returns, lengths, self.steps, version)

    def drain(self) -> list[Episode]:
        return self.training.drain() + [each._replace(evaluation=True) for each in self.evaluation.drain()]

    def save(self) -> dict[str, Any]:
        both = self.training, self.evaluation
        counts = {"steps": self.steps, "episodes": self.training.count, "evaluations": self.evaluation.count}
        recent = [list(episodes.recent) for episodes in both]
        earned = self.peak.recent[-WHOLE:].tolist()
        return {"counts": counts, "recent": recent, "evaluated": self.evaluation.version, "earned": earned}

    def restore(self, facts: dict[str, Any]) -> None:
        self.steps, self.training.count, self.evaluation.count = facts["counts"].values()
        self.evaluation.version = facts["evaluated"]
        self.peak.recent = np.array(facts.get("earned", []), float)
        for episodes, returns in zip((self.training, self.evaluation), facts["recent"], strict=True):
            episodes.recent.extend(returns)
