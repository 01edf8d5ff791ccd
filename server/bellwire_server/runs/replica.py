"""A run as a cluster's front end has it: it acts here, and learns at its home."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import torch

from bellwire.errors import Error
from bellwire_server import tasks
from bellwire_server.acting.actor import Actions, Step
from bellwire_server.experience.tape import Tape
from bellwire_server.learning.progress import Progress
from bellwire_server.runs.feed import News, Report, Welcome
from bellwire_server.runs.front import Front
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import PEAK

# Calls the method of that name on the run's Feed.
Link = Callable[..., Awaitable[Any]]


class Replica(Front):
    """It closes when it loses its home. Another then takes its place, as a run does after a crash."""

    def __init__(self, welcome: Welcome, link: Link, device: torch.device, idle_timeout: float) -> None:
        identity = welcome.news.identity
        super().__init__(identity, RunSpec.load(identity), device, lambda version: link("weights", version))
        self._link, self._seat, self._revision = link, welcome.seat, -1
        self._idle_timeout = idle_timeout
        # Transitions sent, and the times that weights have come since it last sent any.
        self._shipped = self._staleness = 0
        self.actor.restore(*welcome.actor, clean=False)
        self._hear(welcome.news)
        self.shelf.refresh_peak = self._ask_for_peak
        self._watching = tasks.start(self._watch())

    async def step(self, step: Step) -> Actions:
        known = self.actor.simulators.get(step.simulator)
        if known and step.sequence > known.latest.step.sequence + 1:
            # A load balancer has had it at another front end since.
            self.actor.forget(step.simulator)
        return await super().step(step)

    async def stop(self) -> None:
        """Hands in all that there is."""
        self.actor.expire(idle_seconds=-1)
        self.hand_in()
        self._watching.cancel()
        await self._link("leave", self._report())

    async def _ask_for_peak(self) -> None:
        """A peak that moves comes with the news within a second or so. Only the first is worth a call."""
        if not any(PEAK in each.names for each in self.shelf.checkpoints):
            await self._link("refresh_peak")

    def _receive(self, tape: Tape | None, stepped: bool, may_learn: bool) -> "asyncio.Future[Progress]":
        self.check_open()
        self._shipped, self._staleness = self._shipped + (tape.transitions if tape else 0), 0
        return tasks.start(self._deliver(self._report(), tape, may_learn))

    async def _deliver(self, report: Report, tape: Tape | None, may_learn: bool) -> Progress:
        try:
            version = await self._link("deliver", report, tape, may_learn)
        except Error as error:
            self.close(error)
            raise
        while may_learn and self.actor.queries.version < version:
            await self._news()
        return Progress()

    async def _watch(self) -> None:
        expired = time.monotonic()
        try:
            while not self.closed:
                news = await self._link("watch", self._report(), self._revision, self.actor.queries.version)
                await self.shelf.prepare(news.checkpoints)
                self._hear(news)
                if time.monotonic() - expired > 1:
                    expired = time.monotonic()
                    self.actor.expire(self._idle_timeout)
                # Where others step much faster, its own batch would be old by the time that it was full.
                self._staleness += news.weights is not None
                if news.wants_steps or not self.actor.simulators:
                    self.hand_in()
                elif self._staleness > 2 * news.seats:
                    self._staleness = 0
                    self._ship()
        except Error as error:
            self.close(error)

    def _hear(self, news: News) -> None:
        self._revision, self.shelf.checkpoints = news.revision, news.checkpoints
        if news.identity != self.identity:
            self._adopt(news.identity, RunSpec.load(news.identity))
        if news.weights is not None:
            self._act_by(news.weights, news.version)
        self.go_on()

    def _report(self) -> Report:
        history, minds = self.history, self.actor.minds
        episodes = history.training.take(), history.evaluation.take()
        bandit = minds.bandit.window if minds and len(episodes[0][0]) else None
        counts = history.steps, self.actor.dropped, self._shipped
        assisted, history.assisted = history.assisted, False
        return Report(
            self._seat, *counts, *episodes, history.evaluation.version, bandit, assisted, self.count_agents()
        )
