"""What a learner tells the rest of its run."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bellwire.tensors import Array
from bellwire_server.learning.symptoms import Symptoms

RECENT_TRANSITIONS = 2000


@dataclass
class Progress:
    """A learner's counts and latest metrics, after a piece of work."""

    version: int = 0
    updates: int = 0
    # Counts of transitions. The outliers of the run's own experience are also among the dropped.
    learned: int = 0
    waiting: int = 0
    dropped: int = 0
    outliers: int = 0
    cut_episodes: int = 0  # Counts sequences: those that a run with no critic learned from without an ending.
    metrics: dict[str, float] = field(default_factory=dict)
    problem: str = ""
    # What was wrong with the latest outlier, and how many transitions had come by then.
    outlier: str = ""
    outlier_steps: int = 0
    symptoms: Symptoms = field(default_factory=Symptoms)
    held_bytes: int = 0
    due: bool = False  # Whether there is enough experience for another update.
    allows_update: bool = False  # Whether an update is due, or may be made with time to spare.
    # Counts that fade over RECENT_TRANSITIONS, whose ratio is the metric "replay_ratio".
    recent_gradient_steps: float = 0
    recent_transitions: float = 0
    weights: Array | None = None  # The published weights, if they are new.

    def count_gradient_steps(self, steps: int, new_transitions: int) -> None:
        kept = math.exp(-new_transitions / RECENT_TRANSITIONS)
        self.recent_gradient_steps = kept * self.recent_gradient_steps + steps
        self.recent_transitions = kept * self.recent_transitions + new_transitions

    def save(self) -> dict[str, Any]:
        """The part that a checkpoint keeps. The buffer and the weights give the rest."""
        return {
            "version": self.version,
            "updates": self.updates,
            "learned": self.learned,
            "dropped": self.dropped,
            "outliers": self.outliers,
            "cut_episodes": self.cut_episodes,
            "metrics": self.metrics,
            "problem": self.problem,
            "outlier": self.outlier,
            "outlier_steps": self.outlier_steps,
            "symptoms": self.symptoms.save(),
        }

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Progress":
        return cls(
            version=saved["version"],
            updates=saved["updates"],
            learned=saved["learned"],
            dropped=saved["dropped"],
            outliers=saved["outliers"],
            cut_episodes=saved["cut_episodes"],
            metrics=saved["metrics"],
            problem=saved["problem"],
            outlier=saved["outlier"],
            outlier_steps=saved["outlier_steps"],
            symptoms=Symptoms.restore(saved["symptoms"]),
        )


class UpdateResult(NamedTuple):
    """What an explicit update tells its caller."""

    version: int
    metrics: dict[str, float]
    td_errors: Array | None  # A repeated request has none.


class Updated(NamedTuple):
    progress: Progress
    result: UpdateResult | None  # None if the update was undone, and then `progress.problem` says why.


class Targets(NamedTuple):
    """The answer to ComputeTargets."""

    version: int
    columns: dict[str, Array]
