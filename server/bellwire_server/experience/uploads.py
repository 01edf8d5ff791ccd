"""Uploaded experience, and the assembly of episodes that are uploaded in parts."""

import math
import time
import zlib
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.experience.tape import STEP, Lacks, Tape, join
from bellwire_storage.records import Contents

MAX_OPEN = 100_000
# How many of the episodes that were cut are recognised if they come back.
MAX_CUT = 10_000


class Upload(NamedTuple):
    tape: Tape
    episodes: list[str]  # The name of each sequence's episode, or "". It is empty if none has a name.


class PartialEpisode(NamedTuple):
    """A named episode whose last part has not come yet."""

    parts: list[Tape]  # All parts if the rule needs whole episodes, and otherwise just the last row.
    total_reward: float  # NaN if the episode has been cut before, as its return would be partial.
    length: int
    heard: float  # When its latest part came, by the monotonic clock.


class Assembled(NamedTuple):
    """The tapes that are ready to learn from, and the returns and lengths of the episodes that ended."""

    tapes: list[Tape]
    returns: Array
    lengths: Array


class Assembler:
    """Follows named episodes from part to part. With `whole_episodes`, parts wait for their ending.

    When there is no more room, the episode that has been silent longest is cut, and bootstraps. If it
    comes back it carries on, but its return is not reported.
    """

    def __init__(self, whole_episodes: bool, max_bytes: int) -> None:
        self._whole_episodes = whole_episodes
        self._max_bytes = max_bytes
        self.open: dict[str, PartialEpisode] = {}  # The one that has been silent longest comes first.
        # For each episode that was cut, the checksum of its last observation, by which it is recognised.
        self._cut: LRUCache[str, int] = LRUCache(MAX_CUT)
        self.waiting = 0  # Transitions that are held back until their episodes end.
        self.nbytes = 0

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
        unnamed = np.array([not name for name in upload.episodes] or [True] * len(ends))
        returns = np.add.reduceat(tape.rewards[:, 0], ends - sizes + 1, dtype=float)[unnamed].tolist()
        lengths = (sizes[unnamed] - 1).tolist()
        tapes = [tape]
        if self._whole_episodes and not unnamed.all():
            tapes = [tape.rows(np.repeat(unnamed, sizes))] if unnamed.any() else []

        for name, part in _named_parts(upload):
            before = self._remove(name) if name in self.open else self._begin(name, part)
            episode = self._extended(before, part)
            if part.lacking() & Lacks.ENDING:
                self._put(name, episode)
                continue
            if not math.isnan(episode.total_reward):
                returns.append(episode.total_reward)
                lengths.append(episode.length)
            tapes += self._held_back(episode)
        while self.nbytes > self._max_bytes or len(self.open) > MAX_OPEN:
            tapes += self.cut(next(iter(self.open)))
        return Assembled(tapes, np.array(returns), np.array(lengths))

    def silent(self, seconds: float) -> list[str]:
        """Returns the open episodes that have had no part for that long, while this server has run."""
        cutoff = time.monotonic() - seconds
        return list(takewhile(lambda name: self.open[name].heard < cutoff, self.open))

    def cut(self, name: str) -> list[Tape]:
        """Frees an open episode's name, and returns the part of it that has yet to be learned from."""
        episode = self._remove(name)
        self._cut[name] = zlib.crc32(episode.parts[-1].observations[-1].tobytes())
        return self._held_back(episode)

    def save(self) -> Contents:
        """Returns the open episodes: their rows as the columns of one tape, and a list that divides it."""
        tapes = [_joined(episode.parts) for episode in self.open.values()]
        episodes = [
            {"name": name, "total_reward": episode.total_reward, "length": episode.length}
            for name, episode in self.open.items()
        ]
        return Contents(dict(join(tapes).columns) if tapes else {}, {"open_episodes": episodes})

    def restore(self, saved: Contents) -> None:
        start = 0
        for episode in saved.metadata["open_episodes"]:
            stop = start + self._rows_held(episode["length"])
            parts = [Tape(**saved.tensors).rows(np.arange(start, stop))]
            restored = PartialEpisode(parts, episode["total_reward"], episode["length"], time.monotonic())
            self._put(episode["name"], restored)
            start = stop

    def _begin(self, name: str, part: Tape) -> PartialEpisode:
        came_back = self._cut.pop(name, None) == zlib.crc32(part.observations[0].tobytes())
        return PartialEpisode([], math.nan if came_back else 0.0, 0, time.monotonic())

    def _extended(self, episode: PartialEpisode, part: Tape) -> PartialEpisode:
        # The rows are copied, as a view would keep the whole message in memory.
        if self._whole_episodes:
            parts = [*episode.parts, part.rows(np.arange(len(part.roles)))]
        else:
            parts = [part.rows(np.array([-1]))]
        return PartialEpisode(
            parts,
            total_reward=episode.total_reward + float(part.rewards[:, 0].sum(dtype=float)),
            length=episode.length + part.transitions,
            heard=time.monotonic(),
        )

    def _put(self, name: str, episode: PartialEpisode) -> None:
        self.open[name] = episode
        self._count(episode, +1)

    def _remove(self, name: str) -> PartialEpisode:
        self._count(self.open[name], -1)
        return self.open.pop(name)

    def _count(self, episode: PartialEpisode, sign: int) -> None:
        rows = self._rows_held(episode.length)
        row_bytes = episode.parts[0].nbytes // len(episode.parts[0].roles)
        self.waiting += sign * (rows - 1)
        self.nbytes += sign * rows * row_bytes

    def _rows_held(self, length: int) -> int:
        return length + 1 if self._whole_episodes else 1

    def _held_back(self, episode: PartialEpisode) -> list[Tape]:
        """Returns the steps of an episode that were waiting for its ending, as one whole sequence."""
        if not self._whole_episodes:
            return []
        tape = _joined(episode.parts)
        return [tape.with_columns(lacks=tape.lacks & ~np.uint8(Lacks.ENDING))]


def _joined(parts: list[Tape]) -> Tape:
    """Joins an episode's parts, each of which begins with the last row of the one before."""
    return join([*(part.rows(slice(-1)) for part in parts[:-1]), parts[-1]])


def _named_parts(upload: Upload) -> list[tuple[str, Tape]]:
    if not upload.episodes:
        return []
    ends = (np.flatnonzero(upload.tape.roles != STEP) + 1).tolist()
    spans = zip(upload.episodes, [0, *ends], ends, strict=False)
    return [(name, upload.tape.rows(slice(start, end))) for name, start, end in spans if name]
