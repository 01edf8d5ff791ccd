import contextlib
import http.client
import json
import re
import socket
import ssl
import subprocess
import sys
import tomllib
import uuid
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf import json_format, message_factory

import bellwire
from bellwire import Box, Discrete, tensors
from bellwire.v1 import query_service_pb2
from bellwire_server.rpc import access
from bellwire_server.rpc.http_origins import Origins
from helpers import CALLS, call_with, invalid
from servers import Server

PATHS = {call.name: f"/{call.containing_service.full_name}/{call.name}" for call in CALLS}
PROTO = {"Content-Type": "application/proto"}
PAGE = "http://localhost:8000"


@contextlib.contextmanager
def serving(folder, *options):
    server = Server(folder / "data", *options).start()
    try:
        server.announced = server.process.stdout.readline()
        server.port, server.tls = int(server.announced.rpartition(":")[2]), None
        yield server
    finally:
        assert server.stop() == 0
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    options = "--http", "127.0.0.1:0", "--allow-origin", PAGE, "--allow-origin", "HTTPS://Game.example:443/"
    with (
        serving(tmp_path_factory.mktemp("web"), *options) as server,
        bellwire.connect(server.address) as server.client,
    ):
        yield server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Only its HTTP address is off loopback."""
    with serving(tmp_path_factory.mktemp("guarded"), "--http", "0.0.0.0:0") as server:
        server.tokens = tomllib.loads((server.folder / "tokens.toml").read_text())
        server.tls = ssl.create_default_context(cafile=server.folder / "certificate.pem")
        yield server


@pytest.fixture
def run(web):
    settings = {"rule": "td", "critic": "q", "learning": "manual", "seed": 0}
    return web.client.create_run(uuid.uuid4().hex, Box(shape=(2,)), Discrete(3), **settings)


def send(server, call, body=b"{}", headers=None, method="POST"):
    if server.tls:
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, timeout=30, context=server.tls)
    else:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request(
        method, PATHS.get(call, call), body, {"Content-Type": "application/json"} | (headers or {})
    )
    return connection


def post(*request, **more):
    with contextlib.closing(send(*request, **more)) as connection:
        reply = connection.getresponse()
        body = reply.read()
    # A strict parser knows neither NaN nor Infinity.
    is_json = reply.headers["Content-Type"] == "application/json"
    fields = json.loads(body, parse_constant=pytest.fail) if is_json else {}
    return SimpleNamespace(status=reply.status, headers=reply.headers, body=body, json=fields)


def assert_refused(reply, status, code, match):
    assert (reply.status, reply.json["code"]) == (status, code)
    assert re.search(match, reply.json["message"]), reply.json


def first_step(run, **changes):
    rows = {"kinds": {"values": [1]}, "observations": {"values": [0.5, -1]}}
    return {"run": run.name, "simulator_id": "me", "sequence": 1} | rows | changes


def transition():
    columns = {"observations": [0, 0], "actions": [1], "nextObservations": [1, 1], "rewards": [1]}
    columns["terminated"] = [True]
    return {"transitions": {name: {"values": values} for name, values in columns.items()}}


def test_the_documented_commands_run_as_typed_and_end_with_the_documented_values(web):
    assert web.announced == f"http on http://127.0.0.1:{web.port}\n"
    page = (Path(__file__).parents[2] / "docs/http.md").read_text()
    script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace(":50058", f":{web.port}")
    output = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
    assert '"code"' not in output
    assert re.search(r"The last reply has `(.*)`", page)[1] in output.splitlines()[-1]
    assert web.client.run("corridor").info().steps == 1 + 2


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_every_call_is_reached_and_answers_an_empty_request_as_grpc_does(web, call):
    with grpc.insecure_channel(web.address) as channel:
        code = call_with(channel, call, b"").lower()
    for reply in (post(web, call.name), post(web, call.name, b"", PROTO)):
        assert reply.json.get("code", "ok") == code
        assert reply.status == {"ok": 200, "not_found": 404, "invalid_argument": 400}[code]


@pytest.mark.parametrize("name", ["Step", "StepStream", "GetValues", "GetPolicy"])
@pytest.mark.parametrize("rows", [1, 3000])
def test_grpc_protobuf_and_json_give_the_same_answer(web, run, name, rows):
    call = next(call for call in CALLS if call.name == name)
    request_class, reply_class = map(message_factory.GetMessageClass, (call.input_type, call.output_type))
    fields = first_step(run, kinds={"values": [1] * rows}) if "Step" in name else {"run": run.name}
    fields["observations"] = {"values": np.linspace(-1, 1, 2 * rows).tolist()}
    fields["masks"] = {"values": [1, 0, 1] * rows}
    request = json_format.ParseDict(fields, request_class()).SerializeToString()
    # A step that is sent again gets the same reply.
    plain = json_format.Parse(post(web, name, fields).body, reply_class())
    with grpc.insecure_channel(web.address) as channel:
        expected = reply_class.FromString(next(channel.stream_stream(PATHS[name])(iter([request]))))
    assert reply_class.FromString(post(web, name, request, PROTO).body) == expected
    assert plain.version == expected.version
    for field, tensor in expected.ListFields():
        if field.message_type:
            given = getattr(plain, field.name)
            assert (given.dtype, given.shape, given.data) == (tensor.dtype, tensor.shape, b"")
            assert given.values == tensors.read(tensor, field.name).ravel().tolist()


def test_nested_tensors_are_plain_values_both_ways(web):
    pair = {"tuple": {"spaces": [{"discrete": {"n": 3}}, {"discrete": {"n": 2, "start": 5}}]}}
    seen = {"dict": {"spaces": {"values": {"box": {"shape": [2]}}}}}
    created = post(web, "CreateRun", {"name": "nested", "observationSpace": seen, "actionSpace": pair})
    assert created.status == 200, created.json
    request = {
        "run": "nested",
        "observations": {"members": {"values": {"values": [1, 2]}}},
        "masks": {"members": {"0": {"values": [False, False, True]}, "1": {"values": [0, 1]}}},
    }
    assert post(web, "GetPolicy", request).json["actions"]["members"] == {
        "0": {"dtype": "DTYPE_INT64", "shape": [1], "values": [2]},
        "1": {"dtype": "DTYPE_INT64", "shape": [1], "values": [6]},
    }


def test_an_upload_with_a_bom_and_camel_case_counts_once(web, run):
    body = "\ufeff" + json.dumps({"run": run.name, "requestId": "é", "experience": transition()})
    for _ in range(2):
        reply = post(
            web, "SendTrajectories", body.encode(), {"Content-Type": "Application/JSON; charset=utf-8"}
        )
        assert reply.json == {"requestId": "é", "transitions": "1"}
    assert run.info().steps == 1


@pytest.mark.parametrize(
    ("body", "match"),
    [
        ({"simulator": "me"}, 'no field named "simulator".*simulatorId'),
        ({"kinds": {"value": [1]}}, 'no field named "value" at "StepRequest.kinds"'),
        ({"kinds": [1]}, 'kinds must be an object, such as {"values"'),
        ({"observations": {"values": [[1, 2]]}}, "observations must be one flat list"),
        ({"observations": {"values": [10**400, 0]}}, "not a valid StepRequest"),
        ({"observations": {"values": [None, "x"]}}, "not a valid StepRequest"),
        ({"observations": {"values": ["NaN", 0]}}, "observation"),
        ({"sequence": -1}, "sequence"),
        ({"\ud800": 1}, "not JSON in UTF-8"),
        (b"", "not JSON"),
        (b"\xff", "not JSON in UTF-8"),
        (b"[" * 5000, "not JSON"),
        (b"[]", "must be a JSON object"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_json_is_refused_with_its_cause(web, run, body, match):
    body = first_step(run, **body) if isinstance(body, dict) else body
    assert_refused(post(web, "Step", body), 400, "invalid_argument", match)


def test_failures_have_connects_codes_and_statuses(web, run):
    assert_refused(post(web, "GetRun", {"run": "none"}), 404, "not_found", "none")
    assert_refused(post(web, "GetRun", b"\xff", PROTO), 400, "invalid_argument", "not a valid GetRunRequest")
    spaces = {name: {"discrete": {"n": 2}} for name in ("observation_space", "action_space")}
    assert_refused(post(web, "CreateRun", {"name": run.name} | spaces), 409, "already_exists", run.name)
    assert_refused(post(web, "Update", {"run": run.name, "request_id": "a"}), 400, "failed_precondition", "")
    assert_refused(post(web, "/ListRuns"), 404, "unimplemented", "a path is like")
    assert_refused(post(web, "ListRuns", method="GET"), 405, "unimplemented", "POST")
    for header, value, status, code in (
        ("Content-Type", "application/connect+json", 415, "unimplemented"),
        ("Content-Encoding", "gzip", 501, "unimplemented"),
        ("Connect-Protocol-Version", "2", 400, "invalid_argument"),
        ("Connect-Timeout-Ms", "1.5", 400, "invalid_argument"),
    ):
        assert_refused(post(web, "ListRuns", headers={header: value}), status, code, f"{header} must be")


def test_a_body_past_the_limit_is_refused_before_it_is_sent(web):
    for headers, limit in (({}, 1), (PROTO, 256)):
        reply = post(web, "ListRuns", None, headers | {"Content-Length": str(limit * 2**20 + 1)})
        assert_refused(reply, 429, "resource_exhausted", f"{limit} MiB")


def test_json_in_chunks_may_reach_the_limit_and_not_pass_it(web):
    full = b"{}".ljust(2**20)
    assert post(web, "ListRuns", iter([full])).status == 200
    assert_refused(post(web, "ListRuns", iter([full, b" "])), 429, "resource_exhausted", "1 MiB")


def test_a_reply_too_large_for_json_is_given_in_protobuf(web):
    web.client.create_run("wide", Discrete(1), Discrete(1024), rule="td", critic="q")
    fields = {"run": "wide", "observations": {"values": [0] * 1024}}
    assert_refused(post(web, "GetValues", fields), 429, "resource_exhausted", "1,048,576")
    request = json_format.ParseDict(fields, query_service_pb2.GetValuesRequest())
    assert post(web, "GetValues", request.SerializeToString(), PROTO).status == 200


def test_a_client_that_expects_100_continue_gets_it(web):
    with contextlib.closing(
        send(web, "ListRuns", None, {"Content-Length": "2", "Expect": "100-continue"})
    ) as c:
        assert c.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        c.send(b"{}")
        assert c.getresponse().status == 200


def test_malformed_http_is_not_copied_to_the_log(web):
    with socket.create_connection(("127.0.0.1", web.port), 30) as raw:
        raw.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nAuthorization Bearer hunter2\r\n\r\n")
        assert b" 400 " in raw.recv(100)
    assert "hunter2" not in web.log.read_text()


@pytest.mark.parametrize("how", ["deadline", "disconnect"])
def test_an_update_is_undone_when_its_client_gives_up(web, run, how):
    update = {"run": run.name, "experience": transition()}
    endless = update | {"request_id": "endless", "steps": 100_000}
    if how == "deadline":
        reply = post(web, "Update", endless, {"Connect-Timeout-Ms": "200"})
        assert_refused(reply, 504, "deadline_exceeded", "Connect-Timeout-Ms")
    else:
        with contextlib.closing(send(web, "Update", endless)) as connection:
            connection.sock.settimeout(0.2)
            with pytest.raises(TimeoutError):
                connection.getresponse()
    # This one would wait its turn for a minute or more if the first went on.
    assert (
        post(web, "Update", update | {"request_id": "short"}, {"Connect-Timeout-Ms": "20000"}).status == 200
    )
    assert run.info().updates == 1


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:8001"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://other.example", "Content-Type": "text/plain"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Host": "rebound.example:50058"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "unix:50058"}, 403),
    ],
    ids=str,
)
def test_a_page_that_is_not_allowed_changes_nothing(web, run, headers, status):
    reply = post(web, "DeleteRun", {"run": run.name}, headers)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, None)
    assert run.name in [other.name for other in web.client.runs()]


def test_an_allowed_page_passes_preflight_and_reads_replies_and_failures(web):
    for origin in (PAGE, "https://game.example"):
        preflight = post(web, "Step", None, {"Origin": origin}, method="OPTIONS")
        assert "authorization,content-type" in preflight.headers["Access-Control-Allow-Headers"]
        replies = preflight, *(post(web, call, headers={"Origin": origin}) for call in ("ListRuns", "GetRun"))
        assert [reply.status for reply in replies] == [204, 200, 404]
        assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {origin}
    assert post(web, "Step", None, {"Origin": "http://other.example"}, method="OPTIONS").status == 403
    for host in ("LocalHost", "localhost:1", "[::1]:1", "[::1]"):
        assert post(web, "ListRuns", headers={"Host": host}).status == 200


@pytest.mark.parametrize("origin", ["*", "null", "localhost:8000", "https://*.example", "http://a/b"])
def test_only_a_whole_origin_can_be_allowed(origin):
    with invalid("--allow-origin must name one origin"):
        Origins([origin], check_host=True)


def test_off_loopback_http_guards_grpc_too_and_speaks_only_tls(guarded):
    assert guarded.announced == f"http on https://0.0.0.0:{guarded.port}\n"
    with pytest.raises(ConnectionError):
        post(SimpleNamespace(port=guarded.port, tls=None), "ListRuns")
    credentials = grpc.ssl_channel_credentials((guarded.folder / "certificate.pem").read_bytes())
    with grpc.secure_channel(guarded.address, credentials) as channel:
        assert call_with(channel, CALLS[0], b"") == "UNAUTHENTICATED"


def test_off_loopback_grpc_guards_http_too(tmp_path):
    entry = access.arrange("0.0.0.0:1", tmp_path, None, None, None, plaintext=False, http="127.0.0.1:2")
    assert entry.tls
    assert entry.tokens


@pytest.mark.parametrize("call", PATHS)
def test_every_call_needs_a_token_of_its_scope(guarded, call):
    assert_refused(post(guarded, call), 401, "unauthenticated", "needs a token")
    assert post(guarded, call, headers={"Authorization": "Bearer " + "é" * 43}).status == 401
    enough = access.SCOPES[access.SCOPES.index(access.NEEDS.get(call, "admin")) :]
    for scope, token in guarded.tokens.items():
        reply = post(guarded, call, headers={"Authorization": f"Bearer {token}", "Host": "bellwire"})
        assert reply.status in ({200, 400, 404} if scope in enough else {403})


def test_a_plain_server_imports_neither_aiohttp_nor_ray():
    check = "import sys, bellwire_server.rpc.server; sys.exit(bool({'aiohttp', 'ray'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
