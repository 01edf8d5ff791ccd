"""Puts a server together on one machine, and runs it until it is told to stop."""

import contextlib
import functools
from collections.abc import AsyncIterator

import numpy as np
import torch

from bellwire_server import devices, signpost
from bellwire_server.learning import worker_loop as workshop
from bellwire_server.learning.workers import Host, ProcessHost, ThreadHost
from bellwire_server.options import Options
from bellwire_server.rpc import calls, listener
from bellwire_server.rpc.checkpoints import CheckpointCalls
from bellwire_server.rpc.queries import QueryCalls
from bellwire_server.rpc.runs import RunCalls
from bellwire_server.rpc.steps import StepCalls
from bellwire_server.rpc.updates import UpdateCalls
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.registry import Runs


async def serve(options: Options, process: ProcessHost) -> None:
    """`process` is a learner process that is already starting. It is used if the device is a CPU."""
    device = enter(options.device)
    if device.type == "cuda":
        process.stop()
    archive = Archive(options.data_dir, options.database, options.tensorboard)
    async with (
        opened(options, archive, device, process if device.type == "cpu" else None) as runs,
        listener.listening(options, table_of(runs)) as listening,
    ):
        runs.report_health = listening.report
        stopping = listener.told_to_stop(options.attached)
        with signpost.standing(options, listening.lines):
            listener.announce(listening.lines, listening.advice)
            await stopping.wait()


def enter(device_name: str) -> torch.device:
    """Readies the event loop's thread."""
    device = devices.choose(device_name)
    devices.enter(device, urgent=True)
    # A number too big for float32 is refused by name, so NumPy need not warn of it too.
    np.seterr(over="ignore", invalid="ignore")
    return device


@contextlib.asynccontextmanager
async def opened(
    options: Options, archive: Archive, device: torch.device, host: Host | None, only: str | None = None
) -> AsyncIterator[Runs]:
    """With no `host`, the learners get a thread."""
    host = host or ThreadHost(functools.partial(workshop.work, device=device))
    await host.start()
    try:
        runs = Runs(archive, device, host, options.checkpoint_interval, options.idle_timeout)
        async with runs.opened(only):
            yield runs
    finally:
        host.stop()


def table_of(runs: Runs) -> dict[str, calls.Call]:
    return calls.by_path(
        [
            RunCalls(runs),
            CheckpointCalls(runs),
            UpdateCalls(runs),
            StepCalls(runs.front),
            QueryCalls(runs.front),
        ]
    )
