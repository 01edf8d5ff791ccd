"""Puts a server together on one machine, and runs it until it is told to stop."""

import gc

import numpy as np
import torch

from bellwire_server import devices, signpost
from bellwire_server.learning import worker_loop
from bellwire_server.learning.workers import Worker, WorkerProcess
from bellwire_server.options import Options
from bellwire_server.rpc import calls, listener, routes
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.registry import Runs


async def serve(options: Options, process: WorkerProcess) -> None:
    """Runs the server until it is told to stop.

    `process` is a worker that is already starting. It hosts the learners if the device is the CPU. On a GPU
    it is stopped, and they run in a thread.
    """
    device = prepare(options.device)
    if device.type == "cpu":
        worker = Worker(process.connect)
    else:
        process.stop()
        worker = Worker(worker_loop.in_thread(device))
    health = listener.Health()
    runs = Runs(
        Archive(options.data_dir, options.database, options.tensorboard),
        device,
        worker,
        checkpoint_interval=options.checkpoint_interval,
        idle_timeout=options.idle_timeout,
        report_health=health.report,
    )
    table = calls.by_path(routes.everything(runs))
    async with runs.opened(), listener.listening(options, table, health) as listening:
        stopping = listener.stop_requested(options.attached)
        with signpost.standing(options, listening.lines):
            listener.announce(listening.lines, listening.advice)
            await stopping.wait()


def prepare(device_name: str) -> torch.device:
    """Chooses the device, and prepares the event loop's thread to serve. Call it before any run exists."""
    device = devices.choose(device_name)
    devices.enter(device, urgent=True)
    # A number too big for float32 gets an error that names its field, so NumPy need not warn of it too.
    np.seterr(over="ignore", invalid="ignore")
    # A full collection over all that has been imported would stall the steps. What is frozen is never
    # collected, so runs must not be among it.
    gc.freeze()
    return device
