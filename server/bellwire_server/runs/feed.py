"""The home's end of the link to a run's replicas: versions go out, and steps come in."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bellwire.errors import unavailable
from bellwire.tensors import Array
from bellwire_server.experience.tape import Tape
from bellwire_server.runs.run import Run
from bellwire_storage.records import PEAK, Checkpoint, Identity, Tensors

# A replica reports this often at least. A call waits so long for it, and so long a silence costs its seat.
REPORT_SECONDS, PATIENCE, LEASE = 1.0, 5.0, 60.0


class News(NamedTuple):
    revision: int
    identity: Identity
    checkpoints: list[Checkpoint]
    version: int
    weights: Array | None  # Unless the replica has them.
    wants_steps: bool
    seats: int


class Welcome(NamedTuple):
    seat: str
    actor: tuple[Tensors, dict[str, Any]]
    news: News


class Report(NamedTuple):
    """Its counts are totals, as two reports may pass each other."""

    seat: str
    steps: int
    dropped: int
    shipped: int  # Transitions that it has sent, whether or not they have arrived.
    training: tuple[Array, Array]  # The returns and the lengths of the episodes since the last report.
    evaluation: tuple[Array, Array]
    evaluated: int  # The version at which its latest evaluation began.
    bandit: Array | None
    assisted: bool  # Whether one of those episodes of training had an overridden action.
    agents: int  # Its open episodes of training.


@dataclass
class Seat:
    """What is known of a replica."""

    revision: int
    heard: float
    steps: int = 0
    dropped: int = 0
    shipped: int = 0
    delivered: int = 0
    agents: int = 0
    late: bool = False  # Then no call waits for it, until it is heard again.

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
        run.agents_elsewhere = lambda: sum(seat.agents for seat in self._seats.values())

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
        self._expel_silent()
        return self._news(revision, version)

    async def deliver(self, report: Report, tape: Tape, may_learn: bool) -> int:
        """Returns the version that has learned from the tape."""
        self._count(report).delivered += tape.transitions
        self._stir()
        # It came as views of a store that all runs share, which a tape that waits would fill.
        await self.run.take_in(
            Tape(**{name: np.array(column) for name, column in tape.columns.items()}), may_learn
        )
        return self.run.actor.queries.version

    async def leave(self, report: Report) -> None:
        gone = self._count(report)
        await self._until(lambda: gone.delivered >= gone.shipped, PATIENCE)
        self._expel(lambda seat: seat is gone)

    async def weights(self, version: int) -> Tensors:
        queries = await self.run.shelf.get(str(version))
        return queries.model.named(queries.weights())

    async def refresh_peak(self) -> None:
        """Returns once every replica has the peak as it is now."""
        await self.gather(steps=False)
        await self.run.shelf.look_up(PEAK)
        await self.settle()

    async def gather(self, steps: bool) -> None:
        """Returns once every replica has reported its counts afresh and, if asked, handed in its `steps`."""
        self._revision += 1
        if steps:
            self._steps_wanted_at = self._revision
        self._stir()
        await self.settle()
        if steps:
            shipped = {name: seat.shipped for name, seat in self._seats.items()}
            await self._await_seats(lambda name, seat: seat.delivered >= shipped.get(name, 0))

    async def settle(self) -> None:
        """Returns once every replica has the run as it is now."""
        self._look()
        wanted = self._revision
        await self._await_seats(lambda _, seat: seat.revision >= wanted)

    async def _await_seats(self, done: Callable[[str, Seat], bool]) -> None:
        def awaited() -> list[Seat]:
            return [seat for name, seat in self._seats.items() if not (seat.late or done(name, seat))]

        await self._until(lambda: not awaited(), PATIENCE)
        for seat in awaited():
            seat.late = True
        self._expel_silent()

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
        state = run.identity, run.shelf.checkpoints, queries.version
        return News(self._revision, *state, weights, wanted, len(self._seats))

    def _count(self, report: Report) -> Seat:
        run = self.run
        run.check_open()
        if (seat := self._seats.get(report.seat)) is None:
            raise unavailable("this front end lost touch with the run's learner")
        steps, dropped = max(report.steps - seat.steps, 0), max(report.dropped - seat.dropped, 0)
        seat.steps, seat.dropped = seat.steps + steps, seat.dropped + dropped
        seat.shipped, seat.heard, seat.late = max(seat.shipped, report.shipped), time.monotonic(), False
        seat.agents = report.agents
        run.history.count(steps, *report.training, report.assisted)
        run.history.evaluation.begin(report.evaluated)
        run.history.evaluation.add(*report.evaluation, run.history.steps)
        run.drop(dropped)
        if run.actor.minds and report.bandit is not None:
            run.actor.minds.bandit.window = report.bandit.copy()
        return seat

    def _expel_silent(self) -> None:
        self._expel(lambda seat: time.monotonic() - seat.heard > LEASE)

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
