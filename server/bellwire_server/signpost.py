"""A file in a data folder that leads commands to the folder's server. It holds only while it is locked."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from bellwire_server.options import Options


@contextlib.contextmanager
def standing(options: Options, lines: list[str]) -> Iterator[None]:
    """`lines` are those that say where the server listens."""
    address, data_dir = lines[0].removeprefix("listening on "), options.data_dir
    with contextlib.ExitStack() as stack:
        # A full disk is no reason not to serve.
        with contextlib.suppress(OSError):
            file = stack.enter_context((data_dir / "address").open("wb", buffering=0))
            file.write(f"{address}\n{'attached' if options.attached else 'lasting'}".encode())
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def read(data_dir: Path, lasting: bool) -> list[str]:
    """The address, if there is a server. One that will end with its parent is not `lasting`."""
    with contextlib.suppress(OSError), (data_dir / "address").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            address, kind = file.read().splitlines()
            return [] if lasting and kind != "lasting" else [address]
    return []
