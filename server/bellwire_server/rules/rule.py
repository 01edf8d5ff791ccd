"""What every update rule has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bellwire_server.experience.tape import Tape
from bellwire_server.models.model import Model

Columns = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """A rule's fields are its settings. Its methods are pure tensor code, which CUDA graphs capture."""

    gamma: float = 0.99
    learning_rate: float = 1.5e-3
    max_grad_norm: float = 0.5
    epochs: int = 1
    minibatch_size: int = 256
    max_minibatches: int = 8

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults that depend on the `given` settings, or that are for the run and the model."""
        return {}

    def rate(self, part: str) -> float:
        """The learning rate of the "policy" or the "critic"."""
        return self.learning_rate

    @abstractmethod
    def targets(self, model: Model, tape: Tape) -> Columns:
        """What to learn from each row. It runs once for each batch, with no gradient."""

    @abstractmethod
    def losses(self, model: Model, rows: Columns) -> Columns:
        """For each of some rows: "loss", which is minimised, and any other measurements.

        `rows` has the columns of `targets`, and "features", "masks" and "actions".
        """
