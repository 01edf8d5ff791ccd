"""The Ray actor that knows which home has which run. Homes end with it, and it ends with the command."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray

from bellwire.errors import Error, too_much, unavailable
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server import tasks
from bellwire_server.cluster.home import Home
from bellwire_server.cluster.remote import answering, ask, place
from bellwire_server.options import Options
from bellwire_server.runs.registry import check_new, not_found

LIST = "/bellwire.v1.RunService/ListRuns"
LIST_SECONDS, PLACING_SECONDS = 8, 120
# A home with no run waits this long for the next piece of one that is being imported.
NEXT_PIECE_SECONDS = 10


@dataclass
class Entry:
    home: Any
    table: bool
    on_gpu: bool
    calls: int = 0  # That may make or remove its run, and are under way.


class Registry:
    def __init__(self, options: Options, tabular: dict[str, bool]) -> None:
        """`tabular` has the stored runs, and says of each whether it is a table, which wants no GPU."""
        self._options = options
        self._entries = {name: self._spawn(name, table) for name, table in tabular.items()}

    async def alive(self) -> None:
        pass

    @answering
    async def find(self, name: str) -> Any:
        return self._entry(name).home

    @answering
    async def is_table(self, name: str) -> bool:
        return self._entry(name).table

    @answering
    async def create(self, name: str, path: str, content: bytes, table: bool) -> bytes:
        if new := name not in self._entries:
            check_new(name, len(self._entries))
            self._entries[name] = self._spawn(name, table)
        return await tasks.finish(self._change(name, self._entries[name], path, content, new))

    @answering
    async def delete(self, name: str, path: str, content: bytes) -> bytes:
        if (entry := self._entry(name)).on_gpu:
            try:
                await asyncio.wait_for(ask(entry.home.occupied), LIST_SECONDS)
            except (Error, TimeoutError):
                # It may be waiting for a GPU that will never come, and deleting needs none.
                if self._entries.get(name) is entry:
                    ray.kill(entry.home)
                    self._entries[name] = self._spawn(name, entry.table, device="cpu")
        return await tasks.finish(self._change(name, self._entry(name), path, content, new=False))

    @answering
    async def list(self) -> bytes:
        async def runs_of(name: str, home: Any) -> Any:
            try:
                content = await asyncio.wait_for(ask(home.call, LIST, b""), LIST_SECONDS)
            except (Error, TimeoutError):
                return [pb.Run(name=name, problem="its learner does not answer; Ray may be placing it")]
            return pb.ListRunsResponse.FromString(content).runs

        each = await asyncio.gather(*(runs_of(name, entry.home) for name, entry in self._entries.items()))
        return pb.ListRunsResponse(runs=[run for runs in each for run in runs]).SerializeToString()

    @answering
    async def stop(self) -> None:
        async def stop(name: str, home: Any) -> None:
            try:
                await asyncio.wait_for(ask(home.stop), PLACING_SECONDS)
            except (Error, TimeoutError) as error:
                cause = str(error) or "its learner does not answer"
                raise unavailable(f'run "{name}" will go on from its last checkpoint: {cause}') from None

        await tasks.finish_all(stop(name, entry.home) for name, entry in self._entries.items())

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise not_found(name, self._entries)
        return self._entries[name]

    async def _change(self, name: str, entry: Entry, path: str, content: bytes, new: bool) -> bytes:
        entry.calls += 1
        try:
            if new:
                await self._placed(name, entry)
            reply: bytes = await ask(entry.home.call, path, content)
            return reply
        finally:
            if path.endswith("ImportRun"):
                tasks.start(self._release(name, entry, NEXT_PIECE_SECONDS))
            else:
                await self._release(name, entry, 0)

    async def _placed(self, name: str, entry: Entry) -> None:
        try:
            await asyncio.wait_for(ask(entry.home.occupied), PLACING_SECONDS)
        except (Error, TimeoutError) as error:
            self._end(name, entry)
            raise (
                error if isinstance(error, Error) else too_much("Ray has no room for another learner")
            ) from None

    async def _release(self, name: str, entry: Entry, after: float) -> None:
        """Ends a home that has no run, unless another call may yet give it one."""
        await asyncio.sleep(after)
        try:
            if entry.calls == 1 and not await ask(entry.home.occupied) and entry.calls == 1:
                self._end(name, entry)
        except Error:
            pass  # Ray is restarting it, so nothing is known.
        finally:
            entry.calls -= 1

    def _end(self, name: str, entry: Entry) -> None:
        ray.kill(entry.home)
        if self._entries.get(name) is entry:
            del self._entries[name]

    def _spawn(self, name: str, table: bool, device: str | None = None) -> Entry:
        device = device or self._options.device
        on_gpu = not table and (device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources()))
        return Entry(place(Home, None, on_gpu).remote(self._options, name, on_gpu), table, on_gpu)
