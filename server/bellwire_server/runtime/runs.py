"""All of a server's runs."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import grpc
import torch

from bellwire.errors import Error, invalid, too_much, unavailable
from bellwire.spaces import Space
from bellwire_server.experience.uploads import Upload
from bellwire_server.rules.rule import Given
from bellwire_server.runtime.archive import Archive
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.devices import to_array
from bellwire_server.runtime.exporter import Exporter
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.stored_run import StoredRun
from bellwire_storage.records import Checkpoint, Episode, Identity, Metric
from bellwire_storage.store import Store

__all__ = ["Identity", "Runs"]

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_RUNS = 1000
MAX_EXPERIENCE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class Runs:
    """A change that its caller stops waiting for is still finished, never left halfway."""

    def __init__(
        self,
        data_dir: Path,
        database: str | None,
        device: torch.device,
        host: Host,
        checkpoint_interval: float,
        idle_timeout: float,
    ) -> None:
        self._device, self._host, self._archive = device, host, Archive(data_dir, database)
        self._checkpoint_interval, self._idle_timeout = checkpoint_interval, idle_timeout
        self._identities: dict[str, Identity] = {}
        # A run that cannot be served has the reason in its place.
        self._runs: dict[str, StoredRun | Error] = {}
        self._changing, self._exporter = asyncio.Lock(), Exporter()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.report_health: Callable[[bool], Awaitable[None]] | None = None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Brings the stored runs back, keeps storage up to date, and saves them all at the end."""
        await self._archive.call(Store.open)
        self._identities = {
            identity.name: identity for identity in await self._archive.call(Store.identities)
        }
        self._runs = dict.fromkeys(self._identities, unavailable("the run is being restored"))
        self._host.on_death = self._lose_learners
        await self._restore()
        keeper = asyncio.create_task(self._keep())
        try:
            yield
        finally:
            keeper.cancel()
            self._exporter.stop()
            async with self._changing:
                failures = await asyncio.gather(
                    *(stored.stop() for stored in self._live()), return_exceptions=True
                )
            await self._archive.call(Store.close)
            if failure := next(filter(None, failures), None):
                raise unavailable(f"not every run was saved: {failure}") from failure

    def __getitem__(self, name: str) -> Run:
        return self._stored(name).run

    def all(self) -> list[tuple[Identity, Run | Error]]:
        return [
            (self._identities[name], run if isinstance(run, Error) else run.run)
            for name, run in self._runs.items()
        ]

    async def create(self, name: str, observation_space: Space, action_space: Space, settings: Given) -> Run:
        if not (0 < len(name) <= 128 and name.isprintable()):
            raise invalid(f"a run's name must be 1 to 128 printable characters, not {name!r:.140}")
        blueprint = Blueprint.resolve(observation_space, action_space, settings)
        if blueprint.run.experience_bytes > MAX_EXPERIENCE_BYTES:
            raise too_much(
                f"experience_bytes may be {MAX_EXPERIENCE_BYTES:,}, which is half of the server's memory"
            )
        return await asyncio.shield(self._start(self._create(name, blueprint)))

    async def delete(self, name: str) -> None:
        await asyncio.shield(self._start(self._delete(name)))

    async def upload(self, name: str, request_id: str, upload: Upload) -> None:
        await self._stored(name).upload(request_id, upload)

    async def checkpoint(self, name: str) -> Checkpoint:
        return await asyncio.shield(self._start(self._stored(name).save(requested=True)))

    async def export(self, name: str) -> tuple[bytes, int]:
        """Returns the version that is acting as an ONNX file, and its number."""
        run = self[name]
        version, weights = run.actor.version, to_array(run.actor.model.flat)
        return await self._exporter.export(run.blueprint, weights, version), version

    async def episodes(self, name: str, limit: int, evaluation: bool) -> list[Episode]:
        stored = self._stored(name)
        await stored.record()
        return await self._archive.call(Store.episodes, stored.run.identity.id, limit, evaluation)

    async def metrics(self, name: str, limit: int) -> list[Metric]:
        stored = self._stored(name)
        await stored.record()
        return await self._archive.call(Store.metrics, stored.run.identity.id, limit)

    def _stored(self, name: str) -> StoredRun:
        stored = self._runs.get(name)
        if isinstance(stored, StoredRun):
            return stored
        raise _not_found(name) if stored is None else Error(stored.code, stored.message)

    def _live(self) -> list[StoredRun]:
        return [stored for stored in self._runs.values() if isinstance(stored, StoredRun)]

    async def _create(self, name: str, blueprint: Blueprint) -> Run:
        async with self._changing:
            if name in self._runs:
                raise Error(grpc.StatusCode.ALREADY_EXISTS, f'there is already a run "{name}"')
            if len(self._runs) >= MAX_RUNS:
                raise too_much(f"a server may have {MAX_RUNS:,} runs; delete some")
            deaths = self._host.deaths
            stored = await StoredRun.create(name, blueprint, self._device, self._host, self._archive)
            self._identities[name], self._runs[name] = stored.run.identity, stored
            if self._host.deaths != deaths:
                self._lose(stored)
            return stored.run

    async def _delete(self, name: str) -> None:
        async with self._changing:
            if name not in self._runs:
                raise _not_found(name)
            stored, pending = self._runs[name], unavailable("the run is being deleted")
            # Nothing more is asked of storage for the run, unless storage fails to delete it.
            if isinstance(stored, StoredRun):
                stored.run.closed = pending
            try:
                await self._archive.call(Store.delete, self._identities[name].id)
            except Error:
                if isinstance(stored, StoredRun) and stored.run.closed is pending:
                    stored.run.closed = None
                    stored.run.go_on()
                raise
            if isinstance(stored, StoredRun):
                stored.run.close(_not_found(name))
            del self._runs[name], self._identities[name]

    def _lose_learners(self) -> None:
        log.error("The learner process died. Runs go back to their last checkpoints")
        for stored in self._live():
            self._lose(stored)
        self._start(self._restore())

    def _lose(self, stored: StoredRun) -> None:
        self._runs[stored.run.identity.name] = error = unavailable(
            "the learner died, and the run is being restored"
        )
        stored.run.close(error)

    async def _restore(self) -> None:
        async with self._changing:
            for name, error in list(self._runs.items()):
                if isinstance(error, Error) and error.code != grpc.StatusCode.DATA_LOSS:
                    try:
                        self._runs[name] = await StoredRun.restore(
                            self._identities[name], self._device, self._host, self._archive
                        )
                    except Error as failure:
                        self._runs[name] = failure
                        if failure.message != error.message:
                            log.error("Run %r cannot be restored: %s", name, failure)

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(min(self._checkpoint_interval, 1))
            for stored in self._live():
                stored.run.actor.expire(self._idle_timeout)
            healthy = await self._archive.healthy()
            if self.report_health:
                await self.report_health(healthy)
            await asyncio.shield(self._start(self._restore()))
            for stored in self._live():
                with contextlib.suppress(Error):
                    await stored.record()
                stale = time.monotonic() - stored.saved_at > self._checkpoint_interval
                if healthy and stale and stored.changed and not stored.saving.locked():
                    # It may have to wait for a long update, which the other runs must not.
                    self._start(stored.save(requested=False))

    def _start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        def done(task: "asyncio.Task[T]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and not isinstance(task.exception(), Error | None):
                log.error("Background work failed", exc_info=task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task


def _not_found(name: str) -> Error:
    return Error(grpc.StatusCode.NOT_FOUND, f'there is no run "{name:.140}"; create it first')
