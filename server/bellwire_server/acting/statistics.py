"""Counts a run's steps and episodes, and holds finished episodes until they are written to SQL."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bellwire.tensors import Array
from bellwire_server.acting.peak import Peak
from bellwire_server.learning.symptoms import Precision
from bellwire_storage.records import Episode

# A mean return is over this many of the latest episodes.
RECENT = 100
# Each write to SQL has a record for each of this many of the latest episodes. Older ones are merged...
UNMERGED = 1000
# ...into this many records at most.
MERGED_RECORDS = 100
# A checkpoint keeps this many of the returns that are compared with the peak's.
SAVED_PEAK_RETURNS = 1000


class Finished(NamedTuple):
    """Some finished episodes."""

    returns: Array
    lengths: Array
    steps: Array  # How many steps the run had taken when each ended.


@dataclass
class Episodes:
    """The finished episodes of training, or those of evaluation."""

    count: int = 0
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    # The returns and lengths of each group that ended together, with the run's steps at the time.
    unwritten: list[tuple[Array, Array, int]] = field(default_factory=list)

    @property
    def mean_return(self) -> float | None:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    def take(self) -> Finished:
        """Returns the episodes that have finished since the last call."""
        groups = self.unwritten
        self.unwritten = []
        if not groups:
            return Finished(np.zeros(0), np.zeros(0), np.zeros(0, np.int64))
        returns, lengths, steps = zip(*groups, strict=True)
        sizes = [len(group) for group in returns]
        return Finished(np.concatenate(returns), np.concatenate(lengths), np.repeat(steps, sizes))


class Statistics:
    """The figures that are measured as experience arrives. The learner reports its own in `Progress`."""

    def __init__(self) -> None:
        self.steps = 0
        self.dropped = 0  # Transitions that never reached the learner.
        self.training = Episodes()
        self.evaluation = Episodes()
        self.evaluated_version = -1  # The live version when the latest evaluation began.
        self.peak = Peak()
        # Whether an episode with an overridden action has finished since a replica last reported.
        self.any_assisted = False
        # For each part of the observation that comes as 64-bit numbers, whether float32 resolves it.
        self.precision: dict[str, Precision] = defaultdict(Precision)
        self._samples: deque[tuple[float, int]] = deque(maxlen=5)

    def sample_rate(self) -> None:
        """Notes the time and the step count for `steps_per_second`. Call this about once a second."""
        self._samples.append((time.monotonic(), self.steps))

    @property
    def steps_per_second(self) -> float:
        if not self._samples:
            return 0.0
        then, steps = self._samples[0]
        return (self.steps - steps) / max(time.monotonic() - then, 1e-3)

    def count_steps(self, transitions: int, returns: Array, lengths: Array, assisted: Array) -> None:
        """Counts stepped transitions, and the episodes that they finished.

        An episode is `assisted` if one of its actions was overridden. It then does not count toward the peak.
        """
        self.steps += transitions
        if not len(returns):
            return
        self._add(self.training, returns, lengths)
        if assisted.any():
            self.any_assisted = True
            returns = returns[~assisted]
            lengths = lengths[~assisted]
        if len(returns):
            self.peak.add(returns, lengths, self.steps)

    def count_upload(self, transitions: int, returns: Array, lengths: Array, version: int | None) -> None:
        """Counts an upload. Its episodes count toward the peak only if a `version` of the run played them."""
        self.steps += transitions
        self._add(self.training, returns, lengths)
        if len(returns) and version is not None:
            self.peak.add(returns, lengths, self.steps, version)

    def begin_evaluation(self, version: int) -> None:
        """Starts the mean evaluation return afresh, if this version is newer than the last one evaluated."""
        if version > self.evaluated_version:
            self.evaluated_version = version
            self.evaluation.recent_returns.clear()

    def count_evaluation(self, returns: Array, lengths: Array) -> None:
        self._add(self.evaluation, returns, lengths)

    def take_records(self) -> list[Episode]:
        """Returns the episodes that have finished since the last call, as a bounded number of records."""
        training = _records(self.training.take(), self.training.count, evaluation=False)
        evaluation = _records(self.evaluation.take(), self.evaluation.count, evaluation=True)
        return training + evaluation

    def save(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "dropped": self.dropped,
            "episodes": self.training.count,
            "evaluations": self.evaluation.count,
            "training_returns": list(self.training.recent_returns),
            "evaluation_returns": list(self.evaluation.recent_returns),
            "evaluated_version": self.evaluated_version,
            "peak_returns": self.peak.recent[-SAVED_PEAK_RETURNS:].tolist(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps = saved["steps"]
        self.dropped = saved["dropped"]
        self.training.count = saved["episodes"]
        self.evaluation.count = saved["evaluations"]
        self.training.recent_returns.extend(saved["training_returns"])
        self.evaluation.recent_returns.extend(saved["evaluation_returns"])
        self.evaluated_version = saved["evaluated_version"]
        self.peak.recent = np.array(saved["peak_returns"], float)

    def _add(self, episodes: Episodes, returns: Array, lengths: Array) -> None:
        if len(returns):
            episodes.count += len(returns)
            episodes.recent_returns.extend(returns[-RECENT:].tolist())
            episodes.unwritten.append((returns, lengths, self.steps))


def _records(finished: Finished, last_number: int, evaluation: bool) -> list[Episode]:
    """Returns a record for each of the latest episodes, and records with the means of the older ones.

    `last_number` is the episode number of the last of the `finished` episodes.
    """
    total = len(finished.returns)
    if not total:
        return []
    older = max(total - UNMERGED, 0)
    starts = np.concatenate([np.arange(0, older, older // MERGED_RECORDS + 1), np.arange(older, total)])
    ends = np.append(starts[1:], total)
    sizes = ends - starts
    numbers = last_number - total + ends
    returns = np.add.reduceat(finished.returns, starts) / sizes
    lengths = np.add.reduceat(finished.lengths, starts) / sizes
    columns = numbers, sizes, returns, lengths, finished.steps[ends - 1]
    return [
        Episode(number, merged, total_reward, length, steps, evaluation)
        for number, merged, total_reward, length, steps in zip(*(c.tolist() for c in columns), strict=True)
    ]
