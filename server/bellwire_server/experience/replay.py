"""Experience that is kept, and learned from in random sequences."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.errors import not_now, too_much
from bellwire.tensors import Array
from bellwire_server.devices import Graphs, has_room
from bellwire_server.experience.buffer import Buffer, Gaps
from bellwire_server.experience.priorities import Priorities
from bellwire_server.experience.tape import PAUSE, STEP, Draw, Lacks, Tape, objection
from bellwire_server.settings.table import Settings

# The columns that the replay itself reads, and so keeps on the host.
ON_HOST = "roles", "lacks", "versions", "episodes"
# This is added to each window's error, so that every window keeps a chance of being drawn.
LEAST_ERROR = 1e-3
# Spare updates are kept for no more than this many transitions, so a run soon rests when its steps stop.
SPARE_TRANSITIONS = 256
# The newest rows, from which `recent_share` of a sample is drawn, as a share of all.
RECENT = 0.15


class Replay(Buffer):
    """A ring of a tape's rows. A sample is some windows on it, laid end to end as a tape of their own.

    Neither adding nor sampling takes longer as it fills. It lives on the learner's device if it fits there.
    """

    def __init__(
        self,
        settings: Settings,
        capacity: int,
        max_rows: int,
        row: Tape,
        graphs: Graphs,
        random: np.random.Generator,
    ) -> None:
        """Makes a replay of `capacity` rows, or refuses if a sample would have more than `max_rows` rows.

        `row` is a tape of one row, which gives the columns' names, widths and dtypes.
        """
        if (sample := settings.replay_sequences * settings.window) > max_rows:
            raise too_much(
                f"a sample of the replay would have {sample:,} rows, and this run's limit is {max_rows:,}"
            )
        self.settings = settings
        self._capacity = capacity
        self._random = random
        self._device = (
            graphs.device if has_room(graphs.device, capacity * row.nbytes) else torch.device("cpu")
        )
        self._host_columns = {name: np.zeros((capacity, 1), row[name].dtype) for name in ON_HOST}
        self._columns = {
            name: torch.from_numpy(column).new_empty((capacity, column.shape[1]), device=self._device)
            for name, column in row.columns.items()
            if name not in ON_HOST
        }
        self._gather_on_gpu = graphs.wrap(functools.partial(_gather, self._columns))

        self._base = 0  # The number of the first row that `added` counts. It is 0 unless rows were lost.
        self.added = 0
        self._drawn_at = 0  # What `added` was at the last draw.
        self._credit = 0.0  # How many steps are yet to be sampled, by `samples_per_insert`.
        self._spare_credit = 0.0  # How many more may be, by `max_samples_per_insert`.
        # The windows that have priorities overlap by half.
        self._stride = max(settings.sequence_length // 2, 1)
        self._priorities = Priorities(capacity // self._stride + 1) if settings.priority_exponent else None
        self._new_priority = 1.0  # What a new window gets: about the highest of late.
        # The windows of the last draw, and which of their rows had a loss.
        self._drawn: Array | None = None
        self._counted = np.zeros((0, 0, 1), bool)

    def __copy__(self) -> "Replay":
        """The copy shares the rows, which draws do not change."""
        twin = object.__new__(Replay)
        vars(twin).update(vars(self), _priorities=copy.copy(self._priorities))
        return twin

    @property
    def span(self) -> tuple[int, int]:
        return self._base + max(self.added - self._capacity, 0), self._base + self.added

    @property
    def empty(self) -> bool:
        return not self.added

    @property
    def due(self) -> bool:
        return self._credit >= self.settings.sample_steps

    @property
    def allows_update(self) -> bool:
        return max(self._credit, self._spare_credit) >= self.settings.sample_steps

    def forgo_spare_updates(self) -> None:
        self._spare_credit = 0

    def objection(self, needs: Lacks) -> str | None:
        if Lacks.ENDING in needs:
            return "no whole episodes, as it is a replay; pass them to the update, or use replay=False"
        return objection(needs, Lacks(int(np.bitwise_or.reduce(self._host_columns["lacks"], None))))

    def add(self, tape: Tape) -> int:
        """Stores the tape, and returns how many transitions were overwritten before a draw could see them."""
        rows = len(tape.roles)
        kept = tape.rows(slice(-self._capacity, None))
        unseen = np.arange(
            max(self._drawn_at, self.added - self._capacity),
            min(self.added, self.added + rows - self._capacity),
        )
        dropped = int(np.count_nonzero(self._host_columns["roles"][unseen % self._capacity] == STEP))
        dropped += tape.transitions - kept.transitions

        self.added += rows
        places = np.arange(self.added - len(kept.roles), self.added) % self._capacity
        for name, array in self._host_columns.items():
            array[places] = kept[name]
        on_device = torch.from_numpy(places).to(self._device)
        for name, tensor in self._columns.items():
            tensor.index_copy_(0, on_device, torch.from_numpy(kept[name]).to(self._device))
        if self._priorities:
            self._priorities.set(np.unique(places // self._stride), self._new_priority)

        self.waiting += tape.transitions - dropped
        if self.added >= min(self.settings.min_replay_size, self._capacity):
            self._earn_updates(tape.transitions - dropped)
        return dropped

    def _earn_updates(self, transitions: int) -> None:
        """Adds the samples that these new transitions call for, and those that they allow."""
        floor = self.settings.samples_per_insert
        # Updates are owed only for the transitions that the replay still holds.
        self._credit = min(
            self._credit + floor * transitions, max(floor * self._capacity, self.settings.sample_steps)
        )
        ceiling = self.settings.max_samples_per_insert or 0
        most = max(ceiling * SPARE_TRANSITIONS, self.settings.sample_steps)
        self._spare_credit = min(self._spare_credit + ceiling * transitions, most)

    def draw(self, everything: bool) -> Draw:
        """Samples windows of adjacent rows, and returns them as one tape. `everything` has no effect.

        A window is `burn_in` rows with no loss, `sequence_length` rows to learn from, and the row after them.
        """
        while True:
            places, importance = self._choose_windows()
            columns = {name: array[places] for name, array in self._host_columns.items()}
            roles = columns["roles"]
            roles[:, -1] = np.minimum(roles[:, -1], PAUSE)
            self._counted = (roles == STEP) & (importance > 0)
            if self._counted.any():
                break
            if not (self._host_columns["roles"] == STEP).any():
                raise not_now("the replay holds no transition, as its latest rows were all outliers")
        importance /= importance[self._counted].max()
        credit, spare_credit = self._credit, self._spare_credit
        new = self.discard()
        self._credit = max(credit - self.settings.sample_steps, 0)
        self._spare_credit = max(spare_credit - self.settings.sample_steps, 0)

        gather = self._gather_to_host if self._device.type == "cpu" else self._gather_on_gpu
        tape = Tape(
            **{name: array.reshape(-1, 1) for name, array in columns.items()}, **gather(places.ravel())
        )
        weighted = self.settings.burn_in or self._priorities
        return Draw(tape, new, importance.reshape(-1, 1) if weighted else None)

    def _choose_windows(self) -> tuple[Array, Array]:
        """Returns the places of the rows, as [windows, rows], and their importance weights."""
        settings = self.settings
        size = min(self.added, self._capacity)
        if size <= settings.replay_sequences * settings.window:
            # While all of the replay fits in a sample, the sample is all of it, once.
            self._drawn = None
            return (self.added - size + np.arange(size)[None]) % self._capacity, np.ones(
                (1, size, 1), np.float32
            )
        importance = np.ones((settings.replay_sequences, settings.window, 1), np.float32)
        importance[:, : settings.burn_in] = 0
        if self._priorities is None:
            recent = np.arange(settings.replay_sequences) < settings.recent_share * settings.replay_sequences
            starts = self.added - size + self._random.integers(recent * int((1 - RECENT) * size), size)
        else:
            self._drawn, priorities = self._priorities.draw(settings.replay_sequences, self._random)
            starts = self._drawn * self._stride
            importance *= priorities[:, None, None] ** -settings.importance_exponent
        # A window may wrap from the newest row to the oldest, as the newest ends a sequence.
        return (starts[:, None] + np.arange(settings.window) - settings.burn_in) % size, importance

    def _gather_to_host(self, places: Array) -> dict[str, Array]:
        rows = _gather(self._columns, torch.from_numpy(places).to(self._device))
        return {name: column.cpu().numpy() for name, column in rows.items()}

    def prioritize(self, errors: Array) -> None:
        """A window's priority is (0.9 max|δ| + 0.1 mean|δ|) to the power of `priority_exponent`."""
        if self._priorities is None or self._drawn is None:
            return
        counted = self._counted[:, :, 0]
        errors = np.where(counted, np.nan_to_num(errors.reshape(counted.shape), nan=0, posinf=0), 0)
        mixed = 0.9 * errors.max(1) + 0.1 * errors.sum(1) / np.maximum(counted.sum(1), 1)
        priorities = (mixed + LEAST_ERROR) ** self.settings.priority_exponent
        self._priorities.set(self._drawn, priorities)
        self._new_priority = max(0.99 * self._new_priority, float(priorities.max()))

    def discard(self) -> int:
        waiting = self.waiting
        self.waiting = 0
        self._credit = self._spare_credit = 0
        self._drawn_at = self.added
        return waiting

    def since(self, row: int) -> Tape | None:
        places = np.arange(min(max(row, self.span[0]) - self._base, self.added), self.added) % self._capacity
        if not len(places):
            return None
        on_host = {name: array[places] for name, array in self._host_columns.items()}
        return Tape(**on_host, **self._gather_to_host(places))

    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        tensors = {"priorities": self._priorities.values.flatten()} if self._priorities else {}
        return tensors, {
            "base": self._base,
            "added": self.added,
            "drawn_at": self._drawn_at,
            "waiting": self.waiting,
            "credit": self._credit,
            "highest": self._new_priority,
        }

    def restore(
        self, tensors: dict[str, Array], metadata: dict[str, Any], segments: list[Tape], gaps: Gaps
    ) -> int:
        self._new_priority = metadata["highest"]
        if gaps:
            self._close_gaps(metadata, segments, gaps)
            return int(metadata["waiting"]) - self.waiting
        self._base = metadata["base"]
        self.added = metadata["added"] - sum(len(segment.roles) for segment in segments)
        for segment in segments:
            self.add(segment)
        if self._priorities:
            self._priorities.set(np.arange(len(tensors["priorities"])), tensors["priorities"])
        self._drawn_at = metadata["drawn_at"]
        self.waiting = metadata["waiting"]
        self._credit = metadata["credit"]
        self._spare_credit = 0
        return 0

    def _close_gaps(self, metadata: dict[str, Any], segments: list[Tape], gaps: Gaps) -> None:
        """Fills the replay with the segments that are left, as rows that are numbered after all the old."""
        self._base = metadata["base"] + metadata["added"]
        if not any(segment.transitions for segment in segments):
            return
        for segment in segments:
            self.add(segment)
        drawn_at = metadata["base"] + metadata["drawn_at"]
        lost_since = sum(max(end - max(start, drawn_at), 0) for start, end in gaps)
        self._drawn_at = max(self.added - (self._base - drawn_at - lost_since), 0)
        self.waiting = int(np.count_nonzero(self._host_columns["roles"][self._drawn_at : self.added] == STEP))
        self._spare_credit = 0
        self._credit = min(self._credit, metadata["credit"], self.settings.samples_per_insert * self.waiting)


def _gather(columns: dict[str, Tensor], places: Tensor) -> dict[str, Tensor]:
    return {name: column.index_select(0, places) for name, column in columns.items()}
