"""A database that is lost, old or the wrong one, on SQLite and on PostgreSQL."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config

from bellwire_storage import files, manifests, startup
from bellwire_storage.records import Contents, Counts, Identity, Saved, Score, StorageError, Unreadable
from bellwire_storage.store import Store
from bellwire_storage.tables import RunRow


@contextlib.contextmanager
def started(folder, url=None):
    with contextlib.closing(Store(folder, url)) as store:
        store.findings = startup.start(store)
        yield store


def state(version, metadata=None):
    return Saved(Contents({"w": np.float32([version])}, metadata or {}), [], (0, 0))


def create(store, name="shop"):
    identity = Identity.new(name, {"box": {}}, {"discrete": {}}, {"gamma": 0.5})
    store.create(identity, Counts(), state(0))
    return identity


def save(store, run, version, name=""):
    return store.save(run.id, Counts(version=version), 0, state(version), bool(name), name)


def snapshot(store, run):
    """Returns a function that puts the run's rows back as they are now, as restoring a dump would."""
    with store.transaction() as session:
        rows = manifests.select_rows(session, run.id)

    def put_back():
        with store.transaction() as session:
            session.execute(sqlalchemy.delete(RunRow))
            manifests.replace_rows(session, run.id, rows)

    return put_back


def names(checkpoints):
    return {name: each.version for each in checkpoints for name in each.names}


@pytest.mark.parametrize("fault", ["lost", "old"])
def test_a_run_comes_back_from_its_files_with_its_settings_names_and_peak(tmp_path, database_url, fault):
    with started(tmp_path, database_url) as store:
        run = create(store)
        store.release_versions(run.id, 0)
        put_back = snapshot(store, run)
        store.resume(run.id)
        save(store, run, 1, "production")
        store.keep(run.id, Counts(version=2), state(2).checkpoint.tensors, Score(5.0, 1.0, 20, 0.0))
        store.change(run := run._replace(settings={"gamma": 0.9}, paused=True))
        for version in (3, 4, 5):
            listed = save(store, run, version)
        put_back()
        if fault == "lost":
            with store.transaction() as session:
                session.execute(sqlalchemy.delete(RunRow))
    with started(tmp_path, database_url) as store:
        resumed = store.resume(run.id)
        assert (resumed.identity, resumed.checkpoints) == (run, listed)
        assert names(listed) == {"production": 1, "peak": 2}
        assert resumed.checkpoint.tensors["w"] == 5
        # Versions after 5 may have been published and never saved.
        assert resumed.counts.version >= 10**9
        assert "older than its files" in resumed.damage[0]
        assert store.resume(run.id).damage == []


def test_an_old_database_with_no_manifest_keeps_every_checkpoint_that_it_finds(tmp_path, database_url):
    with started(tmp_path, database_url) as store:
        run = create(store)
        put_back = snapshot(store, run)
        save(store, run, 1)
        store.name(run.id, "production", 1)
        # As format 1 has it: the learner's metadata, and no copy of the row.
        counts = {"steps": 7, "episodes": 1, "evaluations": 0}
        metadata = {"history": {"counts": counts}, "progress": {"updates": 2, "version": 2}}
        metadata |= {"experience": {"added": 0}, "uploads": 0}
        store.folder(run.id).write("checkpoint", 3, state(2, metadata).checkpoint)
        put_back()
        (store.folder(run.id).path / files.MANIFEST).write_text("rot")
        resumed = store.resume(run.id)
        assert (resumed.counts.steps, resumed.counts.version, len(resumed.damage)) == (7, 10**9 + 2, 1)
        for version in range(10, 14):
            listed = save(store, run, version)
        assert [each.version for each in listed if each.kept] == [0, 1, 2]


def test_a_database_that_goes_back_under_a_running_server_costs_no_checkpoint(tmp_path, database_url, caplog):
    with started(tmp_path, database_url) as store:
        run = create(store)
        put_back = snapshot(store, run)
        save(store, run, 1, "production")
        put_back()
        assert (names(save(store, run, 2)), store.read_checkpoint(run.id, 1).tensors["w"]) == (
            {"production": 1},
            1,
        )
    assert "the database has gone back" in caplog.text


def test_a_checkpoint_whose_row_a_crash_cut_off_is_used_with_no_alarm(tmp_path):
    with started(tmp_path) as store:
        run = create(store)
        manifest = store.folder(run.id).path / files.MANIFEST
        put_back, before = snapshot(store, run), manifest.read_bytes()
        save(store, run, 1)
        put_back()
        manifest.write_bytes(before)
        resumed = store.resume(run.id)
        assert (resumed.checkpoint.tensors["w"], resumed.damage) == (1, [])


def test_an_old_database_does_not_bring_a_deleted_run_back(tmp_path, database_url):
    with started(tmp_path, database_url) as store:
        deleted = create(store)
        put_back = snapshot(store, deleted)
        store.delete(deleted.id)
        successor = create(store)
        put_back()
    with started(tmp_path, database_url) as store:
        assert store.identities() == [successor]


def test_a_deleted_run_that_is_put_back_from_a_copy_is_served(tmp_path):
    with started(tmp_path / "data") as store:
        run = create(store)
        shutil.copytree(store.folder(run.id).path, tmp_path / "copy")
        store.delete(run.id)
    (tmp_path / "copy").rename(store.folder(run.id).path)
    with started(tmp_path / "data") as store:
        assert store.identities() == [run]


def test_the_wrong_database_destroys_nothing_on_either_side(tmp_path, database_url):
    with started(tmp_path / "theirs", database_url) as store:
        theirs = create(store)
    with started(tmp_path / "ours") as store:
        ours = create(store)
        save(store, ours, 1, "production")
    with started(tmp_path / "ours", database_url) as store:
        assert [each.name for each in store.identities()] == ["shop", f"shop-{ours.id[:8]}"]
        with pytest.raises(Unreadable, match="is missing"):
            store.resume(theirs.id)
        store.resume(ours.id)
        save(store, ours, 2)
    with started(tmp_path / "ours") as store:
        resumed = store.resume(ours.id)
        assert (resumed.identity, names(resumed.checkpoints)) == (ours, {"production": 1})
        assert resumed.checkpoint.tensors["w"] == 2
    with started(tmp_path / "theirs", database_url) as store:
        assert store.resume(theirs.id).damage == []


@pytest.mark.parametrize("harm", [lambda content: b"rot" * 999, lambda content: content[:9000]])
def test_a_damaged_sqlite_file_is_moved_aside_and_its_runs_are_taken_up(tmp_path, harm):
    with started(tmp_path) as store:
        run = create(store)
    damaged = harm(store.disk.database.read_bytes())
    store.disk.database.write_bytes(damaged)
    with started(tmp_path) as store:
        assert (store.identities(), "is damaged" in store.findings[0]) == ([run], True)
    assert [path.read_bytes() for path in tmp_path.glob("damaged-*.db")] == [damaged]


def test_a_folder_that_does_not_describe_its_run_is_reported_and_left_alone(tmp_path):
    with started(tmp_path) as store:
        folder = store.folder(create(store).id)
    store.disk.database.unlink()
    (folder.path / files.MANIFEST).unlink()
    with started(tmp_path) as store:
        assert (store.identities(), folder.numbers("checkpoint")) == ([], [1])
        assert str(folder.path) in store.findings[0]


def test_rows_that_cannot_be_decoded_are_replaced_from_the_manifest(tmp_path):
    with started(tmp_path) as store:
        run = create(store)
    with contextlib.closing(sqlite3.connect(store.disk.database)) as sql, sql:
        sql.execute("UPDATE runs SET action_space = '{'")
    with started(tmp_path) as store:
        assert store.resume(run.id).identity == run


def test_a_save_that_fails_at_its_end_leaves_no_file_and_no_name(tmp_path, database_url, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    with started(tmp_path, database_url) as store:
        run = create(store)
        before = sorted(store.disk.runs.rglob("*")), store.checkpoints(run.id)
        monkeypatch.setattr(manifests, "stage", fail)
        for call in (lambda: save(store, run, 1, "production"), lambda: create(store, "other")):
            with pytest.raises(StorageError, match="no room"):
                call()
        assert (sorted(store.disk.runs.rglob("*")), store.checkpoints(run.id)) == before
        assert (store.identities(), list(store.disk.transfers.iterdir())) == ([run], [])


def test_a_start_finishes_what_a_crash_cut_short_and_removes_the_rest(tmp_path):
    with started(tmp_path) as store:
        committed, deleted = create(store, "committed"), create(store, "deleted")
        shutil.copytree(store.folder(committed.id).path, store.disk.staging("0" * 32))
        store.folder(committed.id).path.rename(store.disk.staging(committed.id))
        store.disk.mark_deleted(deleted.id)
    with started(tmp_path) as store:
        assert (store.identities(), store.resume(committed.id).damage) == ([committed], [])
    assert [path.parent.name for path in tmp_path.rglob("*.safetensors")] == [committed.id]


def test_rows_of_the_first_schema_open_as_they_were(tmp_path, database_url):
    config, run_id = Config(), "0" * 32
    config.set_main_option("script_location", "bellwire_storage:migrations")
    engine = sqlalchemy.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))
    counts, time = "steps, episodes, updates, version, evaluations", "'2026-01-01 00:00:00.000000'"
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        for statement in (
            f"runs (id, name, observation_space, action_space, created_at, version_ceiling, writer, paused, "
            f"{counts}) VALUES ('{run_id}', 'old', '{{}}', '{{}}', {time}, 3, 0, false, 9, 1, 3, 3, 0)",
            f"checkpoints (run_id, number, requested, first_row, end_row, uploads, created_at, {counts}) "
            f"VALUES ('{run_id}', 1, true, 0, 0, 0, {time}, 9, 1, 3, 3, 0)",
            f"checkpoint_names (run_id, name, version) VALUES ('{run_id}', 'peak', 3)",
        ):
            connection.exec_driver_sql(f"INSERT INTO {statement}")
    engine.dispose()
    (folder := files.Folder(tmp_path / "runs" / run_id)).path.mkdir(parents=True)
    folder.claim()
    folder.write("checkpoint", 1, state(3).checkpoint)
    with started(tmp_path, database_url) as store:
        resumed = store.resume(run_id)
        assert (resumed.counts, resumed.weights_only, resumed.damage) == ((9, 1, 3, 3, 0), False, [])
        assert names(resumed.checkpoints) == {"peak": 3}
        assert manifests.read(folder)["runs"][0]["name"] == "old"
