"""Downloads and uploads a run's exported file, in chunks."""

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

PIECE = 8 * 2**20  # The bytes in each chunk of an upload.
ATTEMPTS = 3


async def download(connection: Connection, run: str, path: str | Path) -> None:
    """Exports a run to `path`. A failure leaves any existing file there as it was."""
    with _reporting_file_errors(path):
        partial = Path(f"{path}.{uuid.uuid4().hex[:8]}")
        try:
            await _retry_if_aborted(lambda: _download(connection, run, partial))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


async def upload(connection: Connection, name: str, path: str | Path) -> pb.Run:
    with _reporting_file_errors(path):
        return await _retry_if_aborted(lambda: _upload(connection, name, Path(path)))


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


async def _retry_if_aborted(transfer: Callable[[], Awaitable[T]]) -> T:
    """Starts the transfer again after ABORTED, which means that the server restarted and lost it."""
    for _ in range(ATTEMPTS - 1):
        try:
            return await transfer()
        except Error as error:
            if error.code != grpc.StatusCode.ABORTED:
                raise
    return await transfer()


@contextlib.contextmanager
def _reporting_file_errors(path: object) -> Iterator[None]:
    if not isinstance(path, str | Path):
        raise invalid(f"a path must be text or a Path, not {path!r:.60}")
    try:
        yield
    except OSError as error:
        raise invalid(f"cannot use the file {path}: {error.strerror}") from None
