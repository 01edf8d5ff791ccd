"""What the server asks of storage. Each method is one transaction."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import URL, delete, func, insert, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from bellwire_storage import database, files
from bellwire_storage.files import Tensors
from bellwire_storage.records import Checkpoint, Counts, Episode, Identity, Metric, StorageError
from bellwire_storage.tables import CheckpointRow, EpisodeRow, MetricRow, RunRow, SettingRow

AUTOMATIC_CHECKPOINTS = 2
# Versions are reserved this far ahead, so that making one never waits for SQL.
RESERVED_VERSIONS = 10**9


class Store:
    """For use from one thread. A file is written before the row that names it, and removed after it."""

    def __init__(self, data_dir: Path, url: str | None = None) -> None:
        self._data_dir = data_dir
        self._url = url or URL.create("sqlite", database=str(data_dir.absolute() / "bellwire.db"))
        self._lock = filelock.FileLock(data_dir / "lock", blocking=False)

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

    def create(self, identity: Identity, tensors: Tensors, facts: Mapping[str, Any]) -> None:
        """Stores a run with its first checkpoint."""
        with self._transaction() as session:
            settings = [
                SettingRow(name=name, value=json.dumps(value)) for name, value in identity.settings.items()
            ]
            columns = identity._asdict() | Counts()._asdict() | {"settings": settings}
            session.add(RunRow(**columns, version_ceiling=RESERVED_VERSIONS))
            session.flush()
            self._folder(identity.id).mkdir()
            files.sync_folder(self._data_dir / "runs")
            self._add_checkpoint(session, identity.id, Counts(), tensors, facts, requested=False)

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
        shutil.rmtree(self._folder(run_id), ignore_errors=True)

    def resume(self, run_id: str) -> tuple[Tensors, dict[str, Any], int]:
        """Takes a run back to its last checkpoint. Also returns the last version that may be in use."""
        with self._transaction() as session:
            run, last = session.get_one(RunRow, run_id), self._checkpoints(session, run_id)[0]
            tensors, facts = files.read(self._path(last), last.sha256)
            session.execute(
                delete(EpisodeRow).filter_by(run_id=run_id).where(EpisodeRow.number > last.episodes)
            )
            session.execute(
                delete(MetricRow).filter_by(run_id=run_id).where(MetricRow.version > last.version)
            )
            for name in Counts._fields:
                setattr(run, name, getattr(last, name))
            used = run.version_ceiling
            run.version_ceiling += RESERVED_VERSIONS
            return tensors, facts, used

    def release_versions(self, run_id: str) -> None:
        """At a clean stop, gives back the reserved versions that were not used."""
        with self._transaction() as session:
            run = session.get_one(RunRow, run_id)
            run.version_ceiling = max(run.version, run.version_ceiling - RESERVED_VERSIONS)

    def record(
        self, run_id: str, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        with self._transaction() as session:
            if not session.scalar(
                update(RunRow).filter_by(id=run_id).values(counts._asdict()).returning(RunRow.id)
            ):
                return
            taken = {"run_id": run_id, "steps": counts.steps, "version": counts.version}
            for table, rows in (
                (EpisodeRow, [episode._asdict() | {"run_id": run_id} for episode in episodes]),
                (MetricRow, [{"name": name, "value": value, **taken} for name, value in metrics.items()]),
            ):
                if rows:
                    session.connection().execute(insert(table), rows)

    def save(
        self, run_id: str, counts: Counts, tensors: Tensors, facts: Mapping[str, Any], requested: bool
    ) -> Checkpoint:
        """Adds a checkpoint, and removes the automatic ones that are no longer needed."""
        with self._transaction() as session:
            checkpoint = self._add_checkpoint(session, run_id, counts, tensors, facts, requested)
            automatic = [row for row in self._checkpoints(session, run_id) if not row.requested]
            paths = []
            for row in automatic[AUTOMATIC_CHECKPOINTS:]:
                paths.append(self._path(row))
                session.delete(row)
        for path in paths:
            path.unlink(missing_ok=True)
        return checkpoint

    def episodes(self, run_id: str, limit: int) -> list[Episode]:
        query = select(*(getattr(EpisodeRow, name) for name in Episode._fields)).filter_by(run_id=run_id)
        with self._transaction() as session:
            return [
                Episode(*row)
                for row in session.execute(query.order_by(EpisodeRow.number.desc()).limit(limit))
            ][::-1]

    def metrics(self, run_id: str, limit: int) -> list[Metric]:
        query = select(*(getattr(MetricRow, name) for name in Metric._fields)).filter_by(run_id=run_id)
        latest_first = query.order_by(MetricRow.version.desc(), MetricRow.name.desc()).limit(limit)
        with self._transaction() as session:
            return [Metric(*row) for row in session.execute(latest_first)][::-1]

    def _add_checkpoint(
        self,
        session: Session,
        run_id: str,
        counts: Counts,
        tensors: Tensors,
        facts: Mapping[str, Any],
        requested: bool,
    ) -> Checkpoint:
        last = session.scalar(select(func.max(CheckpointRow.number)).where(CheckpointRow.run_id == run_id))
        row = CheckpointRow(
            run_id=run_id,
            number=(last or 0) + 1,
            requested=requested,
            created_at=datetime.now(UTC),
            **counts._asdict(),
        )
        row.sha256 = files.write(self._path(row), tensors, facts)
        session.add(row)
        return Checkpoint(row.version, row.steps, row.created_at)

    def _checkpoints(self, session: Session, run_id: str) -> list[CheckpointRow]:
        """The latest first."""
        query = select(CheckpointRow).filter_by(run_id=run_id).order_by(CheckpointRow.number.desc())
        return list(session.scalars(query))

    def _folder(self, run_id: str) -> Path:
        return self._data_dir / "runs" / run_id

    def _path(self, checkpoint: CheckpointRow) -> Path:
        return self._folder(checkpoint.run_id) / f"checkpoint-{checkpoint.number}.safetensors"

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Session]:
        with _failing(), Session(self._engine) as session, session.begin():
            yield session


@contextlib.contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except SQLAlchemyError as error:
        raise StorageError(f"the database failed: {getattr(error, 'orig', error)}") from error
    except OSError as error:
        raise StorageError(f"the data folder failed: {error}") from error
