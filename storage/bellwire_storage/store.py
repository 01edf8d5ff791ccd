"""What the server asks of storage. Each method is one transaction."""

import contextlib
import errno
import json
import shutil
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

import filelock
from sqlalchemy import URL, delete, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from bellwire_storage import database, files, history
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
    Unreadable,
)
from bellwire_storage.tables import CheckpointRow, RunRow, SettingRow

# The latest checkpoints are kept with all that they need, in case the last one is damaged.
RESUMABLE = 2
# Versions are reserved this far ahead, so that making one never waits for SQL.
RESERVED_VERSIONS = 10**9


class Store:
    """For use from one thread. A file is written before the row that names it, and removed after it."""

    def __init__(self, data_dir: Path, url: str | None = None) -> None:
        self._data_dir = data_dir
        self._url = url or URL.create("sqlite", database=str(data_dir.absolute() / "bellwire.db"))
        self._lock = filelock.FileLock(data_dir / "lock", blocking=False, thread_local=False)

    def open(self) -> None:
        with _failing():
            (self._data_dir / "runs").mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise StorageError(f"another server is using the data folder {self._data_dir}") from None
            self._engine = database.connect(self._url)

    def close(self) -> None:
        self._engine.dispose()
        self._lock.release()

    def probe(self, disk: bool) -> None:
        """Fails unless the database answers and, if asked, the disk takes a mebibyte."""
        with self._transaction() as session:
            session.execute(select(RunRow.id).limit(1))
            if disk:
                try:
                    (self._data_dir / "probe").write_bytes(bytes(2**20))
                finally:
                    (self._data_dir / "probe").unlink(missing_ok=True)

    def create(self, identity: Identity, saved: Saved) -> None:
        """Stores a run with its first checkpoint."""
        with self._transaction() as session:
            settings = [
                SettingRow(name=name, value=json.dumps(value)) for name, value in identity.settings.items()
            ]
            columns = identity._asdict() | Counts()._asdict() | {"settings": settings}
            session.add(RunRow(**columns, version_ceiling=RESERVED_VERSIONS))
            session.flush()
            self._folder(identity.id).path.mkdir()
            files.sync(self._data_dir / "runs")
            self._add_checkpoint(session, identity.id, 1, Counts(), 0, saved, requested=False)

    def identities(self) -> list[Identity]:
        with self._transaction() as session:
            return [
                Identity(
                    run.id,
                    run.name,
                    run.observation_space,
                    run.action_space,
                    {setting.name: json.loads(setting.value) for setting in run.settings},
                    run.created_at if run.created_at.tzinfo else run.created_at.replace(tzinfo=UTC),
                )
                for run in session.scalars(select(RunRow).order_by(RunRow.created_at))
            ]

    def delete(self, run_id: str) -> None:
        with self._transaction() as session:
            session.execute(delete(RunRow).where(RunRow.id == run_id))
        shutil.rmtree(self._folder(run_id).path, ignore_errors=True)

    def resume(self, run_id: str) -> Resumed:
        """Takes a run back to its last checkpoint that can be read."""
        folder, damage = self._folder(run_id), []
        with self._transaction() as session:
            for last in self._checkpoints(session, run_id)[:RESUMABLE]:
                try:
                    saved = _read(folder, last)
                    break
                except Unreadable as error:
                    damage.append(str(error))
                    session.delete(last)
            else:
                raise Unreadable("; ".join(damage))
            run = session.get_one(RunRow, run_id)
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
        with _failing():
            folder.remove("segment", [end for end in folder.numbers("segment") if end > saved.span[1]])
        return Resumed(saved, version, uploads, damage)

    def release_versions(self, run_id: str, version: int) -> None:
        """At a clean stop, with `version` saved, gives back the reserved versions that were not used."""
        with self._transaction() as session:
            session.execute(update(RunRow).filter_by(id=run_id).values(version_ceiling=version))

    def log_upload(self, run_id: str, number: int, upload: Contents) -> None:
        """Keeps an upload until the checkpoints that the run could go back to have taken it in."""
        with _failing():
            self._folder(run_id).write("upload", number, upload)

    def record(
        self, run_id: str, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        with self._transaction() as session:
            if session.scalar(
                update(RunRow).filter_by(id=run_id).values(_reserving(counts)).returning(RunRow.id)
            ):
                history.add(session, run_id, counts, episodes, metrics)

    def save(self, run_id: str, counts: Counts, uploads: int, saved: Saved, requested: bool) -> Checkpoint:
        """Adds a checkpoint that has taken in that many uploads, and removes what is no longer needed."""
        with self._transaction() as session:
            rows = self._checkpoints(session, run_id)
            rows.insert(
                0,
                self._add_checkpoint(session, run_id, rows[0].number + 1, counts, uploads, saved, requested),
            )
            kept = set()
            for age, row in enumerate(rows):
                if age < RESUMABLE or row.requested:
                    kept.add(row.number)
                else:
                    session.delete(row)
            history.compact(session, run_id)
            oldest = rows[:RESUMABLE][-1]
            first_row, taken_in = oldest.first_row, oldest.uploads
            checkpoint = Checkpoint(counts.version, counts.steps, rows[0].created_at)
        folder = self._folder(run_id)
        with _failing():
            folder.remove(
                "checkpoint", [number for number in folder.numbers("checkpoint") if number not in kept]
            )
            folder.remove("segment", [end for end in folder.numbers("segment") if end <= first_row])
            folder.remove("upload", [number for number in folder.numbers("upload") if number <= taken_in])
        return checkpoint

    def episodes(self, run_id: str, limit: int, evaluation: bool = False) -> list[Episode]:
        with self._transaction() as session:
            return history.episodes(session, run_id, limit, evaluation)

    def metrics(self, run_id: str, limit: int) -> list[Metric]:
        with self._transaction() as session:
            return history.metrics(session, run_id, limit)

    def _add_checkpoint(
        self,
        session: Session,
        run_id: str,
        number: int,
        counts: Counts,
        uploads: int,
        saved: Saved,
        requested: bool,
    ) -> CheckpointRow:
        folder, (first_row, end_row) = self._folder(run_id), saved.span
        for segment in saved.segments:
            folder.write("segment", end_row, Contents(segment, {}))
        folder.write("checkpoint", number, saved.checkpoint)
        needs = {"first_row": first_row, "end_row": end_row, "uploads": uploads}
        row = CheckpointRow(
            run_id=run_id,
            number=number,
            requested=requested,
            created_at=datetime.now(UTC),
            **counts._asdict(),
            **needs,
        )
        session.add(row)
        return row

    def _checkpoints(self, session: Session, run_id: str) -> list[CheckpointRow]:
        """The latest first."""
        query = select(CheckpointRow).filter_by(run_id=run_id).order_by(CheckpointRow.number.desc())
        return list(session.scalars(query))

    def _folder(self, run_id: str) -> files.Folder:
        return files.Folder(self._data_dir / "runs" / run_id)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Session]:
        with _failing(), Session(self._engine) as session, session.begin():
            yield session


def _read(folder: files.Folder, row: CheckpointRow) -> Saved:
    """Each segment begins where the one before it ends, so they are found from the last backward."""
    checkpoint, segments, end = folder.read("checkpoint", row.number), [], row.end_row
    while end > row.first_row:
        segments.append(folder.read("segment", end).tensors)
        end -= len(next(iter(segments[-1].values())))
    return Saved(checkpoint, segments[::-1], (row.first_row, row.end_row))


def _reserving(counts: Counts) -> dict[str, int]:
    return counts._asdict() | {"version_ceiling": counts.version + RESERVED_VERSIONS}


@contextlib.contextmanager
def _failing() -> Iterator[None]:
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
