"""A run's way to and from storage."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from bellwire.errors import Error, invalid, not_now, too_much
from bellwire_server import tasks
from bellwire_server.experience.uploads import Upload
from bellwire_server.runs.archive import SPARE_BYTES, Archive
from bellwire_server.runs.run import Run
from bellwire_server.settings.table import Given
from bellwire_storage import transfers
from bellwire_storage.records import PEAK, Checkpoint, Contents, Counts, Episode, Metric, Saved, under
from bellwire_storage.store import Store

T = TypeVar("T")

# Episodes that wait in memory while the database is away.
MAX_UNWRITTEN = 20_000
# Housekeeping spends no more than this share of its time on writing a run's peak.
PEAK_TIME_SHARE = 0.05
# As a count of the rows that are saved, it asks a learner for no experience.
ALL_ROWS = 2**62

log = logging.getLogger(__name__)


class StoredRun:
    """A run, and how much of it storage has."""

    def __init__(self, run: Run, archive: Archive, rows_saved: int) -> None:
        self.run, self._archive, self._id = run, archive, run.identity.id
        self._recorded = self._saved = run.counts
        self._rows_saved = rows_saved
        self._edits_saved = run.edits
        self._waiting_bytes = 0
        self._unwritten: list[Episode] = []
        self.saved_at = time.monotonic()
        self.peak_due_at = 0.0
        self.saving, self._uploading, self._changing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._keeping_peak = asyncio.Lock()
        run.shelf.refresh_peak = self._refresh_peak

    @property
    def changed(self) -> bool:
        return self.run.counts != self._saved or self.run.edits != self._edits_saved

    async def upload(self, request_id: str, upload: Upload, version: int | None) -> None:
        """An upload is on disk before the run takes it in, so whatever is acknowledged outlives a crash."""
        size, most = upload.tape.nbytes, self.run.spec.settings.experience_bytes
        if self._waiting_bytes and self._waiting_bytes + size > most:
            raise too_much(f"uploads of experience_bytes, {most:,}, are already waiting; send this one later")
        self._waiting_bytes += size
        try:
            async with contextlib.AsyncExitStack() as turn:
                await turn.enter_async_context(self._uploading)
                if request_id not in self.run.upload_ids:
                    await self.run.make_room(upload)
                    # Up to here a caller may give up. From here the upload goes through, and keeps its turn.
                    await asyncio.shield(self._commit(request_id, upload, version, turn.pop_all()))
        finally:
            self._waiting_bytes -= size
        await self.run.settle()

    async def _commit(
        self, request_id: str, upload: Upload, version: int | None, turn: contextlib.AsyncExitStack
    ) -> None:
        async with turn:
            number = self.run.uploads + 1
            facts = {"number": number, "request_id": request_id, "episodes": upload.episodes}
            # An episode that expires leaves no file, so the next upload under its name says so.
            facts["begun"] = self.run.episodes_begun_by(upload)
            await self._write(Store.log_upload, self._id, number, Contents(dict(upload.tape.columns), facts))
            self.run.check_open()
            self.run.accept(number, request_id, upload, version)

    async def record(self) -> None:
        """Writes the counts, the episodes that have ended and the latest metrics."""
        run, counts = self.run, self.run.counts
        run.check_open()
        if counts != self._recorded:
            metrics = run.progress.metrics if counts.updates != self._recorded.updates else {}
            self._unwritten = episodes = [*self._unwritten, *run.history.drain()][-MAX_UNWRITTEN:]
            await self._archive.call(Store.record, run.identity, counts, episodes, metrics)
            self._recorded = counts
            if self._unwritten is episodes:
                self._unwritten = []

    async def episodes(self, limit: int, evaluation: bool) -> list[Episode]:
        with contextlib.suppress(Error):
            await self.record()
        return await self._archive.call(Store.episodes, self._id, limit, evaluation)

    async def metrics(self, limit: int) -> list[Metric]:
        with contextlib.suppress(Error):
            await self.record()
        return await self._archive.call(Store.metrics, self._id, limit)

    async def change(self, settings: Given, paused: bool | None) -> None:
        async with self._changing, contextlib.AsyncExitStack() as turn:
            run, identity = self.run, self.run.identity
            spec = run.spec.changed(settings)
            if lacks := spec.needs & ~run.spec.needs:
                await turn.enter_async_context(self._uploading)
                if run.uploads:
                    raise not_now(
                        f"with this change the rule needs {str(lacks.name).lower()}, which the run's "
                        "uploads did not have to have; fork the run with these settings"
                    )
            paused = identity.paused if paused is None else paused
            identity = identity._replace(settings=spec.in_force(), paused=paused)
            old, new = (dict(each.settings, paused=each.paused) for each in (run.identity, identity))
            await self._write(Store.change, identity)
            await run.change(identity, spec)
            self.note(f"changed to {dict(sorted(new.items() - old.items()))}")

    async def checkpoints(self) -> list[Checkpoint]:
        await self._refresh_peak()
        return self.run.shelf.checkpoints

    async def checkpoint(self, name: str) -> Checkpoint:
        if name:
            _check_checkpoint_name(name)
        saved = await self.save(requested=True, name=name)
        if name:
            self.note(f"{name!r} now names version {saved.version}")
        return saved

    async def name(self, name: str, checkpoint: str) -> None:
        _check_checkpoint_name(name)
        async with self._changing:
            shelf = self.run.shelf
            # No name moves to a checkpoint that cannot be read, and no query waits for the disk.
            version = (await shelf.get(checkpoint)).version if checkpoint else None
            if version is None:
                await shelf.look_up(name)
            async with self._keeping_peak:
                shelf.checkpoints = await self._write(Store.name, self._id, name, version)
                if name == PEAK and not checkpoint and not any(each.score for each in shelf.checkpoints):
                    self.run.history.peak.best = None
            self.note(
                f"{name!r} now names version {version}" if checkpoint else f"{name!r} names nothing now"
            )

    async def delete_checkpoint(self, checkpoint: str) -> None:
        async with self._changing:
            shelf = self.run.shelf
            version = (await shelf.look_up(checkpoint)).version
            shelf.checkpoints = await self._write(Store.delete_checkpoint, self._id, version)

    async def restore_checkpoint(self, checkpoint: str) -> int:
        """The weights change only once storage has shown that it can take them."""
        old = (await self.run.shelf.look_up(checkpoint)).version
        tensors = await self._archive.call(Store.tensors, self._id, old)
        before = await self.run.save(self._rows_saved)
        await self._write(Store.probe, before.nbytes + SPARE_BYTES)
        version = await self.run.load(tensors)
        try:
            await self.save(requested=False)
        except Error:
            await self.run.load(before.checkpoint.tensors)
            raise
        self.note(f"restored to version {old}, as version {version}")
        return version

    async def snapshot(self) -> Saved:
        """All that the run has learned, without its experience. Nothing is written."""
        return await self.run.save(ALL_ROWS)

    async def keep(self, snapshot: Saved) -> None:
        self.run.shelf.checkpoints = await self._write(
            Store.keep, self._id, _counts_of(snapshot), snapshot.checkpoint.tensors, None
        )

    async def keep_peak(self) -> None:
        """Writes the best version so far, unless storage has it."""
        run, peak = self.run, self.run.history.peak
        run.update_peak()
        async with self._keeping_peak:
            if (best := peak.best) is None or best.weights is None:
                return
            started = time.monotonic()
            counts = run.counts._replace(version=best.version, steps=best.steps)
            tensors = under("model", run.actor.model.named(best.weights))
            run.shelf.checkpoints = await self._write(Store.keep, self._id, counts, tensors, best.score)
            self.peak_due_at = started + (time.monotonic() - started) / PEAK_TIME_SHARE
            if peak.best is best:
                peak.best = best._replace(weights=None)

    async def _refresh_peak(self) -> None:
        """While storage fails, the last peak that it took will do."""
        self.run.update_peak()
        if (best := self.run.history.peak.best) and best.weights is not None:
            with contextlib.suppress(Error):
                await tasks.finish(self.keep_peak())

    async def export(self, transfer_id: str, offset: int) -> bytes:
        if not offset:
            self.run.hand_in()
            await self.keep_peak()
            intact = await self._archive.call(Store.is_intact, self._id)
            if self.changed or self.run.busy or not intact:
                await self.save(requested=False, afresh=not intact)
            await self._write(transfers.pack, self._id, transfer_id)
        return await self._archive.call(transfers.read, transfer_id, offset)

    async def save(self, requested: bool, name: str = "", afresh: bool = False) -> Checkpoint:
        """`afresh` also writes the experience that storage should have already."""
        async with self.saving:
            edits = self.run.edits
            saved = await self.run.save(0 if afresh else self._rows_saved)
            counts, uploads = _counts_of(saved), saved.checkpoint.facts["uploads"]
            await self.record()
            self.run.shelf.checkpoints = await self._write(
                Store.save, self._id, counts, uploads, saved, requested, name
            )
            self._saved, self._rows_saved, self.saved_at = counts, saved.span[1], time.monotonic()
            self._edits_saved = edits
            return self.run.shelf.find(str(counts.version))

    async def stop(self) -> None:
        """Saves all that there is."""
        parked = self.run.wind_down()
        async with self._uploading:
            try:
                await self.keep_peak()
            finally:
                if parked or self.changed or self.run.busy:
                    await self.save(requested=False)
            await self._archive.call(Store.release_versions, self._id, self._saved.version)

    def note(self, event: str, level: int = logging.INFO) -> None:
        name = self.run.identity.name
        log.log(level, "Run %r: %s", name, event, extra={"run": name, "version": self.run.progress.version})

    async def _write(self, method: Callable[..., T], *arguments: object) -> T:
        """Nothing is written for a run that is being deleted."""
        self.run.check_open()
        return await self._archive.call(method, *arguments)


def _counts_of(saved: Saved) -> Counts:
    history, progress = saved.checkpoint.facts["history"], saved.checkpoint.facts["progress"]
    return Counts(**history["counts"], updates=progress["updates"], version=progress["version"])


def check_name(kind: str, name: str) -> None:
    if not (0 < len(name) <= 128 and name.isprintable()):
        raise invalid(f"a {kind}'s name must be 1 to 128 printable characters, not {name!r:.140}")


def _check_checkpoint_name(name: str) -> None:
    check_name("checkpoint", name)
    if name.isdecimal():
        raise invalid(f"a checkpoint's name is text and not all digits, as {name} would mean a version")
