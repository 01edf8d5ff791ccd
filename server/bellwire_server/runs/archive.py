"""Runs storage calls off the event loop, and turns their failures into status codes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate

import grpc

from bellwire.errors import Error, invalid, not_now, too_much, unavailable
from bellwire_server import tasks
from bellwire_storage import startup
from bellwire_storage.records import DiskFull, Gone, Identity, InUse, StorageError, Superseded, Unreadable
from bellwire_storage.store import Store
from bellwire_storage.transfers import BadTransfer, Forgotten

# A disk with less room than this is full.
SPARE_BYTES = 2**20


class Archive:
    """Calls a `Store` from one thread of its own, in the order of the calls.

    `on_superseded` is called if another server has taken over a run that this one writes to.
    """

    def __init__(
        self,
        data_dir: Path,
        database: str | None,
        tensorboard: Path | None = None,
        on_superseded: Callable[[], None] = lambda: None,
    ) -> None:
        self._store = Store(data_dir, database, tensorboard)
        self._on_superseded = on_superseded
        self._thread = ThreadPoolExecutor(1, "storage")
        self.failure = ""  # Why storage last failed, until it has been found to work again.

    async def call[**P, T](
        self, method: Callable[Concatenate[Store, P], T], /, *arguments: P.args, **named: P.kwargs
    ) -> T:
        """Calls `method` with the store. The call is completed even if its caller gives up."""
        try:
            work = self._thread.submit(method, self._store, *arguments, **named)
            return await tasks.shield(asyncio.wrap_future(work))
        except Unreadable as error:
            raise Error(grpc.StatusCode.DATA_LOSS, str(error)) from None
        except Gone as error:
            raise Error(grpc.StatusCode.NOT_FOUND, str(error)) from None
        except InUse as error:
            raise not_now(str(error)) from None
        except BadTransfer as error:
            raise invalid(str(error)) from None
        except Forgotten as error:
            raise Error(grpc.StatusCode.ABORTED, str(error)) from None
        except Superseded as error:
            self._on_superseded()
            raise unavailable(str(error)) from None
        except StorageError as error:
            if not self.failure and method not in (Store.open, startup.start):
                logging.getLogger(__name__).error("Nothing can be saved, as %s", error)
            self.failure = str(error)
            raise (too_much if isinstance(error, DiskFull) else unavailable)(str(error)) from None

    @contextlib.asynccontextmanager
    async def opened(self, lock: bool = True) -> AsyncIterator[None]:
        """Opens storage for the block. With `lock`, it also locks the data folder and repairs it."""
        if lock:
            for finding in await self.call(startup.start):
                logging.getLogger(__name__).error(finding)
        else:
            await self.call(Store.open, lock=False)
        try:
            yield
        finally:
            await self.call(Store.close)

    async def identities(self, name: str | None = None) -> list[Identity]:
        return await self.call(Store.identities, name)

    async def works(self) -> bool:
        """Returns whether storage works, by probing the database and, after a failure, the disk's room."""
        try:
            await self.call(Store.probe, SPARE_BYTES if self.failure else 0)
        except Error:
            return False
        if self.failure:
            logging.getLogger(__name__).warning("Storage works again")
        self.failure = ""
        return True
