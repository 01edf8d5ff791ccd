"""The Ray actor that knows which home has which run. Homes end with it, and it ends with the command."""

import asyncio
import collections
import time
from typing import Any

import ray

from bellwire.errors import Error, too_much
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.cluster.home import Home
from bellwire_server.cluster.remote import answering, ask, place
from bellwire_server.options import Options
from bellwire_server.runtime import tasks
from bellwire_server.runtime.runs import check_new, not_found

LIST = "/bellwire.v1.RunService/ListRuns"
LIST_SECONDS, PLACING_SECONDS = 8, 120
# A home with no run waits this long for the next piece of one that is being imported.
EMPTY_SECONDS = 10


class Registry:
    def __init__(self, options: Options, tabular: dict[str, bool]) -> None:
        """`tabular` has the stored runs, and says of each whether it is a table, which wants no GPU."""
        self._options = options
        self._homes = {name: self._spawn(name, table) for name, table in tabular.items()}
        self._busy: collections.Counter[str] = collections.Counter()
        self._used: dict[str, float] = {}

    async def alive(self) -> None:
        pass

    @answering
    async def find(self, name: str) -> Any:
        if name not in self._homes:
            raise not_found(name)
        return self._homes[name]

    @answering
    async def change(self, name: str, path: str, content: bytes, table: bool | None) -> bytes:
        """Passes on a call that may make a run or, if it does not say whether of a `table`, remove one."""
        return await tasks.finish(self._change(name, path, content, table))

    @answering
    async def list(self) -> bytes:
        async def runs_of(name: str, home: Any) -> Any:
            try:
                content = await asyncio.wait_for(ask(home.call, LIST, b""), LIST_SECONDS)
            except (Error, TimeoutError):
                return [pb.Run(name=name, problem="its learner does not answer; Ray may be placing it")]
            return pb.ListRunsResponse.FromString(content).runs

        each = await asyncio.gather(*(runs_of(*pair) for pair in self._homes.items()))
        return pb.ListRunsResponse(runs=[run for runs in each for run in runs]).SerializeToString()

    @answering
    async def stop(self) -> None:
        stops = (asyncio.wait_for(ask(home.stop), PLACING_SECONDS) for home in self._homes.values())
        if failure := next(filter(None, await asyncio.gather(*stops, return_exceptions=True)), None):
            raise failure

    async def _change(self, name: str, path: str, content: bytes, table: bool | None) -> bytes:
        if name not in self._homes:
            if table is None:
                raise not_found(name)
            check_new(name, len(self._homes))
            self._homes[name] = home = self._spawn(name, table)
            try:
                await asyncio.wait_for(ask(home.occupied), PLACING_SECONDS)
            except (Error, TimeoutError) as error:
                ray.kill(self._homes.pop(name))
                raise (
                    error if isinstance(error, Error) else too_much("Ray has no room for another learner")
                ) from None
        self._busy[name] += 1
        try:
            reply: bytes = await ask(self._homes[name].call, path, content)
            return reply
        finally:
            self._busy[name] -= 1
            self._used[name] = used = time.monotonic()
            tasks.start(self._release(name, used))

    async def _release(self, name: str, used: float) -> None:
        """Ends a home that has no run, unless a call has come for it since it was last `used`."""
        await asyncio.sleep(EMPTY_SECONDS)
        home = self._homes.get(name)
        if home and not await ask(home.occupied) and not self._busy[name] and self._used.get(name) == used:
            del self._busy[name], self._used[name]
            ray.kill(self._homes.pop(name))

    def _spawn(self, name: str, table: bool) -> Any:
        device = self._options.device
        on_gpu = not table and (device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources()))
        return place(Home, None, on_gpu).remote(self._options, name, on_gpu)
