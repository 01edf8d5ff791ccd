"""The commands that show and change runs."""

import csv
import functools

import matplotlib.image
import numpy as np
import pytest

import helpers
from bellwire import Box, Discrete, MultiDiscrete, Trajectory, Tuple
from bellwire_server.cli import curves, maps
from helpers import scramble, set_table


@pytest.fixture
def command(server):
    return functools.partial(helpers.command, env={"BELLWIRE_SERVER": server.address})


@pytest.fixture
def result_of(server):
    return functools.partial(helpers.result_of, env={"BELLWIRE_SERVER": server.address})


def with_returns(new_run, returns):
    run = new_run(Discrete(2), Discrete(2), rule="td", learning="manual")
    for some in np.array_split(returns, 4):
        run.send([Trajectory([0, 1], [0], [each], terminated=True) for each in some])
        run.episodes()
    return run


@pytest.mark.parametrize(("slope", "trend"), [(0.1, "rising"), (0, "level"), (-0.1, "falling")])
def test_show_gives_the_trend_and_says_what_is_wrong(command, result_of, new_run, slope, trend):
    run = with_returns(new_run, slope * np.arange(200) + np.random.default_rng(0).normal(size=200))
    run.update()
    shown, text = result_of("runs", "show", run.name), command("runs", "show", run.name).stdout
    assert (shown["steps"], shown["trend"], len(shown["concerns"])) == (200, trend, trend == "falling")
    assert all(word in text for word in (trend, "200 learned", "Explained variance", "Policy lag"))
    assert ("good" in text) == (trend != "falling")


def test_a_run_is_paused_changed_named_forked_restored_moved_and_deleted(
    command, result_of, client, new_run, tmp_path
):
    run = with_returns(new_run, [1, 2, 3, 4])
    assert result_of("runs", "pause", run.name)["paused"]
    assert [
        line.split()[1:4] for line in command("runs", "list").stdout.splitlines() if run.name in line
    ] == [["paused", "td", "4"]]
    assert not result_of("runs", "resume", run.name)["paused"]
    assert command("runs", "set", run.name, "gamma=0.5").stdout == "gamma: 0.99 -> 0.5\n"
    assert 'did you mean "gamma"' in command("runs", "set", run.name, "gama=0.5").stderr
    run.update()
    assert result_of("checkpoints", "save", run.name, "best")[-1]["names"] == ["best"]
    assert result_of("checkpoints", "name", run.name, "first", 0)[0]["names"] == ["first"]
    result_of("runs", "restore", run.name, "first")
    result_of("runs", "fork", run.name, "forked", "--checkpoint", "best")
    result_of("runs", "export", "forked", tmp_path / "run.zip")
    result_of("runs", "import", "imported", tmp_path / "run.zip")
    assert [result_of("query", "--run", name, 0)["v"] for name in (run.name, "imported")] == [[0], [2.5]]
    result_of("checkpoints", "unname", run.name, "first")
    assert [each["version"] for each in result_of("checkpoints", "delete", run.name, 0)] == [1, 2]
    assert command("runs", "delete", "forked", input="n\n").exit_code == 1
    assert [
        command("runs", "delete", name, "--yes").exit_code for name in ("forked", "imported", "forked")
    ] == [0, 0, 1]


def test_episodes_and_metrics_export_as_csv_with_all_their_digits(command, new_run):
    returns = np.float32(np.arange(30) / 7).tolist()
    run = with_returns(new_run, returns)
    loss = run.update().metrics["loss"]
    episodes, metrics = (
        list(csv.DictReader(command("runs", what, run.name, "--csv").stdout.splitlines()))
        for what in ("episodes", "metrics")
    )
    assert [float(row["total_reward"]) for row in episodes] == pytest.approx(returns, 1e-15)
    assert [float(row["value"]) for row in metrics if row["name"] == "loss"] == [loss]


def test_query_takes_numbers_as_they_are_typed_and_masks(command, result_of, new_run):
    run = new_run(Box(shape=(2,)), Discrete(3), rule="td")
    scramble(run)
    answer = result_of("query", "--run", run.name, "-1,.5", "[1e-3, 2]", "--mask", "1,0,1")
    expected = run.values([[-1, 0.5], [1e-3, 2]]).q
    assert answer["q"] == [[left, None, right] for left, _, right in expected.tolist()]
    assert f"{expected[0, 0]:.4g}" in command("query", "--run", run.name, "-1,0.5").stdout
    assert [command("query", "--run", run.name, text).exit_code for text in ("1 2", "1,2,3")] == [2, 1]


def test_a_command_that_only_reads_makes_no_folder(tmp_path):
    assert "no runs in" in helpers.command("runs", "list", "--data-dir", tmp_path / "typo").stderr
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("present", [[], ["runs/0123/run.json", "database-elsewhere"]])
def test_no_private_server_starts_on_a_folder_whose_database_is_elsewhere(tmp_path, present):
    (tmp_path / "runs/0123").mkdir(parents=True)
    for name in present:
        (tmp_path / name).touch()
    assert "--database" in helpers.command("train", "CartPole-v1", "--data-dir", tmp_path).stderr
    assert not (tmp_path / "bellwire.db").exists()


@pytest.mark.long
def test_a_command_takes_up_the_runs_of_a_folder_that_has_lost_its_database(tmp_path):
    place = "--data-dir", tmp_path
    helpers.command("train", "CartPole-v1", "--run", "cart", "--max-steps", 100, *place)
    (tmp_path / "bellwire.db").unlink()
    (run,) = helpers.result_of("runs", "list", *place)
    assert (run["name"], run["steps"] >= 100, "database lacked" in run["problem"]) == ("cart", True, True)


def test_a_backup_has_a_file_for_each_run_from_which_it_comes_back(result_of, client, tmp_path):
    names = "a/b", "A/B"
    for value, name in enumerate(names):
        set_table(client.create_run(name, Discrete(1), Discrete(1), rule="td"), [value])
    files = {each["run"]: each["file"] for each in result_of("backup", tmp_path / "backup")}
    for value, name in enumerate(names):
        client.delete_run(name)
        result_of("runs", "import", name, files[name])
        assert client.run(name).values([0]).v == value
        client.delete_run(name)


def test_a_curve_is_the_mean_return_against_steps(new_run):
    (line,) = curves.draw([with_returns(new_run, np.arange(40.0))], []).axes[0].lines
    assert line.get_xydata().tolist() == [[10, 4.5], [20, 14.5], [30, 24.5], [40, 34.5]]


def test_a_map_has_each_states_value_and_greedy_action_in_its_place(new_run):
    run = new_run(Tuple([Discrete(2, start=5), MultiDiscrete([2, 3])]), Discrete(2), rule="td")
    q = np.random.default_rng(0).normal(size=(2, 2, 3, 2)).astype(np.float32)
    set_table(run, q.reshape(12, 2))
    values, actions = (
        panel.collections[0].get_array()
        for panel in maps.draw([(run, run)], (2, 0), None, [5, [1, 0]]).axes[:2]
    )
    assert (values.tolist(), actions.tolist()) == (q[:, 1].max(2).tolist(), q[:, 1].argmax(2).tolist())


def test_plot_writes_a_picture_or_says_why_not(command, client, tmp_path):
    run = client.create_run("_$x^$", Box(shape=(3,)), Box(-1, 1, (2,)))
    where = "plot", "--run", run.name, "--out", tmp_path / "a.png"
    for options in ((), ("--map", 0, 2)):
        assert command(*where, *options).exit_code == 0
        assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.05
    for options, cause in (
        (("--map", 0, 3), "has 0 to 2"),
        (("--metric", "los"), "no metric"),
        (("--checkpoint", "best"), "are for --map"),
        (("--out", tmp_path / "no/a.png"), "cannot write"),
    ):
        assert cause in command(*where, *options).stderr
    client.delete_run(run.name)
