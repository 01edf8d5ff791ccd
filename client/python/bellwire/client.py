"""The asyncio client, which creates, finds and deletes a server's runs."""

from pathlib import Path
from typing import Any

from bellwire import settings as wire_settings
from bellwire import spaces, transfers
from bellwire.arguments import text
from bellwire.connection import Addresses, Connection, Tls
from bellwire.results import RunInfo
from bellwire.run import AsyncRun
from bellwire.transports import Asyncio
from bellwire.v1 import run_service_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50057"
PATIENCE = 30.0


def connect_async(
    address: Addresses = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls = None,
    server_name: str | None = None,
    patience: float = PATIENCE,
) -> "AsyncClient":
    """Returns an asyncio client. The arguments are those of `connect`.

    Call this function on the event loop that will use the client.
    """
    return AsyncClient(Connection(Asyncio(), address, token, tls, server_name, patience))


class AsyncClient:
    """A connection to a server, which tasks may share. Use it in an `async with` block, or `close` it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def create_run(
        self, /, name: str, observation_space: Any, action_space: Any, **settings: Any
    ) -> AsyncRun:
        """Makes a run. The settings are the fields of `Settings` in the contract."""
        request = pb.CreateRunRequest(
            name=text(name),
            observation_space=spaces.to_message(spaces.convert(observation_space)),
            action_space=spaces.to_message(spaces.convert(action_space)),
            settings=wire_settings.to_message(settings),
        )
        return AsyncRun(self._connection, (await self._connection.call("CreateRun", request)).run)

    async def run(self, name: str) -> AsyncRun:
        """Finds a run that exists."""
        request = pb.GetRunRequest(run=text(name))
        return AsyncRun(self._connection, (await self._connection.call("GetRun", request)).run)

    async def runs(self) -> list[RunInfo]:
        """Describes all runs, oldest first."""
        reply = await self._connection.call("ListRuns", pb.ListRunsRequest())
        return [RunInfo.from_message(run) for run in reply.runs]

    async def import_run(self, name: str, path: str | Path) -> AsyncRun:
        """Makes a run from the file that a run's `export_run` wrote."""
        return AsyncRun(self._connection, await transfers.upload(self._connection, text(name), path))

    async def delete_run(self, name: str) -> None:
        """Removes a run with its checkpoints and history."""
        await self._connection.call("DeleteRun", pb.DeleteRunRequest(run=text(name)))

    async def close(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
