"""A run's way to and from storage."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import torch
from google.protobuf import json_format

from bellwire import spaces
from bellwire.errors import Error, too_much
from bellwire.v1 import space_pb2
from bellwire_server.experience.tape import Tape
from bellwire_server.experience.uploads import Upload
from bellwire_server.runtime.archive import Archive
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.run import Run
from bellwire_storage.records import Checkpoint, Contents, Counts, Episode, Identity
from bellwire_storage.store import Store

# Episodes that wait in memory while the database is away.
MAX_UNWRITTEN = 20_000


class StoredRun:
    """A run, and how much of it storage has."""

    def __init__(self, run: Run, archive: Archive, rows_saved: int) -> None:
        self.run, self._archive, self._id = run, archive, run.identity.id
        self._recorded = self._saved = run.counts
        self._rows_saved = rows_saved
        self._waiting_bytes = 0
        self._unwritten: list[Episode] = []
        self.saved_at = time.monotonic()
        self.saving, self._uploading = asyncio.Lock(), asyncio.Lock()

    @classmethod
    async def create(
        cls, name: str, blueprint: Blueprint, device: torch.device, host: Host, archive: Archive
    ) -> "StoredRun":
        layouts = blueprint.observations, blueprint.actions
        both = (json_format.MessageToDict(spaces.to_message(layout.space)) for layout in layouts)
        run = Run(Identity.new(name, next(both), next(both), blueprint.settings()), blueprint, device, host)
        try:
            await run.start(None, 0)
            await archive.call(Store.create, run.identity, await run.save(0))
        except Error as error:
            run.close(error)
            raise
        return cls(run, archive, 0)

    @classmethod
    async def restore(
        cls, identity: Identity, device: torch.device, host: Host, archive: Archive
    ) -> "StoredRun":
        """From its last good checkpoint, and the uploads that were acknowledged after it."""
        both = _space(identity.observation_space), _space(identity.action_space)
        run = Run(identity, Blueprint.resolve(*both, identity.settings), device, host)
        saved, version, uploads, damage = await archive.call(Store.resume, identity.id)
        await run.start(saved, version)
        stored = cls(run, archive, saved.span[1])
        for tensors, facts in uploads:
            run.accept(facts["number"], facts["request_id"], Upload(Tape(**tensors), facts["episodes"]))
        if damage:
            run.notice = f"the run was restored from what was left, as {'; '.join(damage)}"
            logging.getLogger(__name__).error("Run %r: %s", identity.name, run.notice)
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
            self.run.check_open()
            number = self.run.uploads + 1
            facts = {"number": number, "request_id": request_id, "episodes": upload.episodes}
            await self._archive.call(
                Store.log_upload, self._id, number, Contents(upload.tape._asdict(), facts)
            )
            self.run.check_open()
            self.run.accept(number, request_id, upload)

    async def record(self) -> None:
        """Writes the counts, the episodes that have ended and the latest metrics."""
        run, counts = self.run, self.run.counts
        run.check_open()
        if counts != self._recorded:
            metrics = run.progress.metrics if counts.updates != self._recorded.updates else {}
            self._unwritten = episodes = [*self._unwritten, *run.history.drain()][-MAX_UNWRITTEN:]
            await self._archive.call(Store.record, self._id, counts, episodes, metrics)
            self._recorded = counts
            if self._unwritten is episodes:
                self._unwritten = []

    async def save(self, requested: bool) -> Checkpoint:
        async with self.saving:
            saved = await self.run.save(self._rows_saved)
            facts = saved.checkpoint.facts
            history, progress = facts["history"], facts["progress"]
            counts = Counts(**history["counts"], updates=progress["updates"], version=progress["version"])
            await self.record()
            self.run.check_open()
            checkpoint = await self._archive.call(
                Store.save, self._id, counts, facts["uploads"], saved, requested
            )
            self._saved, self._rows_saved, self.saved_at = counts, saved.span[1], time.monotonic()
            return checkpoint

    async def stop(self) -> None:
        """Saves all that there is."""
        parked = self.run.wind_down()
        async with self._uploading:
            if parked or self.changed or self.run.busy:
                await self.save(requested=False)
            await self._archive.call(Store.release_versions, self._id, self._saved.version)


def _space(stored: dict[str, Any]) -> spaces.Space:
    return spaces.from_message(json_format.ParseDict(stored, space_pb2.Space()))
