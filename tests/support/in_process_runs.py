"""A registry of runs in this process, on real SQL, for tests that must reach inside it."""

import asyncio

import torch

from bellwire_server.learning import worker_loop
from bellwire_server.learning.workers import Worker
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.registry import Runs


def serve(folder, scene, report_health=None, only=None):
    """Awaits `scene(runs)`, while housekeeping comes round every hundredth of a second."""

    async def main():
        device = torch.device("cpu")
        runs = Runs(
            Archive(folder, None),
            device,
            Worker(worker_loop.in_thread(device)),
            checkpoint_interval=0.01,
            idle_timeout=0.05,
            report_health=report_health,
        )
        async with asyncio.timeout(30), runs.opened(only):
            await scene(runs)

    asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
