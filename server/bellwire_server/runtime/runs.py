"""All of a server's runs."""

import asyncio
import contextlib
import difflib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import grpc
import torch

from bellwire.errors import Error, invalid, too_much, unavailable
from bellwire_server.rules.rule import Given
from bellwire_server.runtime import shelf, tasks
from bellwire_server.runtime.archive import Archive
from bellwire_server.runtime.blueprint import Blueprint
from bellwire_server.runtime.exporter import Exporter
from bellwire_server.runtime.hosts import Host
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.stored_run import StoredRun, check_name
from bellwire_storage import transfers
from bellwire_storage.records import Checkpoint, Identity, Tensors
from bellwire_storage.store import Store

__all__ = ["Checkpoint", "Identity", "Runs"]

log = logging.getLogger(__name__)

MAX_RUNS = 1000
MAX_EXPERIENCE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class Runs:
    def __init__(
        self,
        archive: Archive,
        device: torch.device,
        host: Host,
        checkpoint_interval: float,
        idle_timeout: float,
    ) -> None:
        self._device, self._host, self._archive = device, host, archive
        self._checkpoint_interval, self._idle_timeout = checkpoint_interval, idle_timeout
        # A run that cannot be served has the reason in its place.
        self._runs: dict[str, StoredRun | tuple[Identity, Error]] = {}
        self._changing, self.exporter = asyncio.Lock(), Exporter()
        self.report_health: Callable[[bool], Awaitable[None]] | None = None

    @contextlib.asynccontextmanager
    async def opened(self, only: str | None = None) -> AsyncIterator[None]:
        """Brings the stored runs back, keeps storage up to date, and saves them all at the end.

        In a cluster it is for `only` the run of that name.
        """
        async with self._archive.opened(lock=only is None):
            pending = unavailable("the run is being restored")
            self._runs = {each.name: (each, pending) for each in await self._archive.identities(only)}
            self._host.on_death = self._lose_learners
            await self._restore()
            keeper = asyncio.create_task(self._keep())
            try:
                yield
            finally:
                keeper.cancel()
                self.exporter.stop()
                try:
                    async with self._changing:
                        await tasks.finish_all(stored.stop() for stored in self._live())
                except Error as failure:
                    raise unavailable(f"not every run was saved: {failure}") from failure

    def __getitem__(self, name: str) -> StoredRun:
        stored = self._runs.get(name)
        if isinstance(stored, StoredRun):
            return stored
        raise not_found(name, self._runs) if stored is None else Error(stored[1].code, stored[1].message)

    async def front(self, name: str) -> Run:
        return self[name].run

    def all(self) -> list[tuple[Identity, Run | Error]]:
        return [
            each if isinstance(each, tuple) else (each.run.identity, each.run) for each in self._runs.values()
        ]

    async def create(self, name: str, blueprint: Blueprint, learned: Tensors | None = None) -> Run:
        _check_memory(blueprint)
        return await self._add(name, lambda: StoredRun.create(name, blueprint, learned, *self._means))

    async def fork(self, source: str, checkpoint: str, name: str, settings: Given) -> Run:
        """The source is read from storage, as in a cluster it is another process's."""
        if not (source.isprintable() and (found := await self._archive.identities(source))):
            raise not_found(source)
        version = shelf.find(await self._archive.call(Store.checkpoints, found[0].id), checkpoint).version
        learned = await self._archive.call(Store.tensors, found[0].id, version)
        if "model/epsilon" in learned and "epsilon" not in settings:
            settings = {"epsilon_start": learned["model/epsilon"].item(), **settings}
        return await self.create(name, Blueprint.of(found[0]).changed(settings, also={"seed"}), learned)

    async def take_piece(self, name: str, transfer_id: str, offset: int, data: bytes) -> Run | None:
        """Of a run's file. With no `data` the file is complete, and becomes the run of that name."""
        self._check_free(name)
        await self._archive.call(transfers.write, transfer_id, offset, data)
        return None if data else await self._add(name, lambda: self._unpack(name, transfer_id))

    async def delete(self, name: str) -> None:
        async with self._changing:
            if name not in self._runs:
                raise not_found(name)
            stored, pending = self._runs[name], unavailable("the run is being deleted")
            if isinstance(stored, tuple):
                await self._archive.call(Store.delete, stored[0].id)
            else:
                # Nothing more is asked of storage for the run, unless storage fails to delete it.
                stored.run.closed = pending
                try:
                    await self._archive.call(Store.delete, stored.run.identity.id)
                except Error:
                    if stored.run.closed is pending:
                        stored.run.closed = None
                        stored.run.go_on()
                    raise
                stored.run.close(not_found(name))
                stored.note("deleted")
            del self._runs[name]

    @property
    def _means(self) -> tuple[torch.device, Host, Archive]:
        return self._device, self._host, self._archive

    def _live(self) -> list[StoredRun]:
        return [stored for stored in self._runs.values() if isinstance(stored, StoredRun)]

    def _check_free(self, name: str) -> None:
        check_new(name, len(self._runs))
        if name in self._runs:
            raise Error(grpc.StatusCode.ALREADY_EXISTS, f'there is already a run "{name}"')

    async def _add(self, name: str, make: Callable[[], Awaitable[StoredRun]]) -> Run:
        async with self._changing:
            self._check_free(name)
            deaths = self._host.deaths
            self._runs[name] = stored = await make()
            stored.note("created")
            if self._host.deaths != deaths:
                self._lose(stored)
            return stored.run

    async def _unpack(self, name: str, transfer_id: str) -> StoredRun:
        identity = await self._archive.call(transfers.unpack, transfer_id, name)
        try:
            _check_memory(Blueprint.of(identity))
            await self._archive.call(Store.verify, identity.id)
            stored = await StoredRun.restore(identity, *self._means)
            if stored.run.notice:
                raise invalid(stored.run.notice)
        except Exception as error:
            refusal = invalid(f"the run in the file cannot be restored: {error}")
            self._host.dismiss(identity.id, refusal)
            await self._archive.call(Store.delete, identity.id)
            raise refusal from error
        return stored

    def _lose_learners(self) -> None:
        log.error("The learner process died. Runs go back to their last checkpoints")
        for stored in self._live():
            self._lose(stored)
        tasks.start(self._restore())

    def _lose(self, stored: StoredRun) -> None:
        identity, error = stored.run.identity, unavailable("the learner died, and the run is being restored")
        self._runs[identity.name] = identity, error
        stored.run.close(error)

    async def _restore(self) -> None:
        async with self._changing:
            for identity, error in self.all():
                if isinstance(error, Error) and error.code != grpc.StatusCode.DATA_LOSS:
                    try:
                        self._runs[identity.name] = await StoredRun.restore(identity, *self._means)
                    except Error as failure:
                        self._runs[identity.name] = identity, failure
                        if failure.message != error.message:
                            name = identity.name
                            log.error("Run %r cannot be restored: %s", name, failure, extra={"run": name})

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(min(self._checkpoint_interval, 1))
            for stored in self._live():
                stored.run.actor.expire(self._idle_timeout)
                stored.run.history.tick()
            healthy = await self._archive.healthy()
            if self.report_health:
                await self.report_health(healthy)
            await tasks.finish(self._restore())
            for stored in self._live():
                with contextlib.suppress(Error):
                    await stored.record()
                stale = time.monotonic() - stored.saved_at > self._checkpoint_interval
                if healthy and stale and stored.changed and not stored.saving.locked():
                    # It may have to wait for a long update, which the other runs must not.
                    tasks.start(stored.save(requested=False))


def check_new(name: str, runs: int) -> None:
    """Refuses a run that cannot join that many others."""
    check_name("run", name)
    if runs >= MAX_RUNS:
        raise too_much(f"a server may have {MAX_RUNS:,} runs; delete some")


def not_found(name: str, known: Iterable[str] = ()) -> Error:
    close = difflib.get_close_matches(name[:140], known, n=1)
    hint = f'; did you mean "{close[0]}"?' if close else ""
    return Error(grpc.StatusCode.NOT_FOUND, f'there is no run "{name:.140}"{hint}')


def _check_memory(blueprint: Blueprint) -> None:
    if blueprint.run.experience_bytes > MAX_EXPERIENCE_BYTES:
        raise too_much(
            f"experience_bytes may be {MAX_EXPERIENCE_BYTES:,}, which is half of the server's memory"
        )
