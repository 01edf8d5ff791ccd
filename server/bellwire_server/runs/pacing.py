"""Back-pressure: decides when experience waits for the learner, and when there is no room for it."""

import asyncio
import contextlib
import enum
from collections.abc import Iterator
from typing import NamedTuple

from bellwire.errors import Error, too_much
from bellwire_server.experience.tape import Tape
from bellwire_server.learning.progress import Progress
from bellwire_server.settings.spec import RunSpec


class Mode(enum.Enum):
    """Says whether a run learns unasked, and when senders of experience wait for its learner.

    The first three members are the values of the setting `learning`.
    """

    AUTO = "auto"  # Senders wait while the learner has an update due, or more than one tape to finish.
    LOCKSTEP = "lockstep"  # Senders wait until the learner has finished all that is due.
    MANUAL = "manual"  # The learner only keeps experience, until it has no more room. No one waits.
    PAUSED = "paused"  # As MANUAL, until the run is unpaused.
    STOPPING = "stopping"  # As MANUAL, for good.


class Load(NamedTuple):
    """The size of a call to the learner's `receive`."""

    tapes: int
    transitions: int
    nbytes: int


class Pacing:
    """Tracks what a learner has been sent and has not finished, and makes senders wait for it."""

    def __init__(self, spec: RunSpec, paused: bool) -> None:
        self.mode = Mode.AUTO
        # While this is set, every call on the run fails with it.
        self.closed: Error | None = None
        self.transitions_in_flight = 0
        self._bytes_in_flight = 0
        self._tapes_in_flight = 0
        self._calls_in_flight = 0  # With a tape or without one.
        self._replica_tapes = 0
        self._waiting_upload_bytes = 0
        self._learner_bytes = 0
        self._update_due = False
        self._update_allowed = False
        self._changed = asyncio.Event()
        self.configure(spec, paused)

    def configure(self, spec: RunSpec, paused: bool) -> None:
        self._spec = spec
        if self.mode is not Mode.STOPPING:
            self.mode = Mode.PAUSED if paused else Mode(spec.settings.learning)

    def stop(self) -> None:
        """Stops automatic updates for good, and wakes the calls that wait for the learner."""
        self.mode = Mode.STOPPING
        self.notify()

    def close(self, error: Error) -> None:
        """Fails the calls that are waiting, and all later ones, with `error`."""
        self.closed = error
        self.notify()

    def check_open(self) -> None:
        if self.closed:
            raise Error(self.closed.code, self.closed.message)

    @property
    def learning(self) -> bool:
        """Whether the learner makes updates without being asked."""
        return self.mode is Mode.AUTO or self.mode is Mode.LOCKSTEP

    @property
    def behind(self) -> bool:
        """Whether senders should wait for the learner."""
        # Tapes from replicas don't count toward the lag limit, or uploads would starve.
        lag = self._tapes_in_flight - self._replica_tapes
        if self.mode is Mode.AUTO:
            return lag > 1 or self._update_due
        return self.mode is Mode.LOCKSTEP and (lag > 0 or self._update_due)

    @property
    def idle_with_work(self) -> bool:
        """Whether an update is due or allowed, which the learner will not make until it is called again."""
        return self._update_allowed and self.learning and not self._calls_in_flight and not self.closed

    def can_collect_more(self, transitions: int) -> bool:
        """Whether a full batch of this size should go on growing, because the learner has one to take in.

        This is for a run whose pace floats. Its simulators are then held back only by its least pace.
        """
        settings = self._spec.settings
        floats = (settings.max_samples_per_insert or 0) > settings.samples_per_insert
        small = (
            transitions * settings.samples_per_insert < settings.sample_steps
            and transitions * self._spec.row.nbytes < settings.experience_bytes // 8
        )
        return floats and small and self._tapes_in_flight > 0

    def sent(self, tape: Tape | None) -> Load:
        """Counts a call to the learner's `receive`. Pass the result to `finished` when the call ends."""
        load = Load(1, tape.transitions, tape.nbytes) if tape else Load(0, 0, 0)
        self._calls_in_flight += 1
        self._tapes_in_flight += load.tapes
        self.transitions_in_flight += load.transitions
        self._bytes_in_flight += load.nbytes
        return load

    def finished(self, load: Load) -> None:
        self._calls_in_flight -= 1
        self._tapes_in_flight -= load.tapes
        self.transitions_in_flight -= load.transitions
        self._bytes_in_flight -= load.nbytes

    def observe(self, progress: Progress) -> None:
        """Notes how much the learner holds, and whether it has an update due."""
        self._learner_bytes = progress.held_bytes
        self._update_due = progress.due
        self._update_allowed = progress.allows_update

    def notify(self) -> None:
        """Wakes all who wait, so that each checks its condition again."""
        self._changed.set()

    async def changed(self) -> None:
        """Waits for the next `notify`."""
        self._changed.clear()
        await self._changed.wait()

    async def catch_up(self) -> None:
        """Waits until the learner is no longer behind."""
        self.check_open()
        while self.behind:
            await self.changed()
            self.check_open()

    async def wait_for_replica_tape(self, received: "asyncio.Future[Progress]") -> None:
        """Waits until the learner has taken in a replica's tape, and has made all updates that are due.

        `received` is the future from `Run.send`. There is no wait while the run is not learning.
        """
        self._replica_tapes += 1
        try:
            while self.learning and (self._update_due or not received.done()):
                await self.changed()
                self.check_open()
        finally:
            self._replica_tapes -= 1

    def has_room(self, tape: Tape) -> bool:
        """Returns whether the tape fits within `experience_bytes`, beside what the learner holds.

        The answer is always true if the learner holds nothing, or if the run is learning, as senders then
        wait.
        """
        held = self._learner_bytes + self._bytes_in_flight
        return self.learning or not held or held + tape.nbytes <= self._spec.settings.experience_bytes

    @contextlib.contextmanager
    def waiting_upload(self, tape: Tape) -> Iterator[None]:
        """Counts an upload while it waits for its turn, or refuses it if too many bytes wait already."""
        size = tape.nbytes
        limit = self._spec.settings.experience_bytes
        if self._waiting_upload_bytes and self._waiting_upload_bytes + size > limit:
            raise too_much(
                f"uploads of experience_bytes, {limit:,}, are already waiting; send this one later"
            )
        self._waiting_upload_bytes += size
        try:
            yield
        finally:
            self._waiting_upload_bytes -= size

    async def wait_for_room(self, tape: Tape) -> None:
        """Waits until the learner can take an upload, or refuses one that will not fit."""
        await self.catch_up()
        spec = self._spec
        if spec.settings.replay and len(tape.roles) > spec.replay_rows:
            raise too_much(
                f"the upload has {len(tape.roles):,} observations, and the replay holds "
                f"{spec.replay_rows:,}; send less at a time, or raise replay_size and experience_bytes"
            )
        if tape.nbytes > spec.settings.experience_bytes or not self.has_room(tape):
            raise too_much(
                f"there is no room for {tape.nbytes:,} more bytes within the run's experience_bytes, "
                f"{spec.settings.experience_bytes:,}; update the run first, or send less at a time"
            )
