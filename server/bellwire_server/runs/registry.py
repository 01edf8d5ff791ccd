"""All of a server's runs."""

import asyncio
import contextlib
import difflib
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import grpc
import torch

from bellwire.errors import Error, invalid, too_much, unavailable
from bellwire_server import tasks
from bellwire_server.acting import checkpoint_cache as shelf
from bellwire_server.export.exporter import Exporter
from bellwire_server.learning.workers import Host
from bellwire_server.runs import housekeeping, starting
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.run import Run
from bellwire_server.runs.stored_run import StoredRun, check_name
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Given
from bellwire_storage import transfers
from bellwire_storage.records import PEAK, Checkpoint, Identity, Tensors
from bellwire_storage.store import Store

__all__ = ["PEAK", "Checkpoint", "Identity", "Runs"]

log = logging.getLogger(__name__)

MAX_RUNS = 1000
MAX_EXPERIENCE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
# How long a run that could not be restored waits for the next try. Other failures wait a minute.
RETRY_SECONDS = {
    grpc.StatusCode.UNAVAILABLE: 0,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 0,
    grpc.StatusCode.DATA_LOSS: math.inf,
}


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
        self._retry_at: dict[str, float] = {}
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

    async def create(self, name: str, spec: RunSpec, learned: Tensors | None = None) -> Run:
        _check_memory(spec)
        return await self._add(name, lambda: starting.create(name, spec, learned, *self._means))

    async def fork(self, source: str, checkpoint: str, name: str, settings: Given) -> Run:
        """The source is read from storage, as in a cluster it is another process's."""
        if not checkpoint:
            return await self._fork_now(self[source], name, settings)
        if not (source.isprintable() and (found := await self._archive.identities(source))):
            raise not_found(source)
        if isinstance(stored := self._runs.get(source), StoredRun):
            await stored.run.shelf.look_up(checkpoint)
        version = shelf.find(await self._archive.call(Store.checkpoints, found[0].id), checkpoint).version
        learned = await self._archive.call(Store.tensors, found[0].id, version)
        return await self._create_from(found[0], learned, name, settings)

    async def take_piece(self, name: str, transfer_id: str, offset: int, data: bytes) -> Run | None:
        """Appends a piece to an import. An empty piece ends it, and it becomes the run of that name."""
        try:
            self._check_free(name)
            await self._archive.call(transfers.write, transfer_id, offset, data)
            return None if data else await self._add(name, lambda: self._unpack(name, transfer_id))
        except Exception:
            await self._archive.call(transfers.discard, transfer_id)
            raise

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

    async def _create_from(self, source: Identity, learned: Tensors, name: str, settings: Given) -> Run:
        if "model/epsilon" in learned and "epsilon" not in settings:
            settings = {"epsilon_start": learned["model/epsilon"].item(), **settings}
        return await self.create(name, starting.spec_of(source).forked(settings), learned)

    async def _fork_now(self, source: StoredRun, name: str, settings: Given) -> Run:
        """The source keeps the version as a checkpoint, but only once the new run exists."""
        snapshot = await source.snapshot()
        run = await self._create_from(source.run.identity, snapshot.checkpoint.tensors, name, settings)
        try:
            await source.keep(snapshot)
        except Error:
            await self.delete(name)
            raise
        return run

    async def _unpack(self, name: str, transfer_id: str) -> StoredRun:
        identity = await self._archive.call(transfers.unpack, transfer_id, name)
        try:
            _check_memory(RunSpec.load(identity))
            stored = await starting.restore(identity, *self._means)
            if stored.run.notice:
                raise invalid(stored.run.notice)
        except Exception as error:
            refusal = invalid(f"the run in the file cannot be restored: {error}")
            if isinstance(error, Error) and self._archive.failure == error.message:
                # Storage is at fault, and not the file.
                refusal = error
            self._host.dismiss(identity.id, refusal)
            await self._archive.call(Store.delete, identity.id, tombstone=False)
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
        """Tries again to restore the runs that cannot be served. No failure of one reaches the others."""
        async with self._changing:
            for identity, error in self.all():
                if isinstance(error, Error) and time.monotonic() >= self._retry_at.get(identity.id, 0):
                    try:
                        self._runs[identity.name] = await starting.restore(identity, *self._means)
                    except Exception as failure:
                        self._fail(identity, failure, error)

    def _fail(self, identity: Identity, cause: Exception, before: Error) -> None:
        name, unforeseen = identity.name, not isinstance(cause, Error)
        error = cause if isinstance(cause, Error) else _unreadable(cause)
        self._runs[name] = identity, error
        self._retry_at[identity.id] = time.monotonic() + RETRY_SECONDS.get(error.code, 60)
        if error.message != before.message:
            trace = cause if unforeseen else None
            log.error("Run %r cannot be restored: %s", name, error, extra={"run": name}, exc_info=trace)

    async def _keep(self) -> None:
        """The housekeeping. A failure is logged and shown, and the next round comes all the same."""
        failure = ""
        while True:
            await asyncio.sleep(min(self._checkpoint_interval, 1))
            try:
                healthy = await self._archive.healthy()
                await self._report(healthy and not failure)
                for stored in self._live():
                    await housekeeping.attend(stored, healthy, self._checkpoint_interval, self._idle_timeout)
                await tasks.finish(self._restore())
                with contextlib.suppress(Error):
                    await self._archive.call(transfers.expire, self._idle_timeout)
                failure = ""
            except Exception as error:
                if repr(error) != failure:
                    log.exception("Housekeeping failed")
                failure = repr(error)
                with contextlib.suppress(Exception):
                    await self._report(False)

    async def _report(self, healthy: bool) -> None:
        if self.report_health:
            await self.report_health(healthy)


def check_new(name: str, runs: int) -> None:
    """Refuses a run that cannot join that many others."""
    check_name("run", name)
    if runs >= MAX_RUNS:
        raise too_much(f"a server may have {MAX_RUNS:,} runs; delete some")


def not_found(name: str, known: Iterable[str] = ()) -> Error:
    close = difflib.get_close_matches(name[:140], known, n=1)
    hint = f'; did you mean "{close[0]}"?' if close else ""
    return Error(grpc.StatusCode.NOT_FOUND, f'there is no run "{name:.140}"{hint}')


def _unreadable(cause: Exception) -> Error:
    return Error(grpc.StatusCode.DATA_LOSS, f"what is stored of the run cannot be used: {cause!r:.300}")


def _check_memory(spec: RunSpec) -> None:
    if spec.settings.experience_bytes > MAX_EXPERIENCE_BYTES:
        raise too_much(
            f"experience_bytes may be {MAX_EXPERIENCE_BYTES:,}, which is half of the server's memory"
        )
