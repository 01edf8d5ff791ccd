"""Writes and reads the file that tells commands the address of a data folder's server.

The address is valid only while the server holds a lock on the file.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from bellwire_server.options import Options


@contextlib.contextmanager
def standing(options: Options, lines: list[str]) -> Iterator[None]:
    """Writes the server's address in its data folder, and keeps that file locked during the block.

    The address is taken from the first of `lines`, which reads "listening on ADDRESS".
    """
    address, data_dir = lines[0].removeprefix("listening on "), options.data_dir
    with contextlib.ExitStack() as stack:
        # A full disk is no reason not to serve.
        with contextlib.suppress(OSError):
            file = stack.enter_context((data_dir / "address").open("wb", buffering=0))
            file.write(f"{address}\n{'attached' if options.attached else 'lasting'}".encode())
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def read(data_dir: Path, lasting: bool) -> list[str]:
    """Returns a list with the address of the folder's server, or an empty list if none is running.

    With `lasting`, a server that will stop with its parent (`--attached`) is ignored.
    """
    with contextlib.suppress(OSError), (data_dir / "address").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            address, kind = file.read().splitlines()
            return [] if lasting and kind != "lasting" else [address]
    return []
