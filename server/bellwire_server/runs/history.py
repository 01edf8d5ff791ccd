"""Writes a run's counts, episodes and metrics to SQL, and lists them."""

import contextlib

from bellwire.errors import Error
from bellwire_server.runs.run import Run
from bellwire_storage.records import Episode, Metric
from bellwire_storage.store import Store

# The most episodes that wait in memory while the database is failing.
MAX_UNRECORDED = 20_000


async def record(run: Run) -> None:
    """Writes the counts, the episodes that have ended and the latest metrics, if anything has changed."""
    run.pacing.check_open()
    storage = run.storage
    counts = run.counts
    if counts == storage.recorded_counts:
        return
    metrics = run.progress.metrics if counts.updates != storage.recorded_counts.updates else {}
    episodes = [*storage.unrecorded_episodes, *run.statistics.take_records()][-MAX_UNRECORDED:]
    storage.unrecorded_episodes = episodes
    await run.write(Store.record, run.identity, counts, episodes, metrics)
    storage.recorded_counts = counts
    # Another call may have added episodes in the meantime.
    if storage.unrecorded_episodes is episodes:
        storage.unrecorded_episodes = []


async def list_episodes(run: Run, limit: int, evaluation: bool) -> list[Episode]:
    with contextlib.suppress(Error):
        await record(run)
    return await run.archive.call(Store.episodes, run.id, limit, evaluation)


async def list_metrics(run: Run, limit: int) -> list[Metric]:
    with contextlib.suppress(Error):
        await record(run)
    return await run.archive.call(Store.metrics, run.id, limit)
