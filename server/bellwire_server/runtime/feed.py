"""The home's end of the link to a run's replicas: versions go out, and steps come in."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from bellwire.errors import unavailable
from bellwire.tensors import Array
from bellwire_server.experience.tape import Tape
from bellwire_server.runtime.run import Run
from bellwire_storage.records import Checkpoint, Identity, Tensors

# A replica reports this often at least, and loses its seat if it keeps the others waiting for this long.
REPORT_SECONDS, PATIENCE = 1.0, 5.0


class News(NamedTuple):
    revision: int
    identity: Identity
    checkpoints: list[Checkpoint]
    version: int
    weights: Array | None  # Unless the replica has them.
    wants_steps: bool


class Welcome(NamedTuple):
    seat: str
    actor: tuple[Tensors, dict[str, Any]]
    news: News


class Report(NamedTuple):
    """Its counts are totals, as two reports may pass each other."""

    seat: str
    steps: int
    dropped: int
    training: tuple[Array, Array]  # The returns and the lengths of the episodes since the last report.
    evaluation: tuple[Array, Array]
    evaluated: int  # The version at which its latest evaluation began.
    bandit: Array | None


@dataclass
class Seat:
    """What is known of a replica."""

    revision: int
    heard: float
    steps: int = 0
    dropped: int = 0
    delivered: int = 0

    @property
    def held(self) -> int:
        return self.steps - self.dropped - self.delivered


class Feed:
    """A revision is a state of the run that replicas must follow. Each asks for the one after its own."""

    def __init__(self, run: Run) -> None:
        self.run, self._seats = run, dict[str, Seat]()
        self._revision, self._state, self._steps_wanted_at = 0, self._current(), 0
        self._stirred = asyncio.Event()
        run.on_progress = self._look
        run.elsewhere = lambda: sum(seat.held for seat in self._seats.values())

    async def join(self) -> Welcome:
        self._look()
        seat = uuid.uuid4().hex
        self._seats[seat] = Seat(self._revision, time.monotonic())
        return Welcome(seat, self.run.actor.branch(), self._news(self._revision, version=-1))

    async def watch(self, report: Report, revision: int, version: int) -> News:
        """Asking also says that the replica has done all that its `revision` called for."""
        self._count(report).revision = revision
        self._look()
        self._stir()
        await self._until(lambda: self._revision > revision, REPORT_SECONDS)
        self.run.check_open()
        self._expel(lambda seat: time.monotonic() - seat.heard > REPORT_SECONDS + 2 * PATIENCE)
        return self._news(revision, version)

    async def deliver(self, report: Report, tape: Tape, may_learn: bool) -> int:
        """Returns the version that has learned from the tape."""
        self._count(report).delivered += tape.transitions
        await self.run.take_in(tape, may_learn)
        return self.run.actor.queries.version

    async def leave(self, report: Report) -> None:
        gone = self._count(report)
        self._expel(lambda seat: seat is gone)

    async def weights(self, version: int) -> Tensors:
        queries = await self.run.shelf.get(str(version))
        return queries.model.named(queries.weights())

    async def gather(self, steps: bool) -> None:
        """Returns once every replica has reported its counts afresh and, if asked, handed in its `steps`."""
        self._revision += 1
        if steps:
            self._steps_wanted_at = self._revision
        self._stir()
        await self.settle()

    async def settle(self) -> None:
        """Returns once every replica has the run as it is now."""
        self._look()
        wanted = self._revision
        await self._until(lambda: all(seat.revision >= wanted for seat in self._seats.values()), PATIENCE)
        self._expel(lambda seat: seat.revision < wanted)

    def _current(self) -> object:
        return self.run.actor.queries.version, self.run.identity, self.run.shelf.checkpoints, self.run.closed

    def _look(self) -> None:
        if (state := self._current()) != self._state:
            self._state, self._revision = state, self._revision + 1
            self._stir()

    def _news(self, revision: int, version: int) -> News:
        run, queries = self.run, self.run.actor.queries
        weights = queries.weights() if queries.version != version else None
        wanted = self._steps_wanted_at > revision
        return News(self._revision, run.identity, run.shelf.checkpoints, queries.version, weights, wanted)

    def _count(self, report: Report) -> Seat:
        run = self.run
        run.check_open()
        if (seat := self._seats.get(report.seat)) is None:
            raise unavailable("this front end lost touch with the run's learner")
        steps, dropped = max(report.steps - seat.steps, 0), max(report.dropped - seat.dropped, 0)
        seat.steps, seat.dropped, seat.heard = seat.steps + steps, seat.dropped + dropped, time.monotonic()
        run.history.count(steps, *report.training)
        run.history.evaluation.begin(report.evaluated)
        run.history.evaluation.add(*report.evaluation, run.history.steps)
        run.drop(dropped)
        if run.actor.minds and report.bandit is not None:
            run.actor.minds.bandit.window = report.bandit.copy()
        return seat

    def _expel(self, condition: Callable[[Seat], bool]) -> None:
        for name in [name for name, seat in self._seats.items() if condition(seat)]:
            self.run.drop(self._seats.pop(name).held)
            self._stir()

    def _stir(self) -> None:
        self._stirred.set()
        self._stirred.clear()

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (condition() or self.run.closed):
                    await self._stirred.wait()
