"""A run whose learner is in this server: its uploads, its updates and its state as a whole."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import safetensors.numpy
import torch

from bellwire.errors import Error, invalid, not_now, too_much
from bellwire.tensors import Array
from bellwire_server.acting.checkpoint_cache import Fetch
from bellwire_server.experience.tape import Lacks, Tape, objection
from bellwire_server.experience.uploads import Assembler, Upload
from bellwire_server.learning.progress import Progress
from bellwire_server.learning.workers import Host
from bellwire_server.recent import Recent
from bellwire_server.runs import health
from bellwire_server.runs.front import Front
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Given
from bellwire_storage.records import Counts, Identity, Saved, Tensors

MAX_UPDATE_STEPS = 100_000


class Run(Front):
    def __init__(
        self, identity: Identity, spec: RunSpec, device: torch.device, fetch: Fetch, host: Host
    ) -> None:
        super().__init__(identity, spec, device, fetch)
        self.uploads = 0
        self.upload_ids = Recent()
        # Rises with each change to its experience that its counts do not show.
        self.edits = 0
        self.notice = ""  # What was wrong with its storage when it was resumed.
        self.failures: dict[str, str] = {}  # Of the jobs of housekeeping that are failing now.
        # Transitions that replicas have counted, and have yet to hand in.
        self.elsewhere: Callable[[], int] = lambda: 0
        self.agents_elsewhere: Callable[[], int] = lambda: 0
        self.on_progress: Callable[[], None] = lambda: None
        self._assembler = Assembler(spec.whole_episodes, spec.settings.experience_bytes // 2)
        self._host = host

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
        return on_the_way + self.elsewhere() + self.progress.waiting

    @property
    def busy(self) -> bool:
        """The learner has work under way that may change the run."""
        return self._host.has_orders(self.identity.id)

    @property
    def dropped(self) -> int:
        return self.actor.dropped + self.progress.dropped

    @property
    def problem(self) -> str:
        failures = filter(None, (self.progress.problem, self.notice, *self.failures.values()))
        return "\n".join([*failures, *health.faults(self.spec, self.progress, self.history)])

    def count_agents(self) -> int:
        return super().count_agents() + self.agents_elsewhere()

    def update_peak(self) -> None:
        self.history.peak.update(self.history.steps, self.count_agents())

    async def start(self, saved: Saved | None, version: int) -> None:
        if saved:
            tensors, facts = saved.checkpoint
            self.history.restore(facts["history"])
            # Only a clean stop leaves the version as it was saved.
            self.actor.restore(tensors, facts["actor"], clean=version == facts["progress"]["version"])
            self._assembler.restore(tensors, facts["open_uploads"])
            self.actor.dropped, self.uploads = facts["dropped"], facts["uploads"]
            self.upload_ids = Recent(dict.fromkeys(facts["upload_ids"]))
        await self._order("open", self.spec, saved, version)
        if saved and saved.gaps:
            # A queue in a file of format 1 does not say how many transitions it had.
            self.drop(self.history.steps - self.progress.learned - self.waiting - self.dropped)

    async def start_from_weights(self, tensors: Tensors, counts: Counts) -> None:
        """For a run of which only weights are left. Its steps so far count as dropped."""
        history = self.history
        history.steps = self.actor.dropped = counts.steps
        history.training.count = counts.episodes
        history.evaluation.count = counts.evaluations
        await self.start(None, counts.version)
        await self.load(tensors)

    def save(self, rows_saved: int) -> Awaitable[Saved]:
        """The run as it is now, and as its learner will be once it has done what it has been sent."""
        (tensors, open_uploads), (acting, actor) = self._assembler.save(), self.actor.save()
        facts = {
            "history": self.history.save(),
            "actor": actor,
            "open_uploads": open_uploads,
            "dropped": self.actor.dropped + self.actor.collector.transitions + self.elsewhere(),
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
        self.history.peak.conclude(self.history.steps, self.count_agents())
        parked = bool(self.actor.minds or self.spec.settings.episodic) and self.actor.park()
        if self.spec.whole_episodes or not parked:
            self.actor.expire(idle_seconds=-1)
        self.hand_in()
        return parked

    def close(self, error: Error) -> None:
        super().close(error)
        self._host.dismiss(self.identity.id, error)

    def go_on(self) -> None:
        super().go_on()
        self.on_progress()

    async def change(self, identity: Identity, spec: RunSpec) -> None:
        """Takes on other live settings, or a pause or its end."""
        # The learner hears of it before it is sent any backlog.
        heard = self._call("change", spec)
        self._adopt(identity, spec)
        self.go_on()
        await heard

    async def load(self, tensors: Tensors) -> int:
        """Takes on a checkpoint's weights and optimiser, and returns the version that they become."""
        return await self._replace_weights("load", tensors)

    def drop(self, transitions: int) -> None:
        self.actor.dropped += transitions

    async def take_in(self, tape: Tape, may_learn: bool) -> None:
        """Takes a replica's steps, and if it `may_learn`, returns once all that is due has been learned."""
        if self._full(tape):
            self.drop(tape.transitions)
            return
        sent = self._send(tape, stepped=True, may_learn=may_learn)
        self._replicas_tapes += 1
        try:
            while may_learn and self._lag is not None and (self.progress.due or not sent.done()):
                await self._news()
        finally:
            self._replicas_tapes -= 1

    async def make_room(self, upload: Upload) -> None:
        """Returns when the upload can be accepted, or refuses it."""
        spec, tape = self.spec, upload.tape
        self._check_usable(spec, tape, linked=bool(upload.episodes))
        self._assembler.check(upload)
        await self._catch_up()
        if spec.settings.replay and len(tape.roles) > spec.replay_rows:
            raise too_much(
                f"the upload has {len(tape.roles):,} observations, and the replay holds "
                f"{spec.replay_rows:,}; send less at a time, or raise replay_size and experience_bytes"
            )
        if tape.nbytes > spec.settings.experience_bytes or self._full(tape):
            raise too_much(
                f"there is no room for {tape.nbytes:,} more bytes within the run's experience_bytes, "
                f"{spec.settings.experience_bytes:,}; update the run first, or send less at a time"
            )

    def episodes_begun_by(self, upload: Upload) -> list[str]:
        return [name for name in upload.episodes if name and name not in self._assembler.open]

    def accept(self, number: int, request_id: str, upload: Upload, version: int | None = None) -> None:
        """`version` chose the upload's actions, if one of the run's did."""
        self.uploads = number
        self.upload_ids.add(request_id, None)
        tapes, returns, lengths = self._assembler.add(upload)
        self.history.count_upload(upload.tape.transitions, returns, lengths, version)
        for tape in tapes:
            self._send(tape, stepped=False)

    def expire(self, idle_seconds: float) -> None:
        """Cuts the episodes, stepped or uploaded, that have been silent for that long."""
        self.actor.expire(idle_seconds)
        self.cut_uploads(self._assembler.silent(idle_seconds))

    def cut_uploads(self, episodes: Iterable[str] | None = None) -> None:
        """Cuts those of the uploaded episodes that are open, or else all of them."""
        for name in list(self._assembler.open if episodes is None else episodes):
            if name in self._assembler.open:
                self.edits += 1
                for tape in self._assembler.cut(name):
                    self._send(tape, stepped=False)

    async def settle(self) -> None:
        """In lockstep, returns when all that is due has been learned."""
        if self._lag == 0:
            await self._catch_up()

    async def update(self, request_id: str, settings: Given, tape: Tape | None, steps: int) -> Any:
        """Returns the version made, the metrics and the TD errors."""
        if steps > MAX_UPDATE_STEPS:
            raise too_much(f"the update has {steps:,} steps, and the limit is {MAX_UPDATE_STEPS:,}")
        spec = self.spec.for_update(settings)
        if tape is not None:
            self._check_usable(spec, tape)
        else:
            self.hand_in()
        updated: Any = await self._order("update", request_id, spec, tape, steps)
        if updated.result is None:
            raise not_now(updated.progress.problem)
        return updated.result

    async def targets(self, settings: Given, tape: Tape, arm: int) -> Any:
        spec = self.spec.for_update(settings)
        self._check_usable(spec, tape)
        return await self._call("targets", spec, tape, arm)

    async def set_weights(self, content: bytes) -> int:
        try:
            named = {name: array.astype("float32") for name, array in safetensors.numpy.load(content).items()}
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise invalid(
                f"the weights are not a safetensors file of a dtype that NumPy has: {error}"
            ) from None
        return await self._replace_weights("set_weights", named)

    async def _replace_weights(self, method: str, tensors: Tensors) -> int:
        """The episodes that follow say nothing of the versions before, nor those before of these weights."""
        version = (await self._order(method, tensors)).version
        self.history.peak.conclude(self.history.steps, self.count_agents())
        self.history.peak.forget_recent()
        return version

    def _act_by(self, weights: Array, version: int) -> None:
        super()._act_by(weights, version)
        self.history.peak.publish(version, weights, self.history.steps, self.count_agents())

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

    def _receive(self, tape: Tape | None, stepped: bool, may_learn: bool) -> "asyncio.Future[Progress]":
        self.edits += tape is not None
        return self._call("receive", tape, stepped, may_learn)

    def _call(self, method: str, *arguments: Any) -> "asyncio.Future[Any]":
        self.check_open()
        return self._host.call(self.identity.id, method, *arguments)

    def _check_usable(self, spec: RunSpec, tape: Tape, linked: bool = False) -> None:
        """Parts of episodes that are `linked` by their names will be put together."""
        lacks = tape.lacking()
        if reason := objection(spec.needs, lacks & ~Lacks.ENDING if linked else lacks):
            raise invalid(f"this rule cannot learn from {reason}")
        if Lacks.ORDER in lacks and self.spec.needs_order:
            raise invalid("memory and episodic novelty cannot do with loose transitions; send trajectories")
