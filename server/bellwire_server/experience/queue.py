"""Experience that is learned from once."""

from typing import Any

import numpy as np

from bellwire.tensors import Array
from bellwire_server.experience.tape import STEP, Draw, Lacks, Tape, join


class Queue:
    """Tapes that wait for an update. The run bounds it, by sending no more than there is room for.

    If `eager`, as for a table, less than a batch does not wait for more.
    """

    def __init__(self, batch_size: int, max_bytes: int, max_rows: int, eager: bool) -> None:
        self._least = 1 if eager else batch_size
        self._most = max(max_rows // 2, 1)
        self._batch_size, self._max_bytes = batch_size, max_bytes
        self._tapes: list[Tape] = []
        self.waiting = self.nbytes = 0
        self.span = 0, 0  # Of all rows ever added, those that it holds.

    @property
    def empty(self) -> bool:
        return not self.waiting

    @property
    def due(self) -> bool:
        """With large observations, a batch is as much as there is room for."""
        return self.waiting >= self._least or self.nbytes >= self._max_bytes // 4

    def lacking(self) -> Lacks:
        return Lacks(int(np.bitwise_or.reduce([tape.lacking() for tape in self._tapes])))

    def add(self, tape: Tape) -> int:
        """Returns how many transitions were dropped to make room: none."""
        self._tapes.append(tape)
        self.waiting += tape.transitions
        self.nbytes += tape.nbytes
        self.span = self.span[0], self.span[1] + len(tape.roles)
        return 0

    def draw(self, everything: bool) -> Draw:
        """Takes whole sequences, for a batch or all that one pass can hold.

        It makes a new list, so that a shallow copy of the queue from before can undo it.
        """
        tape = join(self._tapes)
        rows = _rows_for(tape, min(self.waiting if everything else self._batch_size, self._most))
        self._tapes = [tape.rows(slice(rows, None))] if rows < len(tape.roles) else []
        batch = tape.rows(slice(rows))
        self.waiting -= batch.transitions
        self.nbytes -= batch.nbytes
        self.span = self.span[0] + rows, self.span[1]
        return Draw(batch, batch.transitions)

    def discard(self) -> int:
        """Gives up on what waits, and returns its transitions."""
        return self.draw(everything=True).new

    def since(self, row: int) -> Tape | None:
        """What it holds from that row on."""
        wanted = self.span[1] - max(row, self.span[0])
        return join(self._tapes).rows(slice(-wanted, None)) if wanted > 0 else None

    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        return {}, {"span": self.span, "waiting": self.waiting}

    def restore(self, tensors: dict[str, Array], metadata: dict[str, Any], segments: list[Tape]) -> int:
        """`segments` are the rows that it held, but for any `gaps`. Returns the transitions that they lack.

        After a gap the rows that are left get new numbers, so that the next checkpoint writes them again.
        """
        start, stop = metadata["span"]
        self.span = (stop, stop) if metadata.get("gaps") else (start, start)
        if segments:
            self.add(join(segments))
        return int(metadata.get("waiting", self.waiting)) - self.waiting


def _rows_for(tape: Tape, transitions: int) -> int:
    """The fewest rows that hold whole sequences with that many transitions, or else all of them."""
    # Most sequences are short, and then a long tape need not be read to its end.
    for reach in (2 * transitions + 4096, len(tape.roles)):
        ends = np.flatnonzero(tape.roles[:reach] != STEP)
        enough = ends[ends - np.arange(len(ends)) >= transitions]
        if len(enough):
            return int(enough[0]) + 1
    return len(tape.roles)
