"""Saves, names, deletes and restores a run's checkpoints."""

import time

from bellwire.errors import Error
from bellwire_server.runs import history, loading, state
from bellwire_server.runs.archive import SPARE_BYTES
from bellwire_server.runs.names import check_checkpoint_name
from bellwire_server.runs.run import Run
from bellwire_storage.records import PEAK, Checkpoint, Saved
from bellwire_storage.store import Store


def has_unsaved_changes(run: Run) -> bool:
    return run.counts != run.storage.saved_counts or run.edits != run.storage.saved_edits


async def save(
    run: Run, *, requested: bool = False, name: str = "", rewrite_experience: bool = False
) -> Checkpoint:
    """Writes a checkpoint, and returns its entry. If a user `requested` it, it is kept until it is deleted.

    Experience that an earlier checkpoint wrote is left out, unless `rewrite_experience` is set.
    """
    storage = run.storage
    async with storage.saving:
        edits = run.edits
        saved = await state.capture(run, 0 if rewrite_experience else storage.saved_rows)
        counts = state.counts_of(saved)
        await history.record(run)
        run.checkpoints.listed = await run.write(
            Store.save, run.id, counts, state.uploads_of(saved), saved, requested=requested, name=name
        )
        storage.saved_counts = counts
        storage.saved_edits = edits
        storage.saved_rows = saved.span[1]
        storage.saved_at = time.monotonic()
        return run.checkpoints.find(str(counts.version))


async def keep_learned(run: Run, saved: Saved) -> None:
    """Keeps the tensors of a captured state as a checkpoint, which can be queried but not resumed from."""
    counts = state.counts_of(saved)
    run.checkpoints.listed = await run.write(Store.keep, run.id, counts, saved.checkpoint.tensors, score=None)


async def create_checkpoint(run: Run, name: str) -> Checkpoint:
    if name:
        check_checkpoint_name(name)
    checkpoint = await save(run, requested=True, name=name)
    if name:
        run.log(f"{name!r} now names version {checkpoint.version}")
    return checkpoint


async def list_checkpoints(run: Run) -> list[Checkpoint]:
    await run.refresh_peak()
    return run.checkpoints.listed


async def name_checkpoint(run: Run, name: str, checkpoint: str) -> None:
    """Moves a name to a checkpoint, or removes the name if `checkpoint` is empty."""
    check_checkpoint_name(name)
    async with run.storage.changing:
        if not checkpoint:
            await _remove_name(run, name)
            return
        # Loading the checkpoint first proves that it can be read, and spares queries a wait for the disk.
        version = (await run.snapshot(checkpoint)).version
        async with run.storage.saving_peak:
            run.checkpoints.listed = await run.write(Store.name, run.id, name, version)
        run.log(f"{name!r} now names version {version}")


async def delete_checkpoint(run: Run, checkpoint: str) -> None:
    async with run.storage.changing:
        found = await run.find_checkpoint(checkpoint)
        run.checkpoints.listed = await run.write(Store.delete_checkpoint, run.id, found.version)


async def restore_checkpoint(run: Run, checkpoint: str) -> int:
    """Loads a checkpoint's weights as a new version of the run, saves the run, and returns that version.

    If saving fails, the earlier weights are loaded again.
    """
    found = await run.find_checkpoint(checkpoint)
    learned = await loading.read_learned(run.archive, run.id, run.spec, found.version)
    before = await state.capture(run, run.storage.saved_rows)
    # The weights change only once storage has shown that it has room to save the result.
    await run.write(Store.probe, before.nbytes + SPARE_BYTES)
    version = await run.load(learned)
    try:
        await save(run)
    except Error:
        await run.load(before.checkpoint.tensors)
        raise
    run.log(f"restored to version {found.version}, as version {version}")
    return version


async def _remove_name(run: Run, name: str) -> None:
    await run.find_checkpoint(name)
    async with run.storage.saving_peak:
        run.checkpoints.listed = await run.write(Store.name, run.id, name, None)
        if name == PEAK and not any(each.score for each in run.checkpoints.listed):
            # Storage has forgotten all scores, so the search for the peak starts over.
            run.statistics.peak.best = None
    run.log(f"{name!r} names nothing now")
