"""Binds the calls to HTTP, in the unary form of the Connect protocol (connectrpc.com/docs/protocol)."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode

from bellwire import details
from bellwire.errors import Error, invalid, too_much, unavailable
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire_server.rpc import calls, http_json, prometheus
from bellwire_server.rpc.access import Tokens
from bellwire_server.rpc.http_origins import PREFLIGHT, Origins

JSON, PROTO = "application/json", "application/proto"
MAX_BYTES = {JSON: http_json.MAX_REQUEST_BYTES, PROTO: MAX_MESSAGE_BYTES}
# JSON for a larger message is read or written in a thread, so that others' steps go on.
MAX_INLINE_BYTES = 2**14
# The HTTP status for each gRPC code. Any other code is 500.
STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class NotACall(Error):
    """Refuses a request that is not a well-formed Connect call, with an HTTP status of its own."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(StatusCode.UNIMPLEMENTED, message)
        self.status = status
        self.headers = headers or {}


class HttpCalls:
    """Answers each HTTP request with a call from the table, or with the page of metrics."""

    def __init__(
        self, table: Mapping[str, calls.Call], tokens: Tokens | None, origins: Origins, idle_timeout: float
    ) -> None:
        self._table = table
        self._tokens = tokens
        self._origins = origins
        self._idle_timeout = idle_timeout

    async def handle(self, request: web.BaseRequest) -> web.Response:
        headers: dict[str, str] = {}
        try:
            headers = self._origins.admit(request.headers)
            if headers and request.method == "OPTIONS":
                return web.Response(status=204, headers=headers | PREFLIGHT)
            if request.path == "/metrics" and request.method == "GET":
                return await self._metrics(request)
            # aiohttp's full parser of this header would add noticeably to the time of a step.
            content_type = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
            call = self._admit(request, content_type)
            try:
                async with asyncio.timeout(_seconds_allowed(request.headers)) as deadline:
                    body = await _answer(call, await self._read(request, content_type), content_type)
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise Error(
                    StatusCode.DEADLINE_EXCEEDED, "the call took longer than its Connect-Timeout-Ms"
                ) from None
            return web.Response(body=body, content_type=content_type, headers=headers)
        except Exception as error:
            return _failure(error, headers)

    async def _metrics(self, request: web.BaseRequest) -> web.Response:
        call = self._table["/bellwire.v1.RunService/ListRuns"]
        self._check_token(call, request)
        runs = (await call.method(call.request_class())).runs
        return web.Response(
            body=prometheus.page(runs), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    def _check_token(self, call: calls.Call, request: web.BaseRequest) -> None:
        if not self._tokens:
            return
        refusal = self._tokens.refusal(call.name, request.headers.get("Authorization", ""))
        if refusal:
            raise refusal

    def _admit(self, request: web.BaseRequest, content_type: str) -> calls.Call:
        """Returns the call that a request is for, after every check that does not need its body."""
        headers = request.headers
        call = self._table.get(request.path)
        if call is None:
            raise NotACall(
                404, f"there is no call {request.path!r:.100}; a path is like /bellwire.v1.RunService/GetRun"
            )
        if request.method != "POST":
            raise NotACall(405, f"a call is a POST, not a {request.method}", {"Allow": "POST"})
        self._check_token(call, request)
        if content_type not in MAX_BYTES:
            message = f"Content-Type must be {JSON} or {PROTO}, not {content_type!r}"
            raise NotACall(415, message, {"Accept-Post": f"{JSON}, {PROTO}"})
        coding = headers.get("Content-Encoding", "identity")
        if coding.lower() != "identity":
            message = f"Content-Encoding must be identity, not {coding!r}; send the request uncompressed"
            raise NotACall(501, message, {"Accept-Encoding": "identity"})
        version = headers.get("Connect-Protocol-Version", "1")
        if version != "1":
            raise invalid(f"Connect-Protocol-Version must be 1, not {version!r}")
        _check_size(request.content_length or 0, content_type)
        return call

    async def _read(self, request: web.BaseRequest, content_type: str) -> bytes:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            # If this went through the request's writer, aiohttp would take the reply to have begun.
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks = [request.content.read_nowait()]
        size = len(chunks[0])
        while size <= MAX_BYTES[content_type] and not request.content.at_eof():
            try:
                async with asyncio.timeout(self._idle_timeout):
                    chunks.append(await request.content.readany())
            except (TimeoutError, ConnectionError, web.RequestPayloadError):
                raise unavailable("the request broke off before its end; send it again") from None
            size += len(chunks[-1])
        _check_size(size, content_type)
        return b"".join(chunks)


async def _answer(call: calls.Call, body: bytes, content_type: str) -> bytes:
    if content_type == PROTO:
        data: bytes = (await call.method(call.parse(body))).SerializeToString()
        if len(data) > MAX_MESSAGE_BYTES:
            raise too_much(f"the reply is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB; ask for less")
        return data
    if len(body) > MAX_INLINE_BYTES:
        request = await asyncio.to_thread(http_json.read, body, call.request_class)
    else:
        request = http_json.read(body, call.request_class)
    reply = await call.method(request)
    if reply.ByteSize() > MAX_INLINE_BYTES:
        return await asyncio.to_thread(http_json.write, reply)
    return http_json.write(reply)


def _check_size(size: int, content_type: str) -> None:
    if size > MAX_BYTES[content_type]:
        other = f", or use {PROTO}" if content_type == JSON else ""
        raise too_much(
            f"a request in {content_type} may be {MAX_BYTES[content_type] >> 20} MiB at most; split it{other}"
        )


def _seconds_allowed(headers: Mapping[str, str]) -> float | None:
    text = headers.get("Connect-Timeout-Ms")
    if text is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) <= 10 and int(text)):
        raise invalid(f"Connect-Timeout-Ms must be a positive integer of up to 10 digits, not {text!r}")
    return int(text) / 1000


def _failure(error: Exception, headers: dict[str, str]) -> web.Response:
    code, message, fields = calls.status(error)
    status = STATUSES.get(code, 500)
    if isinstance(error, NotACall):
        status = error.status
        headers = {**headers, **error.headers}
    name = "canceled" if code == StatusCode.CANCELLED else code.name.lower()
    body: dict[str, Any] = {"code": name, "message": message}
    if fields:
        body["details"] = [_bad_request(fields)]
    response = web.json_response(body, status=status, headers=headers)
    response.charset = None
    return response


def _bad_request(fields: Sequence[str]) -> dict[str, Any]:
    """Returns a Connect error detail that names the fields. `debug` repeats `value` as readable JSON."""
    message = details.bad_request(fields)
    return {
        "type": message.DESCRIPTOR.full_name,
        "value": base64.b64encode(message.SerializeToString()).decode().rstrip("="),
        "debug": MessageToDict(message),
    }
