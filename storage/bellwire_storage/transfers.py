"""Exports and imports a run as one file, a chunk at a time.

The file is a zip of a data folder that holds just that run, in SQLite. So the migrations that open an old
data folder open an old export too.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bellwire_storage import disk, manifests
from bellwire_storage.failures import failing
from bellwire_storage.records import DiskFull, Identity, StorageError, Unreadable
from bellwire_storage.store import Store

CHUNK_BYTES = 3 * 2**20
# What opening a file that is not an export may raise.
NOT_AN_EXPORT = zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError, StorageError


class BadTransfer(StorageError):
    """What the caller sent or asked for is at fault, and not storage."""


class Forgotten(StorageError):
    """The server has no such transfer, as after a restart."""


class Copy(NamedTuple):
    """All that is stored of a run, with what was wrong with any checkpoints that were left out."""

    rows: manifests.Rows
    files: list[Path]
    damage: list[str]


def pack(store: Store, run_id: str, transfer_id: str) -> None:
    """Writes a run's export file, for `read` to return in chunks.

    The file keeps the run's version ceiling, so an imported copy starts from that version number.
    """
    copy = _copy_of(store, run_id)
    with failing(), _scratch(store) as folder:
        with _opened(folder / "run") as packed:
            _add(packed, copy._replace(files=[]), run_id, copy.rows["runs"][0]["name"])
        with zipfile.ZipFile(folder / "zip", "w") as archive:
            archive.write(packed.disk.database, "bellwire.db")
            for path in copy.files:
                archive.write(path, path.relative_to(store.data_dir))
        (folder / "zip").replace(_path(store, transfer_id))


def read(store: Store, transfer_id: str, offset: int) -> bytes:
    """Returns the chunk of an export at `offset`, or no bytes at the end of the file.

    Reading at the end removes the file, and leaves an empty marker so that a retry gets the same answer.
    """
    path = _path(store, transfer_id)
    ended = path.with_suffix(f".{offset}")
    with failing():
        if ended.exists():
            return b""
        if offset > _size(path):
            raise BadTransfer(f"the transfer has no {offset:,} bytes; begin again at offset 0")
        path.touch()
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(CHUNK_BYTES)
        if not data:
            os.truncate(path, 0)
            path.replace(ended)
        return data


def write(store: Store, transfer_id: str, offset: int, data: bytes) -> None:
    """Writes the chunk of an import at that offset, and drops anything that was after it."""
    path = _path(store, transfer_id)
    with failing():
        size = _size(path) if offset else 0
        if offset > size:
            raise BadTransfer(f"offset is {offset:,}, but the transfer has had {size:,} bytes")
        # Unpacking needs room for a second copy of the file. Checking for that at each chunk keeps an import
        # that cannot fit from filling the disk.
        _check_room(path.parent, offset + 2 * len(data))
        with path.open("ab") as file:
            file.truncate(offset)
            file.write(data)


def unpack(store: Store, transfer_id: str, name: str) -> Identity:
    """Adds the run in a finished import, under that name and a new id."""
    with failing(), _scratch(store) as folder:
        try:
            identity, copy = _extracted(_path(store, transfer_id), folder)
        except DiskFull:
            raise
        except NOT_AN_EXPORT as error:
            raise BadTransfer(f"the file is not a whole export of a run: {error}") from None
        discard(store, transfer_id)
        identity = identity._replace(id=uuid.uuid4().hex, name=name)
        _add(store, copy, identity.id, name)
    return identity


def discard(store: Store, transfer_id: str) -> None:
    disk.remove(_path(store, transfer_id))


def expire(store: Store, idle_seconds: float) -> None:
    """Removes the files of the exports and imports that have been idle for `idle_seconds`."""
    with failing():
        store.disk.expire_transfers(idle_seconds)


def _extracted(path: Path, folder: Path) -> tuple[Identity, Copy]:
    with zipfile.ZipFile(path) as archive:
        _check_room(folder, sum(each.file_size for each in archive.infolist()))
        archive.getinfo("bellwire.db")
        archive.extractall(folder)
    with _opened(folder) as packed:
        (identity,) = packed.identities()
        copy = _copy_of(packed, uuid.UUID(identity.id).hex)
    damage = identity.damage or "; ".join(copy.damage)
    if damage:
        raise Unreadable(damage)
    return identity, copy


def _copy_of(store: Store, run_id: str) -> Copy:
    """Gathers a run's rows and files, leaving out damaged checkpoints.

    Raises if a version that a user kept has no intact checkpoint.
    """
    folder = store.folder(run_id)
    intact = []
    damage = []
    with store.transaction() as session:
        rows = manifests.select_rows(session, run_id, tuple(manifests.TABLES))
        for row in rows["checkpoints"]:
            try:
                folder.read("checkpoint", row["number"])
                intact.append(row)
            except Unreadable as error:
                damage.append(str(error))
    for version in {row["version"] for row in rows["checkpoints"] if row["requested"] and row not in intact}:
        store.read_checkpoint(run_id, version)
    paths = [folder.file("checkpoint", row["number"]) for row in intact]
    paths += [folder.file(kind, number) for kind in ("segment", "upload") for number in folder.numbers(kind)]
    return Copy(rows | {"checkpoints": intact}, paths, damage)


def _add(store: Store, copy: Copy, run_id: str, name: str) -> None:
    """Adds the run under that id and name, and moves its files in."""
    with store.adding(run_id, name) as (session, folder):
        run = copy.rows["runs"][0] | {"name": name, "writer": 0}
        manifests.replace_rows(session, run_id, copy.rows | {"runs": [run]})
        for path in copy.files:
            disk.sync(path.rename(folder.path / path.name))


def _check_room(place: Path, size: int) -> None:
    if size > shutil.disk_usage(place).free:
        raise DiskFull(f"the import needs {size:,} more bytes, and the disk has no room for them")


def _size(path: Path) -> int:
    if not path.exists():
        raise Forgotten("the server has no such transfer; begin again at offset 0")
    return path.stat().st_size


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[Store]:
    with contextlib.closing(Store(folder)) as store:
        store.open(lock=False)
        yield store


@contextlib.contextmanager
def _scratch(store: Store) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=store.disk.transfers) as folder:
        yield Path(folder)


def _path(store: Store, transfer_id: str) -> Path:
    return store.disk.transfers / hashlib.sha256(transfer_id.encode()).hexdigest()
