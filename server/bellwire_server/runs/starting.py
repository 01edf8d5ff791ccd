"""Starts a run: a new one, or one that storage has."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import grpc
import torch

from bellwire.errors import Error, unavailable
from bellwire_server.acting.peak import Best
from bellwire_server.experience.tape import Tape
from bellwire_server.experience.uploads import Upload
from bellwire_server.learning.workers import Host
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.run import Run
from bellwire_server.runs.stored_run import StoredRun
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Identity, Resumed, Tensors, within
from bellwire_storage.store import Store


async def create(
    name: str,
    spec: RunSpec,
    learned: Tensors | None,
    device: torch.device,
    host: Host,
    archive: Archive,
) -> StoredRun:
    """`learned` is a checkpoint to start from."""
    identity = spec.identity(name)
    run = Run(identity, spec, device, functools.partial(_weights, archive, identity.id), host)
    with _closed_on_failure(run):
        await run.start(None, 0)
        if learned:
            await run.load(learned)
        run.shelf.checkpoints = await archive.call(Store.create, identity, run.counts, await run.save(0))
    return StoredRun(run, archive, 0)


async def restore(identity: Identity, device: torch.device, host: Host, archive: Archive) -> StoredRun:
    """From its last good checkpoint, and the uploads that were acknowledged after it."""
    # A run that this server cannot build is refused before anything is written.
    spec_of(identity)
    resumed = await archive.call(Store.resume, identity.id)
    fetch = functools.partial(_weights, archive, identity.id)
    run = Run(resumed.identity, spec_of(resumed.identity), device, fetch, host)
    run.shelf.checkpoints = resumed.checkpoints
    for each in resumed.checkpoints:
        if each.score:
            run.history.peak.best = Best(each.version, each.steps, each.score)
    with _closed_on_failure(run):
        if resumed.weights_only:
            await run.start_from_weights(resumed.saved.checkpoint.tensors, resumed.counts)
        else:
            await run.start(resumed.saved, resumed.counts.version)
        stored = StoredRun(run, archive, resumed.saved.span[1])
        _accept_again(run, resumed)
    if resumed.damage:
        run.edits += 1
        run.notice = f"the run was restored from what was left: {'; '.join(resumed.damage)}"
        stored.note(run.notice, logging.ERROR)
    return stored


async def _weights(archive: Archive, run_id: str, version: int) -> Tensors:
    return within("model", await archive.call(Store.tensors, run_id, version))


def spec_of(identity: Identity) -> RunSpec:
    if identity.damage:
        raise Error(grpc.StatusCode.DATA_LOSS, identity.damage)
    return RunSpec.load(identity)


@contextlib.contextmanager
def _closed_on_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception:
        run.close(unavailable("the run could not be started"))
        raise


def _accept_again(run: Run, resumed: Resumed) -> None:
    """Takes in the uploads that came after the checkpoint. No episode is joined across one that is lost."""
    for tensors, facts in resumed.uploads:
        run.cut_uploads(facts.get("begun", []) if facts["number"] == run.uploads + 1 else None)
        run.accept(facts["number"], facts["request_id"], Upload(Tape(**tensors), facts["episodes"]))
    if run.uploads != resumed.last_upload:
        run.cut_uploads()
        run.uploads = resumed.last_upload
