"""The jobs that are done for each run about once a second, whether or not anyone calls it."""

import contextlib
import logging
import time
from collections.abc import Iterator

from bellwire.errors import Error
from bellwire_server import tasks
from bellwire_server.runs import checkpoints, history, uploads
from bellwire_server.runs.run import Run

log = logging.getLogger(__name__)

SAVING = "saving a checkpoint"
# Housekeeping spends no more than this share of its time on writing a run's peak.
PEAK_TIME_SHARE = 0.05


async def do_jobs(run: Run, *, storage_works: bool, checkpoint_interval: float, idle_timeout: float) -> None:
    """Expires a run's idle episodes, writes its history and its peak, and starts a checkpoint if one is due.

    A job that fails does not stop the others.
    """
    with _job(run, "ending idle episodes"):
        run.statistics.sample_rate()
        run.actor.expire(idle_timeout)
        uploads.expire(run, idle_timeout)
    with _job(run, "recording episodes"):
        await history.record(run)
    with _job(run, "keeping the peak"):
        run.update_peak()
        started = time.monotonic()
        if storage_works and started >= run.storage.peak_due_at:
            await run.save_peak()
            run.storage.peak_due_at = started + (time.monotonic() - started) / PEAK_TIME_SHARE
    due = time.monotonic() - run.storage.saved_at > checkpoint_interval
    if not checkpoints.has_unsaved_changes(run):
        run.failing_jobs.pop(SAVING, None)
    elif storage_works and due and not run.storage.saving.locked():
        # Saving may have to wait for a long update, and the other runs' jobs must not wait with it.
        tasks.start(_save(run))


async def _save(run: Run) -> None:
    with _job(run, SAVING):
        await checkpoints.save(run)


@contextlib.contextmanager
def _job(run: Run, job: str) -> Iterator[None]:
    """Shows a failure of the block in the run's `problem`, until the job next succeeds."""
    try:
        yield
    except Exception as error:
        # The archive logs storage's own failures, which arrive here as Errors.
        foreseen = isinstance(error, Error)
        if not (foreseen or job in run.failing_jobs):
            name = run.identity.name
            log.exception("Run %r: %s failed", name, job, extra={"run": name})
        run.failing_jobs[job] = f"{job} failed: {error if foreseen else repr(error)}"
    else:
        run.failing_jobs.pop(job, None)
