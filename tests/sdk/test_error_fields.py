"""An error names the fields at fault, in standard details that any gRPC or Connect client can read."""

import asyncio
import base64
import contextlib
import json
import pickle
import urllib.error
import urllib.request

import grpc
import pytest
from aiohttp import test_utils
from google.rpc import error_details_pb2, status_pb2

import bellwire
from bellwire import details
from bellwire.errors import invalid
from bellwire_server.rpc import calls
from bellwire_server.rpc.handlers import grpc_handler
from bellwire_server.rpc.http_calls import HttpCalls
from bellwire_server.rpc.http_origins import Origins

SPACES = bellwire.Box(shape=(2,)), bellwire.Discrete(2)
REFUSAL = invalid("these do not go together", "settings.rule", "settings.critic")


def failing_calls(error):
    async def fail(_):
        raise error

    return calls.by_path([], otherwise=fail)


@contextlib.asynccontextmanager
async def grpc_server(error):
    """Yields the address of a server on which every call fails with `error`."""
    server = grpc.aio.server(handlers=[grpc_handler(failing_calls(error), None, 10)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


def errors_from_the_sdk(error):
    """Returns what the blocking SDK and the asyncio SDK raise when the server fails with `error`."""

    def blocking(address):
        with bellwire.connect(address) as client, pytest.raises(bellwire.Error) as caught:
            client.runs()
        return caught.value

    async def both():
        async with grpc_server(error) as address, bellwire.connect_async(address) as client:
            with pytest.raises(bellwire.Error) as caught:
                await client.runs()
            return await asyncio.to_thread(blocking, address), caught.value

    return asyncio.run(both())


@pytest.mark.parametrize("error", [REFUSAL, invalid("no field is known")], ids=str)
def test_the_sdk_raises_the_servers_error_with_its_fields(error):
    assert [raised.args for raised in errors_from_the_sdk(error)] == [error.args] * 2


def test_a_stream_fails_with_a_standard_status():
    async def trailers():
        async with grpc_server(REFUSAL) as address, grpc.aio.insecure_channel(address) as channel:
            call = channel.stream_stream("/bellwire.v1.LearningService/StepStream")([b""])
            return await call.trailing_metadata()

    status = status_pb2.Status.FromString(asyncio.run(trailers())["grpc-status-details-bin"])
    request = error_details_pb2.BadRequest()
    assert (status.code, status.message) == (3, REFUSAL.message)
    assert status.details[0].Unpack(request)
    assert tuple(violation.field for violation in request.field_violations) == REFUSAL.fields


def test_a_huge_error_fits_the_8_kib_of_metadata_that_clients_accept():
    names = [f"{number:064}" for number in range(1000)]
    error = invalid("🔔" * 10_000, "x" * 10_000, *names)
    for raised in errors_from_the_sdk(error):
        assert raised.code == grpc.StatusCode.INVALID_ARGUMENT
        assert raised.fields == tuple(names[: calls.MAX_FIELDS])
    [(_, data)] = details.to_trailers(*raised.args)
    # gRPC percent-encodes the message, and sends binary metadata as base64.
    assert 3 * len(raised.message.encode()) + len(base64.b64encode(data)) < 7500


def test_http_has_the_fields_in_connects_details():
    def post(url):
        request = urllib.request.Request(url, b"{}", {"Content-Type": "application/json"})
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        with caught.value as reply:
            return json.load(reply)

    async def body():
        handler = HttpCalls(failing_calls(REFUSAL), None, Origins([], check_host=True), 10).handle
        async with test_utils.RawTestServer(handler) as server:
            return await asyncio.to_thread(post, str(server.make_url("/bellwire.v1.RunService/ListRuns")))

    [detail] = asyncio.run(body())["details"]
    request = error_details_pb2.BadRequest.FromString(base64.b64decode(detail["value"] + "=="))
    assert detail["type"] == "google.rpc.BadRequest"
    assert tuple(violation.field for violation in request.field_violations) == REFUSAL.fields
    assert detail["debug"] == {"fieldViolations": [{"field": field} for field in REFUSAL.fields]}


def test_fields_survive_the_pickling_between_processes():
    assert pickle.loads(pickle.dumps(REFUSAL)).fields == REFUSAL.fields


def test_details_that_cannot_be_read_name_no_field():
    assert details.fields_in([(details.STATUS_KEY, b"\xff")]) == ()


@pytest.mark.parametrize(
    ("settings", "field"),
    [({"gama": 0.9}, "settings.gama"), ({"lambda_": "high"}, "settings.lambda")],
)
def test_the_sdks_own_checks_name_the_setting_as_the_contract_does(client, settings, field):
    with pytest.raises(bellwire.Error) as caught:
        client.create_run("refused", *SPACES, **settings)
    assert caught.value.fields == (field,)
