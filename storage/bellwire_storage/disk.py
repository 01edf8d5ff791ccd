"""The layout of a data folder, including a reserve file that can be deleted to free space on a full disk."""

import contextlib
import os
import shutil
import time
from pathlib import Path

RESERVE_BYTES = 2 * 2**20
# How many deleted runs are remembered.
MAX_TOMBSTONES = 10_000
# A subfolder of transfers/ may be another process's work under way, so it expires only after this long.
SCRATCH_SECONDS = 3600


class Disk:
    """Moves runs' folders into and out of a data folder, so that a crash never leaves half of a run.

    A run's folder is built in transfers/, lives in runs/, and is renamed into deleted/ to end it. There it
    is replaced by an empty file, a tombstone, which keeps an old database from bringing the run back.
    """

    def __init__(self, path: Path) -> None:
        self.database = path / "bellwire.db"  # It is used unless the server is given another database.
        self.runs = path / "runs"
        self.transfers = path / "transfers"
        self._deleted = path / "deleted"
        self._reserve = path / "reserve"

    def prepare(self) -> None:
        for folder in (self.runs, self.transfers, self._deleted):
            folder.mkdir(parents=True, exist_ok=True)

    def staging(self, run_id: str) -> Path:
        return self.transfers / f"run-{run_id}"

    def admit(self, run_id: str) -> None:
        """Moves a new run's folder into place, unless it is there already."""
        if self.staging(run_id).exists():
            self.staging(run_id).rename(self.runs / run_id)
            sync(self.runs)

    def is_deleted(self, run_id: str) -> bool:
        """Returns whether the run has a tombstone, and its folder has not been put back from a backup."""
        return (self._deleted / run_id).exists() and not (self.runs / run_id).exists()

    def mark_deleted(self, run_id: str) -> None:
        if (self.runs / run_id).exists():
            remove(self._deleted / run_id)
            (self.runs / run_id).rename(self._deleted / run_id)
        else:
            (self._deleted / run_id).touch()
        sync(self._deleted)

    def unmark_deleted(self, run_id: str) -> None:
        if (self._deleted / run_id).is_dir():
            (self._deleted / run_id).rename(self.runs / run_id)
        remove(self._deleted / run_id)

    def erase_deleted(self, run_id: str) -> None:
        """Replaces the folder of a deleted run with its tombstone."""
        remove(self._deleted / run_id)
        with contextlib.suppress(OSError):
            (self._deleted / run_id).touch()

    def clear_leftovers(self) -> None:
        """Removes what a crash left behind. No other process may be using the data folder."""
        for path in self.transfers.iterdir():
            remove(path)
        oldest_first = sorted(self._deleted.iterdir(), key=os.path.getmtime)
        for path in filter(Path.is_dir, oldest_first):
            self.erase_deleted(path.name)
        for path in oldest_first[:-MAX_TOMBSTONES]:
            remove(path)

    def expire_transfers(self, idle_seconds: float) -> None:
        for path in self.transfers.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > (SCRATCH_SECONDS if path.is_dir() else idle_seconds):
                    remove(path)

    def fill_reserve(self) -> None:
        """Grows the reserve file as far as there is room. It is random, as zeros could be compressed away."""
        with contextlib.suppress(OSError), self._reserve.open("ab", buffering=0) as file:
            file.write(os.urandom(max(RESERVE_BYTES - file.tell(), 0)))

    def release_reserve(self) -> None:
        remove(self._reserve)

    def check_room(self, size: int) -> None:
        """Raises unless the disk has room for `size` bytes.

        The check writes a file of that size, since nothing else detects a quota.
        """
        path = self.transfers / f"probe-{os.urandom(8).hex()}"
        try:
            with path.open("wb") as file:
                for _ in range(0, size, 2**16):
                    file.write(bytes(2**16))
        finally:
            remove(path)


def remove(path: Path) -> None:
    """Removes a file or a folder, as far as it can."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def sync(path: Path) -> None:
    """Flushes a file or folder to disk. A new name survives a power cut only once its folder is synced."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
