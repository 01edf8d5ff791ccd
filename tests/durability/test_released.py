"""What each release wrote still opens, means the same, and goes on learning.

Every expected value is what the release's own server said, as released/record.py wrote it down.
"""

import json
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bellwire
from bellwire import Trajectory
from in_process_runs import serve
from released import task
from servers import Server

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("released/*/expected.json"))


class Opened:
    """Today's server on a copy of a release's data folder. `ending` says how the release left that folder."""

    def __init__(self, release, ending, files):
        self.files, self.ending = files, ending
        self.expected = json.loads((release / "expected.json").read_text())
        with tarfile.open(release / "files.tar.xz") as archive:
            archive.extractall(files, filter="data")
        self.server = Server(files / ending, "--device", "cpu").start()
        self.client = bellwire.connect(self.server.address)

    def runs(self):
        return [(self.client.run(name), expected) for name, expected in self.expected.items()]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((release, ending), id=f"{release.name}-{ending}", marks=marks)
        for release in RELEASES
        for ending, marks in (("killed", ()), ("stopped", pytest.mark.long))
    ],
)
def opened(request, tmp_path_factory):
    """The tests share it in the order in which they stand, so those that change its runs come last."""
    opened = Opened(*request.param, tmp_path_factory.mktemp("released"))
    yield opened
    opened.client.close()
    opened.server.stop(signal.SIGKILL)
    assert "Traceback" not in opened.server.log.read_text()


def assert_close(found, expected, run):
    """The tolerance is for float32 sums, which another processor may take in another order."""
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 1e-4, 1e-5, err_msg=f"{name} of {run.name}")


def assert_answers(version, settings, expected):
    assert_close(task.answers(version, settings), expected, version)


def assert_unchanged(run, expected):
    """Settings and tensors may have been added since."""
    in_force = run.info().settings
    settings = {name: in_force.get(name) for name in expected["settings"]}
    assert settings == pytest.approx(expected["settings"]), run.name
    shapes = {name: list(array.shape) for name, array in safetensors.numpy.load(run.weights()).items()}
    assert {name: shapes.get(name) for name in expected["shapes"]} == expected["shapes"], run.name


def assert_same_run(run, expected, ending):
    assert_unchanged(run, expected)
    assert_answers(run, expected["settings"], expected["answers"])
    assert_close(task.targets(run), expected["targets"], run)
    for name, answers in expected["checkpoints"].items():
        assert_answers(run.at(name), expected["settings"], answers)
    info, counts = run.info(), expected["counts"][ending]
    found = [getattr(info, name) for name in task.COUNTS]
    # The last digits of the mean return depend on how the floats are added, which differs between Pythons.
    assert found == pytest.approx([counts[name] for name in task.COUNTS], rel=1e-12), run.name


def assert_learns(run, best_reward):
    """The release's runs were paid up to 1 for low actions. Now high actions pay, up to `best_reward`."""
    random, before = np.random.RandomState(0), run.info()
    observations, masks = task.questions(run)
    with run.agents() as agents:
        for _ in range(300):
            task.play(run, agents, lambda heights: best_reward * heights, random)
            if before.settings["learning"] == "manual":
                run.update()
            shares = [task.height(run.action_space, run.policy(observations, masks=masks).actions).mean()]
            if before.settings["critic"] != "none":
                shares.append(run.values(observations, masks=masks).v.mean() * (1 - task.GAMMA) / best_reward)
            if np.allclose(shares, 1, atol=0.25) and run.info().updates > before.updates:
                return
    pytest.fail(f"{run.name} got to {shares} of the best action's height and of its value")


def test_a_released_folder_keeps_its_runs_settings_shapes_counts_and_answers(opened):
    assert [info.name for info in opened.client.runs()] == list(opened.expected)
    for run, expected in opened.runs():
        assert_same_run(run, expected, opened.ending)
        assert run.info().version >= expected["counts"][opened.ending]["version"]


def test_released_weights_give_their_answers_in_a_new_run(opened):
    for old, expected in opened.runs():
        spaces = old.observation_space, old.action_space
        given = expected["given"] | {"rule": expected["settings"]["rule"], "seed": 1}
        new = opened.client.create_run(f"new {old.name}", *spaces, **given)
        new.set_weights((opened.files / "weights" / f"{old.name}.safetensors").read_bytes())
        assert_answers(new, expected["settings"], expected["answers"])
        opened.client.delete_run(new.name)


def test_a_fork_of_a_released_run_has_its_settings_shapes_and_answers(opened):
    expected = opened.expected["td-cnn"]
    fork = opened.client.run("td-cnn").fork("fork", "late")
    assert_unchanged(fork, expected)
    assert_answers(fork, expected["settings"], expected["checkpoints"]["late"])


def test_a_released_runs_file_is_imported_whole_and_goes_on_learning(opened):
    run = opened.client.import_run("imported", opened.files / "exported")
    assert_same_run(run, opened.expected["retrace"], "stopped")
    assert_learns(run, best_reward=2)


def test_released_uploads_are_learned_from_and_an_open_one_takes_its_last_part(opened):
    run = opened.client.run("uploads")
    waiting = opened.expected["uploads"]["counts"][opened.ending]["waiting"]
    run.send([Trajectory(np.ones((2, 3)), [0], [5], terminated=True, episode="open")])
    assert len(run.update().td_errors) == waiting + 1
    # The part that the release took had the rewards 1, 0 and 1.
    assert (run.episodes()[-1].total_reward, run.episodes()[-1].length) == (7, 4)


def test_the_steps_of_a_lost_segment_of_a_format_1_queue_are_counted_as_dropped(tmp_path):
    (release,) = [each for each in RELEASES if each.name == "0.1.0"]
    with tarfile.open(release / "files.tar.xz") as archive:
        kept = [each for each in archive if "/stopped/" in each.name and "/segment-" not in each.name]
        archive.extractall(tmp_path, kept, filter="data")
    waiting = json.loads((release / "expected.json").read_text())["uploads"]["counts"]["stopped"]["waiting"]

    async def scene(runs):
        # Three steps are those of the open episode, which the checkpoint itself holds.
        assert (runs["uploads"].waiting, runs["uploads"].dropped) == (3, waiting - 3)

    assert waiting > 3
    serve(tmp_path / "stopped", scene, only="uploads")


@pytest.mark.parametrize("name", ["td-table", "td-cnn", "no-critic"])
def test_a_released_run_goes_on_learning(opened, name):
    assert_learns(opened.client.run(name), best_reward=2)


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_episodes_that_were_open_when_a_release_stopped_go_on_with_their_states(release, tmp_path):
    with tarfile.open(release / "open.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    server = Server(tmp_path / "data", "--device", "cpu").start()
    try:
        log_probs = task.step_open_episodes(server.address, 4)
    finally:
        server.stop(signal.SIGKILL)
    np.testing.assert_allclose(log_probs, json.loads((tmp_path / "next.json").read_text()), atol=1e-4)


@pytest.mark.long
def test_all_released_runs_go_on_learning(opened):
    opened.client.run("paused").change(paused=False)
    for run, _ in opened.runs():
        assert_learns(run, best_reward=2)


@pytest.mark.long
def test_released_runs_are_the_same_after_another_restart_and_go_on_learning(opened):
    opened.client.run("paused").change(paused=False)
    for run, _ in opened.runs():
        # This waits for the learner, so that the restart finds no update due.
        run.checkpoint()
    before = {run.name: task.answers(run, expected["settings"]) for run, expected in opened.runs()}
    opened.server.restart()
    for run, expected in opened.runs():
        assert_unchanged(run, expected)
        assert_answers(run, expected["settings"], before[run.name])
        assert_answers(run.at("late"), expected["settings"], expected["checkpoints"]["late"])
        assert_learns(run, best_reward=4)
