"""Uploaded experience, and the episodes that arrive in parts."""

import math
import time
import zlib
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.experience.tape import STEP, Lacks, Tape, join
from bellwire_storage.records import within

MAX_OPEN = 100_000
# How many of the episodes that were cut are known again if they come back.
MAX_CUT = 10_000


class Upload(NamedTuple):
    tape: Tape
    episodes: list[str]  # None, or a name for each sequence.


class Open(NamedTuple):
    """An episode so far. Unless it waits for its ending, `parts` has only its last row."""

    parts: list[Tape]
    total_reward: float  # NaN if it has been cut before, as its return would be partial.
    length: int
    heard: float  # By the monotonic clock.


class Assembled(NamedTuple):
    tapes: list[Tape]  # To learn from.
    returns: Array  # Of the episodes that ended...
    lengths: Array  # ...and their transitions.


class Assembler:
    """Follows named episodes from part to part. With `whole_episodes`, parts wait for their ending.

    When there is no more room, the episode that has been silent longest is cut, and bootstraps. If it
    comes back it carries on, but its return is not reported.
    """

    def __init__(self, whole_episodes: bool, max_bytes: int) -> None:
        self._whole_episodes, self._max_bytes = whole_episodes, max_bytes
        self.open: dict[str, Open] = {}  # The one that has been silent longest comes first.
        self._cut: dict[str, int] = {}  # A checksum of each one's last observation.
        self.waiting = self.nbytes = 0

    def check(self, upload: Upload) -> None:
        """Refuses a part that does not begin where the one before it ended."""
        last: dict[str, Array | None] = {}
        for name, part in _named_parts(upload):
            before = last.get(name, self.open[name].parts[-1].observations[-1] if name in self.open else None)
            if before is not None and not np.array_equal(before, part.observations[0]):
                raise not_now(
                    f"a part of episode {name!r} does not begin with the last observation of the one before"
                )
            last[name] = part.observations[-1] if part.lacking() & Lacks.ENDING else None

    def add(self, upload: Upload) -> Assembled:
        tape = upload.tape
        if tape.lacking() & Lacks.ORDER:
            return Assembled([tape], np.zeros(0), np.zeros(0))
        ends = np.flatnonzero(tape.roles != STEP)
        sizes = np.diff(ends, prepend=-1)
        whole = np.array([not name for name in upload.episodes] or [True] * len(ends))
        returns = np.add.reduceat(tape.rewards[:, 0], ends - sizes + 1, dtype=float)[whole].tolist()
        lengths = (sizes[whole] - 1).tolist()
        tapes = [tape]
        if self._whole_episodes and not whole.all():
            tapes = [tape.rows(np.repeat(whole, sizes))] if whole.any() else []

        for name, part in _named_parts(upload):
            parts, total, length, _ = self._remove(name) if name in self.open else self._begin(name, part)
            total, length = total + float(part.rewards[:, 0].sum(dtype=float)), length + part.transitions
            # A copy, as a view would keep the whole message in memory.
            copy = part.rows(np.arange(0 if self._whole_episodes else part.transitions, len(part.roles)))
            episode = Open(
                [*parts, copy] if self._whole_episodes else [copy], total, length, time.monotonic()
            )
            if part.lacking() & Lacks.ENDING:
                self._put(name, episode)
            else:
                if not math.isnan(total):
                    returns.append(total)
                    lengths.append(length)
                tapes += self._released(episode)
        while self.nbytes > self._max_bytes or len(self.open) > MAX_OPEN:
            tapes += self.cut(next(iter(self.open)))
        return Assembled(tapes, np.array(returns), np.array(lengths))

    def silent(self, seconds: float) -> list[str]:
        """The open episodes that have had no part for that long, while this server has run."""
        cutoff = time.monotonic() - seconds
        return list(takewhile(lambda name: self.open[name].heard < cutoff, self.open))

    def cut(self, name: str) -> list[Tape]:
        """Frees an open episode's name, and returns what of it has yet to be learned from."""
        episode = self._remove(name)
        self._cut[name] = zlib.crc32(episode.parts[-1].observations[-1].tobytes())
        if len(self._cut) > MAX_CUT:
            del self._cut[next(iter(self._cut))]
        return self._released(episode)

    def save(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """The open episodes as tensors, and as facts."""
        tapes = [_joined(episode.parts) for episode in self.open.values()]
        facts = {name: [episode.total_reward, episode.length] for name, episode in self.open.items()}
        return {
            f"open/{name}": column for name, column in dict(join(tapes).columns).items()
        } if tapes else {}, facts

    def restore(self, tensors: dict[str, Array], facts: dict[str, Any]) -> None:
        start = 0
        for name, (total, length) in facts.items():
            rows = np.arange(start, start := start + (length + 1 if self._whole_episodes else 1))
            tape = Tape(**within("open", tensors)).rows(rows)
            self._put(name, Open([tape], total, length, time.monotonic()))

    def _begin(self, name: str, part: Tape) -> Open:
        came_back = self._cut.pop(name, None) == zlib.crc32(part.observations[0].tobytes())
        return Open([], math.nan if came_back else 0.0, 0, time.monotonic())

    def _put(self, name: str, episode: Open) -> None:
        self.open[name] = episode
        self._count(episode, +1)

    def _remove(self, name: str) -> Open:
        self._count(self.open[name], -1)
        return self.open.pop(name)

    def _count(self, episode: Open, sign: int) -> None:
        if self._whole_episodes:
            self.waiting += sign * episode.length
        rows = episode.length + 1 if self._whole_episodes else 1
        self.nbytes += sign * rows * (episode.parts[0].nbytes // len(episode.parts[0].roles))

    def _released(self, episode: Open) -> list[Tape]:
        if not self._whole_episodes:
            return []
        tape = _joined(episode.parts)
        return [tape.with_columns(lacks=tape.lacks & ~np.uint8(Lacks.ENDING))]


def _joined(parts: list[Tape]) -> Tape:
    """Each part's last row is the next one's first."""
    return join([*(part.rows(slice(-1)) for part in parts[:-1]), parts[-1]])


def _named_parts(upload: Upload) -> list[tuple[str, Tape]]:
    if not upload.episodes:
        return []
    ends = (np.flatnonzero(upload.tape.roles != STEP) + 1).tolist()
    spans = zip(upload.episodes, [0, *ends], ends, strict=False)
    return [(name, upload.tape.rows(slice(start, end))) for name, start, end in spans if name]
