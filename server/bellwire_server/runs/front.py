"""What steps and queries meet of a run: its Actor, and the pace between that and its learner."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import torch

from bellwire.errors import Error
from bellwire.tensors import Array
from bellwire_server.acting.actor import Actions, Actor, Step
from bellwire_server.acting.checkpoint_cache import CheckpointCache, Fetch
from bellwire_server.acting.history import History
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.experience.tape import Tape
from bellwire_server.learning.progress import Progress
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Identity

# Finds a run by its name.
Fronts = Callable[[str], Awaitable["Front"]]

# How many tapes the learner may have yet to finish while simulators go on.
ALLOWED_LAG = {"auto": 1, "lockstep": 0}
# The open episodes of more simulators than this are counted only once a second.
FEW_SIMULATORS = 64


class Front(ABC):
    """A `Run` is one whose learner is in this server, and a `Replica` one whose learner is elsewhere."""

    def __init__(self, identity: Identity, spec: RunSpec, device: torch.device, fetch: Fetch) -> None:
        self.device, self.history = spec.device(device), History()
        self.actor = Actor(spec, self.device, self.history)
        self.shelf = CheckpointCache(spec, self.device, fetch)
        self.progress = Progress()
        self.closed: Error | None = None
        self._sent_tapes = self._sent_transitions = self._sent_bytes = 0
        # Those of the tapes whose senders pace themselves. Counted, they would keep uploads out for good.
        self._replicas_tapes = 0
        self._caught_up = asyncio.Event()
        self._all_realtime = True
        self._agents = 0
        self._agents_counted_at = 0.0
        self._adopt(identity, spec)

    def count_agents(self) -> int:
        """How many episodes of training are open."""
        simulators, now = self.actor.simulators.values(), time.monotonic()
        if len(simulators) <= FEW_SIMULATORS or now - self._agents_counted_at > 1:
            self._agents = sum(len(each.roster.ids) for each in simulators if not each.latest.step.evaluate)
            self._agents_counted_at = now
        return self._agents

    def close(self, error: Error) -> None:
        """What is under way, and what is asked later, fails with `error`."""
        self.closed = error
        self._caught_up.set()

    def check_open(self) -> None:
        if self.closed:
            raise Error(self.closed.code, self.closed.message)

    async def queries(self, checkpoint: str) -> Snapshot:
        """Of that checkpoint, or else of the version that is acting."""
        return await self.shelf.get(checkpoint) if checkpoint else self.actor.queries

    async def step(self, step: Step) -> Actions:
        patient = not (step.realtime or step.evaluate)
        if patient and self._behind:
            await self._catch_up()
        ticket = self.actor.admit(step)
        if ticket.reply is None:
            self._all_realtime &= step.realtime
            if len(self.actor.simulators) > 1:
                # Messages that have already arrived get their turn to be admitted, and share the pass.
                await asyncio.sleep(0)
                self.check_open()
            self.actor.act()
            if self.actor.collector.due:
                self._ship()
        if patient and self._lag == 0:
            await self._catch_up()
        return ticket.answer()

    def hand_in(self) -> None:
        """Sends the learner all steps so far, to keep."""
        if tape := self.actor.take():
            self._send(tape, stepped=True, may_learn=False)

    @abstractmethod
    def _receive(self, tape: Tape | None, stepped: bool, may_learn: bool) -> "asyncio.Future[Progress]":
        """Calls the learner's `receive`."""

    def _adopt(self, identity: Identity, spec: RunSpec) -> None:
        self.identity, self.spec = identity, spec
        self._lag = None if identity.paused else ALLOWED_LAG.get(spec.settings.learning)

    @property
    def _behind(self) -> bool:
        own = self._sent_tapes - self._replicas_tapes
        return self._lag is not None and (own > self._lag or self.progress.due)

    def _full(self, tape: Tape) -> bool:
        """Only a manual or a paused run fills up. The others make their senders wait."""
        held = self.progress.held_bytes + self._sent_bytes
        return self._lag is None and held > 0 and held + tape.nbytes > self.spec.settings.experience_bytes

    async def _catch_up(self) -> None:
        self.check_open()
        while self._behind:
            await self._news()

    async def _news(self) -> None:
        self._caught_up.clear()
        await self._caught_up.wait()
        self.check_open()

    def _ship(self) -> None:
        """Sends what has been collected to the learner, or drops it if no one may be made to wait."""
        tape, all_realtime, self._all_realtime = self.actor.take(), self._all_realtime, True
        if tape is None:
            return
        if self._full(tape) or (self._behind and all_realtime):
            self.actor.dropped += tape.transitions
        else:
            self._send(tape, stepped=True)

    def _send(self, tape: Tape | None, stepped: bool, may_learn: bool = True) -> "asyncio.Future[Progress]":
        transitions, size = (tape.transitions, tape.nbytes) if tape else (0, 0)

        def account(sign: int) -> None:
            self._sent_tapes += sign
            self._sent_transitions += sign * transitions
            self._sent_bytes += sign * size

        def done(future: "asyncio.Future[Progress]") -> None:
            account(-1)
            self._publish(future)

        future = self._receive(tape, stepped, may_learn and self._lag is not None)
        future.add_done_callback(done)
        account(+1)
        return future

    def _publish(self, future: "asyncio.Future[Progress]") -> None:
        if not future.exception():
            result = future.result()
            self.progress = progress = result.progress if isinstance(result, tuple) else result
            if progress.weights is not None:
                self._act_by(progress.weights, progress.version)
                progress.weights = None
        self.go_on()

    def _act_by(self, weights: Array, version: int) -> None:
        self.actor.publish(weights, version)

    def go_on(self) -> None:
        """Has the learner start on what is due, if it is idle, and lets those who wait for it look again."""
        if self._lag is not None and self.progress.due and not (self._sent_tapes or self.closed):
            self._send(None, stepped=False)
        self._caught_up.set()
