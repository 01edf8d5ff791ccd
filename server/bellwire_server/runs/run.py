"""A run whose learner is in this server: its parts, and the calls to its learner."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate

import torch
from cachetools import LRUCache

from bellwire.errors import Error, invalid, not_now, too_much
from bellwire_server import devices, tasks
from bellwire_server.acting.actor import Actor
from bellwire_server.acting.checkpoint_cache import CheckpointCache
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Actions, Step
from bellwire_server.experience.tape import Lacks, Tape, objection
from bellwire_server.experience.uploads import Assembler
from bellwire_server.learning.learner import Learner
from bellwire_server.learning.progress import Progress, Targets, Updated, UpdateResult
from bellwire_server.learning.workers import Worker
from bellwire_server.runs import health, loading, stepping
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.pacing import Load, Pacing
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Given
from bellwire_storage.records import PEAK, Checkpoint, Counts, Episode, Identity, Saved, Tensors, under
from bellwire_storage.store import Store

log = logging.getLogger(__name__)

MAX_UPDATE_STEPS = 100_000
# How many uploads' request ids are remembered, so that a retry counts once.
MAX_REQUEST_IDS = 10_000


@dataclass
class UploadState:
    """What `uploads.py` keeps for a run."""

    assembler: Assembler
    count: int = 0  # Also the number of the latest upload.
    request_ids: LRUCache[str, None] = field(default_factory=lambda: LRUCache(MAX_REQUEST_IDS))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class StorageState:
    """Tracks how much of a run has been written to storage, and holds the locks that order those writes."""

    # As of the last checkpoint.
    saved_counts: Counts = field(default_factory=Counts)
    saved_edits: int = 0
    saved_rows: int = 0
    saved_at: float = field(default_factory=time.monotonic)
    # As of the last write of episodes and metrics.
    recorded_counts: Counts = field(default_factory=Counts)
    unrecorded_episodes: list[Episode] = field(default_factory=list)
    peak_due_at: float = 0.0  # When housekeeping may next write the peak.
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    saving_peak: asyncio.Lock = field(default_factory=asyncio.Lock)
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)  # For settings and checkpoints' names.


class Run:
    """Joins an actor to a learner: steps go to the learner, and the versions that it makes come back.

    No part refers back to its run, so a closed run is freed without a garbage collection.
    """

    def __init__(
        self, identity: Identity, spec: RunSpec, device: torch.device, worker: Worker, archive: Archive
    ) -> None:
        self.id = identity.id
        self.identity = identity
        self.spec = spec
        self.device = spec.device(device)
        self.archive = archive
        self.statistics = Statistics()
        self.actor = Actor(spec, self.device, self.statistics)
        self.pacing = Pacing(spec, identity.paused)
        read_weights = functools.partial(loading.read_weights, archive, self.id, spec)
        self.checkpoints = CheckpointCache(spec, self.device, read_weights)
        self.uploads = UploadState(Assembler(spec.whole_episodes, spec.settings.experience_bytes // 2))
        self.storage = StorageState()
        self.progress = Progress()
        self.edits = 0  # Counts the changes to the run's experience, which `counts` may not show.
        self.damage = ""  # What was wrong with the run's storage when it was resumed.
        self.failing_jobs: dict[str, str] = {}  # The housekeeping that is failing now, with the reasons.
        self._replica_transitions = 0
        self._replica_agents = 0
        self._worker = worker

    @property
    def counts(self) -> Counts:
        return Counts(
            steps=self.statistics.steps,
            episodes=self.statistics.training.count,
            updates=self.progress.updates,
            version=self.progress.version,
            evaluations=self.statistics.evaluation.count,
        )

    @property
    def uncollected(self) -> int:
        """The stepped transitions that are still with an actor, here or at a replica."""
        return self.actor.collector.transitions + self._replica_transitions

    @property
    def waiting(self) -> int:
        """The transitions that have been counted, and are yet to be learned from."""
        on_the_way = self.uncollected + self.uploads.assembler.waiting + self.pacing.transitions_in_flight
        return on_the_way + self.progress.waiting

    @property
    def dropped(self) -> int:
        return self.statistics.dropped + self.progress.dropped

    @property
    def busy(self) -> bool:
        """Whether the learner has work under way that may change the run."""
        return self._worker.is_busy(self.id)

    @property
    def problem(self) -> str:
        """All that is wrong with the run, one thing to a line."""
        failures = [devices.failure(self.device), self.progress.problem, self.damage]
        failures += self.failing_jobs.values()
        return "\n".join([*filter(None, failures), *health.faults(self.spec, self.progress, self.statistics)])

    def count_agents(self) -> int:
        """Returns how many training episodes are open, here and at replicas."""
        return self.actor.count_agents() + self._replica_agents

    def set_replica_counts(self, transitions: int, agents: int) -> None:
        """Notes the transitions that the run's replicas hold, and their open training episodes."""
        self._replica_transitions = transitions
        self._replica_agents = agents

    def log(self, event: str, level: int = logging.INFO) -> None:
        name = self.identity.name
        log.log(level, "Run %r: %s", name, event, extra={"run": name, "version": self.progress.version})

    def close(self, error: Error) -> None:
        """Frees the learner and all CUDA graphs. Calls under way, and later ones, fail with `error`."""
        self.pacing.close(error)
        self._worker.close(self.id, error)
        self.actor.close()
        self.checkpoints.close()

    async def write[**P, T](
        self, method: Callable[Concatenate[Store, P], T], /, *arguments: P.args, **named: P.kwargs
    ) -> T:
        """Calls storage, unless the run is closed or is being deleted."""
        self.pacing.check_open()
        return await self.archive.call(method, *arguments, **named)

    # Acting

    async def step(self, step: Step) -> Actions:
        return await stepping.answer(self, step)

    async def snapshot(self, checkpoint: str) -> Snapshot:
        if not checkpoint:
            return self.actor.snapshot
        found = await self.find_checkpoint(checkpoint)
        return await self.checkpoints.snapshot(found.version)

    async def find_checkpoint(self, checkpoint: str) -> Checkpoint:
        """Finds a checkpoint by name or version. The peak is brought up to date before it is looked up."""
        if checkpoint == PEAK:
            await self.refresh_peak()
        return self.checkpoints.find(checkpoint)

    # The peak

    def update_peak(self) -> None:
        self.statistics.peak.update(self.statistics.steps, self.count_agents())

    async def refresh_peak(self) -> None:
        """Writes the best version so far to storage. If that fails, the peak that was saved before stays."""
        self.update_peak()
        best = self.statistics.peak.best
        if best and best.weights is not None:
            with contextlib.suppress(Error):
                await tasks.finish(self.save_peak())

    async def save_peak(self) -> None:
        """Writes the best version so far, unless storage has it."""
        peak = self.statistics.peak
        self.update_peak()
        async with self.storage.saving_peak:
            best = peak.best
            if best is None or best.weights is None:
                return
            counts = self.counts._replace(version=best.version, steps=best.steps)
            tensors = under("model", self.actor.model.named(best.weights))
            self.checkpoints.listed = await self.write(Store.keep, self.id, counts, tensors, best.score)
            if peak.best is best:
                peak.best = best._replace(weights=None)

    # The learner

    async def start_learner(self, saved: Saved | None, version: int) -> None:
        """Makes the learner, new or from a checkpoint, and publishes its weights as `version`."""
        await self._worker.open(self.id, self.spec)
        await self._published(self._checked_worker().call(self.id, Learner.start, saved, version))

    async def save_learner(self, rows_saved: int) -> Saved:
        """Returns the learner's state once it has finished all that it has been sent."""
        return await self._checked_worker().call(self.id, Learner.save, rows_saved)

    def send_steps(self, tape: Tape, may_learn: bool) -> None:
        self.send(tape, stepped=True, may_learn=may_learn)

    def send(self, tape: Tape | None, *, stepped: bool, may_learn: bool = True) -> "asyncio.Future[Progress]":
        """Sends the learner a tape to keep, and returns a future of the learner's progress.

        `stepped` says that the tape came from steps and not from an upload. If `may_learn` is true and the
        run is learning, the learner then makes the updates that are due. It does so even if `tape` is None.
        """
        may_learn = may_learn and self.pacing.learning
        received = self._checked_worker().call(self.id, Learner.receive, tape, stepped, may_learn)
        received.add_done_callback(functools.partial(self._on_received, self.pacing.sent(tape)))
        if tape is not None:
            self.edits += 1
        return received

    def resume_learning(self) -> None:
        """Gives the learner the steps and updates that are waiting, and wakes those who wait for it."""
        if self.pacing.learning and not self.pacing.closed:
            stepping.send_if_due(self)
        if self.pacing.idle_with_work:
            self.send(None, stepped=False)
        self.pacing.notify()

    async def update(self, request_id: str, settings: Given, tape: Tape | None, steps: int) -> UpdateResult:
        """Makes `steps` updates from `tape`, or from the run's own experience if `tape` is None.

        `settings` override the run's for this call only.
        """
        if steps > MAX_UPDATE_STEPS:
            raise too_much(f"the update has {steps:,} steps, and the limit is {MAX_UPDATE_STEPS:,}")
        spec = self.spec.for_update(settings)
        if tape is None:
            stepping.flush(self)
        else:
            check_usable(tape, spec)
        worker = self._checked_worker()
        updated = await self._published(
            worker.call(self.id, Learner.update, request_id, spec.settings, tape, steps)
        )
        if updated.result is None:
            raise not_now(updated.progress.problem)
        return updated.result

    async def targets(self, settings: Given, tape: Tape, arm: int) -> Targets:
        spec = self.spec.for_update(settings)
        check_usable(tape, spec)
        return await self._checked_worker().call(self.id, Learner.targets, spec.settings, tape, arm)

    async def set_weights(self, weights: Tensors) -> int:
        """Replaces some of the model's tensors, and returns the version that this makes."""
        progress = await self._published(self._checked_worker().call(self.id, Learner.set_weights, weights))
        self.statistics.peak.restart(self.statistics.steps, self.count_agents())
        return progress.version

    async def load(self, learned: Tensors) -> int:
        """Takes on a checkpoint's weights and optimisers, and returns the version that this makes."""
        progress = await self._published(self._checked_worker().call(self.id, Learner.load, learned))
        self.statistics.peak.restart(self.statistics.steps, self.count_agents())
        return progress.version

    async def change(self, identity: Identity, spec: RunSpec) -> None:
        """Applies new live settings, a pause or the end of one."""
        # The learner must have the new settings before it is told to work off any backlog.
        changed = self._checked_worker().call(self.id, Learner.change, spec)
        self.identity = identity
        self.spec = spec
        self.pacing.configure(spec, identity.paused)
        self.resume_learning()
        await changed

    def _checked_worker(self) -> Worker:
        """Returns the worker, or raises if the run is closed and so has no learner there."""
        self.pacing.check_open()
        return self._worker

    async def _published[Outcome: (Progress, Updated)](self, call: asyncio.Future[Outcome]) -> Outcome:
        """Awaits a call to the learner, and publishes any new version that the call makes.

        If the caller is cancelled, the learner is asked to undo the call. If it is too late for that, the
        version is still published.
        """
        call.add_done_callback(self._publish)
        try:
            return await tasks.shield(call)
        except asyncio.CancelledError:
            self._worker.cancel(call)
            raise
        finally:
            # A failed call holds its error, whose traceback holds this frame. That would be a cycle.
            del call

    def _on_received(self, load: Load, received: "asyncio.Future[Progress]") -> None:
        self.pacing.finished(load)
        self._publish(received)

    def _publish(self, call: "asyncio.Future[Progress] | asyncio.Future[Updated]") -> None:
        """Takes in the progress that a finished call reports. New weights become the live version."""
        if not call.exception():
            outcome = call.result()
            progress = outcome.progress if isinstance(outcome, Updated) else outcome
            self.progress = progress
            self.pacing.observe(progress)
            if progress.weights is not None:
                self.actor.publish(progress.weights, progress.version)
                steps = self.statistics.steps
                self.statistics.peak.publish(progress.version, progress.weights, steps, self.count_agents())
                progress.weights = None
        self.resume_learning()


def check_usable(tape: Tape, spec: RunSpec, in_parts: bool = False) -> None:
    """Raises if the run's rule cannot learn from the tape.

    With `in_parts`, episodes may lack their endings, since later uploads will bring the rest.
    """
    lacks = tape.lacking()
    reason = objection(spec.needs, lacks & ~Lacks.ENDING if in_parts else lacks)
    if reason:
        raise invalid(f"this rule cannot learn from {reason}")
    if Lacks.ORDER in lacks and spec.needs_order:
        raise invalid("memory and episodic novelty cannot do with loose transitions; send trajectories")
