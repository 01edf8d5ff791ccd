"""Experience that is learned from once."""

from typing import Any

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.buffer import Buffer, Gaps
from bellwire_server.experience.tape import STEP, Draw, Lacks, Tape, join, objection
from bellwire_server.settings.table import Settings


class Queue(Buffer):
    """Tapes that wait for an update. The run bounds it, by sending no more than there is room for."""

    def __init__(self, settings: Settings, max_rows: int, waits_for_full_batch: bool) -> None:
        """Makes an empty queue. A draw takes no further sequence once it has `max_rows` / 2 transitions.

        With `waits_for_full_batch`, an update is due at `batch_size` transitions, and otherwise at one.
        """
        self.settings = settings
        self._least = settings.batch_size if waits_for_full_batch else 1
        self._most = max(max_rows // 2, 1)
        self._tapes: list[Tape] = []
        self._first_row = 0
        self._end_row = 0

    @property
    def span(self) -> tuple[int, int]:
        return self._first_row, self._end_row

    @property
    def empty(self) -> bool:
        return not self.waiting

    @property
    def due(self) -> bool:
        # With large observations, a whole batch may not fit in memory.
        return self.waiting >= self._least or self.nbytes >= self.settings.experience_bytes // 4

    def objection(self, needs: Lacks) -> str | None:
        return objection(needs, Lacks(int(np.bitwise_or.reduce([tape.lacking() for tape in self._tapes]))))

    def add(self, tape: Tape) -> int:
        self._tapes.append(tape)
        self.waiting += tape.transitions
        self.nbytes += tape.nbytes
        self._end_row += len(tape.roles)
        return 0

    def draw(self, everything: bool) -> Draw:
        """Takes the oldest sequences out, whole."""
        tape = join(self._tapes)
        rows = _rows_for(tape, min(self.waiting if everything else self.settings.batch_size, self._most))
        # The list is replaced and not changed, so that an earlier copy of the queue still has these rows.
        self._tapes = [tape.rows(slice(rows, None))] if rows < len(tape.roles) else []
        batch = tape.rows(slice(rows))
        self.waiting -= batch.transitions
        self.nbytes -= batch.nbytes
        self._first_row += rows
        return Draw(batch, batch.transitions)

    def discard(self) -> int:
        return self.draw(everything=True).new

    def since(self, row: int) -> Tape | None:
        wanted = self._end_row - max(row, self._first_row)
        return join(self._tapes).rows(slice(-wanted, None)) if wanted > 0 else None

    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        return {}, {"span": self.span, "waiting": self.waiting}

    def restore(
        self, tensors: dict[str, Array], metadata: dict[str, Any], segments: list[Tape], gaps: Gaps
    ) -> int:
        first_row, end_row = metadata["span"]
        self._first_row = self._end_row = end_row if gaps else first_row
        if segments:
            self.add(join(segments))
        return int(metadata["waiting"]) - self.waiting if gaps else 0


def _rows_for(tape: Tape, transitions: int) -> int:
    """The fewest rows that hold whole sequences with that many transitions, or else all of them."""
    # Most sequences are short, and then a long tape need not be read to its end.
    for reach in (2 * transitions + 4096, len(tape.roles)):
        ends = np.flatnonzero(tape.roles[:reach] != STEP)
        enough = ends[ends - np.arange(len(ends)) >= transitions]
        if len(enough):
            return int(enough[0]) + 1
    return len(tape.roles)
