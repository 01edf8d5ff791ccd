"""What the server asks of storage. Each method is one transaction."""

import contextlib
import errno
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import URL, delete, select, text, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from bellwire_storage import checkpoints, database, files, history
from bellwire_storage.boards import Boards
from bellwire_storage.records import (
    Checkpoint,
    Contents,
    Counts,
    DiskFull,
    Episode,
    Identity,
    Metric,
    Resumed,
    Saved,
    StorageError,
    Superseded,
    Tensors,
    Unreadable,
)
from bellwire_storage.tables import RunRow, SettingRow, in_utc

# Versions are reserved this far ahead, so that making one never waits for SQL.
RESERVED_VERSIONS = 10**9
# Or else a writer that is cut off within a transaction would keep the next one out.
LET_GO = text("SET LOCAL idle_in_transaction_session_timeout = '300s'")


class Store:
    """For use from one thread. A file is written before the row that names it, and removed after it.

    It writes only to the runs that it has created or resumed, and only until another store resumes them.
    """

    def __init__(self, data_dir: Path, url: str | None = None, tensorboard: Path | None = None) -> None:
        self.data_dir = data_dir
        self._url = url or URL.create("sqlite", database=str(data_dir.absolute() / "bellwire.db"))
        self._lock = filelock.FileLock(data_dir / "lock", blocking=False, thread_local=False)
        self._boards = Boards(tensorboard) if tensorboard else None
        self._writers: dict[str, int] = {}

    def open(self, lock: bool = True) -> None:
        """Of a cluster's processes, only the first takes the `lock`."""
        with failing():
            (self.data_dir / "runs").mkdir(parents=True, exist_ok=True)
            try:
                if lock:
                    self._lock.acquire()
            except filelock.Timeout:
                raise StorageError(f"another server is using the data folder {self.data_dir}") from None
            self._engine = database.connect(self._url)

    def close(self) -> None:
        self._engine.dispose()
        self._lock.release()

    def probe(self, disk: bool) -> None:
        """Fails unless the database answers and, if asked, the disk takes a mebibyte."""
        with self.transaction() as session:
            session.execute(select(RunRow.id).limit(1))
            if disk:
                try:
                    (self.data_dir / "probe").write_bytes(bytes(2**20))
                finally:
                    (self.data_dir / "probe").unlink(missing_ok=True)

    def create(self, identity: Identity, counts: Counts, saved: Saved) -> None:
        """Stores a run with its first checkpoint."""
        with self.transaction() as session:
            columns = identity._asdict() | _reserving(counts) | {"settings": _setting_rows(identity)}
            session.add(RunRow(**columns, writer=0))
            session.flush()
            (folder := self.folder(identity.id)).claim()
            files.sync(self.data_dir / "runs")
            checkpoints.add(session, folder, identity.id, counts, 0, saved, requested=False)

    def identities(self, name: str | None = None) -> list[Identity]:
        """Of all runs, or of the one with that name."""
        query = select(RunRow).order_by(RunRow.created_at)
        with self.transaction() as session:
            return [
                Identity(
                    run.id,
                    run.name,
                    run.observation_space,
                    run.action_space,
                    {setting.name: json.loads(setting.value) for setting in run.settings},
                    in_utc(run.created_at),
                    run.paused,
                )
                for run in session.scalars(query if name is None else query.filter_by(name=name))
            ]

    def change(self, identity: Identity) -> None:
        with self._writing(identity.id, paused=identity.paused) as session:
            session.get_one(RunRow, identity.id).settings = _setting_rows(identity)

    def delete(self, run_id: str) -> None:
        with self.transaction() as session:
            session.execute(delete(RunRow).where(RunRow.id == run_id))
        shutil.rmtree(self.folder(run_id).path, ignore_errors=True)

    def resume(self, run_id: str) -> Resumed:
        """Becomes a run's writer, and takes it back to its last checkpoint that can be read."""
        damage = []
        with self.transaction() as session:
            run = session.get_one(RunRow, run_id, with_for_update=True)
            run.writer = self._writers[run_id] = run.writer + 1
            (folder := self.folder(run_id)).claim()
            for last in checkpoints.rows(session, run_id)[: checkpoints.RESUMABLE]:
                try:
                    saved = checkpoints.read(folder, last)
                    break
                except Unreadable as error:
                    damage.append(str(error))
                    session.delete(last)
            else:
                raise Unreadable("; ".join(damage))
            # After a clean stop the ceiling is the last version, which older weights must not take.
            version = run.version_ceiling + len(damage)
            counts = Counts(last.steps, last.episodes, last.updates, version, last.evaluations)
            history.rewind(session, run_id, counts._replace(version=last.version))
            session.execute(update(RunRow).filter_by(id=run_id).values(_reserving(counts)))
            uploads = []
            for number in folder.numbers("upload"):
                if number > last.uploads:
                    try:
                        uploads.append(folder.read("upload", number))
                    except Unreadable as error:
                        damage.append(str(error))
        with failing():
            folder.remove("segment", [end for end in folder.numbers("segment") if end > saved.span[1]])
        return Resumed(saved, version, uploads, damage)

    def release_versions(self, run_id: str, version: int) -> None:
        """At a clean stop, with `version` saved, gives back the reserved versions that were not used."""
        with self._writing(run_id, version_ceiling=version):
            pass

    def log_upload(self, run_id: str, number: int, upload: Contents) -> None:
        """Keeps an upload until the checkpoints that the run could go back to have taken it in."""
        with failing():
            self.folder(run_id).write("upload", number, upload)

    def record(
        self, identity: Identity, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        with self._writing(identity.id, **_reserving(counts)) as session:
            history.add(session, identity.id, counts, episodes, metrics)
        if self._boards:
            self._boards.add(identity, counts, episodes, metrics)

    def save(
        self, run_id: str, counts: Counts, uploads: int, saved: Saved, requested: bool
    ) -> list[Checkpoint]:
        """Adds a checkpoint that has taken in that many uploads, and returns all that there are then."""
        with self._pruning(run_id) as session:
            checkpoints.add(session, self.folder(run_id), run_id, counts, uploads, saved, requested)
            history.compact(session, run_id)
        return self.checkpoints(run_id)

    def name(self, run_id: str, name: str, version: int | None) -> list[Checkpoint]:
        """Moves a name to the checkpoint of that version, which is then kept. None removes the name."""
        with self._writing(run_id) as session:
            checkpoints.name(session, run_id, name, version)
            return checkpoints.listed(session, run_id)

    def give_up(self, run_id: str, version: int) -> list[Checkpoint]:
        with self._pruning(run_id) as session:
            for row in checkpoints.rows(session, run_id):
                row.requested &= row.version != version
        return self.checkpoints(run_id)

    def checkpoints(self, run_id: str) -> list[Checkpoint]:
        with self.transaction() as session:
            return checkpoints.listed(session, run_id)

    def tensors(self, run_id: str, version: int) -> Tensors:
        """Those of the checkpoint of that version."""
        with self.transaction() as session:
            number = checkpoints.latest_of(session, run_id, version).number
            return self.folder(run_id).read("checkpoint", number).tensors

    def verify(self, run_id: str) -> None:
        """Fails unless each of the run's checkpoints can be read."""
        for each in self.checkpoints(run_id):
            try:
                self.tensors(run_id, each.version)
            except Unreadable as error:
                raise Unreadable(f"the checkpoint of version {each.version} is lost, as {error}") from None

    def episodes(self, run_id: str, limit: int, evaluation: bool = False) -> list[Episode]:
        with self.transaction() as session:
            return history.episodes(session, run_id, limit, evaluation)

    def metrics(self, run_id: str, limit: int) -> list[Metric]:
        with self.transaction() as session:
            return history.metrics(session, run_id, limit)

    def folder(self, run_id: str) -> files.Folder:
        return files.Folder(self.data_dir / "runs" / run_id, self._writers.get(run_id, 0))

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Session]:
        with failing(), Session(self._engine, expire_on_commit=False) as session, session.begin():
            if self._engine.dialect.name == "postgresql":
                session.execute(LET_GO)
            yield session

    @contextlib.contextmanager
    def _writing(self, run_id: str, **columns: Any) -> Iterator[Session]:
        """Sets those columns of the run's row, whose lock then keeps any other writer waiting."""
        writer = self.folder(run_id).writer
        with self.transaction() as session:
            mine = update(RunRow).filter_by(id=run_id, writer=writer).values(writer=writer, **columns)
            if not session.scalar(mine.returning(RunRow.id)):
                raise Superseded
            yield session

    @contextlib.contextmanager
    def _pruning(self, run_id: str) -> Iterator[Session]:
        with self._writing(run_id) as session:
            yield session
            kept = checkpoints.prune(session, run_id)
        with failing():
            checkpoints.sweep(self.folder(run_id), kept)


def _setting_rows(identity: Identity) -> list[SettingRow]:
    return [SettingRow(name=name, value=json.dumps(value)) for name, value in identity.settings.items()]


def _reserving(counts: Counts) -> dict[str, int]:
    return counts._asdict() | {"version_ceiling": counts.version + RESERVED_VERSIONS}


@contextlib.contextmanager
def failing() -> Iterator[None]:
    try:
        yield
    except SQLAlchemyError as error:
        cause = getattr(error, "orig", error)
        full = getattr(cause, "sqlite_errorname", None) == "SQLITE_FULL"
        raise (DiskFull if full else StorageError)(f"the database failed: {cause}") from error
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise (DiskFull if full else StorageError)(f"the data folder failed: {error}") from error
    except files.NewerFormat as error:
        raise Unreadable(str(error)) from None
