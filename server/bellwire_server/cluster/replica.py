"""A front end's copy of a run, which acts locally and sends its steps to the run's home to be learned."""

import time

import torch

from bellwire.errors import Error, unavailable
from bellwire_server import tasks
from bellwire_server.acting.actor import Actor
from bellwire_server.acting.checkpoint_cache import CheckpointCache
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.acting.statistics import Statistics
from bellwire_server.acting.step import Actions, Step
from bellwire_server.cluster.feed import Joined, Report, Revision
from bellwire_server.cluster.home import Home
from bellwire_server.cluster.remote import Handle
from bellwire_server.experience.tape import Tape
from bellwire_server.runs import loading, stepping
from bellwire_server.runs.pacing import Load, Pacing
from bellwire_storage.records import PEAK


class Replica:
    """Serves a run's steps and queries at a front end.

    If a call to the home fails, the replica closes, and the front end makes another when it next needs one.
    """

    def __init__(self, home: Handle[Home], joined: Joined, device: torch.device, idle_timeout: float) -> None:
        self.identity = joined.revision.identity
        self.spec = loading.spec_of(self.identity)
        device = self.spec.device(device)
        self.statistics = Statistics()
        self.actor = Actor(self.spec, device, self.statistics)
        self.actor.restore(joined.actor, resume_episodes=False)
        self.pacing = Pacing(self.spec, self.identity.paused)
        self._checkpoints = CheckpointCache(
            self.spec, device, lambda version: home.call(Home.weights, version)
        )
        self._home = home
        self._id = joined.replica_id
        self._idle_timeout = idle_timeout
        self._transitions_sent = 0
        self._versions_since_sending = 0
        self._apply(joined.revision)
        self._following = tasks.start(self._follow())

    async def step(self, step: Step) -> Actions:
        session = self.actor.sessions.get(step.simulator)
        if session and step.sequence > session.latest.step.sequence + 1:
            # A load balancer sent the simulator's messages in between to another front end.
            self.actor.forget(step.simulator)
        return await stepping.answer(self, step)

    async def snapshot(self, checkpoint: str) -> Snapshot:
        if not checkpoint:
            return self.actor.snapshot
        # The home is asked for the peak only until there is one. After that, revisions keep it up to date.
        if checkpoint == PEAK and not any(PEAK in each.names for each in self._checkpoints.listed):
            await self._home.call(Home.refresh_peak)
        return await self._checkpoints.snapshot(self._checkpoints.find(checkpoint).version)

    def send_steps(self, tape: Tape, may_learn: bool) -> None:
        self.pacing.check_open()
        load = self.pacing.sent(tape)
        self._transitions_sent += load.transitions
        self._versions_since_sending = 0
        tasks.start(self._deliver(self._report(), tape, load, may_learn and self.pacing.learning))

    async def stop(self) -> None:
        """Sends the home all steps so far, and leaves it."""
        self.actor.expire_all()
        stepping.flush(self)
        self._following.cancel()
        try:
            await self._home.call(Home.leave, self._report())
        finally:
            self.close(unavailable("the server is stopping"))

    def close(self, error: Error) -> None:
        """Frees all CUDA graphs. Calls under way, and later ones, fail with `error`."""
        # This is a copy, as the traceback of an error that was raised would refer back to this replica.
        self.pacing.close(Error(error.code, error.message))
        self.actor.close()
        self._checkpoints.close()

    async def _deliver(self, report: Report, tape: Tape, load: Load, may_learn: bool) -> None:
        """Sends a tape to the run's home.

        With `may_learn`, the tape counts as in flight until the version that learned from it is live here.
        """
        try:
            version = await self._home.call(Home.deliver, report, tape, may_learn)
            while may_learn and self.actor.snapshot.version < version and not self.pacing.closed:
                await self.pacing.changed()
        except Error as error:
            self.close(error)
        finally:
            self.pacing.finished(load)
            self.pacing.notify()

    async def _follow(self) -> None:
        """Polls the home for revisions and applies them, until the replica closes."""
        expired_at = time.monotonic()
        try:
            while not self.pacing.closed:
                version = self.actor.snapshot.version
                revision = await self._home.call(Home.poll, self._report(), self._revision, version)
                await self._checkpoints.preload(revision.checkpoints)
                self._apply(revision)
                if time.monotonic() - expired_at > 1:
                    expired_at = time.monotonic()
                    self.actor.expire(self._idle_timeout)
                self._send_early(revision)
        except Error as error:
            self.close(error)

    def _send_early(self, revision: Revision) -> None:
        """Sends the steps collected so far, without waiting for a full batch, when there is a reason to.

        The reasons are that the home asks for them, that no simulator is left, or that they are getting
        stale.
        """
        if revision.weights is not None:
            self._versions_since_sending += 1
        if revision.wants_steps or not self.actor.sessions:
            stepping.flush(self)
        elif self._versions_since_sending > 2 * revision.replicas and not self.spec.settings.replay:
            # Other replicas step much faster, so this one's batch would be stale by the time it was full.
            self._versions_since_sending = 0
            stepping.send_batch(self)

    def _apply(self, revision: Revision) -> None:
        self._revision = revision.number
        self._checkpoints.listed = revision.checkpoints
        if revision.identity != self.identity:
            self.identity = revision.identity
            self.spec = loading.spec_of(self.identity)
            self.pacing.configure(self.spec, self.identity.paused)
        if revision.weights is not None:
            self.actor.publish(revision.weights, revision.version)
        self.pacing.notify()

    def _report(self) -> Report:
        statistics = self.statistics
        training = statistics.training.take()
        report = Report(
            replica_id=self._id,
            steps=statistics.steps,
            dropped=statistics.dropped,
            sent=self._transitions_sent,
            agents=self.actor.count_agents(),
            training=training,
            evaluation=statistics.evaluation.take(),
            any_assisted=statistics.any_assisted,
            evaluated_version=statistics.evaluated_version,
            bandit_window=self.actor.episodes.bandit.window if len(training.returns) else None,
        )
        statistics.any_assisted = False
        return report
