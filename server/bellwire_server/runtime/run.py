"""One run on the event loop: its Actor, the link to its Learner, and the pace between them."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import safetensors.numpy
import torch

from bellwire.errors import Error, invalid, not_now, too_much
from bellwire.tensors import Array
from bellwire_server.experience.tape import Lacks, Tape
from bellwire_server.experience.uploads import Assembler, Upload
from bellwire_server.rules.rule import Given, Rule
from bellwire_server.runtime.actor import Actions, Actor, Step
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.history import History
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.learner import Progress
from bellwire_server.runtime.recent import Recent
from bellwire_storage.records import Counts, Identity, Saved

# How many tapes the learner may have yet to finish while simulators go on.
ALLOWED_LAG = {"auto": 1, "lockstep": 0}
MAX_UPDATE_STEPS = 100_000


class Run:
    def __init__(self, identity: Identity, blueprint: Blueprint, device: torch.device, host: Host) -> None:
        self.identity, self.blueprint, self.device = identity, blueprint, blueprint.device(device)
        self.history = History()
        self.actor = Actor(blueprint, self.device, self.history)
        self.progress = Progress()
        self.uploads = 0
        self.upload_ids = Recent()
        self.notice = ""
        self._assembler = Assembler(blueprint.whole_episodes, blueprint.run.experience_bytes // 2)
        self._host = host
        self._lag = ALLOWED_LAG.get(blueprint.run.learning)
        self._sent_tapes = self._sent_transitions = self._sent_bytes = self._dropped = 0
        self._caught_up = asyncio.Event()
        self._all_realtime = True
        self.closed: Error | None = None

    @property
    def counts(self) -> Counts:
        history, progress = self.history, self.progress
        return Counts(
            history.steps,
            history.training.count,
            progress.updates,
            progress.version,
            history.evaluation.count,
        )

    @property
    def waiting(self) -> int:
        on_the_way = self.actor.collector.transitions + self._assembler.waiting + self._sent_transitions
        return on_the_way + self.progress.waiting

    @property
    def busy(self) -> bool:
        """The learner has work under way that may change the run."""
        return self._host.has_orders(self.identity.id)

    @property
    def dropped(self) -> int:
        return self._dropped + self.progress.dropped

    @property
    def problem(self) -> str:
        return self.progress.problem or self.notice

    async def start(self, saved: Saved | None, version: int) -> None:
        if saved:
            tensors, facts = saved.checkpoint
            self.history.restore(facts["history"])
            # Only a clean stop leaves the version as it was saved.
            self.actor.restore(tensors, facts["actor"], clean=version == facts["progress"]["version"])
            self._assembler.restore(tensors, facts["open_uploads"])
            self._dropped, self.uploads = facts["dropped"], facts["uploads"]
            self.upload_ids = Recent(dict.fromkeys(facts["upload_ids"]))
        await self._order("open", self.blueprint, saved, version)

    def save(self, rows_saved: int) -> Awaitable[Saved]:
        """The run as it is now, and as its learner will be once it has done what it has been sent."""
        (tensors, open_uploads), (acting, actor) = self._assembler.save(), self.actor.save()
        facts = {
            "history": self.history.save(),
            "actor": actor,
            "open_uploads": open_uploads,
            "dropped": self._dropped + self.actor.collector.transitions,
            "uploads": self.uploads,
            "upload_ids": list(self.upload_ids),
        }
        learner = self._call("save", rows_saved)

        async def whole() -> Saved:
            saved: Saved = await learner
            saved.checkpoint.tensors.update(tensors | acting)
            saved.checkpoint.facts.update(facts)
            return saved

        return whole()

    def wind_down(self) -> bool:
        """Hands the learner all steps so far, and starts no more learning. True if episodes are parked."""
        self._lag = None
        self._caught_up.set()
        parked = bool(self.actor.minds or self.blueprint.exploration.episodic) and self.actor.park()
        if self.blueprint.whole_episodes or not parked:
            self.actor.expire(idle_seconds=-1)
        if tape := self.actor.take():
            self._send(tape, stepped=True, may_learn=False)
        return parked

    def close(self, error: Error) -> None:
        """What is under way, and what is asked later, fails with `error`."""
        self.closed = error
        self._host.dismiss(self.identity.id, error)
        self._caught_up.set()

    def check_open(self) -> None:
        if self.closed:
            raise Error(self.closed.code, self.closed.message)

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
        assert ticket.reply is not None
        return ticket.reply

    async def make_room(self, upload: Upload) -> None:
        """Returns when the upload can be accepted, or refuses it."""
        blueprint, tape = self.blueprint, upload.tape
        self._check_usable(blueprint.rule, tape, linked=bool(upload.episodes))
        self._assembler.check(upload)
        await self._catch_up()
        if blueprint.run.replay and len(tape.roles) > blueprint.replay_rows:
            raise too_much(
                f"the upload has {len(tape.roles):,} observations, and the replay holds "
                f"{blueprint.replay_rows:,}; send less at a time, or raise replay_size and experience_bytes"
            )
        if tape.nbytes > blueprint.run.experience_bytes or self._full(tape):
            raise too_much(
                f"there is no room for {tape.nbytes:,} more bytes within the run's experience_bytes, "
                f"{blueprint.run.experience_bytes:,}; update the run first, or send less at a time"
            )

    def accept(self, number: int, request_id: str, upload: Upload) -> None:
        self.uploads = number
        self.upload_ids.add(request_id, None)
        tapes, returns, lengths = self._assembler.add(upload)
        self.history.count(upload.tape.transitions, returns, lengths)
        for tape in tapes:
            self._send(tape, stepped=False)

    async def settle(self) -> None:
        """In lockstep, returns when all that is due has been learned."""
        if self._lag == 0:
            await self._catch_up()

    async def update(self, request_id: str, settings: Given, tape: Tape | None, steps: int) -> Any:
        """Returns the version made, the metrics and the TD errors."""
        if steps > MAX_UPDATE_STEPS:
            raise too_much(f"the update has {steps:,} steps, and the limit is {MAX_UPDATE_STEPS:,}")
        rule = self.blueprint.vary(settings)
        if tape is not None:
            self._check_usable(rule, tape)
        elif collected := self.actor.take():
            self._send(collected, stepped=True, may_learn=False)
        progress = await self._order("update", request_id, rule, tape, steps)
        if progress.answer is None:
            raise not_now(progress.problem)
        return progress.answer

    async def targets(self, settings: Given, tape: Tape, arm: int) -> tuple[int, dict[str, Array]]:
        rule = self.blueprint.vary(settings)
        self._check_usable(rule, tape)
        progress = await self._order("targets", rule, tape, arm)
        return progress.version, progress.answer

    def weights(self) -> bytes:
        model = self.actor.model
        return safetensors.numpy.save(model.named(model.flat.cpu().numpy()))

    async def set_weights(self, content: bytes) -> int:
        try:
            named = {name: array.astype("float32") for name, array in safetensors.numpy.load(content).items()}
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise invalid(
                f"the weights are not a safetensors file of a dtype that NumPy has: {error}"
            ) from None
        return (await self._order("set_weights", named)).version

    @property
    def _behind(self) -> bool:
        return self._lag is not None and (self._sent_tapes > self._lag or self.progress.due)

    def _full(self, tape: Tape) -> bool:
        """Only a manual run fills up. The others make their senders wait."""
        held = self.progress.held_bytes + self._sent_bytes
        return self._lag is None and held > 0 and held + tape.nbytes > self.blueprint.run.experience_bytes

    async def _catch_up(self) -> None:
        self.check_open()
        while self._behind:
            self._caught_up.clear()
            await self._caught_up.wait()
            self.check_open()

    def _ship(self) -> None:
        """Sends what has been collected to the learner, or drops it if no one may be made to wait."""
        tape, all_realtime, self._all_realtime = self.actor.take(), self._all_realtime, True
        if tape is None:
            return
        if self._full(tape) or (self._behind and all_realtime):
            self._dropped += tape.transitions
        else:
            self._send(tape, stepped=True)

    def _send(self, tape: Tape | None, stepped: bool, may_learn: bool = True) -> None:
        transitions, size = (tape.transitions, tape.nbytes) if tape else (0, 0)

        def account(sign: int) -> None:
            self._sent_tapes += sign
            self._sent_transitions += sign * transitions
            self._sent_bytes += sign * size

        def done(future: "asyncio.Future[Progress]") -> None:
            account(-1)
            self._publish(future)

        self._call("receive", tape, stepped, may_learn and self._lag is not None).add_done_callback(done)
        account(+1)

    async def _order(self, method: str, *arguments: Any) -> Progress:
        """If the caller stops waiting, the work is undone, or else has been finished and is published."""
        future = self._call(method, *arguments)
        future.add_done_callback(self._publish)
        try:
            progress: Progress = await asyncio.shield(future)
        except asyncio.CancelledError:
            self._host.cancel(future)
            raise
        return progress

    def _call(self, method: str, *arguments: Any) -> "asyncio.Future[Any]":
        self.check_open()
        return self._host.call(self.identity.id, method, *arguments)

    def _publish(self, future: "asyncio.Future[Progress]") -> None:
        if not future.exception():
            self.progress = progress = future.result()
            if progress.weights is not None:
                self.actor.publish(progress.weights, progress.version)
                progress.weights = None
        self.go_on()

    def go_on(self) -> None:
        """Has the learner start on what is due, if it is idle, and lets those who wait for it look again."""
        if self._lag is not None and self.progress.due and not (self._sent_tapes or self.closed):
            self._send(None, stepped=False)
        self._caught_up.set()

    def _check_usable(self, rule: Rule, tape: Tape, linked: bool = False) -> None:
        """Parts of episodes that are `linked` by their names will be put together."""
        lacks = tape.lacking()
        if objection := rule.objection(lacks & ~Lacks.ENDING if linked else lacks):
            raise invalid(f"this rule cannot learn from {objection}")
        if Lacks.ORDER in lacks and self.blueprint.needs_order:
            raise invalid("memory and episodic novelty cannot do with loose transitions; send trajectories")
