"""A run's file, to and from a server, a piece at a time."""

import contextlib
import uuid
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

import grpc

from bellwire.connection import Connection
from bellwire.errors import Error, invalid
from bellwire.v1 import run_service_pb2 as pb

T = TypeVar("T")

PIECE = 8 * 2**20
ATTEMPTS = 3


async def download(connection: Connection, run: str, path: str | Path) -> None:
    """A failure leaves any earlier file as it was."""
    with _using(path):
        partial = Path(f"{path}.{uuid.uuid4().hex[:8]}")
        try:
            await _again_if_forgotten(lambda: _download(connection, run, partial))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


async def upload(connection: Connection, name: str, path: str | Path) -> pb.Run:
    with _using(path):
        return await _again_if_forgotten(lambda: _upload(connection, name, Path(path)))


async def _download(connection: Connection, run: str, path: Path) -> None:
    request = pb.ExportRunRequest(run=run, transfer_id=uuid.uuid4().hex)
    with path.open("wb") as file:
        while data := (await connection.call("ExportRun", request)).data:
            request.offset += file.write(data)


async def _upload(connection: Connection, name: str, path: Path) -> pb.Run:
    request = pb.ImportRunRequest(name=name, transfer_id=uuid.uuid4().hex)
    with path.open("rb") as file:
        while True:
            request.data = file.read(PIECE)
            reply: pb.ImportRunResponse = await connection.call("ImportRun", request)
            if not request.data:
                return reply.run
            request.offset += len(request.data)


async def _again_if_forgotten(transfer: Callable[[], Awaitable[T]]) -> T:
    """A server that restarts forgets its transfers, and says ABORTED."""
    for _ in range(ATTEMPTS - 1):
        try:
            return await transfer()
        except Error as error:
            if error.code != grpc.StatusCode.ABORTED:
                raise
    return await transfer()


@contextlib.contextmanager
def _using(path: object) -> Iterator[None]:
    if not isinstance(path, str | Path):
        raise invalid(f"a path must be text or a Path, not {path!r:.60}")
    try:
        yield
    except OSError as error:
        raise invalid(f"cannot use the file {path}: {error.strerror}") from None
