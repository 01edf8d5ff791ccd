"""What a server tells TensorBoard, Prometheus and its log, and how commands find it."""

import json
import shutil
import tomllib
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bellwire
from bellwire import Discrete, Trajectory
from helpers import command, refused
from servers import Server

NAME = '../a "b"\\ {c}'


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    options = (
        "--http",
        "127.0.0.1:0",
        "--plaintext",
        "--tensorboard",
        folder / "boards",
        "--log-format",
        "json",
        "--log-level",
        "info",
    )
    server = Server(folder / "data", *options).start()
    server.url = server.process.stdout.readline().split()[-1]
    server.tokens = tomllib.loads((server.folder / "tokens.toml").read_text())
    with bellwire.connect(server.address, token=server.tokens["admin"]) as client:
        run = client.create_run(NAME, Discrete(2), Discrete(2), rule="td", learning="manual")
        run.send([Trajectory([0, 1], [0], [reward], terminated=True) for reward in (1, 4)])
        run.update()
        run.checkpoint("best")
        with refused("NOT_FOUND", "no run"):
            client.run("none")
    yield server
    server.stop()


def test_prometheus_reads_each_runs_figures_with_a_query_token(watched):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{watched.url}/metrics")
    request = urllib.request.Request(
        f"{watched.url}/metrics", headers={"Authorization": f"Bearer {watched.tokens['query']}"}
    )
    families = text_string_to_metric_families(urllib.request.urlopen(request).read().decode())
    found = {
        (each.name, *sorted(each.labels.values())): each.value
        for family in families
        for each in family.samples
    }
    assert (found["bellwire_steps_total", NAME], found["bellwire_mean_return", NAME]) == (2, 2.5)
    # The mean of δ²/2 for errors of 1 and 4.
    assert found["bellwire_learning", NAME, "critic_loss"] == 4.25
    assert found["bellwire_failed_calls_total", "NOT_FOUND"] == 1
    assert ("bellwire_evaluation_return", NAME) not in found


def test_tensorboard_reads_returns_and_losses_from_a_folder_that_no_name_leaves(watched):
    (folder,) = (watched.folder.parent / "boards").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    for tag, value in (("training/return", 2.5), ("learning/critic_loss", 4.25)):
        (event,) = events.Scalars(tag)
        assert (event.step, event.value) == (2, value)


def test_a_tensorboard_folder_that_goes_or_cannot_be_written_costs_only_its_points(tmp_path):
    server = Server(tmp_path / "data", "--tensorboard", boards := tmp_path / "boards").start()
    with bellwire.connect(server.address) as client:
        run = client.create_run("a", Discrete(2), Discrete(2), rule="td", learning="manual")
        for reward, harm in enumerate(
            [lambda: None, lambda: (shutil.rmtree(boards), boards.touch()), boards.unlink]
        ):
            harm()
            run.send([Trajectory([0, 1], [0], [reward], terminated=True)])
            run.checkpoint()
        assert [each.total_reward for each in run.episodes()] == [0, 1, 2]
    server.stop()
    events = EventAccumulator(str(*boards.iterdir())).Reload().Scalars("training/return")
    assert [(each.step, each.value) for each in events] == [(3, 2)]
    assert server.log.read_text().count("TensorBoard's files cannot be written") == 1


def test_each_line_of_the_log_is_json_that_names_its_run(watched):
    lines = [json.loads(line) for line in watched.log.read_text().splitlines()]
    events = [
        (line["level"], line["version"], line["message"].rpartition(": ")[2])
        for line in lines
        if line.get("run") == NAME
    ]
    assert events == [("INFO", 0, "created"), ("INFO", 1, "'best' now names version 1")]


def test_a_command_finds_the_server_of_a_folder_and_takes_its_options_from_variables(watched):
    variables = {"BELLWIRE_DATA_DIR": str(watched.folder), "BELLWIRE_TOKEN": watched.tokens["query"]}
    assert json.loads(
        command("query", "--run", NAME, "--checkpoint", "best", 0, "--json", env=variables).stdout
    )["v"] == [2.5]
    assert "needs scope admin" in command("runs", "pause", NAME, env=variables).stderr
