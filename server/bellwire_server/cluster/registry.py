"""The Ray actor that starts, finds and ends the runs' homes. When this actor ends, so do all homes."""

import asyncio
from dataclasses import dataclass

import ray
from google.protobuf.message import Message

from bellwire.errors import Error, too_much, unavailable
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server import tasks
from bellwire_server.cluster.home import Home
from bellwire_server.cluster.remote import Handle, RayActor, placed
from bellwire_server.options import Options
from bellwire_server.runs.names import check_new_run, no_such_run

# How long a home that is running has to answer, and how long Ray has to start one.
ANSWER_SECONDS = 8
PLACING_SECONDS = 120
# A home that has no run yet waits this long for the next chunk of an import.
NEXT_CHUNK_SECONDS = 10

type CreatingRequest = pb.CreateRunRequest | pb.ForkRunRequest | pb.ImportRunRequest


@dataclass
class Entry:
    home: Handle[Home]
    wants_gpu: bool
    on_gpu: bool
    changes: int = 0  # How many calls are under way that may create or delete the home's run.


class Registry(RayActor):
    def __init__(self, options: Options, stored: dict[str, bool]) -> None:
        """Starts a home for each stored run. `stored` maps each run's name to whether it wants a GPU."""
        self._options = options
        self._entries = {name: self._start_home(name, wants_gpu) for name, wants_gpu in stored.items()}

    async def ping(self) -> None:
        """Does nothing. The call fails if this actor has died."""

    async def find(self, name: str) -> Handle[Home]:
        return self._entry(name).home

    async def wants_gpu(self, name: str) -> bool:
        return self._entry(name).wants_gpu

    async def create(self, request: CreatingRequest, wants_gpu: bool) -> Message:
        """Passes a call that makes a run to the home of that name, which is started if there is none."""
        name = request.name
        new_home = name not in self._entries
        if new_home:
            check_new_run(name, len(self._entries))
            self._entries[name] = self._start_home(name, wants_gpu)
        return await tasks.finish(self._change(name, self._entries[name], request, new_home))

    async def delete(self, request: pb.DeleteRunRequest) -> Message:
        name = request.run
        entry = self._entry(name)
        if entry.on_gpu:
            try:
                await asyncio.wait_for(entry.home.call(Home.has_run), ANSWER_SECONDS)
            except (Error, TimeoutError):
                # The home may be waiting for a GPU that will never come, and deleting needs none.
                if self._entries.get(name) is entry:
                    entry.home.kill()
                    self._entries[name] = self._start_home(name, entry.wants_gpu, device="cpu")
        return await tasks.finish(self._change(name, self._entry(name), request, new_home=False))

    async def list_runs(self) -> pb.ListRunsResponse:
        listings = await asyncio.gather(*(_list(name, entry.home) for name, entry in self._entries.items()))
        reply = pb.ListRunsResponse()
        for listing in listings:
            reply.MergeFrom(listing)
        return reply

    async def stop(self) -> None:
        """Has every home save its run."""
        await tasks.finish_all(_stop(name, entry.home) for name, entry in self._entries.items())

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise no_such_run(name, self._entries)
        return self._entries[name]

    async def _change(self, name: str, entry: Entry, request: Message, new_home: bool) -> Message:
        """Passes on a call that may create or delete a run, and ends the home if it is left without one."""
        entry.changes += 1
        try:
            if new_home:
                await self._wait_until_placed(name, entry)
            return await entry.home.call(Home.answer, request)
        finally:
            if isinstance(request, pb.ImportRunRequest):
                tasks.start(self._end_if_empty(name, entry, delay=NEXT_CHUNK_SECONDS))
            else:
                await self._end_if_empty(name, entry, delay=0)

    async def _wait_until_placed(self, name: str, entry: Entry) -> None:
        try:
            await asyncio.wait_for(entry.home.call(Home.has_run), PLACING_SECONDS)
        except TimeoutError:
            self._end(name, entry)
            raise too_much("Ray has no room for another learner") from None
        except Error:
            self._end(name, entry)
            raise

    async def _end_if_empty(self, name: str, entry: Entry, delay: float) -> None:
        """Waits `delay` seconds, and ends the home if it has no run and no other change is under way.

        It then takes the call that `_change` counted off `entry.changes`.
        """
        await asyncio.sleep(delay)
        try:
            # Another change may begin while the home is being asked.
            if entry.changes == 1 and not await entry.home.call(Home.has_run) and entry.changes == 1:
                self._end(name, entry)
        except Error:
            pass  # Ray is restarting the home, so it may well have a run.
        finally:
            entry.changes -= 1

    def _end(self, name: str, entry: Entry) -> None:
        entry.home.kill()
        if self._entries.get(name) is entry:
            del self._entries[name]

    def _start_home(self, name: str, wants_gpu: bool, device: str | None = None) -> Entry:
        device = device or self._options.device
        on_gpu = wants_gpu and (device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources()))
        return Entry(placed(Home, on_gpu=on_gpu)(self._options, name, on_gpu), wants_gpu, on_gpu)


async def _list(name: str, home: Handle[Home]) -> pb.ListRunsResponse:
    try:
        reply = await asyncio.wait_for(home.call(Home.answer, pb.ListRunsRequest()), ANSWER_SECONDS)
    except (Error, TimeoutError):
        silent = pb.Run(name=name, problem="its learner does not answer; Ray may be placing it")
        return pb.ListRunsResponse(runs=[silent])
    assert isinstance(reply, pb.ListRunsResponse)
    return reply


async def _stop(name: str, home: Handle[Home]) -> None:
    try:
        await asyncio.wait_for(home.call(Home.stop), PLACING_SECONDS)
    except (Error, TimeoutError) as error:
        cause = str(error) or "its learner does not answer"
        raise unavailable(f'run "{name}" will go on from its last checkpoint: {cause}') from None
