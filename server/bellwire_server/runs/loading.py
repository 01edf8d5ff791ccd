"""Converts stored runs, checkpoints and uploads to the current format.

Only this module calls the migration from format 1.
"""

import grpc

from bellwire.errors import Error
from bellwire_server import format_1
from bellwire_server.runs.archive import Archive
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Contents, Identity, Stored, Tensors, within
from bellwire_storage.store import Store


def spec_of(identity: Identity) -> RunSpec:
    """Returns the spec of a stored run."""
    if identity.damage:
        raise Error(grpc.StatusCode.DATA_LOSS, identity.damage)
    return RunSpec.load(format_1.upgrade_settings(identity))


def checkpoint_of(stored: Stored, spec: RunSpec) -> Contents:
    """Returns a checkpoint in today's format. Every checkpoint that is read passes through here."""
    contents = Contents(stored.tensors, stored.metadata)
    return format_1.upgrade_checkpoint(contents, spec) if stored.format == 1 else contents


def upload_of(stored: Stored) -> Contents:
    """Returns a logged upload in today's format."""
    contents = Contents(stored.tensors, stored.metadata)
    return format_1.upgrade_upload(contents) if stored.format == 1 else contents


async def read_learned(archive: Archive, run_id: str, spec: RunSpec, version: int) -> Tensors:
    """Reads a checkpoint's tensors, which hold all that `Learner.load` takes."""
    return checkpoint_of(await archive.call(Store.read_checkpoint, run_id, version), spec).tensors


async def read_weights(archive: Archive, run_id: str, spec: RunSpec, version: int) -> Tensors:
    """Reads the weights of a checkpoint's model."""
    return within("model", await read_learned(archive, run_id, spec, version))
