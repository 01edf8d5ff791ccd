"""A run's way to and from storage."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from bellwire.errors import Error, invalid, not_now, too_much
from bellwire_server.experience.tape import Tape
from bellwire_server.experience.uploads import Upload
from bellwire_server.rules.rule import Given
from bellwire_server.runtime.archive import Archive
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.run import Run
from bellwire_storage import transfers
from bellwire_storage.records import Checkpoint, Contents, Counts, Episode, Identity, Metric, Tensors, within
from bellwire_storage.store import Store

T = TypeVar("T")

# Episodes that wait in memory while the database is away.
MAX_UNWRITTEN = 20_000

log = logging.getLogger(__name__)


class StoredRun:
    """A run, and how much of it storage has."""

    def __init__(self, run: Run, archive: Archive, rows_saved: int) -> None:
        self.run, self._archive, self._id = run, archive, run.identity.id
        self._recorded = self._saved = run.counts
        self._rows_saved = rows_saved
        self._waiting_bytes = 0
        self._unwritten: list[Episode] = []
        self.saved_at = time.monotonic()
        self.saving, self._uploading, self._changing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    @classmethod
    async def create(
        cls,
        name: str,
        blueprint: Blueprint,
        learned: Tensors | None,
        device: torch.device,
        host: Host,
        archive: Archive,
    ) -> "StoredRun":
        """`learned` is a checkpoint to start from."""
        identity = blueprint.identity(name)
        run = Run(identity, blueprint, device, functools.partial(_weights, archive, identity.id), host)
        try:
            await run.start(None, 0)
            if learned:
                await run.load(learned)
            await archive.call(Store.create, identity, run.counts, await run.save(0))
            run.shelf.checkpoints = await archive.call(Store.checkpoints, identity.id)
        except Error as error:
            run.close(error)
            raise
        return cls(run, archive, 0)

    @classmethod
    async def restore(
        cls, identity: Identity, device: torch.device, host: Host, archive: Archive
    ) -> "StoredRun":
        """From its last good checkpoint, and the uploads that were acknowledged after it."""
        fetch = functools.partial(_weights, archive, identity.id)
        run = Run(identity, Blueprint.of(identity), device, fetch, host)
        saved, version, uploads, damage = await archive.call(Store.resume, identity.id)
        run.shelf.checkpoints = await archive.call(Store.checkpoints, identity.id)
        await run.start(saved, version)
        stored = cls(run, archive, saved.span[1])
        for tensors, facts in uploads:
            run.accept(facts["number"], facts["request_id"], Upload(Tape(**tensors), facts["episodes"]))
        if damage:
            run.notice = f"the run was restored from what was left, as {'; '.join(damage)}"
            stored.note(run.notice, logging.ERROR)
        return stored

    @property
    def changed(self) -> bool:
        return self.run.counts != self._saved

    async def upload(self, request_id: str, upload: Upload) -> None:
        """An upload is on disk before the run takes it in, so whatever is acknowledged outlives a crash."""
        size, most = upload.tape.nbytes, self.run.blueprint.run.experience_bytes
        if self._waiting_bytes and self._waiting_bytes + size > most:
            raise too_much(f"uploads of experience_bytes, {most:,}, are already waiting; send this one later")
        self._waiting_bytes += size
        try:
            async with contextlib.AsyncExitStack() as turn:
                await turn.enter_async_context(self._uploading)
                if request_id not in self.run.upload_ids:
                    await self.run.make_room(upload)
                    # Up to here a caller may give up. From here the upload goes through, and keeps its turn.
                    await asyncio.shield(self._commit(request_id, upload, turn.pop_all()))
        finally:
            self._waiting_bytes -= size
        await self.run.settle()

    async def _commit(self, request_id: str, upload: Upload, turn: contextlib.AsyncExitStack) -> None:
        async with turn:
            number = self.run.uploads + 1
            facts = {"number": number, "request_id": request_id, "episodes": upload.episodes}
            await self._write(Store.log_upload, self._id, number, Contents(upload.tape._asdict(), facts))
            self.run.check_open()
            self.run.accept(number, request_id, upload)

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
        await self.record()
        return await self._archive.call(Store.episodes, self._id, limit, evaluation)

    async def metrics(self, limit: int) -> list[Metric]:
        await self.record()
        return await self._archive.call(Store.metrics, self._id, limit)

    async def change(self, settings: Given, paused: bool | None) -> None:
        async with self._changing, contextlib.AsyncExitStack() as turn:
            run, identity = self.run, self.run.identity
            blueprint = run.blueprint.changed(settings)
            if lacks := blueprint.rule.needs() & ~run.blueprint.rule.needs():
                await turn.enter_async_context(self._uploading)
                if run.uploads:
                    raise not_now(
                        f"with this change the rule needs {str(lacks.name).lower()}, which the run's "
                        "uploads did not have to have; fork the run with these settings"
                    )
            paused = identity.paused if paused is None else paused
            identity = identity._replace(settings=blueprint.settings(), paused=paused)
            old, new = (dict(each.settings, paused=each.paused) for each in (run.identity, identity))
            await self._write(Store.change, identity)
            await run.change(identity, blueprint)
            self.note(f"changed to {dict(sorted(new.items() - old.items()))}")

    async def checkpoint(self, name: str) -> Checkpoint:
        if name:
            _check_checkpoint_name(name)
        version = str((await self.save(requested=True)).version)
        if name:
            await self.name(name, version)
        return self.run.shelf.find(version)

    async def name(self, name: str, checkpoint: str) -> None:
        _check_checkpoint_name(name)
        async with self._changing:
            shelf = self.run.shelf
            # No name moves to a checkpoint that cannot be read, and no query waits for the disk.
            version = (await shelf.get(checkpoint)).version if checkpoint else None
            if version is None:
                shelf.find(name)
            shelf.checkpoints = await self._write(Store.name, self._id, name, version)
            self.note(
                f"{name!r} now names version {version}" if checkpoint else f"{name!r} names nothing now"
            )

    async def give_up(self, checkpoint: str) -> None:
        async with self._changing:
            shelf = self.run.shelf
            if (found := shelf.find(checkpoint)).names:
                raise not_now(f'the checkpoint is named "{found.names[0]}"; move or remove the name first')
            shelf.checkpoints = await self._write(Store.give_up, self._id, found.version)

    async def go_back(self, checkpoint: str) -> int:
        old = self.run.shelf.find(checkpoint).version
        version = await self.run.load(await self._archive.call(Store.tensors, self._id, old))
        await self.save(requested=False)
        self.note(f"restored to version {old}, as version {version}")
        return version

    async def export(self, transfer_id: str, offset: int) -> bytes:
        if not offset:
            self.run.hand_in()
            await self.save(requested=False)
            await self._write(transfers.pack, self._id, transfer_id)
        return await self._archive.call(transfers.read, transfer_id, offset)

    async def save(self, requested: bool) -> Checkpoint:
        async with self.saving:
            saved = await self.run.save(self._rows_saved)
            facts = saved.checkpoint.facts
            history, progress = facts["history"], facts["progress"]
            counts = Counts(**history["counts"], updates=progress["updates"], version=progress["version"])
            await self.record()
            self.run.shelf.checkpoints = checkpoints = await self._write(
                Store.save, self._id, counts, facts["uploads"], saved, requested
            )
            self._saved, self._rows_saved, self.saved_at = counts, saved.span[1], time.monotonic()
            return checkpoints[-1]

    async def stop(self) -> None:
        """Saves all that there is."""
        parked = self.run.wind_down()
        async with self._uploading:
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


async def _weights(archive: Archive, run_id: str, version: int) -> Tensors:
    return within("model", await archive.call(Store.tensors, run_id, version))


def check_name(kind: str, name: str) -> None:
    if not (0 < len(name) <= 128 and name.isprintable()):
        raise invalid(f"a {kind}'s name must be 1 to 128 printable characters, not {name!r:.140}")


def _check_checkpoint_name(name: str) -> None:
    check_name("checkpoint", name)
    if name.isdecimal():
        raise invalid(f"a checkpoint's name is text and not all digits, as {name} would mean a version")
