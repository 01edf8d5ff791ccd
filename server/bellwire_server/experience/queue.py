"""Experience that is learned from once."""

from collections import deque

from bellwire_server.experience.tape import Tape, join


class Queue:
    """Tapes that wait for an update. Beyond `max_bytes` the oldest are dropped."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tapes: deque[Tape] = deque()
        self._bytes = 0
        self.waiting = 0

    def add(self, tape: Tape) -> int:
        """Returns how many transitions were dropped to make room."""
        dropped = 0
        while self._tapes and self._bytes + tape.nbytes > self._max_bytes:
            oldest = self._tapes.popleft()
            self._bytes -= oldest.nbytes
            dropped += oldest.transitions
        self._tapes.append(tape)
        self._bytes += tape.nbytes
        self.waiting += tape.transitions - dropped
        return dropped

    def draw(self) -> Tape:
        """Takes all that waits."""
        tape = join(list(self._tapes))
        self._tapes.clear()
        self._bytes = self.waiting = 0
        return tape
