"""Turns the failures of databases and file systems into storage's own."""

import contextlib
import errno
from collections.abc import Iterator

from sqlalchemy.exc import SQLAlchemyError

from bellwire_storage.files import NewerFormat
from bellwire_storage.records import DiskFull, StorageError, Unreadable

# SQLite's errors for a full disk. The second means that the index of its write-ahead log has no room.
SQLITE_FULL = "SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"


@contextlib.contextmanager
def failing() -> Iterator[None]:
    """Raises a StorageError in place of any SQL or file error in the block."""
    try:
        yield
    except SQLAlchemyError as error:
        cause = getattr(error, "orig", error)
        full = getattr(cause, "sqlite_errorname", None) in SQLITE_FULL
        raise (DiskFull if full else StorageError)(f"the database failed: {cause}") from error
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise (DiskFull if full else StorageError)(f"the data folder failed: {error}") from error
    except NewerFormat as error:
        raise Unreadable(str(error)) from None
