"""A real disk with no room left. Mounting a small one takes root, and without that these tests skip."""

import contextlib
import subprocess

import numpy as np
import pytest

import bellwire
from bellwire import Box, Discrete, Trajectory
from bellwire_storage import startup
from bellwire_storage.records import Contents, Counts, DiskFull, Identity, Saved
from bellwire_storage.store import Store
from helpers import eventually, refused, state
from servers import Server

EPISODE = Trajectory(np.eye(3, 2), [0, 1], [1, 2], terminated=True, log_probs=[-1, -1])


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a tmpfs cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(2**16))


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_on_a_full_disk_a_store_starts_and_deletes_a_checkpoint_and_a_run(disk, database, request):
    url = request.getfixturevalue("postgres").new_database() if database == "postgresql" else None
    run, saved = Identity.new("a", {}, {}, {}), Saved(Contents({"w": np.zeros(9999)}, {}), [], (0, 0))
    with contextlib.closing(Store(disk, url)) as store:
        startup.start(store)
        store.create(run, Counts(), saved)
        for version in (1, 2, 3):
            store.save(run.id, Counts(version=version), 0, saved, True, f"saved {version}")
    with contextlib.closing(Store(disk, url)) as store:
        for call in (
            lambda: startup.start(store),
            lambda: store.resume(run.id),
            lambda: store.name(run.id, "saved 1", None),
            lambda: store.delete_checkpoint(run.id, 1),
        ):
            fill(disk)
            call()
        fill(disk)
        with pytest.raises(DiskFull):
            store.save(run.id, Counts(version=4), 0, saved, True, "saved 3")
        listed = [(each.version, each.names) for each in store.checkpoints(run.id)]
        assert listed == [(2, ["saved 2"]), (3, ["saved 3"])]
        store.delete(run.id)
        assert (store.identities(), list(disk.rglob("*.safetensors"))) == ([], [])


@pytest.mark.long
def test_on_a_full_disk_each_refused_call_has_changed_nothing(disk, tmp_path):
    server = Server(disk / "data")
    server.log = tmp_path / "log"
    try:
        with bellwire.connect(server.start().address) as client:
            run = client.create_run("a", Box(shape=(2,)), Discrete(2), learning="manual")
            run.checkpoint("old")
            run.update([EPISODE])
            run.export_run(tmp_path / "a.zip")
            server.stop()
            fill(disk)
            server.start()
            fill(disk)

            def everything():
                files = [path for path in server.folder.glob("*/**/*") if path.stat().st_size]
                runs = [(each.name, each.settings) for each in client.runs()]
                return state(run), run.checkpoints(), runs, sorted(files)

            before = everything()
            for call in (
                lambda: run.restore("old"),
                lambda: run.checkpoint("old"),
                lambda: run.change(gamma=0.5),
                lambda: run.send([EPISODE]),
                lambda: run.fork("b"),
                lambda: run.fork("b", "old"),
                lambda: client.create_run("b", Discrete(2), Discrete(2)),
                lambda: client.import_run("b", tmp_path / "a.zip"),
                lambda: run.export_run(tmp_path / "b.zip"),
            ):
                with refused("RESOURCE_EXHAUSTED", "failed|no room"):
                    call()
                assert everything() == before
            run.update([EPISODE])
            eventually(lambda: "disk is full" in run.info().problem)
            assert run.episodes() == []
            client.delete_run("a")
    finally:
        assert server.stop() == 0
