"""The interface of what a learner keeps its experience in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from bellwire.tensors import Array
from bellwire_server.experience.tape import Draw, Lacks, Tape
from bellwire_server.settings.table import Settings

# The (start, end) ranges of row numbers that cannot be restored, as their saved segments are lost.
Gaps = Sequence[tuple[int, int]]


class Buffer(ABC):
    """Takes tapes in, says when an update is due, and draws what the update learns from.

    A `copy.copy` of a buffer is enough to undo the draws that follow it.
    """

    # The run's settings. The learner replaces them when they change.
    settings: Settings
    # How many transitions await an update. A queue counts those that no draw has taken, and a replay counts
    # those that were added since its last draw.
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

    @property
    def allows_update(self) -> bool:
        """Whether an update is due, or else may be made if the learner has time to spare."""
        return self.due

    def forgo_spare_updates(self) -> None:  # noqa: B027
        """Allows no update beyond those that are due, until more experience comes."""

    @abstractmethod
    def objection(self, needs: Lacks) -> str | None:
        """Returns why a rule with these needs cannot learn from the buffer's draws, or None if it can."""

    @abstractmethod
    def add(self, tape: Tape) -> int:
        """Stores the tape, and returns how many transitions were dropped to make room."""

    @abstractmethod
    def draw(self, everything: bool) -> Draw:
        """Returns the experience for one update.

        With `everything`, a queue gives as much as one update can take, instead of `batch_size` transitions.
        """

    def prioritize(self, errors: Array) -> None:  # noqa: B027
        """Updates the priorities, if the buffer has any. `errors` has |δ| for each row of the last draw."""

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
