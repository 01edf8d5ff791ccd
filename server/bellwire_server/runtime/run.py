"""One run on the event loop: its Actor, the link to its Learner, and the pace between them."""

import asyncio
import time
from typing import Any

import grpc
import safetensors.numpy
import torch

from bellwire.errors import Error, not_now
from bellwire_server.runtime.actor import Actions, Actor, Step
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.history import History
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.learner import Progress, Saved
from bellwire_storage.records import Identity

# How many tapes the learner may have yet to finish while simulators go on.
ALLOWED_LAG = {"auto": 1, "lockstep": 0}


class Run:
    def __init__(self, identity: Identity, blueprint: Blueprint, device: torch.device, host: Host) -> None:
        self.identity, self.blueprint, self.device = identity, blueprint, device
        self.history = History()
        self.actor = Actor(blueprint, device, self.history)
        self.progress = Progress()
        self._host = host
        self._lag = ALLOWED_LAG.get(blueprint.run.learning)
        self._sent_tapes = self._sent_transitions = self._sent_bytes = self._dropped = 0
        self._caught_up = asyncio.Event()
        self._all_realtime = True
        self._failure = ""

    @property
    def waiting(self) -> int:
        return self.actor.collector.transitions + self._sent_transitions + self.progress.waiting

    @property
    def dropped(self) -> int:
        return self._dropped + self.progress.dropped

    @property
    def problem(self) -> str:
        return self._failure or self.progress.problem

    async def start(self, saved: Saved | None, last_version: int) -> None:
        if saved:
            facts = saved.facts
            self.history.steps, self.history.episodes = facts["steps"], facts["episodes"]
            self.history.recent.extend(facts["recent_returns"])
            self.actor.random.bit_generator.state = facts["actor_random"]
            self._dropped = facts["dropped"]
        await self._order("open", self.blueprint, saved, last_version)

    def save(self) -> "asyncio.Future[Saved]":
        """The run as it will be when the learner has finished the tapes that it has."""
        facts = {
            "steps": self.history.steps,
            "episodes": self.history.episodes,
            "recent_returns": list(self.history.recent),
            "actor_random": self.actor.random.bit_generator.state,
            "dropped": self._dropped + self.actor.collector.transitions,
        }
        learner = self._host.call(self.identity.id, "save")

        async def whole() -> Saved:
            saved: Saved = await learner
            return Saved(saved.tensors, saved.facts | facts)

        return asyncio.ensure_future(whole())

    def close(self) -> None:
        gone = Error(grpc.StatusCode.NOT_FOUND, f'run "{self.identity.name}" has been deleted')
        self._host.dismiss(self.identity.id, gone)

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
            self.actor.act()
            if self.actor.collector.due:
                self._ship()
        if patient and self._lag == 0:
            await self._catch_up()
        assert ticket.reply is not None
        return ticket.reply

    async def update(self) -> Progress:
        self._ship(droppable=False)
        progress = await self._order("update")
        if progress.problem:
            raise not_now(progress.problem)
        return progress

    def weights(self) -> bytes:
        model = self.actor.model
        return safetensors.numpy.save(model.named(model.flat.cpu().numpy()))

    def expire(self, idle_seconds: float) -> None:
        """Forgets the simulators that have been silent for that long."""
        cutoff = time.monotonic() - idle_seconds
        for name in [name for name, simulator in self.actor.simulators.items() if simulator.seen < cutoff]:
            self.actor.forget(name)

    @property
    def _behind(self) -> bool:
        return self._lag is not None and self._sent_tapes > self._lag

    async def _catch_up(self) -> None:
        while self._behind:
            self._caught_up.clear()
            await self._caught_up.wait()

    def _ship(self, droppable: bool = True) -> None:
        """Sends what has been collected to the learner, or drops it if no one may be made to wait."""
        tape, all_realtime, self._all_realtime = self.actor.take(), self._all_realtime, True
        if tape is None:
            return
        transitions, size = tape.transitions, tape.nbytes
        no_room = self._lag is None and self._sent_bytes > self.blueprint.run.experience_bytes
        if droppable and (no_room or (self._behind and all_realtime)):
            self._dropped += transitions
            return

        def account(sign: int) -> None:
            self._sent_tapes += sign
            self._sent_transitions += sign * transitions
            self._sent_bytes += sign * size

        def done(future: "asyncio.Future[Progress]") -> None:
            account(-1)
            if error := future.exception():
                self._dropped += transitions
                self._failure = str(error)
            else:
                self._failure = ""
                self._publish(future.result())
            self._caught_up.set()

        account(+1)
        self._host.call(self.identity.id, "receive", tape).add_done_callback(done)

    async def _order(self, method: str, *arguments: Any) -> Progress:
        """What the learner does is published even if the caller has stopped waiting."""
        future = self._host.call(self.identity.id, method, *arguments)
        future.add_done_callback(lambda done: None if done.exception() else self._publish(done.result()))
        progress: Progress = await asyncio.shield(future)
        return progress

    def _publish(self, progress: Progress) -> None:
        if progress.weights is not None:
            self.actor.publish(progress.weights, progress.version)
            progress.weights = None
        self.progress = progress
