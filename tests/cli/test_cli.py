import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import bellwire
from helpers import command, result_of


def test_the_command_the_sdk_and_the_changelog_have_one_version():
    root = Path(__file__).parents[2]
    assert command("--version").stdout.split()[-1] == bellwire.__version__
    assert (
        json.loads((root / "client/typescript/package.json").read_text())["version"] == bellwire.__version__
    )
    assert f"\n## {bellwire.__version__}\n" in (root / "CHANGELOG.md").read_text()


def test_train_and_eval_each_start_a_private_server_on_one_folder(tmp_path):
    where = "CartPole-v1", "--run", "pole", "--data-dir", tmp_path
    trained = result_of("train", *where, "--seed", 0, "--target-return", 150, "--set", "lambda_=9e-1")
    assert set(trained) == {"run", "steps", "seconds", "mean_return", "solved"}
    assert (trained["run"], trained["solved"], trained["mean_return"] >= 150) == ("pole", True, True)
    assert result_of("eval", *where, "--episodes", 10)["mean_return"] > 100


def test_training_goes_on_with_a_run_that_exists_unless_it_differs(server, client):
    where = "--server", server.address, "--run", "again", "--max-steps", 300, "--envs", 1
    for _ in range(2):
        assert (
            result_of("train", "gymnasium.envs:FrozenLake-v1", *where, "--set", "gamma=0.5")["steps"] == 300
        )
    assert client.run("again").info().steps == 600
    assert "exists with gamma=0.5" in command("train", "FrozenLake-v1", *where, "--set", "gamma=0.9").stderr
    assert "but CartPole-v1 has" in command("train", "CartPole-v1", *where).stderr
    client.run("again").change(paused=True)
    assert "is paused" in command("train", "FrozenLake-v1", *where).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "CartPool-v1"], "cannot make CartPool-v1"),
        (["train", "CartPole-v1", "--set", "gama=1"], 'did you mean "gamma"'),
        (["train", "CartPole-v1", "--set", "gamma"], "not KEY=VALUE"),
        (["train", "CartPole-v1", "--target-return", 475, "--max-steps", 64], "did not reach 475"),
        (["eval", "CartPole-v1", "--run", "none"], 'no run "none"'),
    ],
)
def test_a_failure_is_one_message_and_a_bad_exit_status(server, arguments, cause):
    result = command(*arguments, "--server", server.address)
    assert result.exit_code != 0
    assert cause in result.stderr


def test_health_says_that_a_server_is_serving(server):
    result = command("health", "--server", server.address)
    assert (result.exit_code, result.stdout) == (0, "serving\n")


def test_neither_the_sdk_nor_the_command_line_imports_torch():
    check = "import sys, bellwire, bellwire_server.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_export_writes_an_onnx_file_and_a_failure_leaves_the_old_one(server, new_run, tmp_path):
    run, where = new_run(), ("--server", server.address, "--out", tmp_path / "a.onnx")
    assert command("export", "--run", run.name, *where).exit_code == 0
    assert "there is no run" in command("export", "--run", "absent", *where).output
    assert [each.name for each in onnx.load(tmp_path / "a.onnx").graph.input] == ["observations", "masks"]


@pytest.mark.parametrize(
    ("options", "rule", "explains"),
    [
        (["--envs", 512], "actor_critic", True),
        (["--envs", 512, "--set", "noise_hold=4"], "off_policy", False),
        (["--envs", 512, "--rule", "off_policy"], "off_policy", False),
        (["--envs", 1], "off_policy", False),
    ],
)
def test_train_takes_actor_critic_for_a_fast_env_and_says_so(server, client, options, rule, explains):
    before = {run.name for run in client.runs()}
    result = command("train", "CartPole-v1", "--server", server.address, "--max-steps", 1, *options)
    (run,) = (run for run in client.runs() if run.name not in before)
    assert (run.settings["rule"], "actor_critic" in result.stderr) == (rule, explains)
    client.delete_run(run.name)
