"""The entry to a server: making, finding and removing runs."""

from typing import Any

from bellwire import settings as wire_settings
from bellwire import spaces
from bellwire.connection import Connection, Tls
from bellwire.errors import invalid
from bellwire.results import RunInfo
from bellwire.run import Run
from bellwire.v1 import run_service_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50057"


def connect(
    address: str = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls = None,
    server_name: str | None = None,
    patience: float = 30.0,
) -> "Client":
    """Returns a client of the server at HOST:PORT or unix:PATH.

    `tls` is the path of a certificate to trust, or true for the system's, or false. Left out, it is
    true if a token is to go to another machine. `server_name` is the name in the server's certificate,
    if that is not the address. If the server goes away, calls wait `patience` seconds for it.
    """
    return Client(Connection(_text(address, "an address"), token, tls, server_name, patience))


class Client:
    """One connection, which threads may share. Use it in a `with` block, or `close` it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def create_run(self, name: str, observation_space: Any, action_space: Any, **settings: Any) -> Run:
        """Makes a run. The settings are the fields of `Settings` in the contract."""
        request = pb.CreateRunRequest(
            name=_text(name),
            observation_space=spaces.to_message(spaces.convert(observation_space)),
            action_space=spaces.to_message(spaces.convert(action_space)),
            settings=wire_settings.to_message(settings),
        )
        return Run(self._connection, self._connection.call(self._connection.runs.CreateRun, request).run)

    def run(self, name: str) -> Run:
        """Finds a run that exists."""
        request = pb.GetRunRequest(run=_text(name))
        return Run(self._connection, self._connection.call(self._connection.runs.GetRun, request).run)

    def runs(self) -> list[RunInfo]:
        """Describes all runs, oldest first."""
        reply = self._connection.call(self._connection.runs.ListRuns, pb.ListRunsRequest())
        return [RunInfo.from_message(run) for run in reply.runs]

    def delete_run(self, name: str) -> None:
        """Removes a run with its checkpoints and history."""
        self._connection.call(self._connection.runs.DeleteRun, pb.DeleteRunRequest(run=_text(name)))

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _text(value: object, what: str = "a run's name") -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise invalid(f"{what} must be printable text, not {value!r:.60}")
    return value
