"""Names, restoring, forking, and moving a run as a file."""

import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import bellwire
from bellwire import Box, Discrete, Trajectory, transfers
from helpers import invalid, refused, scramble, set_table
from servers import Server

EPISODE = Trajectory([0, 1], [1], [4], terminated=True)


def table(new_run, **settings):
    return new_run(Discrete(2), Discrete(2), rule="td", learning="manual", learning_rate=0.5, **settings)


def test_a_name_gives_the_same_values_while_the_run_trains_and_moves_with_no_failed_call(new_run):
    env, seen = gym.make_vec("CartPole-v1", 32), np.eye(4)
    run = new_run(env.single_observation_space, env.single_action_space)
    expected, done = {}, threading.Event()

    def train_and_name():
        run.play(env, 3000)
        run.change(paused=True)
        saved = run.checkpoint("production")
        expected[saved.version] = run.values(seen).v.tolist()
        run.change(paused=False)

    def ask():
        answers = []
        while not done.is_set():
            answers.append(run.at("production").values(seen))
        return answers

    train_and_name()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        for _ in range(3):
            train_and_name()
        run.play(env, 3000)
        done.set()
    answers = asking.result()
    versions = [answer.version for answer in answers]
    assert (versions == sorted(versions), set(versions)) == (True, set(expected))
    assert all(answer.v.tolist() == expected[answer.version] for answer in answers)
    assert run.values(seen).version > versions[-1]
    assert run.at(versions[0]).values(seen).v.tolist() == expected[versions[0]] != expected[versions[-1]]


def test_a_checkpoint_steps_greedily_by_its_own_weights_and_leaves_no_trace(new_run):
    run = table(new_run)
    set_table(run, [[0, 1], [1, 0]])
    first, weights = run.checkpoint("old"), run.weights()
    set_table(run, [[1, 0], [0, 1]])
    with run.at("old").agent() as agent:
        assert (agent.reset(0), agent.step(1, 5), agent.version) == (1, 0, first.version)
        run.checkpoint("old")
        assert (agent.step(1, 5), agent.step(0, 0, terminated=True)) == (1, None)
    assert (run.info().steps, run.info().evaluations, run.at(first).weights()) == (0, 0, weights)


def test_names_keep_a_checkpoint_until_they_and_it_are_removed(new_run):
    run = table(new_run)
    run.name_checkpoint("é'; --", 0)
    run.name_checkpoint("twin", "é'; --")
    for _ in range(3):
        run.update([EPISODE])
        run.delete_checkpoint(run.checkpoint())
    listed = [(each.version, each.names, each.kept) for each in run.checkpoints()]
    assert listed == [(0, ["twin", "é'; --"], True), (2, [], False), (3, [], False)]
    with refused("FAILED_PRECONDITION", "named"):
        run.delete_checkpoint(0)
    for name in ("twin", "é'; --"):
        run.name_checkpoint(name, None)
    run.delete_checkpoint(0)
    for gone in (0, 1, "twin"):
        with refused("NOT_FOUND", f'no checkpoint "{gone}"; the run has 3, 2'):
            run.at(gone).values([0])
    with invalid("not all digits"):
        run.checkpoint("7")


def test_the_greedy_return_is_that_of_arm_0_of_the_version_that_was_evaluated_last(new_run):
    run = table(new_run, arms=2)

    def evaluate(reward, **mode):
        with run.agent(evaluate=True, **mode) as agent:
            agent.reset(0)
            agent.step(1, reward, terminated=True)
        return run.info().evaluation_return

    assert [evaluate(10), evaluate(20), evaluate(1000, arm=1)] == [10, 15, 15]
    run.restore(0)
    assert [evaluate(1), evaluate(3), run.info().evaluations] == [1, 2, 4]


def test_a_version_is_kept_once_and_is_not_exported_while_it_is_damaged(own_server, tmp_path):
    with bellwire.connect(own_server.address) as client:
        run = client.create_run("a", Discrete(2), Discrete(2), rule="td", learning="manual")
        for _ in range(6):
            run.checkpoint()
        for _ in range(2):
            run.update([EPISODE])
            run.checkpoint()
        oldest, _, _ = sorted(own_server.folder.glob("runs/*/checkpoint-*"))
        assert run.at(0).values([0]).q.tolist() == [[0, 0]]
        oldest.write_bytes(oldest.read_bytes()[:100])
        with refused("DATA_LOSS", "version 0 is lost"):
            run.export_run(tmp_path / "a.zip")
        run.delete_checkpoint(0)
        run.export_run(tmp_path / "a.zip")
        assert client.import_run("b", tmp_path / "a.zip").weights() == run.weights()


def test_a_restored_run_and_a_fork_learn_on_as_the_run_did_from_that_checkpoint(client, new_run):
    run = new_run(rule="retrace", learning="manual", target_period=0)
    data = [Trajectory(np.eye(3, 2), [0, 1], [1, 2], terminated=True, log_probs=[-1, -1])]
    scramble(run)
    run.update(data, steps=3)
    run.checkpoint("then")
    last = run.update(data, steps=3).version
    expected = run.values(np.eye(2)).q
    assert run.restore("then") == last + 1
    assert not np.allclose(run.values(np.eye(2)).q, expected)
    fork = run.fork("fork", "then", epsilon=0.3)
    for each in (run, fork):
        each.update(data, steps=3)
        np.testing.assert_array_equal(each.values(np.eye(2)).q, expected)
    assert (fork.info().updates, run.info().updates, fork.info().settings["epsilon"]) == (3, 9, 0.3)
    assert run.fork("greedy", "then", epsilon=0).policy(np.eye(2)).probs.max() == 1
    client.delete_run("greedy")
    with invalid("hidden_size is fixed"):
        run.fork("other", "then", hidden_size=3)
    with refused("ALREADY_EXISTS", "already"):
        run.fork("fork")
    client.delete_run("fork")


def test_a_run_moves_whole_to_another_server_where_it_outlives_a_crash(
    new_run, tmp_path, postgres, monkeypatch
):
    monkeypatch.setattr(transfers, "PIECE", 20_000)
    run = table(new_run)
    run.send([EPISODE])
    run.update()
    run.checkpoint("best")
    run.update()
    run.change(paused=True, gamma=0.5)
    run.export_run(tmp_path / "run.zip")
    other = Server(tmp_path / "data", "--database", postgres.new_database()).start()
    with bellwire.connect(other.address) as client:
        moved = client.import_run("moved", tmp_path / "run.zip")
        for fact in ("steps", "episodes", "updates", "settings", "paused", "create_time"):
            assert getattr(moved.info(), fact) == getattr(run.info(), fact)
        assert (moved.episodes(), moved.metrics()) == (run.episodes(), run.metrics())
        assert moved.info().version > run.update().version
        run.restore(2)
        other.restart(signal.SIGKILL)
        # Its replay came too: Q goes half of the way to 4 at each update.
        moved.update()
        assert [each.values([0]).q[0, 1] for each in (moved.at("best"), run, moved)] == [2, 3, 3.5]
        assert (moved.info().paused, moved.info().settings["gamma"]) == (True, 0.5)
    other.stop()
    assert not [*(tmp_path / "data" / "transfers").iterdir()]


@pytest.mark.parametrize("harm", ["cut short", "empty", "no checkpoints", "no database"])
def test_a_damaged_file_is_refused_and_leaves_no_run(client, new_run, tmp_path, harm):
    new_run(Box(shape=(2,))).export_run(whole := tmp_path / "whole.zip")
    if harm.startswith("no "):
        with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "bad", "w") as new:
            for name in old.namelist():
                if name.endswith(".db" if harm == "no checkpoints" else "safetensors"):
                    new.writestr(name, old.read(name))
    else:
        (tmp_path / "bad").write_bytes(whole.read_bytes()[: 5000 * (harm != "empty")])
    with invalid("not a whole export|cannot be restored"):
        client.import_run("bad", tmp_path / "bad")
    assert "bad" not in [run.name for run in client.runs()]


def test_a_fork_keeps_the_version_that_it_starts_from_only_if_it_succeeds(client, new_run):
    run = table(new_run)
    version, before = run.update([EPISODE]).version, run.checkpoints()
    with refused("ALREADY_EXISTS", "already"):
        run.fork(run.name)
    with invalid("is fixed"):
        run.fork("trial", arms=2)
    assert run.checkpoints() == before
    assert run.fork("trial").values([0]).q[0, 1] == 2
    assert [each.version for each in run.checkpoints() if each.kept] == [version]
    client.delete_run("trial")


def test_an_import_that_the_server_has_forgotten_begins_again(server, client, new_run, tmp_path, monkeypatch):
    run = table(new_run)
    run.export_run(tmp_path / "run.zip")
    monkeypatch.setattr(transfers, "PIECE", 30_000)
    connection, forgotten = client.inner._connection, []
    call = connection.call

    def forget_once(name, request):
        if name == "ImportRun" and request.offset and not forgotten:
            forgotten.extend(path.unlink() for path in (server.folder / "transfers").iterdir())
        return call(name, request)

    monkeypatch.setattr(connection, "call", forget_once)
    assert (client.import_run("anew", tmp_path / "run.zip").weights(), bool(forgotten)) == (
        run.weights(),
        True,
    )
    client.delete_run("anew")
