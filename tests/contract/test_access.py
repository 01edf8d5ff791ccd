import contextlib
import stat
import subprocess
import tempfile
import tomllib
from pathlib import Path

import grpc
import pytest
from click.testing import CliRunner

import bellwire
from bellwire import Discrete
from bellwire.connection import is_local
from bellwire_server.cli import main
from bellwire_server.rpc import access
from helpers import CALLS, call_with, invalid, refused
from servers import Server

QUERY = {
    "ListCheckpoints",
    "GetRun",
    "ListRuns",
    "ListEpisodes",
    "ListMetrics",
    "GetValues",
    "GetPolicy",
    "ComputeTargets",
}
PLAY = QUERY | {"Step", "StepStream", "SendTrajectories"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """It listens on all of this machine's addresses, and is reached on loopback."""
    server = Server(tmp_path_factory.mktemp("guarded") / "data")
    server.address = "0.0.0.0:0"
    server.start()
    server.local = server.address.replace("0.0.0.0", "127.0.0.1")
    server.tokens = tomllib.loads((server.folder / "tokens.toml").read_text())
    server.tls = {"tls": server.folder / "certificate.pem", "server_name": "bellwire"}
    yield server
    server.stop()
    assert not [token for token in server.tokens.values() if token in server.log.read_text()]


def test_off_loopback_the_server_makes_its_secrets_and_says_how_to_use_them(guarded):
    for name in ("tokens.toml", "certificate.pem", "key.pem"):
        assert stat.S_IMODE((guarded.folder / name).stat().st_mode) == 0o600
    assert 'server_name="bellwire"' in guarded.log.read_text()
    with bellwire.connect(guarded.local, token=guarded.tokens["admin"], **guarded.tls) as client:
        client.create_run("game", Discrete(2), Discrete(2))
    with bellwire.connect(guarded.local, token=guarded.tokens["play"], **guarded.tls) as client:
        with client.run("game").agent() as agent:
            assert agent.reset(0) in (0, 1)
        with refused("PERMISSION_DENIED", "DeleteRun needs scope admin"):
            client.delete_run("game")


@pytest.mark.parametrize("tls", [False, True])
def test_a_client_without_the_certificate_gets_nowhere(guarded, tls):
    with (
        bellwire.connect(guarded.local, token=guarded.tokens["admin"], tls=tls, patience=0) as client,
        refused("UNAVAILABLE", "TLS"),
    ):
        client.runs()


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_every_call_needs_its_scope(guarded, call):
    credentials = grpc.ssl_channel_credentials(guarded.tls["tls"].read_bytes())
    allowed = {"query": call.name in QUERY, "play": call.name in PLAY, "admin": True}
    with grpc.secure_channel(guarded.local, credentials) as channel:
        for token in (None, "", "x" * 43, guarded.tokens["admin"][:-1]):
            metadata = [] if token is None else [("authorization", f"Bearer {token}")]
            assert call_with(channel, call, b"", metadata) == "UNAUTHENTICATED"
        for scope, token in guarded.tokens.items():
            code = call_with(channel, call, b"", [("authorization", f"Bearer {token}")])
            assert code in (
                {"OK", "NOT_FOUND", "INVALID_ARGUMENT"} if allowed[scope] else {"PERMISSION_DENIED"}
            )


def test_the_commands_reach_a_guarded_server_and_health_needs_no_token(guarded):
    place = ["--server", guarded.local, "--tls-ca", str(guarded.tls["tls"]), "--tls-server-name", "bellwire"]
    assert CliRunner().invoke(main, ["health", *place]).exit_code == 0
    train = ["train", "CartPole-v1", "--max-steps", "64", *place]
    assert "needs a token" in CliRunner().invoke(main, train).stderr
    assert CliRunner().invoke(main, train, env={"BELLWIRE_TOKEN": guarded.tokens["admin"]}).exit_code == 0


def test_plaintext_still_needs_tokens_and_secrets_outlast_a_restart(tmp_path):
    proxied = access.arrange("127.0.0.1:1", tmp_path, None, None, None, plaintext=True)
    assert proxied.credentials is None
    assert proxied.tokens.refusal("GetRun", "").code == grpc.StatusCode.UNAUTHENTICATED
    made = []
    for _ in range(2):
        access.arrange("[::]:1", tmp_path, None, None, None, plaintext=False)
        made.append({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    assert made[0] == made[1]


def test_only_loopback_and_sockets_are_local():
    assert all(map(is_local, ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "localhost:1", "unix:/a/b"]))
    assert not any(map(is_local, ["0.0.0.0:1", "[::]:1", ":1", "localhost.example:1", "127.0.0.1.example:1"]))


def test_a_file_of_tokens_is_read_as_people_save_it_and_its_errors_quote_no_token(tmp_path):
    path, token = tmp_path / "tokens.toml", "secret-secret-secret"
    path.write_bytes(f'\ufeff# ours\r\nplay = ["{token}", "another-long-token"]\r\n'.encode())
    assert access.Tokens(path).refusal("Step", f"bearer {token}") is None
    for text in (
        f"play = {token}",
        f'{token} = "play"',
        'play = "secret"',
        f'play = "{token}"\nadmin = "{token}"',
        "",
    ):
        path.write_text(text)
        with invalid(r"^(?!.*secret).*tokens\.toml"):
            access.Tokens(path)


@pytest.mark.parametrize("password", ["hunter2", "a@hunter2", "a@b:hunter2/"])
def test_a_database_password_never_reaches_the_log(tmp_path, password):
    server = Server(tmp_path / "data", "--database", f"postgresql://me:{password}@/none?host={tmp_path}")
    result = subprocess.run(server.command(), capture_output=True, text=True, input="")
    assert (result.returncode, "database" in result.stderr) == (1, True)
    assert "hunter2" not in result.stdout + result.stderr


def test_a_server_on_a_socket_is_not_pushed_off_it_by_a_second():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        first, second = Server(Path(folder, "a")), Server(Path(folder, "b"))
        first.address = second.address = f"unix:{folder}/socket"
        with contextlib.ExitStack() as stack:
            stack.callback(first.start().stop)
            assert (
                "another server"
                in subprocess.run(second.command(), capture_output=True, text=True, input="").stderr
            )
            assert stack.enter_context(bellwire.connect(first.address)).runs() == []
