"""All of a server's runs, and their way to and from storage."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import grpc
import torch
from google.protobuf import json_format

from bellwire import spaces
from bellwire.errors import Error, invalid, unavailable
from bellwire.v1 import space_pb2
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.learner import Saved
from bellwire_server.runtime.run import Run
from bellwire_storage.records import Checkpoint, Counts, Episode, Identity, Metric, StorageError
from bellwire_storage.store import Store

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

RECORD_SECONDS = 1.0
CHECKPOINT_SECONDS = 30.0
IDLE_SECONDS = 600.0


@dataclass
class Entry:
    """A run, and how much of it storage has."""

    run: Run
    recorded: Counts
    saved: Counts
    saved_at: float = field(default_factory=time.monotonic)
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)


class Runs:
    """SQL and files are touched from one thread of their own, never from the event loop."""

    def __init__(self, data_dir: Path, database: str | None, device: torch.device, host: Host) -> None:
        self._device, self._host = device, host
        self._store = Store(data_dir, database)
        self._thread = ThreadPoolExecutor(1, "storage")
        self._entries: dict[str, Entry] = {}
        self._changing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Brings the stored runs back, keeps storage up to date, and saves them all at the end."""
        await self._stored(self._store.open)
        for identity in await self._stored(self._store.identities):
            await self._restore(identity)
        keeper = asyncio.create_task(self._keep())
        try:
            yield
        finally:
            keeper.cancel()
            for entry in list(self._entries.values()):
                if _counts(entry.run) != entry.saved or entry.run.waiting:
                    await self._save(entry, requested=False)
                await self._stored(self._store.release_versions, entry.run.identity.id)
            await self._stored(self._store.close)

    def __getitem__(self, name: str) -> Run:
        return self._entry(name).run

    def all(self) -> list[Run]:
        return [entry.run for entry in self._entries.values()]

    async def create(
        self,
        name: str,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        settings: Mapping[str, Any],
    ) -> Run:
        if not (0 < len(name) <= 128 and name.isprintable()):
            raise invalid(f"a run's name must be 1 to 128 printable characters, not {name!r:.140}")
        blueprint = Blueprint.resolve(observation_space, action_space, settings)
        identity = Identity.new(
            name, _to_json(observation_space), _to_json(action_space), blueprint.settings()
        )
        async with self._changing:
            if name in self._entries:
                raise Error(grpc.StatusCode.ALREADY_EXISTS, f'there is already a run "{name}"')
            run = Run(identity, blueprint, self._device, self._host)
            try:
                await run.start(None, 0)
                saved = await run.save()
                await self._stored(self._store.create, identity, saved.tensors, saved.facts)
            except Error:
                run.close()
                raise
            self._entries[name] = Entry(run, _counts(run), _counts(run))
        return run

    async def delete(self, name: str) -> None:
        async with self._changing:
            run = self[name]
            await self._stored(self._store.delete, run.identity.id)
            del self._entries[name]
            run.close()

    async def checkpoint(self, name: str) -> Checkpoint:
        return await self._save(self._entry(name), requested=True)

    async def episodes(self, name: str, limit: int) -> list[Episode]:
        entry = self._entry(name)
        await self._record(entry)
        return await self._stored(self._store.episodes, entry.run.identity.id, limit)

    async def metrics(self, name: str, limit: int) -> list[Metric]:
        entry = self._entry(name)
        await self._record(entry)
        return await self._stored(self._store.metrics, entry.run.identity.id, limit)

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise Error(grpc.StatusCode.NOT_FOUND, f'there is no run "{name:.140}"; create it first')
        return self._entries[name]

    async def _restore(self, identity: Identity) -> None:
        both = _from_json(identity.observation_space), _from_json(identity.action_space)
        run = Run(identity, Blueprint.resolve(*both, identity.settings), self._device, self._host)
        tensors, facts, last_version = await self._stored(self._store.resume, identity.id)
        await run.start(Saved(tensors, facts), last_version)
        self._entries[identity.name] = Entry(run, _counts(run), _counts(run))

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(RECORD_SECONDS)
            for entry in list(self._entries.values()):
                entry.run.expire(IDLE_SECONDS)
                try:
                    await self._record(entry)
                    stale = time.monotonic() - entry.saved_at > CHECKPOINT_SECONDS
                    if stale and _counts(entry.run) != entry.saved:
                        await self._save(entry, requested=False)
                except Error as error:
                    log.warning("Run %r was not saved: %s", entry.run.identity.name, error)

    async def _record(self, entry: Entry) -> None:
        run, counts = entry.run, _counts(entry.run)
        if counts != entry.recorded:
            metrics = run.progress.metrics if counts.updates != entry.recorded.updates else {}
            entry.recorded = counts
            await self._stored(self._store.record, run.identity.id, counts, run.history.drain(), metrics)

    async def _save(self, entry: Entry, requested: bool) -> Checkpoint:
        async with entry.saving:
            saved = await entry.run.save()
            progress = saved.facts["progress"]
            counts = Counts(
                saved.facts["steps"], saved.facts["episodes"], progress["updates"], progress["version"]
            )
            await self._record(entry)
            run_id = entry.run.identity.id
            checkpoint = await self._stored(
                self._store.save, run_id, counts, saved.tensors, saved.facts, requested
            )
            entry.saved, entry.saved_at = counts, time.monotonic()
            return checkpoint

    async def _stored(self, work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return await asyncio.shield(
                asyncio.wrap_future(self._thread.submit(work, *arguments, **keywords))
            )
        except StorageError as error:
            raise unavailable(str(error)) from error


def _counts(run: Run) -> Counts:
    return Counts(run.history.steps, run.history.episodes, run.progress.updates, run.progress.version)


def _to_json(space: spaces.Space) -> dict[str, Any]:
    return json_format.MessageToDict(spaces.to_message(space))


def _from_json(space: dict[str, Any]) -> spaces.Space:
    return spaces.from_message(json_format.ParseDict(space, space_pb2.Space()))
