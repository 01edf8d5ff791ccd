"""Answers a step, and passes each batch of steps on to the learner, with back-pressure."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from bellwire_server.acting.actor import Actor
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Actions, Step
from bellwire_server.experience.tape import Tape
from bellwire_server.runs.pacing import Mode, Pacing
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Identity


class ServedRun(Protocol):
    """What steps and queries need of a run. It is a `Run`, or at a cluster's front end a `Replica`."""

    identity: Identity
    spec: RunSpec
    actor: Actor
    pacing: Pacing
    statistics: Statistics

    async def step(self, step: Step) -> Actions:
        """Returns the actions for a simulator's message."""

    async def snapshot(self, checkpoint: str) -> Snapshot:
        """Returns the snapshot of a checkpoint, or of the live version if `checkpoint` is empty."""

    def send_steps(self, tape: Tape, may_learn: bool) -> None:
        """Sends stepped experience to the learner, without waiting."""


# Finds a run by its name.
type FindRun = Callable[[str], Awaitable[ServedRun]]


async def answer(run: ServedRun, step: Step) -> Actions:
    actor = run.actor
    pacing = run.pacing
    may_wait = step.record and not step.realtime
    if may_wait and pacing.behind:
        await pacing.catch_up()
    ticket = actor.admit(step)
    if ticket.reply is None:
        if len(actor.sessions) > 1:
            # Yielding lets the messages that have already arrived be admitted, and share the forward pass.
            await asyncio.sleep(0)
            pacing.check_open()
        actor.act()
        if step.record:
            send_if_due(run)
    if may_wait and pacing.mode is Mode.LOCKSTEP:
        await pacing.catch_up()
    return ticket.answer()


def send_if_due(run: ServedRun) -> None:
    collector = run.actor.collector
    if collector.due and not run.pacing.can_collect_more(collector.transitions):
        send_batch(run)


def send_batch(run: ServedRun) -> None:
    """Sends the collected steps to be learned from.

    They are dropped if there is no room, or if the learner is behind and all their senders are realtime.
    """
    all_realtime = run.actor.all_realtime
    tape = run.actor.take()
    if tape is None:
        return
    if not run.pacing.has_room(tape) or (all_realtime and run.pacing.behind):
        run.statistics.dropped += tape.transitions
    else:
        run.send_steps(tape, may_learn=True)


def flush(run: ServedRun) -> None:
    """Sends the learner all steps so far, for it to keep without starting an update."""
    tape = run.actor.take()
    if tape:
        run.send_steps(tape, may_learn=False)
