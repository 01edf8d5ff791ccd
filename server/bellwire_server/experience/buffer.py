"""The interface of what a learner keeps its experience in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from bellwire.tensors import Array
from bellwire_server.experience.tape import Draw, Lacks, Tape
from bellwire_server.settings.table import Settings

# Ranges of row numbers whose segments are lost.
Gaps = Sequence[tuple[int, int]]


class Buffer(ABC):
    """Takes tapes in, says when an update is due, and draws what the update learns from.

    A `copy.copy` of a buffer is enough to undo the draws that follow it.
    """

    # The run's settings. The learner replaces them when they change.
    settings: Settings
    # Transitions that have come since the last draw, or that no draw has taken.
    waiting = 0
    # The bytes that count against `experience_bytes`. A buffer that overwrites its oldest rows counts none.
    nbytes = 0

    @property
    @abstractmethod
    def span(self) -> tuple[int, int]:
        """Of all rows ever added, the range that it holds."""

    @property
    @abstractmethod
    def empty(self) -> bool: ...

    @property
    @abstractmethod
    def due(self) -> bool:
        """Whether it has enough for the run to make an update by itself."""

    @abstractmethod
    def objection(self, needs: Lacks) -> str | None:
        """Why a rule with these needs cannot learn from its draws."""

    @abstractmethod
    def add(self, tape: Tape) -> int:
        """Returns how many transitions were dropped to make room."""

    @abstractmethod
    def draw(self, everything: bool) -> Draw:
        """What one update learns from. With `everything`, a queue gives all that fits and not one batch."""

    def prioritize(self, errors: Array) -> None:  # noqa: B027
        """Takes |δ| for each row of the last draw."""

    @abstractmethod
    def discard(self) -> int:
        """Skips the update that is due, and returns how many transitions were waiting for it."""

    @abstractmethod
    def since(self, row: int) -> Tape | None:
        """The rows that it holds, from that number on."""

    @abstractmethod
    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Its state as tensors and metadata, without its rows."""

    @abstractmethod
    def restore(
        self, tensors: dict[str, Array], metadata: dict[str, Any], segments: list[Tape], gaps: Gaps
    ) -> int:
        """Takes back what `save` gave, and its rows. Returns how many waiting transitions the `gaps` had.

        After a gap the rows that are left get new numbers, so that the next checkpoint writes them again.
        """
