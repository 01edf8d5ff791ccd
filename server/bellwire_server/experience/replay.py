"""Experience that is kept, and learned from in random sequences."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.experience.priorities import Priorities
from bellwire_server.experience.tape import PAUSE, STEP, Draw, Lacks, Tape

# A tape's first columns are bookkeeping, and stay on the host.
ON_HOST = "roles", "lacks", "versions", "episodes"
# So that every window keeps a chance.
LEAST_ERROR = 1e-3
SAVED = "added", "base", "drawn_at", "waiting", "credit", "highest"


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    replay_size: int = 2_000_000
    replay_sequences: int = 32
    sequence_length: int = 8
    samples_per_insert: float = 8.0
    burn_in: int = 0
    priority_exponent: float = 0.0
    importance_exponent: float = 0.6

    @property
    def window(self) -> int:
        return self.burn_in + self.sequence_length + 1

    @property
    def stride(self) -> int:
        """Windows that have priorities overlap by half."""
        return max(self.sequence_length // 2, 1)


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
        self.settings, self._capacity, self._gather, self._random = settings, capacity, gather, random
        self._names = [name for name in blank.columns if name not in ON_HOST]
        self._books = [np.zeros((capacity, 1), blank[name].dtype) for name in ON_HOST]
        self._columns = tuple(
            torch.empty((capacity, column.shape[1]), dtype=torch.from_numpy(column).dtype, device=device)
            for column in (blank[name] for name in self._names)
        )
        self.added = 0  # Rows, since the first `base` of all that it has ever had.
        self.base = 0
        self.drawn_at = 0  # What `added` was at the last draw.
        self.waiting = 0  # Transitions since then.
        self.credit = 0.0  # Steps that are yet to be sampled.
        self._priorities = Priorities(capacity // settings.stride + 1) if settings.priority_exponent else None
        self.highest = 1.0  # Of recent priorities, which is what a new window gets.
        # The windows of the last draw, and which of their rows had a loss.
        self._drawn: Array | None = None
        self._counted = np.zeros((0, 0, 1), bool)

    def __copy__(self) -> "Replay":
        """Enough to undo draws."""
        twin = object.__new__(Replay)
        vars(twin).update(vars(self), _priorities=copy.copy(self._priorities))
        return twin

    @property
    def span(self) -> tuple[int, int]:
        """Of all rows ever added, those that it holds."""
        return self.base + max(self.added - self._capacity, 0), self.base + self.added

    @property
    def empty(self) -> bool:
        return not self.added

    @property
    def due(self) -> bool:
        return self.credit >= self._sample

    @property
    def _sample(self) -> int:
        """The steps in one draw."""
        return self.settings.replay_sequences * self.settings.sequence_length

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
        for book, column in zip(self._books, (kept[name] for name in ON_HOST), strict=True):
            book[places] = column
        on_device = torch.from_numpy(places).to(self._columns[0].device)
        for stored, column in zip(self._columns, (kept[name] for name in self._names), strict=True):
            stored.index_copy_(0, on_device, torch.from_numpy(column).to(stored.device))
        if self._priorities:
            self._priorities.set(np.unique(places // self.settings.stride), self.highest)
        self.waiting += tape.transitions - int(dropped)
        # Updates are owed only for the transitions that it still holds.
        self.credit += self.settings.samples_per_insert * (tape.transitions - int(dropped))
        self.credit = min(self.credit, max(self.settings.samples_per_insert * self._capacity, self._sample))
        return int(dropped)

    def draw(self, everything: bool) -> Draw:
        """A window is `burn_in` rows that teach nothing, its steps, and the observation after them."""
        settings, size = self.settings, min(self.added, self._capacity)
        while True:
            importance = np.ones((settings.replay_sequences, settings.window, 1), np.float32)
            importance[:, : settings.burn_in] = 0
            if size <= settings.replay_sequences * settings.window:
                # While all of it fits in a sample, no row needs to be there twice.
                places, self._drawn = (self.added - size + np.arange(size)[None]) % self._capacity, None
                importance = np.ones((1, size, 1), np.float32)
            else:
                if self._priorities is None:
                    starts = self.added - size + self._random.integers(size, size=settings.replay_sequences)
                else:
                    self._drawn, chances = self._priorities.draw(settings.replay_sequences, self._random)
                    starts = self._drawn * settings.stride
                    importance *= chances[:, None, None] ** -settings.importance_exponent
                # A window may wrap from the newest row to the oldest, as the newest ends a sequence.
                places = (starts[:, None] + np.arange(settings.window) - settings.burn_in) % size
            roles, *books = (book[places] for book in self._books)
            roles[:, -1] = np.minimum(roles[:, -1], PAUSE)
            self._counted = (roles == STEP) & (importance > 0)
            if self._counted.any():
                break
        importance /= importance[self._counted].max()
        credit, new = self.credit, self.discard()
        self.credit = max(credit - self._sample, 0)
        books = [book.reshape(-1, 1) for book in (roles, *books)]
        tape = Tape(
            **dict(
                zip(
                    [*ON_HOST, *self._names],
                    [*books, *self._gather(self._columns, places.ravel())],
                    strict=True,
                )
            )
        )
        return Draw(tape, new, importance.reshape(-1, 1) if settings.burn_in or self._priorities else None)

    def prioritize(self, errors: Array) -> None:
        """Takes |δ| for each row of the last draw. A window's priority is 0.9 max|δ| + 0.1 mean|δ|."""
        if self._priorities is None or self._drawn is None:
            return
        counted = self._counted[:, :, 0]
        errors = np.where(counted, np.nan_to_num(errors.reshape(counted.shape), nan=0, posinf=0), 0)
        mixed = 0.9 * errors.max(1) + 0.1 * errors.sum(1) / np.maximum(counted.sum(1), 1)
        priorities = (mixed + LEAST_ERROR) ** self.settings.priority_exponent
        self._priorities.set(self._drawn, priorities)
        self.highest = max(0.99 * self.highest, float(priorities.max()))

    def discard(self) -> int:
        """Gives up on the updates that are due, and returns the transitions that waited for them."""
        new, self.waiting, self.drawn_at, self.credit = self.waiting, 0, self.added, 0
        return new

    def since(self, row: int) -> Tape | None:
        """What it holds from that row on."""
        places = np.arange(min(max(row, self.span[0]) - self.base, self.added), self.added) % self._capacity
        on_device = torch.from_numpy(places).to(self._columns[0].device)
        columns = (column.index_select(0, on_device).cpu().numpy() for column in self._columns)
        return (
            Tape(
                **dict(
                    zip(
                        [*ON_HOST, *self._names],
                        [*(book[places] for book in self._books), *columns],
                        strict=True,
                    )
                )
            )
            if len(places)
            else None
        )

    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        tensors = {"priorities": self._priorities.values.flatten()} if self._priorities else {}
        return tensors, {name: getattr(self, name) for name in SAVED}

    def restore(self, tensors: dict[str, Array], metadata: dict[str, Any], segments: list[Tape]) -> int:
        """`segments` are the rows that it held, but for any `gaps`.

        Returns the waiting transitions that they lack.
        """
        metadata = {"base": 0} | metadata
        if metadata.get("gaps"):
            self._salvage(metadata, segments)
            return int(metadata["waiting"]) - self.waiting
        self.added = metadata["added"] - sum(len(segment.roles) for segment in segments)
        for segment in segments:
            self.add(segment)
        if self._priorities:
            self._priorities.set(np.arange(len(tensors["priorities"])), tensors["priorities"])
        vars(self).update({name: metadata[name] for name in SAVED})
        return 0

    def _salvage(self, metadata: dict[str, Any], segments: list[Tape]) -> None:
        """Closes the gaps up. The rows get new numbers, so that the next checkpoint writes them again."""
        self.base = metadata["base"] + metadata["added"]
        self.highest = metadata["highest"]
        if not any(segment.transitions for segment in segments):
            return
        for segment in segments:
            self.add(segment)
        drawn_at = metadata["base"] + metadata["drawn_at"]
        lost_since = sum(max(end - max(start, drawn_at), 0) for start, end in metadata["gaps"])
        self.drawn_at = max(self.added - (self.base - drawn_at - lost_since), 0)
        self.waiting = int(np.count_nonzero(self._books[0][self.drawn_at : self.added] == STEP))
        self.credit = min(self.credit, metadata["credit"], self.settings.samples_per_insert * self.waiting)
