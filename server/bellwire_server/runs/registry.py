"""The registry of a server's runs, which adds, finds, restores and deletes them."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import grpc
import torch

from bellwire.errors import Error, invalid, too_much, unavailable
from bellwire_server import devices, tasks
from bellwire_server.acting import checkpoint_cache
from bellwire_server.export.exporter import Exporter
from bellwire_server.learning.workers import Worker
from bellwire_server.runs import checkpoints, housekeeping, lifecycle, loading, state
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.names import check_new_run, no_such_run
from bellwire_server.runs.run import Run
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Given
from bellwire_storage import transfers
from bellwire_storage.records import Identity, Tensors
from bellwire_storage.store import Store

log = logging.getLogger(__name__)

MAX_EXPERIENCE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
# How long a run that could not be restored waits for the next try. Other failures wait a minute.
RETRY_SECONDS = {
    grpc.StatusCode.UNAVAILABLE: 0,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 0,
    grpc.StatusCode.DATA_LOSS: math.inf,
}


class UnavailableRun(NamedTuple):
    """A stored run that cannot be served now, with the error that calls to it get."""

    identity: Identity
    error: Error
    retry_at: float = 0  # When to try to restore it, by the monotonic clock.


class Runs:
    """Holds all runs by name. About once a second it tells `report_health` whether the server is healthy."""

    def __init__(
        self,
        archive: Archive,
        device: torch.device,
        worker: Worker,
        *,
        checkpoint_interval: float,
        idle_timeout: float,
        report_health: Callable[[bool], Awaitable[None]] | None = None,
    ) -> None:
        self.exporter = Exporter()
        self._archive = archive
        self._device = device
        self._worker = worker
        self._checkpoint_interval = checkpoint_interval
        self._idle_timeout = idle_timeout
        self._report_health = report_health
        self._runs: dict[str, Run | UnavailableRun] = {}
        self._changing = asyncio.Lock()  # Held while a run is added, restored or deleted.

    @contextlib.asynccontextmanager
    async def opened(self, only: str | None = None) -> AsyncIterator[None]:
        """Restores the stored runs, does their housekeeping during the block, and then saves them all.

        With `only`, as in a cluster's home, just the run of that name is served and the folder is not locked.
        """
        async with contextlib.AsyncExitStack() as stack:
            await self._worker.start(on_death=self._lose_learners)
            stack.callback(self._worker.stop)
            await stack.enter_async_context(self._archive.opened(lock=only is None))
            for identity in await self._archive.identities(only):
                self._runs[identity.name] = UnavailableRun(identity, unavailable("the run is being restored"))
            await self._restore()
            stack.push_async_callback(self._stop_runs)
            stack.callback(self.exporter.stop)
            stack.callback(asyncio.create_task(self._keep_house()).cancel)
            yield

    def __getitem__(self, name: str) -> Run:
        run = self._runs.get(name)
        if isinstance(run, Run):
            return run
        raise no_such_run(name, self._runs) if run is None else Error(run.error.code, run.error.message)

    async def find(self, name: str) -> Run:
        """Returns `self[name]`. This is a coroutine to fit `FindRun`, as a cluster's lookup has to wait."""
        return self[name]

    def all(self) -> list[Run | UnavailableRun]:
        return list(self._runs.values())

    async def create(self, name: str, spec: RunSpec, learned: Tensors | None = None) -> Run:
        _check_memory(spec)
        return await self._add(
            name,
            lambda: lifecycle.create(
                name, spec, learned, device=self._device, worker=self._worker, archive=self._archive
            ),
        )

    async def fork(self, source: str, checkpoint: str, name: str, settings: Given) -> Run:
        """Creates a run from a checkpoint of another, or from its live version if `checkpoint` is empty."""
        if not checkpoint:
            return await self._fork_live_version(self[source], name, settings)
        # The source is read from storage, since in a cluster another process serves it.
        found = await self._archive.identities(source) if source.isprintable() else []
        if not found:
            raise no_such_run(source)
        identity = found[0]
        if isinstance(self._runs.get(source), Run):
            await self[source].find_checkpoint(checkpoint)
        listed = await self._archive.call(Store.checkpoints, identity.id)
        version = checkpoint_cache.find(listed, checkpoint).version
        spec = loading.spec_of(identity)
        learned = await loading.read_learned(self._archive, identity.id, spec, version)
        return await self._create_fork(name, spec, learned, settings)

    async def import_chunk(self, name: str, transfer_id: str, offset: int, data: bytes) -> Run | None:
        """Writes a chunk of an import at `offset`, and returns None.

        An empty chunk ends the import. The run is then created from the file, and returned.
        """
        try:
            self._check_free(name)
            await self._archive.call(transfers.write, transfer_id, offset, data)
            return None if data else await self._add(name, lambda: self._unpack(name, transfer_id))
        except Exception:
            await self._archive.call(transfers.discard, transfer_id)
            raise

    async def delete(self, name: str) -> None:
        async with self._changing:
            run = self._runs.get(name)
            if run is None:
                raise no_such_run(name)
            if isinstance(run, Run):
                await self._delete_served(run)
            else:
                await self._archive.call(Store.delete, run.identity.id)
            del self._runs[name]

    async def _delete_served(self, run: Run) -> None:
        """Deletes a run from storage and closes it. If storage fails, the run goes on being served."""
        # Refusing calls keeps the run from writing to storage in the meantime.
        deleting = unavailable("the run is being deleted")
        run.pacing.closed = deleting
        try:
            await self._archive.call(Store.delete, run.id)
        except Error:
            if run.pacing.closed is deleting:
                run.pacing.closed = None
                run.resume_learning()
            raise
        run.close(no_such_run(run.identity.name))
        run.log("deleted")

    def _served(self) -> list[Run]:
        return [run for run in self._runs.values() if isinstance(run, Run)]

    def _check_free(self, name: str) -> None:
        check_new_run(name, len(self._runs))
        if name in self._runs:
            raise Error(grpc.StatusCode.ALREADY_EXISTS, f'there is already a run "{name}"')

    async def _add(self, name: str, start: Callable[[], Awaitable[Run]]) -> Run:
        async with self._changing:
            self._check_free(name)
            deaths = self._worker.deaths
            run = await start()
            self._runs[name] = run
            run.log("created")
            if self._worker.deaths != deaths:
                self._lose_learner(run)
            return run

    async def _create_fork(self, name: str, source: RunSpec, learned: Tensors, settings: Given) -> Run:
        epsilon = learned["model/epsilon"].item() if "model/epsilon" in learned else None
        return await self.create(name, source.forked(settings, epsilon), learned)

    async def _fork_live_version(self, source: Run, name: str, settings: Given) -> Run:
        """Forks a run as it is now. The source keeps that version as a checkpoint once the fork exists."""
        saved = await state.capture(source, state.ALL_ROWS)
        run = await self._create_fork(name, source.spec, saved.checkpoint.tensors, settings)
        try:
            await checkpoints.keep_learned(source, saved)
        except Error:
            await self.delete(name)
            raise
        return run

    async def _unpack(self, name: str, transfer_id: str) -> Run:
        """Stores and starts the run in a finished import. If it cannot be started whole, nothing is kept."""
        identity = await self._archive.call(transfers.unpack, transfer_id, name)
        try:
            _check_memory(loading.spec_of(identity))
            run = await self._resume(identity)
            if run.damage:
                run.close(invalid(run.damage))
                raise invalid(run.damage)
        except Exception as error:
            storage_failed = isinstance(error, Error) and error.message == self._archive.failure
            await self._archive.call(Store.delete, identity.id, tombstone=False)
            if storage_failed:
                raise
            raise invalid(f"the run in the file cannot be restored: {error}") from error
        return run

    async def _resume(self, identity: Identity) -> Run:
        return await lifecycle.resume(
            identity, device=self._device, worker=self._worker, archive=self._archive
        )

    def _lose_learners(self) -> None:
        log.error("The learner process died. Runs go back to their last checkpoints")
        for run in self._served():
            self._lose_learner(run)
        tasks.start(self._restore())

    def _lose_learner(self, run: Run) -> None:
        error = unavailable("the learner died, and the run is being restored")
        self._runs[run.identity.name] = UnavailableRun(run.identity, error)
        run.close(error)

    async def _restore(self) -> None:
        """Tries to restore each unavailable run whose `retry_at` has passed, even if another fails."""
        async with self._changing:
            for run in self.all():
                if isinstance(run, UnavailableRun) and time.monotonic() >= run.retry_at:
                    try:
                        self._runs[run.identity.name] = await self._resume(run.identity)
                    except Exception as cause:
                        self._runs[run.identity.name] = _still_unavailable(run, cause)

    async def _stop_runs(self) -> None:
        async with self._changing:
            try:
                await tasks.finish_all(lifecycle.stop(run) for run in self._served())
            except Error as failure:
                raise unavailable(f"not every run was saved: {failure}") from failure
            finally:
                for run in self._served():
                    run.close(unavailable("the server is stopping"))

    async def _keep_house(self) -> None:
        """Does a round of housekeeping about once a second. While rounds fail, the server is unhealthy."""
        last_failure = ""
        while True:
            await asyncio.sleep(min(self._checkpoint_interval, 1))
            try:
                await self._do_round(last_round_failed=bool(last_failure))
                last_failure = ""
            except Exception as error:
                if repr(error) != last_failure:
                    log.exception("Housekeeping failed")
                last_failure = repr(error)
                with contextlib.suppress(Exception):
                    await self._report(healthy=False)

    async def _do_round(self, last_round_failed: bool) -> None:
        storage_works = await self._archive.works()
        await self._report(storage_works and not last_round_failed and not devices.failure(self._device))
        for run in self._served():
            await housekeeping.do_jobs(
                run,
                storage_works=storage_works,
                checkpoint_interval=self._checkpoint_interval,
                idle_timeout=self._idle_timeout,
            )
        await tasks.finish(self._restore())
        with contextlib.suppress(Error):
            await self._archive.call(transfers.expire, self._idle_timeout)

    async def _report(self, healthy: bool) -> None:
        if self._report_health:
            await self._report_health(healthy)


def _still_unavailable(run: UnavailableRun, cause: Exception) -> UnavailableRun:
    """Returns the run's entry with the new error and time to retry, and logs the error if it has changed."""
    if isinstance(cause, Error):
        # This is a copy, as the original's traceback holds the run that failed to start.
        error = Error(cause.code, cause.message)
    else:
        error = Error(grpc.StatusCode.DATA_LOSS, f"what is stored of the run cannot be used: {cause!r:.300}")
    if error.message != run.error.message:
        name = run.identity.name
        trace = None if isinstance(cause, Error) else cause
        log.error("Run %r cannot be restored: %s", name, error, extra={"run": name}, exc_info=trace)
    return UnavailableRun(run.identity, error, time.monotonic() + RETRY_SECONDS.get(error.code, 60))


def _check_memory(spec: RunSpec) -> None:
    if spec.settings.experience_bytes > MAX_EXPERIENCE_BYTES:
        raise too_much(
            f"experience_bytes may be {MAX_EXPERIENCE_BYTES:,}, which is half of the server's memory"
        )
