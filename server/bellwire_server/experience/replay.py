"""Experience that is kept, and learned from in random sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.experience.tape import PAUSE, STEP, Lacks, Tape

# A tape's first columns are bookkeeping, and stay on the host.
ON_HOST = 3


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    replay_size: int = 2_000_000
    replay_sequences: int = 32
    sequence_length: int = 8
    samples_per_insert: float = 8.0


class Replay:
    """A ring of a tape's rows. A sample is some windows on it, laid end to end as a tape of their own.

    Neither adding nor sampling takes longer as it fills. `blank` is a tape of no rows, and `gather`
    takes rows from the columns on `device` to where the learner wants them.
    """

    nbytes = 0  # Of what it would have to refuse experience for. It overwrites instead.

    def __init__(
        self,
        settings: ReplaySettings,
        capacity: int,
        blank: Tape,
        device: torch.device,
        gather: Callable[[tuple[Tensor, ...], Array], list[Any]],
        random: np.random.Generator,
    ) -> None:
        self._settings, self._capacity, self._gather, self._random = settings, capacity, gather, random
        self._books = [np.zeros((capacity, 1), column.dtype) for column in blank[:ON_HOST]]
        self._columns = tuple(
            torch.empty((capacity, column.shape[1]), dtype=torch.from_numpy(column).dtype, device=device)
            for column in blank[ON_HOST:]
        )
        self.added = 0  # Rows, ever.
        self.drawn_at = 0  # What `added` was at the last draw.
        self.waiting = 0  # Transitions since then.
        self.credit = 0.0  # Steps that are yet to be sampled.

    @property
    def span(self) -> tuple[int, int]:
        """Of all rows ever added, those that it holds."""
        return max(self.added - self._capacity, 0), self.added

    @property
    def empty(self) -> bool:
        return not self.added

    @property
    def due(self) -> bool:
        return self.credit >= self._settings.replay_sequences * self._settings.sequence_length

    def lacking(self) -> Lacks:
        """A window is a part of an episode."""
        return Lacks(int(np.bitwise_or.reduce(self._books[1], None))) | Lacks.ENDING

    def add(self, tape: Tape) -> int:
        """Returns how many transitions were overwritten before any update could see them."""
        rows, kept = len(tape.roles), tape.rows(slice(-self._capacity, None))
        unseen = np.arange(
            max(self.drawn_at, self.added - self._capacity),
            min(self.added, self.added + rows - self._capacity),
        )
        dropped = np.count_nonzero(self._books[0][unseen % self._capacity] == STEP)
        dropped += tape.transitions - kept.transitions
        self.added += rows
        places = np.arange(self.added - len(kept.roles), self.added) % self._capacity
        for book, column in zip(self._books, kept[:ON_HOST], strict=True):
            book[places] = column
        on_device = torch.from_numpy(places).to(self._columns[0].device)
        for stored, column in zip(self._columns, kept[ON_HOST:], strict=True):
            stored.index_copy_(0, on_device, torch.from_numpy(column).to(stored.device))
        self.waiting += tape.transitions - int(dropped)
        self.credit += self._settings.samples_per_insert * kept.transitions
        return int(dropped)

    def draw(self, everything: bool) -> tuple[Tape, int]:
        """Returns a sample, and the transitions that have come since the last one."""
        sequences, length = self._settings.replay_sequences, self._settings.sequence_length
        size = min(self.added, self._capacity)
        while True:
            if size <= sequences * (length + 1):
                # While all of it fits in a sample, no row needs to be there twice.
                windows = np.arange(size)[None]
            else:
                # A window may wrap from the newest row to the oldest, as the newest ends a sequence.
                windows = (self._random.integers(size, size=(sequences, 1)) + np.arange(length + 1)) % size
            places = (self.added - size + windows) % self._capacity
            roles, lacks, versions = (book[places] for book in self._books)
            roles[:, -1] = np.minimum(roles[:, -1], PAUSE)
            if (roles == STEP).any():
                break
        books = (book.reshape(-1, 1) for book in (roles, lacks, versions))
        credit, new = self.credit, self.discard()
        self.credit = max(credit - sequences * length, 0)
        return Tape(*books, *self._gather(self._columns, places.ravel())), new

    def discard(self) -> int:
        """Gives up on the updates that are due, and returns the transitions that waited for them."""
        new, self.waiting, self.drawn_at, self.credit = self.waiting, 0, self.added, 0
        return new

    def since(self, row: int) -> Tape | None:
        """What it holds from that row on."""
        places = np.arange(max(row, self.span[0]), self.added) % self._capacity
        on_device = torch.from_numpy(places).to(self._columns[0].device)
        columns = (column.index_select(0, on_device).cpu().numpy() for column in self._columns)
        return Tape(*(book[places] for book in self._books), *columns) if len(places) else None

    def facts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("added", "drawn_at", "waiting", "credit")}

    def restore(self, facts: dict[str, Any], segments: list[Tape]) -> None:
        """`segments` end with the rows that it held."""
        self.added = facts["added"] - sum(len(segment.roles) for segment in segments)
        for segment in segments:
            self.add(segment)
        vars(self).update(facts)
