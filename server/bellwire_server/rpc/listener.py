"""Serves a table of calls on the addresses that were asked for."""

import asyncio
import contextlib
import functools
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bellwire.errors import invalid, not_now
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire_server.options import Options
from bellwire_server.rpc import access, calls
from bellwire_server.rpc.handlers import MAX_STREAMS, grpc_handler

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # By default a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Finds clients that vanished without closing their connections.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.ping_timeout_ms", 120_000),
]
GRACE_SECONDS = 0.5
SERVICE_NAMES = [service.full_name for service in calls.SERVICES]


class Listening(NamedTuple):
    lines: list[str]  # The lines for stdout that say where the server listens.
    advice: list[str]  # Sentences that tell a client how to use the generated tokens or certificate.


class Health:
    """The answer to gRPC health checks, which is SERVING until something else is reported."""

    def __init__(self) -> None:
        self.servicer = health.aio.HealthServicer()

    async def report(self, healthy: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", *SERVICE_NAMES):
            await self.servicer.set(name, status.SERVING if healthy else status.NOT_SERVING)


@contextlib.asynccontextmanager
async def listening(
    options: Options, table: Mapping[str, calls.Call], checks: Health
) -> AsyncIterator[Listening]:
    """Serves the table over gRPC, and over HTTP if that was asked for, during the block."""
    # Each client is a file descriptor, and the usual soft limit is a thousand.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_STREAMS if hard < 0 else min(hard, 2 * MAX_STREAMS)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    server = grpc.aio.server(options=GRPC_OPTIONS)
    entry = access.of(options)
    server.add_generic_rpc_handlers([grpc_handler(table, entry.tokens, options.idle_timeout)])
    health_pb2_grpc.add_HealthServicer_to_server(checks.servicer, server)
    await checks.report(healthy=True)
    reflection.enable_server_reflection(
        [*SERVICE_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = _bind(server, options.listen, entry.credentials)
    lines = [f"listening on {address}"]
    stops = [functools.partial(server.stop, GRACE_SECONDS)]
    if options.http is not None:
        from bellwire_server.rpc.http_server import HttpServer

        http = HttpServer(table, entry, options.allow_origin, options.idle_timeout, GRACE_SECONDS)
        lines.append(f"http on {await http.start(options.http)}")
        stops.append(functools.partial(http.stop))
    await server.start()
    try:
        yield Listening(lines, entry.advice)
    finally:
        await checks.servicer.enter_graceful_shutdown()
        await asyncio.gather(*(stop() for stop in stops))


def announce(lines: list[str], advice: list[str]) -> None:
    for each in advice:
        logging.getLogger(__name__).warning(each)
    print("\n".join(lines), flush=True)


def stop_requested(attached: bool) -> asyncio.Event:
    """Returns an event that is set by Ctrl-C, by SIGTERM or, if `attached`, by the end of stdin."""
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    if attached:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    return stopping


def _bind(server: grpc.aio.Server, listen: str, credentials: grpc.ServerCredentials | None) -> str:
    """Binds the server to an address, and returns that address with the port that was picked."""
    host, _, port = listen.rpartition(":")
    on_socket = listen.startswith("unix:")
    if on_socket:
        # gRPC would take the path over from a server that is using it.
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.connect(listen.removeprefix("unix:").removeprefix("//"))
            raise not_now(f"cannot listen on {listen}, as another server is doing so")
    elif not (host and port.isdecimal() and int(port) < 2**16):
        raise invalid(f"--listen must be HOST:PORT or unix:PATH, not {listen!r}")
    try:
        picked = (
            server.add_secure_port(listen, credentials) if credentials else server.add_insecure_port(listen)
        )
    except RuntimeError:
        raise not_now(
            f"cannot listen on {listen}; is the address this machine's, and is the port free?"
        ) from None
    return listen if on_socket else f"{host}:{picked}"


def _stop_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
