"""Takes uploads into a run. Each is written to disk first, so whatever is acknowledged outlives a crash."""

import contextlib
from collections.abc import Iterable

from bellwire_server import tasks
from bellwire_server.experience.tape import Tape
from bellwire_server.experience.uploads import Upload
from bellwire_server.runs import loading
from bellwire_server.runs.pacing import Mode
from bellwire_server.runs.run import Run, check_usable
from bellwire_storage.records import Contents, Stored
from bellwire_storage.store import Store


async def receive(run: Run, request_id: str, upload: Upload, version: int | None) -> None:
    """Writes an upload to disk and sends it to the learner. In lockstep, it also waits for the learning.

    A retry with the same `request_id` counts once. `version` is the run's version that chose the upload's
    actions, or None if that is not known.
    """
    with run.pacing.waiting_upload(upload.tape):
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(run.uploads.turn)
            if request_id not in run.uploads.request_ids:
                check_usable(upload.tape, run.spec, in_parts=bool(upload.episodes))
                run.uploads.assembler.check(upload)
                await run.pacing.wait_for_room(upload.tape)
                # From here the upload completes, and holds the lock, even if the caller is cancelled.
                await tasks.shield(_commit(run, request_id, upload, version, turn.pop_all()))
    if run.pacing.mode is Mode.LOCKSTEP:
        await run.pacing.catch_up()


def replay(run: Run, logged: list[Stored], last_number: int) -> None:
    """Applies again the `logged` uploads, which came after the checkpoint that the run resumed from.

    `last_number` is the number of the latest upload, even if its file is lost. Where an upload is lost, all
    open episodes are truncated, so that none is joined across the gap.
    """
    uploads = run.uploads
    for stored in logged:
        tensors, metadata = loading.upload_of(stored)
        none_lost = metadata["number"] == uploads.count + 1
        _cut(run, metadata["begun"] if none_lost else uploads.assembler.open)
        upload = Upload(Tape(**tensors), metadata["episodes"])
        _accept(run, metadata["number"], metadata["request_id"], upload, version=None)
    if uploads.count != last_number:
        _cut(run, uploads.assembler.open)
        uploads.count = last_number


def expire(run: Run, idle_seconds: float) -> None:
    """Truncates the uploaded episodes that have had no new part for `idle_seconds`."""
    _cut(run, run.uploads.assembler.silent(idle_seconds))


async def _commit(
    run: Run, request_id: str, upload: Upload, version: int | None, turn: contextlib.AsyncExitStack
) -> None:
    async with turn:
        number = run.uploads.count + 1
        metadata = {
            "number": number,
            "request_id": request_id,
            "episodes": upload.episodes,
            # An expiry is not logged, so `replay` learns from this list which names were free again.
            "begun": [name for name in upload.episodes if name and name not in run.uploads.assembler.open],
        }
        await run.write(Store.log_upload, run.id, number, Contents(dict(upload.tape.columns), metadata))
        run.pacing.check_open()
        _accept(run, number, request_id, upload, version)


def _accept(run: Run, number: int, request_id: str, upload: Upload, version: int | None) -> None:
    """Counts a logged upload, and sends the learner as much of it as is ready."""
    run.uploads.count = number
    run.uploads.request_ids[request_id] = None
    assembled = run.uploads.assembler.add(upload)
    run.statistics.count_upload(upload.tape.transitions, assembled.returns, assembled.lengths, version)
    for tape in assembled.tapes:
        run.send(tape, stepped=False)


def _cut(run: Run, names: Iterable[str]) -> None:
    """Truncates the named episodes that are open, and sends the learner their steps that were held back."""
    assembler = run.uploads.assembler
    for name in list(names):
        if name in assembler.open:
            run.edits += 1
            for tape in assembler.cut(name):
                run.send(tape, stepped=False)
