"""Puts a server together, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import os
import resource
import signal
import socket
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bellwire.errors import invalid, not_now
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire_server.rpc import access, calls
from bellwire_server.rpc.handlers import MAX_STREAMS, Handlers
from bellwire_server.rpc.learning_service import LearningService
from bellwire_server.rpc.query_service import QueryService
from bellwire_server.rpc.run_service import RunService
from bellwire_server.runtime import devices, workshop
from bellwire_server.runtime.hosts import Host, ProcessHost, ThreadHost
from bellwire_server.runtime.runs import Runs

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


@dataclass(frozen=True)
class Options:
    listen: str
    http: str | None
    allow_origin: tuple[str, ...]
    data_dir: Path
    database: str | None
    device: str
    checkpoint_interval: float
    idle_timeout: float
    tls_cert: Path | None
    tls_key: Path | None
    tokens: Path | None
    plaintext: bool
    attached: bool


async def serve(options: Options, process: ProcessHost) -> None:
    """`process` is a learner process that is already starting. It is used if the device is a CPU."""
    device = devices.choose(options.device)
    devices.enter(device, urgent=True)
    # A number too big for float32 is refused by name, so NumPy need not warn of it too.
    np.seterr(over="ignore", invalid="ignore")
    # Each client is a file descriptor, and the usual soft limit is a thousand.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (2 * MAX_STREAMS if most < 0 else min(most, 2 * MAX_STREAMS), most)
    )
    host: Host = process
    if device.type == "cuda":
        process.stop()
        host = ThreadHost(functools.partial(workshop.work, device=device))
    await host.start()
    try:
        runs = Runs(
            options.data_dir,
            options.database,
            device,
            host,
            options.checkpoint_interval,
            options.idle_timeout,
        )
        async with runs.opened():
            await _listen(options, runs)
    finally:
        host.stop()


async def _listen(options: Options, runs: Runs) -> None:
    server = grpc.aio.server(options=GRPC_OPTIONS)
    servicers = RunService(runs), LearningService(runs), QueryService(runs)
    means = options.tls_cert, options.tls_key, options.tokens, options.plaintext
    entry = access.arrange(options.listen, options.data_dir, *means, options.http)
    table = calls.by_path(servicers)
    server.add_generic_rpc_handlers([Handlers(table, entry.tokens, options.idle_timeout)])
    names = [servicer.DESCRIPTOR.full_name for servicer in servicers]
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)

    async def report(healthy: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", *names):
            await checks.set(name, status.SERVING if healthy else status.NOT_SERVING)

    await report(True)
    runs.report_health = report
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = _bind(server, options.listen, entry.credentials)
    ready, stops = [f"listening on {address}"], [functools.partial(server.stop, GRACE_SECONDS)]
    if options.http is not None:
        from bellwire_server.rpc.http_server import HttpServer

        http = HttpServer(table, entry, options.allow_origin, options.idle_timeout, GRACE_SECONDS)
        ready.append(f"http on {await http.start(options.http)}")
        stops.append(functools.partial(http.stop))

    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    if options.attached:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    await server.start()
    # What has been imported stays for good. A full collection over it would stall the steps.
    gc.freeze()
    for advice in entry.advice:
        print(advice, file=sys.stderr)
    print("\n".join(ready), flush=True)
    await stopping.wait()
    await checks.enter_graceful_shutdown()
    await asyncio.gather(*(stop() for stop in stops))


def _bind(server: grpc.aio.Server, listen: str, credentials: grpc.ServerCredentials | None) -> str:
    """Returns the address, with the port that was picked."""
    host, _, port = listen.rpartition(":")
    if on_socket := listen.startswith("unix:"):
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
