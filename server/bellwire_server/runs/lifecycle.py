"""Creates, resumes, changes, exports and stops one run, and keeps storage in agreement with it."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from bellwire.errors import not_now, unavailable
from bellwire_server.acting.peak import Best
from bellwire_server.learning.workers import Worker
from bellwire_server.runs import checkpoints, loading, state, stepping, uploads
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.run import Run
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Given
from bellwire_storage import transfers
from bellwire_storage.records import Counts, Identity, Saved, Tensors
from bellwire_storage.store import Store


async def create(
    name: str,
    spec: RunSpec,
    learned: Tensors | None,
    *,
    device: torch.device,
    worker: Worker,
    archive: Archive,
) -> Run:
    """Starts and stores a new run. A fork passes the tensors of a checkpoint as `learned`."""
    run = Run(spec.identity(name), spec, device, worker, archive)
    with _closed_on_failure(run):
        await run.start_learner(None, version=0)
        if learned:
            await run.load(learned)
        saved = await state.capture(run, rows_saved=0)
        run.checkpoints.listed = await archive.call(Store.create, run.identity, run.counts, saved)
    _mark_stored(run, rows=0)
    return run


async def resume(identity: Identity, *, device: torch.device, worker: Worker, archive: Archive) -> Run:
    """Starts a stored run from its last good checkpoint, and the uploads that were acknowledged after it."""
    # A run that this server cannot build is refused before anything is written.
    loading.spec_of(identity)
    resumed = await archive.call(Store.resume, identity.id)
    run = Run(resumed.identity, loading.spec_of(resumed.identity), device, worker, archive)
    run.checkpoints.listed = resumed.checkpoints
    for each in resumed.checkpoints:
        if each.score:
            run.statistics.peak.best = Best(each.version, each.steps, each.score)
    with _closed_on_failure(run):
        checkpoint = loading.checkpoint_of(resumed.checkpoint, run.spec)
        experience = resumed.experience
        if resumed.weights_only:
            await _start_from_weights(run, checkpoint.tensors, resumed.counts)
        else:
            saved = Saved(checkpoint, experience.segments, experience.span, experience.gaps)
            await state.restore(run, saved, resumed.counts.version)
        _mark_stored(run, rows=experience.span[1])
        uploads.replay(run, resumed.uploads, resumed.last_upload)
    if resumed.damage:
        # This makes housekeeping write an intact checkpoint.
        run.edits += 1
        run.damage = f"the run was restored from what was left: {'; '.join(resumed.damage)}"
        run.log(run.damage, logging.ERROR)
    return run


async def change(run: Run, settings: Given, paused: bool | None) -> None:
    """Changes live settings, or pauses or unpauses the run. The change is stored before it applies."""
    async with run.storage.changing, contextlib.AsyncExitStack() as locks:
        spec = run.spec.changed(settings)
        newly_needed = spec.needs & ~run.spec.needs
        if newly_needed:
            await locks.enter_async_context(run.uploads.turn)
            if run.uploads.count:
                raise not_now(
                    f"with this change the rule needs {str(newly_needed.name).lower()}, which the run's "
                    "uploads did not have to have; fork the run with these settings"
                )
        old = run.identity
        new = old._replace(settings=spec.in_force(), paused=old.paused if paused is None else paused)
        await run.write(Store.change, new)
        await run.change(new, spec)
        before = dict(old.settings, paused=old.paused)
        after = dict(new.settings, paused=new.paused)
        run.log(f"changed to {dict(sorted(after.items() - before.items()))}")


async def export_chunk(run: Run, transfer_id: str, offset: int) -> bytes:
    """Returns a chunk of the run's export file. Asking for the first chunk saves the run and packs it."""
    if not offset:
        stepping.flush(run)
        await run.save_peak()
        intact = await run.archive.call(Store.is_intact, run.id)
        if checkpoints.has_unsaved_changes(run) or run.busy or not intact:
            await checkpoints.save(run, rewrite_experience=not intact)
        await run.write(transfers.pack, run.id, transfer_id)
    return await run.archive.call(transfers.read, transfer_id, offset)


async def stop(run: Run) -> None:
    """Stops learning, and saves all that the run has, for a clean shutdown."""
    run.pacing.stop()
    run.statistics.peak.conclude(run.statistics.steps, run.count_agents())
    # Open episodes are saved if the policy or the novelty bonus remembers something about them.
    remembers = run.actor.episodes.has_policy_state or run.spec.settings.episodic
    parked = remembers and run.actor.park()
    if run.spec.whole_episodes or not parked:
        run.actor.expire_all()
    stepping.flush(run)
    async with run.uploads.turn:
        try:
            await run.save_peak()
        finally:
            if parked or checkpoints.has_unsaved_changes(run) or run.busy:
                await checkpoints.save(run)
        await run.archive.call(Store.release_versions, run.id, run.storage.saved_counts.version)


async def _start_from_weights(run: Run, learned: Tensors, counts: Counts) -> None:
    """Starts a run from a checkpoint that holds only weights. Its steps so far count as dropped."""
    run.statistics.steps = counts.steps
    run.statistics.dropped = counts.steps
    run.statistics.training.count = counts.episodes
    run.statistics.evaluation.count = counts.evaluations
    await run.start_learner(None, counts.version)
    await run.load(learned)


def _mark_stored(run: Run, rows: int) -> None:
    """Notes that storage has the run as it is now, with that many rows of its experience."""
    run.storage.saved_counts = run.counts
    run.storage.recorded_counts = run.counts
    run.storage.saved_rows = rows


@contextlib.contextmanager
def _closed_on_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception:
        run.close(unavailable("the run could not be started"))
        raise
