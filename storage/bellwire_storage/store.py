"""The interface through which the server uses storage. Each change to the database is one transaction."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Concatenate

import filelock
from sqlalchemy import URL, Engine, delete, select, text, update
from sqlalchemy.orm import Session

from bellwire_storage import checkpoints, database, disk, files, history, manifests, recovery
from bellwire_storage.boards import Boards
from bellwire_storage.failures import failing
from bellwire_storage.records import (
    RESERVED_VERSIONS,
    Checkpoint,
    Contents,
    Counts,
    DiskFull,
    Episode,
    Experience,
    Identity,
    Metric,
    Resumed,
    Saved,
    Score,
    StorageError,
    Stored,
    Superseded,
    Tensors,
    Unreadable,
)
from bellwire_storage.tables import RunRow, SettingRow, count_columns

log = logging.getLogger(__name__)

# Without this, a writer that is cut off in mid-transaction would keep its locks, and block the next writer.
IDLE_TIMEOUT = text("SET LOCAL idle_in_transaction_session_timeout = '300s'")


def essential[**P, T](method: Callable[Concatenate["Store", P], T]) -> Callable[Concatenate["Store", P], T]:
    """Decorates a method so that, if the disk is full, it is tried again with the reserve file deleted.

    This is for the small writes that start a server or that free space.
    """

    @functools.wraps(method)
    def attempt(store: "Store", /, *arguments: P.args, **named: P.kwargs) -> T:
        with contextlib.suppress(DiskFull):
            return method(store, *arguments, **named)
        with store.using_reserve():
            return method(store, *arguments, **named)

    return attempt


class Store:
    """Keeps runs in a database and a data folder. It must be used from one thread.

    A file is written before the row that names it, and removed after it. A store writes only to the runs
    that it has created or resumed, and only until another store resumes them.
    """

    def __init__(self, data_dir: Path, url: str | None = None, tensorboard: Path | None = None) -> None:
        self.data_dir = data_dir
        self.url = url
        self.disk = disk.Disk(data_dir)
        self._engine: Engine | None = None
        self._lock = filelock.FileLock(data_dir / "lock", blocking=False, thread_local=False)
        self._boards = Boards(tensorboard) if tensorboard else None
        # For each run, this store's number as its writer, and the last revision that it wrote.
        self._writers: dict[str, int] = {}
        self._revisions: dict[str, int] = {}

    def lock(self) -> None:
        """Takes the data folder's lock, or fails if another server has it."""
        with failing():
            self.data_dir.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise StorageError(f"another server is using the data folder {self.data_dir}") from None

    def open(self, lock: bool = True) -> None:
        """Connects to the database. In a cluster, only the first process takes the data folder's `lock`."""
        if lock:
            self.lock()
        self._connect()

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()
        self._lock.release()

    def probe(self, room: int = 0) -> None:
        """Fails unless the database answers, and the disk takes `room` bytes."""
        with self.transaction() as session:
            session.execute(select(RunRow.id).limit(1))
            if room:
                self.disk.fill_reserve()
                self.disk.check_room(room)

    def create(self, identity: Identity, counts: Counts, saved: Saved) -> list[Checkpoint]:
        """Stores a run with its first checkpoint."""
        with self.adding(identity.id, identity.name) as (session, folder):
            row = RunRow(
                id=identity.id,
                name=identity.name,
                observation_space=identity.observation_space,
                action_space=identity.action_space,
                settings=_setting_rows(identity),
                created_at=identity.created_at,
                paused=identity.paused,
                writer=0,
                revision=0,
                **_reserving(counts),
            )
            session.add(row)
            session.flush()
            checkpoints.add(session, folder, identity.id, counts, saved)
            return checkpoints.listed(session, identity.id)

    def identities(self, name: str | None = None) -> list[Identity]:
        """Returns the identities of all runs, oldest first, or just that of the run with this name."""
        query = select(RunRow.id, RunRow.name).order_by(RunRow.created_at)
        with self.transaction() as session:
            found = session.execute(query if name is None else query.filter_by(name=name)).all()
            return [recovery.identity(session, *each) for each in found if not self.disk.is_deleted(each.id)]

    def change(self, identity: Identity) -> None:
        """Stores a run's settings, and whether it is paused."""
        with self._revising(identity.id) as session:
            run = session.get_one(RunRow, identity.id)
            run.paused = identity.paused
            run.settings = _setting_rows(identity)

    @essential
    def delete(self, run_id: str, tombstone: bool = True) -> None:
        """Deletes a run's rows and files, and leaves a tombstone so that an old database cannot revive it.

        Pass `tombstone=False` for a run that no client has ever seen.
        """
        with failing():
            was_deleted = self.disk.is_deleted(run_id)
            self.disk.mark_deleted(run_id)
            try:
                self._delete_rows(run_id)
            except DiskFull:
                # Erasing the files makes room to delete the rows. Failing that, the tombstone hides them.
                self.disk.erase_deleted(run_id)
                with contextlib.suppress(StorageError), self.using_reserve():
                    self._delete_rows(run_id)
                return
            except BaseException:
                if not was_deleted:
                    self.disk.unmark_deleted(run_id)
                raise
            self.disk.erase_deleted(run_id)
            if not tombstone:
                self.disk.unmark_deleted(run_id)

    @essential
    def resume(self, run_id: str) -> Resumed:
        """Makes this store the run's writer, and rolls the run back to its last checkpoint that can be read.

        Returns all that is needed to start the run from there.
        """
        with self.transaction() as session:
            run = session.get_one(RunRow, run_id, with_for_update=True)
            self.disk.admit(run_id)
            run.writer = max(run.writer, self.folder(run_id).last_writer()) + 1
            self._writers[run_id] = run.writer
            folder = self.folder(run_id)
            folder.claim()
            damage = [recovery.OLD_DATABASE] if recovery.reconcile(session, folder, run) else []
            newest = max((row.version for row in checkpoints.rows(session, run_id)), default=0)
            last, checkpoint, lost = recovery.latest_intact(session, folder, run_id)
            experience = Experience([], (0, 0))
            if last.resumable:
                experience, lost_experience = checkpoints.read_experience(folder, last)
                lost += lost_experience
            # After a clean stop the ceiling equals the newest version. If that checkpoint is damaged and
            # older weights are used, they get the next number, so that no number names two sets of weights.
            version = run.version_ceiling + (last.version < newest == run.version_ceiling)
            uploads, lost_uploads = recovery.later_uploads(folder, last.uploads)
            damage += lost + lost_uploads + recovery.check_peak(session, folder, run_id)
            counts = Counts(last.steps, last.episodes, last.updates, version, last.evaluations)
            history.rewind(session, run_id, counts._replace(version=last.version))
            revised = _reserving(counts) | {"revision": run.revision + 1}
            session.execute(update(RunRow).filter_by(id=run_id).values(revised))
            manifests.stage(session, folder, run_id)
            resumed = Resumed(
                identity=recovery.identity(session, run_id, run.name),
                checkpoints=checkpoints.listed(session, run_id),
                counts=counts,
                checkpoint=checkpoint,
                experience=experience,
                weights_only=not last.resumable,
                uploads=uploads,
                last_upload=max([last.uploads, *folder.numbers("upload")]),
                damage=damage,
            )
        with failing():
            folder.publish(files.MANIFEST)
            folder.remove("segment", [end for end in folder.numbers("segment") if end > experience.span[1]])
        return resumed

    @essential
    def release_versions(self, run_id: str, version: int) -> None:
        """Lowers the version ceiling to `version`, which a clean stop has just saved.

        The run then resumes with that version number, and does not skip the reserved ones.
        """
        with self._writing(run_id, version_ceiling=version):
            pass

    def log_upload(self, run_id: str, number: int, upload: Contents) -> None:
        """Writes an upload to disk. It stays until every checkpoint that could be resumed includes it."""
        with failing():
            self.folder(run_id).write("upload", number, upload)

    def record(
        self, identity: Identity, counts: Counts, episodes: list[Episode], metrics: Mapping[str, float]
    ) -> None:
        """Writes a run's counts, and adds to its episodes and metrics."""
        with self._writing(identity.id, **_reserving(counts)) as session:
            history.add(session, identity.id, counts, episodes, metrics)
        if self._boards:
            self._boards.add(identity, counts, episodes, metrics)

    def save(
        self, run_id: str, counts: Counts, uploads: int, saved: Saved, requested: bool, name: str = ""
    ) -> list[Checkpoint]:
        """Adds a checkpoint that includes the first `uploads` uploads, and returns the run's checkpoints."""
        with self._pruning(run_id) as (session, remaining):
            serial = None if requested else checkpoints.next_serial(session, run_id, counts.version)
            columns = {"uploads": uploads, "requested": requested, "serial": serial}
            checkpoints.add(session, self.folder(run_id), run_id, counts, saved, **columns)
            if name:
                checkpoints.name(session, run_id, name, counts.version)
            history.compact(session, run_id)
        return remaining

    def keep(self, run_id: str, counts: Counts, tensors: Tensors, score: Score | None) -> list[Checkpoint]:
        """Keeps a version as a checkpoint, and returns the run's checkpoints.

        If the version has no checkpoint yet, one is written that holds only `tensors`. With a `score`, the
        version becomes the peak. Without one, it is kept as if a user had asked for it.
        """
        columns: dict[str, Any] = {"score": checkpoints.score_column(score)} if score else {"requested": True}
        with self._pruning(run_id) as (session, remaining):
            same = [row for row in checkpoints.rows(session, run_id) if row.version == counts.version]
            for row in same:
                for column, value in columns.items():
                    setattr(row, column, value)
            if not same:
                saved = Saved(Contents(tensors, {}), [], (0, 0))
                checkpoints.add(
                    session, self.folder(run_id), run_id, counts, saved, resumable=False, **columns
                )
        return remaining

    @essential
    def name(self, run_id: str, name: str, version: int | None) -> list[Checkpoint]:
        """Moves a name to a version's checkpoint, which is then kept, and returns the run's checkpoints.

        If `version` is None, the name is removed.
        """
        with self._revising(run_id) as session:
            checkpoints.name(session, run_id, name, version)
            return checkpoints.listed(session, run_id)

    @essential
    def delete_checkpoint(self, run_id: str, version: int) -> list[Checkpoint]:
        """Stops keeping a version, and returns the run's checkpoints."""
        with self._pruning(run_id) as (session, remaining):
            checkpoints.discard(session, run_id, version)
        return remaining

    def checkpoints(self, run_id: str) -> list[Checkpoint]:
        with self.transaction() as session:
            return checkpoints.listed(session, run_id)

    def read_checkpoint(self, run_id: str, version: int) -> Stored:
        with self.transaction() as session:
            return checkpoints.read_version(session, self.folder(run_id), run_id, version)

    def is_intact(self, run_id: str) -> bool:
        """Returns whether the run could be resumed from its last checkpoint with nothing lost."""
        with self.transaction() as session, contextlib.suppress(Unreadable):
            folder = self.folder(run_id)
            for row in checkpoints.rows(session, run_id):
                if row.resumable:
                    checkpoints.read(folder, row)
                    _, damage = checkpoints.read_experience(folder, row)
                    return not damage
        return False

    def episodes(self, run_id: str, limit: int, evaluation: bool = False) -> list[Episode]:
        with self.transaction() as session:
            return history.episodes(session, run_id, limit, evaluation)

    def metrics(self, run_id: str, limit: int) -> list[Metric]:
        with self.transaction() as session:
            return history.metrics(session, run_id, limit)

    def folder(self, run_id: str) -> files.Folder:
        return files.Folder(self.disk.runs / run_id, self._writers.get(run_id, 0))

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Session]:
        with failing(), Session(self._engine, expire_on_commit=False) as session, session.begin():
            if session.get_bind().dialect.name == "postgresql":
                session.execute(IDLE_TIMEOUT)
            yield session

    @contextlib.contextmanager
    def adding(self, run_id: str, name: str) -> Iterator[tuple[Session, files.Folder]]:
        """Yields a transaction and a folder for a new run. Either both take effect, or neither does."""
        folder = files.Folder(self.disk.staging(run_id))
        complete = False
        try:
            with self.transaction() as session:
                self._free_name(session, name)
                folder.path.mkdir(parents=True)
                folder.claim()
                yield session, folder
                manifests.stage(session, folder, run_id)
                folder.publish(files.MANIFEST)
                disk.sync(folder.path.parent)
                complete = True
            with failing():
                self.disk.admit(run_id)
        except BaseException as error:
            disk.remove(folder.path)
            if complete and not isinstance(error, DiskFull):
                # The database may have committed the rows before it failed, so a tombstone hides them.
                with contextlib.suppress(OSError):
                    self.disk.mark_deleted(run_id)
            raise

    @contextlib.contextmanager
    def using_reserve(self) -> Iterator[None]:
        """Deletes the reserve file to free disk space for the block, and writes the file again afterwards."""
        self.disk.release_reserve()
        database.shrink(self._engine)
        try:
            yield
        finally:
            database.shrink(self._engine)
            self.disk.fill_reserve()

    @essential
    def _connect(self) -> None:
        own = URL.create("sqlite", database=str(self.disk.database.absolute()))
        with failing():
            self.disk.prepare()
            self._engine = database.connect(self.url or own)

    def _free_name(self, session: Session, name: str) -> None:
        """Removes the rows that a deleted run of this name left behind, after a full disk or a crash."""
        holder = session.scalar(select(RunRow.id).filter_by(name=name))
        if holder and self.disk.is_deleted(holder):
            session.execute(delete(RunRow).filter_by(id=holder))

    def _delete_rows(self, run_id: str) -> None:
        with self.transaction() as session:
            session.execute(delete(RunRow).filter_by(id=run_id))

    @contextlib.contextmanager
    def _writing(self, run_id: str, **columns: Any) -> Iterator[Session]:
        """Yields a transaction that has locked the run's row and set `columns` in it.

        Raises Superseded if this store is not the run's writer.
        """
        writer = self.folder(run_id).writer
        with self.transaction() as session:
            mine = update(RunRow).filter_by(id=run_id, writer=writer).values(writer=writer, **columns)
            if not session.scalar(mine.returning(RunRow.id)):
                raise Superseded
            yield session

    @contextlib.contextmanager
    def _revising(self, run_id: str) -> Iterator[Session]:
        """Yields a transaction for changing the rows that the manifest copies.

        The manifest is rewritten after the block. If the change fails, the files that it added are removed.
        """
        folder = self.folder(run_id)
        with folder.undone_on_failure(), self._writing(run_id) as session:
            run = session.get_one(RunRow, run_id)
            if run.revision < self._revisions.get(run_id, 0):
                # This happens after a failover to a lagging database. Pruning by it would remove newer files.
                log.error(
                    "Run %r: the database has gone back, and is being caught up from the files", run.name
                )
                recovery.reconcile(session, folder, run)
            revision = run.revision + 1
            run.revision = revision
            yield session
            manifests.stage(session, folder, run_id)
        self._revisions[run_id] = revision
        # The change is made, so the call must not fail now. The next change writes the manifest again.
        with contextlib.suppress(OSError):
            folder.publish(files.MANIFEST)

    @contextlib.contextmanager
    def _pruning(self, run_id: str) -> Iterator[tuple[Session, list[Checkpoint]]]:
        """Yields a transaction for changing checkpoints, and then removes those that are not needed.

        It also yields a list, which is filled with the remaining checkpoints when the block ends.
        """
        remaining: list[Checkpoint] = []
        with self._revising(run_id) as session:
            yield session, remaining
            kept = checkpoints.prune(session, run_id)
            remaining += checkpoints.listed(session, run_id)
        with contextlib.suppress(OSError):
            checkpoints.sweep(self.folder(run_id), kept)


def _setting_rows(identity: Identity) -> list[SettingRow]:
    return [SettingRow(name=name, value=json.dumps(value)) for name, value in identity.settings.items()]


def _reserving(counts: Counts) -> dict[str, int]:
    """Returns the columns for a run's counts, with the next version numbers reserved."""
    return count_columns(counts) | {"version_ceiling": counts.version + RESERVED_VERSIONS}
