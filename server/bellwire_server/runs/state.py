"""The layout of a checkpoint: what is added to the learner's part, and how it is read back.

| Key of the metadata | Tensors     | Holds                                                       |
| "statistics"        |             | counts of steps and episodes, and recent returns            |
| "actor"             | actor/*     | random state, the bandit and, after a clean stop, episodes  |
| "assembler"         | assembler/* | the uploaded episodes that wait for more parts              |
| "uploads"           |             | how many uploads were taken in, and the latest request ids  |
"""

from bellwire_server.runs.run import Run
from bellwire_storage.records import Contents, Counts, Saved, under, within

# Pass this to `capture` as `rows_saved` to leave out all experience.
ALL_ROWS = 2**62


async def capture(run: Run, rows_saved: int) -> Saved:
    """Returns the run's state for a checkpoint.

    The actor's state and the counts are taken at once, and the learner's state once it has finished the calls
    already sent to it. The first `rows_saved` rows of experience are left out.
    """
    actor = run.actor.save()
    assembler = run.uploads.assembler.save()
    statistics = run.statistics.save()
    # A checkpoint does not hold the steps that actors are still collecting.
    statistics["dropped"] += run.uncollected
    uploads = {"count": run.uploads.count, "request_ids": list(run.uploads.request_ids)}

    saved = await run.save_learner(rows_saved)
    saved.checkpoint.tensors.update(under("actor", actor.tensors) | under("assembler", assembler.tensors))
    saved.checkpoint.metadata.update(
        statistics=statistics, actor=actor.metadata, assembler=assembler.metadata, uploads=uploads
    )
    return saved


async def restore(run: Run, saved: Saved, version: int) -> None:
    """Starts a run from what `capture` returned, and calls its weights `version`."""
    tensors, metadata = saved.checkpoint
    run.statistics.restore(metadata["statistics"])
    # Only a clean stop leaves the version as it was saved.
    clean_stop = version == metadata["progress"]["version"]
    run.actor.restore(Contents(within("actor", tensors), metadata["actor"]), resume_episodes=clean_stop)
    run.uploads.assembler.restore(Contents(within("assembler", tensors), metadata["assembler"]))
    run.uploads.count = metadata["uploads"]["count"]
    run.uploads.request_ids.update(dict.fromkeys(metadata["uploads"]["request_ids"]))
    await run.start_learner(saved, version)


def counts_of(saved: Saved) -> Counts:
    statistics = saved.checkpoint.metadata["statistics"]
    progress = saved.checkpoint.metadata["progress"]
    return Counts(
        steps=statistics["steps"],
        episodes=statistics["episodes"],
        updates=progress["updates"],
        version=progress["version"],
        evaluations=statistics["evaluations"],
    )


def uploads_of(saved: Saved) -> int:
    """Returns how many uploads the saved run had taken in."""
    return int(saved.checkpoint.metadata["uploads"]["count"])
