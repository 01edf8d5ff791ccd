"""The C# client, after `make -C client/csharp build`. Its Checks program plays each scene and prints JSON."""

import base64
import contextlib
import json
import re
import signal
import socket
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from remembering import remembering

import bellwire
from bellwire import Box, Discrete
from bellwire.v1 import learning_service_pb2, run_service_pb2
from bellwire_server.rpc import access
from servers import Server

FOLDER = Path(__file__).parents[2] / "client/csharp"


@contextlib.contextmanager
def serving(folder, http="127.0.0.1:0"):
    server = Server(folder / "data", "--http", http).start()
    try:
        server.http = "127.0.0.1:" + server.process.stdout.readline().strip().rpartition(":")[2]
        # So that it comes back on the same port.
        server.options = "--http", server.http
        yield server
    finally:
        server.stop()
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("web")) as server, bellwire.connect(server.address) as server.client:
        yield server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("guarded"), "0.0.0.0:0") as server:
        server.token = tomllib.loads((server.folder / "tokens.toml").read_text())["query"]
        server.certificate = server.folder / "certificate.pem"
        yield server


def command(program, *arguments):
    return ["dotnet", str(FOLDER / f"build/{program}.dll"), *map(str, arguments)]


def output(words):
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def scene(*arguments):
    return [json.loads(line) for line in output(command("Checks", *arguments)).splitlines()]


def text(data):
    return base64.b64encode(data).decode()


def test_the_example_reaches_its_target_uploads_and_values_a_sure_catch_highly(web):
    printed = output(command("Example", web.http))
    info = web.client.run(printed.partition(":")[0]).info()
    assert info.mean_return >= 0.9
    # Each episode has six steps, and the upload has two.
    assert info.steps % 6 == 2
    assert float(printed.split()[-1]) == pytest.approx(1, abs=0.4)


def test_nested_actions_obey_their_masks(web):
    (move, use, shape, aim), ended, moves = scene("Nested", web.http)
    assert (move, use, shape, ended, moves) == (-1, [1, 2], [2], [True], [[2, 0]])
    assert 0 < np.abs(aim).max() <= 1


def test_the_reward_of_a_takeover_goes_to_the_action_that_was_taken(web):
    assert scene("Takeover", web.http) == [[0, 5]]


def test_states_histories_arms_and_checkpoints_agree_with_the_python_sdk(web):
    run, version, value = remembering(web.client)
    assert scene("Recall", web.http, run.name, "old") == [[value, value, version]]


def test_failures_carry_the_servers_words_and_a_refused_step_can_be_corrected(web):
    with pytest.raises(bellwire.Error) as missing:
        web.client.run('n"ö\\ne')
    codes, messages = zip(*scene("Errors", web.http), strict=True)
    assert codes == ("NotFound", "AlreadyExists", *2 * ["InvalidArgument"], "Ok", "FailedPrecondition")
    assert messages[0] == missing.value.message
    assert "float[,]" in messages[3]
    assert web.client.run("errors").info().mean_return == 1


def test_steps_and_uploads_whose_replies_are_lost_count_once(web):
    run = web.client.create_run("lossy", Discrete(2), Discrete(2), rule="td", learning="manual")
    # A look-up, four steps and an upload, each sent twice.
    assert scene("LostReplies", web.http) == [[2 * 6]]
    assert (run.info().steps, run.episodes()[0].total_reward) == (3 + 1, 3)


def test_disposing_of_an_agent_leaves_the_run(web):
    first, last = (
        learning_service_pb2.StepRequest.FromString(base64.b64decode(sent))
        for (sent,) in scene("Leave", web.http)
    )
    names = {"run": "leave", "run_id": last.run_id, "simulator_id": first.simulator_id}
    assert last == learning_service_pb2.StepRequest(**names, leave=True)
    assert last.run_id


def test_an_agent_of_a_deleted_run_teaches_no_new_run_of_that_name(web):
    codes = [code for code, _ in scene("Recreated", web.http)]
    assert codes == ["NotFound", "Ok", "NotFound", "NotFound"]
    assert web.client.run("recreated").info().steps == 0


@pytest.mark.parametrize(("how", "kept"), [(signal.SIGTERM, 1), (signal.SIGKILL, 0)])
def test_an_episode_goes_on_across_a_restart(tmp_path, how, kept):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        serving(tmp_path) as server,
        subprocess.Popen(command("Checks", "Restart", server.http), **pipes) as game,
    ):
        game.stdout.readline()
        server.stop(how)
        print(file=game.stdin, flush=True)
        server.start()
        version = json.loads(game.stdout.readline())
        assert game.wait() == 0
        with bellwire.connect(server.address) as client:
            info = client.run("restart").info()
        # The first observation after a restart picks the episode up. Its step is dropped, and two follow it.
        assert (info.steps, info.dropped, [info.version]) == (kept + 3, 1, version)


def test_tls_needs_the_right_certificate_name_and_token(guarded, tmp_path):
    def code(token=guarded.token, certificate=guarded.certificate, name="bellwire"):
        return scene("Guarded", f"https://{guarded.http}", token, certificate, name)[0][0]

    assert code() == code(name="") == "Ok"
    assert code(token="x" * 43) == code(token="") == "Unauthenticated"
    # Another server's certificate has the same names.
    access.arrange("0.0.0.0:1", tmp_path, None, None, None, plaintext=False)
    assert code(certificate=tmp_path / "certificate.pem") == "Unavailable"
    assert code(certificate="") == code(name="other") == "Unavailable"


@pytest.mark.parametrize(
    ("address", "allowed", "route"),
    [
        ("127.0.0.1:1", "no", "http://127.0.0.1:1"),
        ("[::1]:1", "no", "http://[::1]:1"),
        ("localhost.example:1", "no", "https://localhost.example:1"),
        ("http://game.example:1", "no", "InvalidArgument"),
        ("http://game.example:1", "yes", "http://game.example:1"),
        ("game.example:1", "yes", "https://game.example:1"),
    ],
)
def test_a_token_leaves_the_machine_in_the_clear_only_if_that_is_asked_for(address, allowed, route):
    assert scene("Route", address, allowed)[0][0] == route


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        ((code, message),) = scene("Guarded", address, "", "", "")
    assert code == "Unavailable"
    assert re.search(f"{address}.*--http", message)


def test_messages_are_read_and_written_as_protobuf_does_with_exact_counters():
    box = {"box": {"shape": [3, 2**40], "low": [-np.inf, 0.1] * 1000, "dtype": "DTYPE_FLOAT64"}}
    parts = {
        "name": "größe 🍎",
        "observation_space": {"dict": {"spaces": {"": box, "b": {"tuple": {"spaces": [box, {"box": {}}]}}}}},
        "action_space": {"discrete": {"n": 2**33, "start": -(2**63)}},
        "settings": {"seed": 2**53 + 1, "gamma": 0, "vtrace": False, "rule": "", "horizon": 2**32 - 1},
    }
    progress = {"steps": 2**53 + 1, "version": 2**64 - 1, "mean_return": 0, "metrics": {"a": 0, "b": -1.5}}
    reply = run_service_pb2.GetRunResponse(run=parts | progress | {"create_time": {"seconds": 2**32}})
    # Fields 12 to 15, one of each wire type, as from a newer server.
    unknown = b"\x60\xff\x01" + b"\x69" + bytes(8) + b"\x72\x01x" + b"\x7d" + bytes(4)
    (*read, sent), _ = scene("Echo", "127.0.0.1:1", 200, text(unknown + reply.SerializeToString()))
    assert read == [2**53 + 1, 2**64 - 1, 0, None, progress["metrics"], 2**32]
    request_class = run_service_pb2.CreateRunRequest
    assert request_class.FromString(base64.b64decode(sent)) == request_class(**parts)


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [(200, b"\x0a\x05ab", "Internal"), (502, b"<html>", "Unavailable"), (404, b"", "Unimplemented")],
)
def test_a_reply_from_something_else_is_a_bellwire_exception(status, body, code):
    assert scene("Echo", "127.0.0.1:1", status, text(body))[0][0] == code


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float16", [-65504, 2**-24, 0.333251953125]),
        ("float64", [-0.5, 3]),
        ("int8", [-128, 127]),
        ("uint32", [0, 2**32 - 1]),
        ("uint64", [0, 2**62]),
        ("bool", [0, 1]),
    ],
)
def test_a_tensor_of_any_dtype_gives_its_elements(dtype, values):
    ((doubles, others),) = scene("Elements", dtype, text(np.array(values, dtype).tobytes()))
    assert doubles == values
    assert np.array(others, dtype).tolist() == values


def test_the_timing_program_prints_one_number(web):
    run = web.client.create_run("timed", Box(shape=(4,)), Discrete(2), learning="manual")
    settings = f"ADDRESS={web.http}", "RUN=timed", "AGENTS=7", "STEPS=20"
    assert float(output(["make", "-s", "--no-print-directory", "-C", FOLDER, "time", *settings])) > 0
    assert run.info().steps % 7 == 0
    assert run.info().steps >= 7 * 20
