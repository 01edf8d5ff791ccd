"""A home's link to its run's replicas: it sends them versions, and takes in their steps and counts."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bellwire.errors import unavailable
from bellwire.tensors import Array
from bellwire_server.acting.statistics import Finished
from bellwire_server.experience.tape import Tape
from bellwire_server.runs.run import Run
from bellwire_storage.records import PEAK, Checkpoint, Contents, Identity, Tensors

# A poll is answered after this long even if nothing has changed, so a replica reports at least so often.
POLL_SECONDS = 1.0
# A call waits no longer than this for a replica.
WAIT_SECONDS = 5.0
# A replica that is silent for this long is dropped.
LEASE_SECONDS = 60.0


class Revision(NamedTuple):
    """A numbered state of the run, which replicas must follow."""

    number: int
    identity: Identity
    checkpoints: list[Checkpoint]
    version: int
    weights: Array | None  # None if the replica has this version already.
    wants_steps: bool  # The replica is to deliver all its steps now.
    replicas: int  # How many the run has.


class Joined(NamedTuple):
    """What a new replica starts from."""

    replica_id: str
    actor: Contents
    revision: Revision


class Report(NamedTuple):
    """A replica's statistics. The counts are totals, since one report may overtake another."""

    replica_id: str
    steps: int
    dropped: int
    sent: int  # The transitions that it has sent, whether or not they have arrived.
    agents: int  # Its open training episodes.
    # The episodes that have finished since its last report.
    training: Finished
    evaluation: Finished
    any_assisted: bool  # Whether one of those training episodes had an overridden action.
    evaluated_version: int
    bandit_window: Array | None  # None unless it has changed.


@dataclass
class ReplicaState:
    """What the home knows of a replica."""

    revision: int  # The latest revision that the replica has acknowledged.
    heard: float
    steps: int = 0
    dropped: int = 0
    sent: int = 0
    delivered: int = 0
    agents: int = 0
    late: bool = False  # No call waits for a late replica, until it is heard from again.

    @property
    def undelivered(self) -> int:
        return self.steps - self.dropped - self.delivered


class Feed:
    """Keeps a run's replicas up to date. Each replica always has a `poll` open for the next revision."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._replicas: dict[str, ReplicaState] = {}
        self._revision = 0
        self._revised_state = self._state()
        self._steps_wanted_at = 0  # The latest revision that asked for all steps.

    def join(self) -> Joined:
        replica_id = uuid.uuid4().hex
        self._replicas[replica_id] = ReplicaState(self._revise(), time.monotonic())
        revision = self._describe(known_revision=self._revision, known_version=-1)
        return Joined(replica_id, self.run.actor.save_for_replica(), revision)

    async def poll(self, report: Report, known_revision: int, known_version: int) -> Revision:
        """Returns the latest revision, after waiting up to POLL_SECONDS for one newer than `known_revision`.

        The call acknowledges that the replica has applied `known_revision`. The reply has no weights if
        `known_version` is still the live version.
        """
        self._count(report).revision = known_revision
        self._replicas_changed()
        await self._until(lambda: self._revise() > known_revision, POLL_SECONDS)
        self.run.pacing.check_open()
        self._drop_silent()
        return self._describe(known_revision, known_version)

    async def deliver(self, report: Report, tape: Tape, may_learn: bool) -> int:
        """Sends a replica's steps to the learner, and returns the live version.

        The steps are dropped if there is no room. If `may_learn` is true and the run is learning, the call
        returns only once the learner has made the updates that are due.
        """
        run = self.run
        self._count(report).delivered += tape.transitions
        self._replicas_changed()
        # The columns are views of Ray's object store, which all runs share and waiting tapes would fill.
        tape = Tape(**{name: np.array(column) for name, column in tape.columns.items()})
        if not run.pacing.has_room(tape):
            run.statistics.dropped += tape.transitions
        elif may_learn:
            await run.pacing.wait_for_replica_tape(run.send(tape, stepped=True))
        else:
            run.send(tape, stepped=True, may_learn=False)
        return run.actor.snapshot.version

    async def leave(self, report: Report) -> None:
        """Drops a replica, once the steps that it has sent have arrived."""
        replica = self._count(report)
        self._replicas_changed()
        await self._until(lambda: replica.delivered >= replica.sent, WAIT_SECONDS)
        self._drop(report.replica_id)

    async def weights(self, version: int) -> Tensors:
        """Returns the weights of a checkpoint."""
        return (await self.run.snapshot(str(version))).named_weights()

    async def refresh_peak(self) -> None:
        """Brings the peak up to date with all replicas' episodes, and waits until they all know it."""
        await self.gather(steps=False)
        await self.run.find_checkpoint(PEAK)
        await self.synchronize()

    async def gather(self, steps: bool) -> None:
        """Asks every replica to report its counts, and waits for that.

        If `steps` is true, the replicas must also deliver all the steps that they have collected.
        """
        self._revision += 1
        if steps:
            self._steps_wanted_at = self._revision
        await self.synchronize()
        if steps:
            sent = {replica_id: replica.sent for replica_id, replica in self._replicas.items()}
            await self._wait_for_all(lambda replica_id, replica: replica.delivered >= sent.get(replica_id, 0))

    async def synchronize(self) -> None:
        """Waits until every replica has the run as it is now."""
        wanted = self._revise()
        self.run.pacing.notify()
        await self._wait_for_all(lambda _, replica: replica.revision >= wanted)

    async def _wait_for_all(self, done: Callable[[str, ReplicaState], bool]) -> None:
        """Waits until all replicas are `done`. Those that take too long are marked as late."""

        def awaited() -> list[ReplicaState]:
            return [each for key, each in self._replicas.items() if not (each.late or done(key, each))]

        await self._until(lambda: not awaited(), WAIT_SECONDS)
        for replica in awaited():
            replica.late = True
        self._drop_silent()

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Waits until the condition holds, the run closes or the time is up."""
        pacing = self.run.pacing
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (condition() or pacing.closed):
                    await pacing.changed()

    def _state(self) -> object:
        return self.run.actor.snapshot.version, self.run.identity, self.run.checkpoints.listed

    def _revise(self) -> int:
        """Begins a new revision if the run has changed, and returns the latest revision's number."""
        state = self._state()
        if state != self._revised_state:
            self._revised_state = state
            self._revision += 1
            self.run.pacing.notify()
        return self._revision

    def _describe(self, known_revision: int, known_version: int) -> Revision:
        snapshot = self.run.actor.snapshot
        return Revision(
            number=self._revise(),
            identity=self.run.identity,
            checkpoints=self.run.checkpoints.listed,
            version=snapshot.version,
            weights=snapshot.weights() if snapshot.version != known_version else None,
            wants_steps=self._steps_wanted_at > known_revision,
            replicas=len(self._replicas),
        )

    def _count(self, report: Report) -> ReplicaState:
        """Adds a report to the run's statistics, and returns the state of the replica that sent it."""
        self.run.pacing.check_open()
        replica = self._replicas.get(report.replica_id)
        if replica is None:
            raise unavailable("this front end lost touch with the run's learner")
        new_steps = max(report.steps - replica.steps, 0)
        new_dropped = max(report.dropped - replica.dropped, 0)
        replica.steps += new_steps
        replica.dropped += new_dropped
        replica.sent = max(replica.sent, report.sent)
        replica.agents = report.agents
        replica.heard = time.monotonic()
        replica.late = False

        statistics = self.run.statistics
        assisted = np.full(len(report.training.returns), report.any_assisted)
        statistics.count_steps(new_steps, report.training.returns, report.training.lengths, assisted)
        statistics.dropped += new_dropped
        statistics.begin_evaluation(report.evaluated_version)
        statistics.count_evaluation(report.evaluation.returns, report.evaluation.lengths)
        if report.bandit_window is not None:
            self.run.actor.episodes.bandit.window = report.bandit_window.copy()
        return replica

    def _drop_silent(self) -> None:
        for replica_id, replica in list(self._replicas.items()):
            if time.monotonic() - replica.heard > LEASE_SECONDS:
                self._drop(replica_id)

    def _drop(self, replica_id: str) -> None:
        """Forgets a replica, and counts the steps that it never delivered as dropped."""
        if replica_id in self._replicas:
            self.run.statistics.dropped += self._replicas.pop(replica_id).undelivered
            self._replicas_changed()

    def _replicas_changed(self) -> None:
        """Gives the run the replicas' totals, and wakes the calls that wait for a replica."""
        self.run.set_replica_counts(
            transitions=sum(replica.undelivered for replica in self._replicas.values()),
            agents=sum(replica.agents for replica in self._replicas.values()),
        )
        self.run.pacing.notify()
