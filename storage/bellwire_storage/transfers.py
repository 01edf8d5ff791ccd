"""A run as one file: a zip of a data folder that holds just that run, in SQLite.

So the migrations that open an old data folder open an old file too.
"""

import contextlib
import hashlib
import shutil
import tempfile
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Table, insert, select

from bellwire_storage import files
from bellwire_storage.records import DiskFull, Identity, StorageError
from bellwire_storage.store import Store, failing
from bellwire_storage.tables import Base, RunRow

PIECE = 3 * 2**20
FORGOTTEN_AFTER = 3600


class BadTransfer(StorageError):
    """What the caller sent or asked for is at fault, and not storage."""


class Copy(NamedTuple):
    """Of a run: each table's rows, and the folder with its files."""

    rows: dict[Table, list[dict[str, Any]]]
    folder: Path


def pack(store: Store, run_id: str, transfer_id: str) -> None:
    """Makes the file. Its versions go on from above those that the run here has reserved."""
    store.verify(run_id)
    with failing(), _scratch(store) as folder:
        with _opened(folder / "run") as packed:
            _put(packed, _get(store, run_id), id=run_id)
        with zipfile.ZipFile(folder / "zip", "w") as archive:
            for path in (packed.data_dir / "bellwire.db", *packed.folder(run_id).path.iterdir()):
                archive.write(path, path.relative_to(packed.data_dir))
        (folder / "zip").replace(_path(store, transfer_id))


def read(store: Store, transfer_id: str, offset: int) -> bytes:
    """The file goes once its end has been asked for. An empty one stays, to answer a retry of that."""
    path = _path(store, transfer_id)
    ended = path.with_suffix(f".{offset}")
    with failing():
        if ended.exists():
            return b""
        if not path.exists() or offset > path.stat().st_size:
            raise BadTransfer(f"the transfer has no {offset:,} bytes; begin again at offset 0")
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(PIECE)
        if not data:
            ended.touch()
            path.unlink()
        return data


def write(store: Store, transfer_id: str, offset: int, data: bytes) -> None:
    path = _path(store, transfer_id)
    with failing():
        _tidy(store)
        with path.open("ab") as file:
            if offset > file.tell():
                raise BadTransfer(f"offset is {offset:,}, but the transfer has had {file.tell():,} bytes")
            file.truncate(offset)
            file.write(data)


def unpack(store: Store, transfer_id: str, name: str) -> Identity:
    """Adds the run in a file that has been written whole."""
    path = _path(store, transfer_id)
    with failing(), _scratch(store) as folder:
        try:
            copy = _extracted(path, folder)
        except DiskFull:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            RuntimeError,
            ValueError,
            StorageError,
        ) as error:
            path.unlink()
            raise BadTransfer(f"the file is not a whole export of a run: {error}") from None
        _put(store, copy, id=uuid.uuid4().hex, name=name)
        path.unlink()
    return store.identities(name)[0]


def _extracted(path: Path, folder: Path) -> Copy:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(each.file_size for each in archive.infolist())) > shutil.disk_usage(folder).free:
            raise DiskFull(f"the run takes {size:,} bytes, and the disk has no room for them")
        archive.getinfo("bellwire.db")
        archive.extractall(folder)
    with _opened(folder) as packed:
        (identity,) = packed.identities()
        return _get(packed, uuid.UUID(identity.id).hex)


def _get(store: Store, run_id: str) -> Copy:
    with store.transaction() as session:
        rows = {
            table: [
                dict(row)
                for row in session.execute(
                    select(table).where(table.c["run_id" if "run_id" in table.c else "id"] == run_id)
                ).mappings()
            ]
            for table in Base.metadata.sorted_tables
        }
    return Copy(rows, store.folder(run_id).path)


def _put(store: Store, copy: Copy, **changed: str) -> None:
    """`changed` are columns of the run's own row, among them its new id."""
    folder = store.folder(changed["id"]).path
    with store.transaction() as session, contextlib.ExitStack() as on_failure:
        for table, rows in copy.rows.items():
            new = {**changed, "writer": 0} if table is RunRow.__table__ else {"run_id": changed["id"]}
            if rows:
                session.execute(insert(table), [row | new for row in rows])
        folder.mkdir()
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        for path in filter(Path.is_file, copy.folder.glob("*.safetensors")):
            files.sync(shutil.copyfile(path, folder / path.name))
        files.sync(folder)
        files.sync(folder.parent)
        on_failure.pop_all()


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[Store]:
    (store := Store(folder)).open(lock=False)
    with contextlib.closing(store):
        yield store


@contextlib.contextmanager
def _scratch(store: Store) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=_tidy(store)) as folder:
        yield Path(folder)


def _tidy(store: Store) -> Path:
    """Removes what was left behind, and returns the folder."""
    (folder := store.data_dir / "transfers").mkdir(exist_ok=True)
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > FORGOTTEN_AFTER:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    return folder


def _path(store: Store, transfer_id: str) -> Path:
    return store.data_dir / "transfers" / hashlib.sha256(transfer_id.encode()).hexdigest()
