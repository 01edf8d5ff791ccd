"""One server is killed, each of its runs is harmed in another way, and it is started again."""

import contextlib
import signal
import sqlite3

import numpy as np
import pytest

import bellwire
from bellwire import Discrete, Trajectory
from bellwire_storage.files import MANIFEST, Folder
from helpers import eventually, refused, set_table
from servers import Server

TABLE = {"critic": "v", "learning": "manual", "gamma": 1}
KINDS = {"replay": {"rule": "td", "step_size_power": 1}, "queue": {"rule": "monte_carlo"}}


def visits(state, count=10):
    """That many episodes of one step and two rows, which pay the state's number plus one."""
    return [Trajectory([state, 3], [0], [state + 1], terminated=True)] * count


def part(states, rewards, **ending):
    return [Trajectory(states, [0] * len(rewards), rewards, episode="robot", **ending)]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def prepare(client):
    def create(name, kind="queue"):
        return client.create_run(name, Discrete(4), Discrete(1), **TABLE | KINDS[kind])

    expired = create("expired")
    expired.send(part([0, 1], [5], partial=True))
    for name in ("replay", "queue", "emptied", "checkpoints"):
        run = create(name, "queue" if name == "queue" else "replay")
        for state in range(3):
            run.send(visits(state))
            set_table(run, [0, 0, 0, state])
            run.checkpoint(f"saved {state}")
    run = create("weights")
    set_table(run, [7, 0, 0, 0])
    run.send(visits(0, 30), version=1)
    run.checkpoints()
    for name in ("rows", "metadata"):
        create(name)
    run = create("upload")
    run.send([*part([0, 1], [1], partial=True), *visits(0, 1)])
    run.send(part([1, 2], [10], partial=True))
    run.send(part([2, 3], [100], terminated=True))

    def name_is_free():
        with contextlib.suppress(bellwire.Error):
            expired.send(part([2, 3], [7], terminated=True))
            return True

    eventually(name_is_free)


def harm(data):
    with contextlib.closing(sqlite3.connect(data / "bellwire.db")) as sql, sql:
        folders = {
            name: Folder(data / "runs" / id_) for name, id_ in sql.execute("SELECT name, id FROM runs")
        }
        sql.execute("UPDATE settings SET value = '{' WHERE run_id = ?", [folders["rows"].path.name])
    (folders["rows"].path / MANIFEST).unlink()
    flip_a_bit(folders["replay"].file("segment", 40))
    folders["queue"].file("segment", 40).unlink()
    for end in (20, 40, 60):
        folders["emptied"].file("segment", end).write_bytes(b"")
    for number in folders["checkpoints"].numbers("checkpoint")[-2:]:
        flip_a_bit(folders["checkpoints"].file("checkpoint", number))
    folders["weights"].file("checkpoint", 1).unlink()
    flip_a_bit(folders["upload"].file("upload", 2))
    checkpoint = folders["metadata"].read("checkpoint", 1)
    del checkpoint.metadata["statistics"]
    folders["metadata"].write("checkpoint", 1, checkpoint)


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    options = "--idle-timeout", "1", "--checkpoint-interval", "1000"
    server = Server(tmp_path_factory.mktemp("harmed") / "data", *options).start()
    try:
        with bellwire.connect(server.address) as client:
            prepare(client)
    finally:
        server.stop(signal.SIGKILL)
    harm(server.folder)
    with bellwire.connect(server.start().address) as client:
        yield client
    assert server.stop() == 0


@pytest.mark.parametrize("name", KINDS)
def test_a_lost_segment_costs_only_its_own_transitions(harmed, name, tmp_path):
    run = harmed.run(name)
    info = run.info()
    assert (info.steps, info.waiting, info.dropped) == (30, 20, 10)
    assert "20 rows of experience are lost" in info.problem
    assert [run.at(f"saved {state}").values([3]).v for state in range(3)] == [0, 1, 2]
    # What is left is written again, so that a copy has nothing to report.
    run.export_run(tmp_path / "run.zip")
    for each in (run, harmed.import_run(f"{name} copy", tmp_path / "run.zip")):
        each.update()
        np.testing.assert_allclose(each.values(range(3)).v, [1, 0, 3], atol=1e-5)
        assert (each.info().learned, each.info().waiting, each.info().dropped) == (20, 0, 10)


def test_a_replay_that_lost_every_segment_is_empty_and_fills_again(harmed):
    run = harmed.run("emptied")
    with refused("FAILED_PRECONDITION", "no experience"):
        run.update()
    run.send(visits(1))
    run.update()
    assert (run.values([1]).v, run.info().learned, run.info().dropped) == (2, 10, 30)


def test_when_the_newest_checkpoints_are_damaged_an_older_kept_one_serves(harmed):
    run = harmed.run("checkpoints")
    assert (run.values([3]).v, run.at("saved 0").values([3]).v) == (0, 0)
    assert run.info().version > run.checkpoints()[-1].version
    with refused("DATA_LOSS", "version 3 is lost"):
        run.at("saved 2").values([3])
    assert run.restore("saved 0") == run.checkpoints()[-1].version


def test_a_run_of_which_only_the_peak_is_left_goes_on_from_it(harmed):
    run = harmed.run("weights")
    info = run.info()
    assert (run.values([0]).v, run.at("peak").values([0]).v) == (7, 7)
    assert info.steps == info.learned + info.waiting + info.dropped


def test_no_episode_is_joined_across_a_lost_upload(harmed):
    run = harmed.run("upload")
    run.update()
    assert (run.values(range(3)).v, run.info().steps) == (pytest.approx([1, 0, 100]), 3)
    assert "upload-2.safetensors is damaged" in run.info().problem


def test_an_uploaded_episode_that_expired_is_cut_again_when_the_uploads_are_replayed(harmed):
    run = harmed.run("expired")
    run.update()
    assert (run.values(range(3)).v, run.info().mean_return) == (pytest.approx([5, 0, 7]), 7)


@pytest.mark.parametrize("name", ["rows", "metadata"])
def test_an_unreadable_run_is_listed_with_the_reason_and_can_be_deleted(harmed, name):
    (info,) = [each for each in harmed.runs() if each.name == name]
    assert (info.device, bool(info.problem)) == ("", True)
    with refused("DATA_LOSS", "damaged|cannot be used"):
        harmed.run(name)
    harmed.delete_run(name)
