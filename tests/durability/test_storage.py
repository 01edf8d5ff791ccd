"""The store by itself, on SQLite and on PostgreSQL."""

import numpy as np
import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from bellwire_storage import database, files, tables
from bellwire_storage.records import Contents, Counts, Episode, Identity, Saved, Score, Superseded, Unreadable
from bellwire_storage.store import Store

SETTINGS = {"seed": 2**62 + 1, "gamma": 0.1, "lambda_": 1.0, "vtrace": False, "rule": "td"}


def saved(label, rows=range(0), first=0):
    segments = [{"rows": np.array(rows)}] if rows else []
    return Saved(Contents({"w": np.float32([label])}, {"label": label}), segments, (first, rows.stop))


@pytest.fixture
def store(tmp_path, database_url):
    opened = Store(tmp_path / "data", database_url)
    opened.open()
    opened.identity = Identity.new("é'; --", {"low": ["-Infinity"]}, {}, SETTINGS)
    opened.create(opened.identity, Counts(), saved(0))
    opened.id, opened.files = (
        opened.identity.id,
        files.Folder(tmp_path / "data" / "runs" / opened.identity.id),
    )
    yield opened
    opened.close()


def test_the_migrations_build_the_schema_of_the_models_and_a_newer_one_is_refused(database_url):
    with database.connect(database_url).begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.Base.metadata) == []
        connection.execute(sqlalchemy.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(Unreadable, match="newer Bellwire"):
        database.connect(database_url)


def test_a_run_comes_back_exactly_with_counters_past_32_bits_and_goes_whole(store):
    counts = Counts(2**53 + 1, 2**40, 2**33, 2**34)
    store.record(store.identity, counts, [Episode(2**40, 1, -0.1, 3, 2**53 + 1)], {"loss": 0.25})
    assert store.save(store.id, counts, 0, saved(1), requested=True)[-1].steps == 2**53 + 1
    assert (store.identities(), store.resume(store.id).counts.version > 2**34) == ([store.identity], True)
    assert store.episodes(store.id, 9) == [(2**40, 1, -0.1, 3, 2**53 + 1, False)]
    assert store.metrics(store.id, 9) == [("loss", 0.25, 2**53 + 1, 2**34)]
    store.delete(store.id)
    assert (store.identities(), store.episodes(store.id, 9), store.files.path.exists()) == ([], [], False)


def test_retention_spares_what_was_asked_for_and_what_the_last_two_checkpoints_need(store):
    for number in range(1, 7):
        store.log_upload(store.id, number, Contents({}, {"number": number}))
        rows = range(10 * number - 10, 10 * number)
        content = saved(number, rows, max(rows.stop - 25, 0))
        store.save(store.id, Counts(version=number), number, content, requested=number == 2)
    assert [store.files.numbers(kind) for kind in ("checkpoint", "segment", "upload")] == [
        [2, 3, 6, 7],  # The first of the series, the one that was asked for, and the last two.
        [30, 40, 50, 60],
        [6],
    ]
    assert np.concatenate(
        [segment["rows"] for segment in store.resume(store.id).experience.segments]
    ).tolist() == list(range(35, 60))


def test_older_checkpoints_thin_out_and_hold_no_experience(store):
    for version in range(1, 21):
        rows = range(10 * version - 10, 10 * version)
        listed = store.save(store.id, Counts(version=version), 0, saved(version, rows, rows.start), False)
    # Counting the latest as 1, their ages are 20, 11, 5, 2 and 1.
    assert [each.version for each in listed] == [1, 10, 16, 19, 20]
    assert (store.read_checkpoint(store.id, 10).tensors["w"], store.files.numbers("segment")) == (
        10,
        [190, 200],
    )
    assert [each.version for each in store.delete_checkpoint(store.id, 10)] == [1, 16, 19, 20]


def test_a_damaged_peak_gives_way_to_the_one_before(store):
    for version in (1, 2, 3):
        store.keep(store.id, Counts(version=version), {"w": np.float32([version])}, Score(version, 0, 20, 1))
    assert store.files.numbers("checkpoint") == [1, 3, 4]
    store.files.file("checkpoint", 4).write_bytes(b"rot")
    resumed = store.resume(store.id)
    assert [(each.version, each.names) for each in resumed.checkpoints] == [(0, []), (2, ["peak"])]
    assert resumed.checkpoint.metadata == {"label": 0}


@pytest.mark.parametrize(
    "harm", [lambda content: content[:-1] + b"!", lambda content: content[:20], lambda content: b""]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_to_the_uploads_since(store, harm):
    store.log_upload(store.id, 1, Contents({}, {"number": 1}))
    store.save(store.id, Counts(version=5), 1, saved(1, range(4)), requested=False)
    store.release_versions(store.id, 5)
    path = store.files.path / "checkpoint-2.safetensors"
    path.write_bytes(harm(path.read_bytes()))
    resumed = store.resume(store.id)
    assert (resumed.checkpoint.metadata, resumed.counts.version) == ({"label": 0}, 6)
    assert ([upload.metadata for upload in resumed.uploads], store.files.numbers("segment")) == (
        [{"number": 1}],
        [],
    )
    assert "checkpoint-2.safetensors is damaged" in resumed.damage[0]


def test_a_file_of_a_newer_format_is_refused_and_not_passed_over(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", files.FORMAT + 1)
        store.save(store.id, Counts(), 0, saved(1), requested=False)
    with pytest.raises(Unreadable, match="newer Bellwire"):
        store.resume(store.id)
    assert store.files.numbers("checkpoint") == [1, 2]


def test_history_stays_bounded_with_its_totals_kept_and_recent_episodes_whole(store):
    returns = np.random.default_rng(0).normal(size=40_000)
    for numbers in np.split(np.arange(1, 40_001), 8):
        store.record(
            store.identity,
            Counts(),
            [Episode(n, 1, returns[n - 1].item(), 2, n) for n in numbers.tolist()],
            {},
        )
        store.save(store.id, Counts(), 0, saved(1), requested=False)
    kept = store.episodes(store.id, 100_000)
    assert len(kept) <= 12_000
    assert np.cumsum([episode.merged for episode in kept]).tolist() == [episode.number for episode in kept]
    assert sum(episode.merged * episode.total_reward for episode in kept) == pytest.approx(returns.sum())
    assert [episode.total_reward for episode in kept[-10_000:]] == returns[-10_000:].tolist()


def test_once_another_store_has_resumed_a_run_the_first_can_change_nothing(store, database_url):
    store.log_upload(store.id, 1, Contents({}, {"by": "first"}))
    second = Store(store.data_dir, database_url)
    second.open(lock=False)
    assert [upload.metadata for upload in second.resume(store.id).uploads] == [{"by": "first"}]
    second.log_upload(store.id, 2, Contents({}, {"by": "second"}))
    for write in (
        lambda: store.log_upload(store.id, 2, Contents({}, {"by": "first"})),
        lambda: store.files.remove("upload", [2]),
        lambda: store.record(store.identity, Counts(steps=9), [Episode(1, 1, 0, 1, 1)], {}),
        lambda: store.save(store.id, Counts(), 2, saved(1), requested=True),
        lambda: store.name(store.id, "best", 0),
        lambda: store.change(store.identity._replace(paused=True)),
        lambda: store.release_versions(store.id, 0),
    ):
        with pytest.raises(Superseded):
            write()
    resumed = second.resume(store.id)
    assert [upload.metadata["by"] for upload in resumed.uploads] == ["first", "second"]
    assert (resumed.checkpoint.metadata, resumed.counts.version) == ({"label": 0}, 2 * 10**9)
    assert (second.identities(), second.episodes(store.id, 9)) == ([store.identity], [])
    second.close()


def test_old_metrics_are_thinned(store, monkeypatch):
    monkeypatch.setattr("bellwire_storage.history.RECENT_METRICS", 5)
    for version in range(1, 41):
        store.record(store.identity, Counts(version=version), [], {"loss": 1.0})
        store.save(store.id, Counts(), 0, saved(1), requested=False)
    versions = [metric.version for metric in store.metrics(store.id, 99)]
    assert (len(versions) <= 10, versions[0], versions[-5:]) == (True, 1, [36, 37, 38, 39, 40])
