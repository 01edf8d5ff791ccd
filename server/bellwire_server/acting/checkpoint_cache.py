"""Lists a run's checkpoints, and keeps those that are in use in memory as snapshots."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import grpc
import torch
from cachetools import LRUCache

from bellwire.errors import Error
from bellwire_server import tasks
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.settings.spec import RunSpec
from bellwire_storage.records import Checkpoint, Tensors

MAX_LOADED = 8


def find(checkpoints: list[Checkpoint], wanted: str) -> Checkpoint:
    """Returns the checkpoint that has this name or this version number."""
    for each in reversed(checkpoints):
        if wanted in each.names or wanted == str(each.version):
            return each
    names = [name for each in checkpoints for name in each.names]
    versions = [str(each.version) for each in reversed(checkpoints)]
    known = ", ".join(names + versions)
    raise Error(
        grpc.StatusCode.NOT_FOUND, f'there is no checkpoint "{wanted:.140}"; the run has {known:.300}'
    )


class CheckpointCache:
    """Loads a checkpoint when it is first asked for, and closes the least recently used to make room."""

    def __init__(
        self, spec: RunSpec, device: torch.device, read_weights: Callable[[int], Awaitable[Tensors]]
    ) -> None:
        self.listed: list[Checkpoint] = []
        self._spec = spec
        self._device = device
        self._read_weights = read_weights
        self._loaded: LRUCache[int, Snapshot] = LRUCache(MAX_LOADED)
        self._loading: dict[int, asyncio.Task[Snapshot]] = {}
        self._closed = False

    def find(self, checkpoint: str) -> Checkpoint:
        return find(self.listed, checkpoint)

    async def snapshot(self, version: int) -> Snapshot:
        """Returns the snapshot of a listed version. Callers that ask while it loads share one read."""
        if version in self._loaded:
            return self._loaded[version]
        if version not in self._loading:
            self._loading[version] = tasks.start(self._load(version))
        return await tasks.shield(self._loading[version])

    async def preload(self, listed: list[Checkpoint]) -> None:
        """Loads each checkpoint in `listed` that is taking over a name from a loaded checkpoint.

        Called before `listed` replaces `self.listed`, this spares queries by that name a wait.
        """
        in_use = {name for each in self.listed if each.version in self._loaded for name in each.names}
        for each in listed:
            if each.version not in self._loaded and in_use.intersection(each.names):
                with contextlib.suppress(Error):
                    await self.snapshot(each.version)

    def close(self) -> None:
        self._closed = True
        while self._loaded:
            self._evict()

    async def _load(self, version: int) -> Snapshot:
        try:
            weights = await self._read_weights(version)
        finally:
            del self._loading[version]
        snapshot = Snapshot(self._spec, self._device)
        snapshot.model.assign(weights)
        snapshot.version = version
        if len(self._loaded) == MAX_LOADED:
            self._evict()
        if self._closed:
            snapshot.close()
        else:
            self._loaded[version] = snapshot
        return snapshot

    def _evict(self) -> None:
        _, snapshot = self._loaded.popitem()
        snapshot.close()
