"""A run's file, to and from a server, a piece at a time."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from bellwire.connection import Connection
from bellwire.errors import invalid
from bellwire.v1 import run_service_pb2 as pb

PIECE = 8 * 2**20


async def download(connection: Connection, run: str, path: str | Path) -> None:
    """A failure leaves any earlier file as it was."""
    request = pb.ExportRunRequest(run=run, transfer_id=uuid.uuid4().hex)
    with _using(path):
        partial = Path(f"{path}.{request.transfer_id[:8]}")
        try:
            with partial.open("xb") as file:
                while data := (await connection.call("ExportRun", request)).data:
                    request.offset += file.write(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


async def upload(connection: Connection, name: str, path: str | Path) -> pb.Run:
    request = pb.ImportRunRequest(name=name, transfer_id=uuid.uuid4().hex)
    with _using(path), Path(path).open("rb") as file:
        while True:
            request.data = file.read(PIECE)
            reply: pb.ImportRunResponse = await connection.call("ImportRun", request)
            if not request.data:
                return reply.run
            request.offset += len(request.data)


@contextlib.contextmanager
def _using(path: object) -> Iterator[None]:
    if not isinstance(path, str | Path):
        raise invalid(f"a path must be text or a Path, not {path!r:.60}")
    try:
        yield
    except OSError as error:
        raise invalid(f"cannot use the file {path}: {error.strerror}") from None
