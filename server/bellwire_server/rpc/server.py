"""Puts a server together, and runs it until it is told to stop."""

import asyncio
import functools
import gc
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bellwire.errors import not_now
from bellwire.tensors import MAX_MESSAGE_BYTES
from bellwire_server.rpc.handlers import handler_for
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
]
GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Options:
    listen: str
    data_dir: Path
    database: str | None
    device: str
    checkpoint_interval: float
    idle_timeout: float
    attached: bool


async def serve(options: Options, process: ProcessHost) -> None:
    """`process` is a learner process that is already starting. It is used if the device is a CPU."""
    device = devices.choose(options.device)
    devices.enter(device, urgent=True)
    # A number too big for float32 is refused by name, so NumPy need not warn of it too.
    np.seterr(over="ignore", invalid="ignore")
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
    server.add_generic_rpc_handlers([handler_for(servicer) for servicer in servicers])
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
    try:
        port = server.add_insecure_port(options.listen)
    except RuntimeError:
        raise not_now(f"cannot listen on {options.listen}; is it HOST:PORT, and is the port free?") from None

    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    if options.attached:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    await server.start()
    # What has been imported stays for good. A full collection over it would stall the steps.
    gc.freeze()
    print(f"listening on {options.listen.rpartition(':')[0]}:{port}", flush=True)
    await stopping.wait()
    await checks.enter_graceful_shutdown()
    await server.stop(GRACE_SECONDS)


def _stop_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
