"""A run's checkpoints, as models that answer."""

import contextlib
from collections.abc import Awaitable, Callable

import grpc
import torch

from bellwire.errors import Error
from bellwire_server import tasks
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import PEAK, Checkpoint, Tensors

Fetch = Callable[[int], Awaitable[Tensors]]

LOADED = 8


def find(checkpoints: list[Checkpoint], wanted: str) -> Checkpoint:
    """By one of its names, or by its version."""
    for each in reversed(checkpoints):
        if wanted in each.names or wanted == str(each.version):
            return each
    names = [name for each in checkpoints for name in each.names] + [
        each.version for each in checkpoints[::-1]
    ]
    known = ", ".join(map(str, names))
    raise Error(
        grpc.StatusCode.NOT_FOUND, f'there is no checkpoint "{wanted:.140}"; the run has {known:.300}'
    )


class CheckpointCache:
    """Keeps those that were asked for last in memory. `fetch` gives the weights of a version."""

    def __init__(self, spec: RunSpec, device: torch.device, fetch: Fetch) -> None:
        self._spec, self._device, self._fetch = spec, device, fetch
        self.checkpoints: list[Checkpoint] = []
        self._loaded: dict[int, tasks.Shared[Snapshot]] = {}
        # Brings the peak among `checkpoints` up to date.
        self.refresh_peak: Callable[[], Awaitable[None]] | None = None

    def find(self, checkpoint: str) -> Checkpoint:
        return find(self.checkpoints, checkpoint)

    async def look_up(self, checkpoint: str) -> Checkpoint:
        """As `find`, but with the peak as it is now."""
        if checkpoint == PEAK and self.refresh_peak:
            await self.refresh_peak()
        return self.find(checkpoint)

    async def get(self, checkpoint: str) -> Snapshot:
        return await self._version((await self.look_up(checkpoint)).version)

    async def prepare(self, checkpoints: list[Checkpoint]) -> None:
        """Loads the versions to which names that are in use are about to move."""
        used = {name for each in self.checkpoints if each.version in self._loaded for name in each.names}
        for each in checkpoints:
            if each.version not in self._loaded and used.intersection(each.names):
                with contextlib.suppress(Error):
                    await self._version(each.version)

    async def _version(self, version: int) -> Snapshot:
        loading = self._loaded.pop(version, None) or tasks.Shared(lambda: self._load(version))
        self._loaded[version] = loading
        if len(self._loaded) > LOADED:
            del self._loaded[next(iter(self._loaded))]
        return await loading()

    async def _load(self, version: int) -> Snapshot:
        weights, queries = await self._fetch(version), Snapshot(self._spec, self._device)
        queries.model.assign(weights)
        queries.version = version
        return queries
