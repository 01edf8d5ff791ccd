import gymnasium
import pytest

from helpers import command, result_of

CLEAN = 'rule = "td"\nlearning_rate = 0.001\ngamma = 1.0\nlambda_ = 0.5\nreplay_size = 10000\nseed = 3\n'


def train(server, file):
    return (
        "train",
        "CartPole-v1",
        "--server",
        server.address,
        "--settings",
        file,
        "--envs",
        1,
        "--max-steps",
        1,
    )


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"# Réglages\n\n{CLEAN}".replace("\n", "  # why\n\t").replace('"', "'").encode(),
        b'rule="td"\nlearning_rate=1e-3\ngamma=1\nlambda=0.5\nreplay_size=1e4\nseed=3',
    ],
)
def test_a_file_as_people_save_it_gives_the_run_of_a_clean_one(server, client, tmp_path, content):
    settings = []
    for each in (content, CLEAN.encode()):
        (tmp_path / "run.toml").write_bytes(each)
        settings.append(client.run(result_of(*train(server, tmp_path / "run.toml"))["run"]).info().settings)
    assert settings[0] == settings[1]
    assert [settings[0][name] for name in ("rule", "gamma", "replay_size", "seed")] == ["td", 1, 10_000, 3]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (b"# gama = 1\ngama = 0.9", 2, 'did you mean "gamma"'),
        (b"\r\n\r\ngamma = 2\r\n", 3, "from 0 to 1"),
        (b'\ngamma = "0.9"', 2, "must be a finite number"),
        (b"\nlambda = 7", 2, "from 0 to 1"),
        (b"\nepsilon = 0.1", 2, "no effect"),
        (b"gamma = 0.9\narms = 4", 2, "several arms need"),
        (b'critic = "none"\ngamma = 0.9\nrule = "td"', "1 and 3", "needs critic=q or v"),
        (b"\nhidden_size = 8192\nhidden_layers = 3", "2 and 3", "the limit is"),
        (b"\nrule = td", 2, 'lines are like gamma = 0.9, rule = "td"'),
        (b"\ngamma = 0,9\n", 2, "lines are like"),
        (b"\ngamma =", 2, "lines are like"),
        (b"gamma = 0.9\ngamma = 0.8\n", 2, "overwrite"),
        (b"lambda = 0.9\nlambda_ = 0.8\n", 2, "twice"),
        (b"\n[settings]\ngamma = 0.9", 2, "no [settings] over them"),
        ("\n# Réglages".encode("cp1252"), 2, "save the file as UTF-8"),
        ("gamma = 0.9".encode("utf-16"), 1, "save the file as UTF-8"),
    ],
)
def test_any_other_file_gets_a_message_with_the_line_and_the_cause(server, tmp_path, content, line, cause):
    (tmp_path / "run.toml").write_bytes(content)
    result = command(*train(server, tmp_path / "run.toml"))
    assert result.exit_code == 1
    assert all(part in result.stderr for part in ("run.toml", f"line {line}", cause)), result.stderr


def test_the_settings_that_are_printed_make_the_same_run_and_the_command_line_goes_over_them(
    server, client, tmp_path
):
    first = result_of(
        "train", "CartPole-v1", "--server", server.address, "--preset", "agent57", "--max-steps", 1
    )["run"]
    (tmp_path / "run.toml").write_text(command("runs", "settings", first, "--server", server.address).stdout)
    second = result_of(*train(server, tmp_path / "run.toml"), "--set", "lambda=0.25")["run"]
    assert client.run(second).info().settings == client.run(first).info().settings | {"lambda_": 0.25}


def test_a_file_that_disagrees_with_an_existing_run_gets_the_line(server, new_run, tmp_path):
    env = gymnasium.make("CartPole-v1")
    run = new_run(env.observation_space, env.action_space, lambda_=0.25)
    (tmp_path / "run.toml").write_text("seed = 0\nlambda = 0.5")
    result = command(*train(server, tmp_path / "run.toml"), "--run", run.name)
    assert "run.toml, line 2: " in result.stderr
