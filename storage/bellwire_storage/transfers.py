"""A run as one file: a zip of a data folder that holds just that run, in SQLite.

So the migrations that open an old data folder open an old file too.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import insert, select, update

from bellwire_storage import files
from bellwire_storage.records import DiskFull, Identity, StorageError, Superseded
from bellwire_storage.store import Store, failing
from bellwire_storage.tables import Base, RunRow

PIECE = 3 * 2**20
FORGOTTEN_AFTER = 3600


class BadTransfer(StorageError):
    """What the caller sent or asked for is at fault, and not storage."""


def pack(store: Store, run_id: str, transfer_id: str) -> None:
    """Makes the file, from the run's last checkpoint."""
    with failing(), _scratch(store) as folder:
        with _opened(folder / "run") as packed:
            _copy(store, run_id, packed, id=run_id, version_ceiling=store.checkpoints(run_id)[-1].version)
        with zipfile.ZipFile(folder / "zip", "w") as archive:
            for path in (packed.data_dir / "bellwire.db", *packed.folder(run_id).path.iterdir()):
                archive.write(path, path.relative_to(packed.data_dir))
        (folder / "zip").replace(_path(store, transfer_id))


def read(store: Store, transfer_id: str, offset: int) -> bytes:
    """The file goes once its end has been asked for."""
    path = _path(store, transfer_id)
    with failing():
        if not path.exists() or offset > path.stat().st_size:
            raise BadTransfer(f"the transfer has no {offset:,} bytes; begin again at offset 0")
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(PIECE)
        if not data:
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
            with zipfile.ZipFile(path) as archive:
                if (size := sum(each.file_size for each in archive.infolist())) > shutil.disk_usage(
                    folder
                ).free:
                    raise DiskFull(f"the run takes {size:,} bytes, and the disk has no room for them")
                archive.getinfo("bellwire.db")
                archive.extractall(folder)
            with _opened(folder) as packed:
                (identity,) = packed.identities()
                _copy(packed, uuid.UUID(identity.id).hex, store, id=uuid.uuid4().hex, name=name)
        except (DiskFull, Superseded):
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            FileNotFoundError,
            KeyError,
            ValueError,
            StorageError,
        ) as error:
            raise BadTransfer(f"the file is not a whole export of a run: {error}") from None
        finally:
            path.unlink(missing_ok=True)
    return store.identities(name)[0]


def _copy(source: Store, run_id: str, target: Store, **changed: object) -> None:
    """Copies a run's rows and files. `changed` are columns of its own row, among them its new id."""
    new_id = str(changed["id"])
    with source.transaction() as reading, target.transaction() as writing:
        for table in Base.metadata.sorted_tables:
            own = table is RunRow.__table__
            rows = reading.execute(select(table).where(table.c["id" if own else "run_id"] == run_id))
            if copies := [{**row, **(changed if own else {"run_id": new_id})} for row in rows.mappings()]:
                writing.execute(insert(table), copies)
        writing.execute(update(RunRow).filter_by(id=new_id).values(writer=0))
        (folder := target.folder(new_id).path).mkdir()
        for path in source.folder(run_id).path.glob("*.safetensors"):
            with path.open("rb") as old, (folder / path.name).open("wb") as new:
                shutil.copyfileobj(old, new)
                new.flush()
                os.fsync(new.fileno())
        files.sync(folder)
        files.sync(folder.parent)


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
