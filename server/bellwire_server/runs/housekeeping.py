"""What is done for each run about once a second, whether or not anyone calls it."""

import contextlib
import logging
import time
from collections.abc import Iterator

from bellwire.errors import Error
from bellwire_server import tasks
from bellwire_server.runs.run import Run
from bellwire_server.runs.stored_run import StoredRun

log = logging.getLogger(__name__)

SAVING = "saving a checkpoint"


async def attend(stored: StoredRun, healthy: bool, checkpoint_interval: float, idle_timeout: float) -> None:
    """Each job fails on its own. Checkpoints are written only while storage is `healthy`."""
    run = stored.run
    with _job(run, "ending idle episodes"):
        run.history.tick()
        run.expire(idle_timeout)
    with _job(run, "recording episodes"):
        await stored.record()
    with _job(run, "keeping the peak"):
        run.update_peak()
        if healthy and time.monotonic() >= stored.peak_due_at:
            await stored.keep_peak()
    stale = time.monotonic() - stored.saved_at > checkpoint_interval
    if healthy and stale and stored.changed and not stored.saving.locked():
        # It may have to wait for a long update, which the other runs must not.
        tasks.start(_save(stored))
    elif not stored.changed:
        run.failures.pop(SAVING, None)


async def _save(stored: StoredRun) -> None:
    with _job(stored.run, SAVING):
        await stored.save(requested=False)


@contextlib.contextmanager
def _job(run: Run, job: str) -> Iterator[None]:
    """A failure is the run's problem until the job next succeeds. The archive logs storage's own."""
    try:
        yield
    except Exception as error:
        foreseen = isinstance(error, Error)
        if not (foreseen or job in run.failures):
            name = run.identity.name
            log.exception("Run %r: %s failed", name, job, extra={"run": name})
        run.failures[job] = f"{job} failed: {error if foreseen else repr(error)}"
    else:
        run.failures.pop(job, None)
