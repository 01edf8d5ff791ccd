"""A run's folder: its manifest, checkpoints, segments of its experience, and uploads.

All but the manifest are safetensors files, whose header has the format's version, metadata as JSON, and a
checksum.
"""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from bellwire_storage.disk import sync
from bellwire_storage.records import Contents, Stored, Superseded, Tensors, Unreadable

FORMAT = 2
MANIFEST = "run.json"
# The key of the metadata in a file's header. It is the same in every format.
METADATA_KEY = "facts"
# What reading a file that is damaged or missing may raise.
DAMAGE = safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError


class Folder:
    """Reads and writes a run's files, named KIND-NUMBER. A segment's number is the row after its last.

    Files are added and removed by renaming them through a staging subfolder that belongs to one `writer`.
    A later writer removes that subfolder, so an earlier one can change nothing, however long it stalled.
    """

    def __init__(self, path: Path, writer: int = 0) -> None:
        self.path = path
        self.writer = writer
        self._staging = path / f"writer-{writer}"

    def last_writer(self) -> int:
        return max(self._numbered("writer", ""), default=0)

    def claim(self) -> None:
        """Makes this writer's staging subfolder, and removes those of earlier writers."""
        if not self.path.is_dir():
            raise Unreadable(f"{self.path} is missing")
        self._staging.mkdir(exist_ok=True)
        for writer in self._numbered("writer", ""):
            if writer < self.writer:
                earlier = self.path / f"writer-{writer}"
                shutil.rmtree(earlier.rename(self._staging / earlier.name), ignore_errors=True)

    def numbers(self, kind: str) -> list[int]:
        return self._numbered(kind, ".safetensors")

    def file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number}.safetensors"

    def stage(self, name: str, content: bytes) -> None:
        """Writes a file in the staging subfolder, so that `publish` needs no disk space, only a rename."""
        try:
            with (self._staging / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            (self._staging / name).unlink(missing_ok=True)
            self._check_writer()
            raise

    def publish(self, name: str) -> None:
        """Moves a staged file into place."""
        (self._staging / name).replace(self.path / name)
        sync(self.path)

    def write(self, kind: str, number: int, contents: Contents) -> None:
        """Writes a file whole and syncs it to disk. A failure adds no file."""
        tensors = {name: np.ascontiguousarray(array) for name, array in contents.tensors.items()}
        metadata = json.dumps(contents.metadata)
        header = {"format": str(FORMAT), METADATA_KEY: metadata, "crc32": _checksum(tensors, metadata)}
        path = self.file(kind, number)
        added = [] if path.exists() else [number]
        self.stage(path.name, safetensors.numpy.save(tensors, header))
        try:
            self.publish(path.name)
        except OSError:
            self.remove(kind, added)
            raise

    def read(self, kind: str, number: int) -> Stored:
        path = self.file(kind, number)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata()
                check_format(path, header["format"])
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            if header["crc32"] != _checksum(tensors, header[METADATA_KEY]):
                raise ValueError("its checksum has changed")
            return Stored(tensors, dict(json.loads(header[METADATA_KEY])), int(header["format"]))
        except DAMAGE as error:
            raise damaged(path, error) from error

    def remove(self, kind: str, numbers: list[int]) -> None:
        for number in numbers:
            try:
                self.file(kind, number).replace(self._staging / "removed").unlink()
            except FileNotFoundError:
                self._check_writer()

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """If the block fails, removes the checkpoints and the segments that it added."""
        before = {kind: set(self.numbers(kind)) for kind in ("checkpoint", "segment")}
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                (self._staging / MANIFEST).unlink(missing_ok=True)
                for kind, numbers in before.items():
                    self.remove(kind, [number for number in self.numbers(kind) if number not in numbers])
            raise

    def _check_writer(self) -> None:
        if self.path.exists() and not self._staging.exists():
            raise Superseded from None

    def _numbered(self, kind: str, suffix: str) -> list[int]:
        """Returns the numbers of the files of one kind. Other names, such as a user's copy, are ignored."""
        paths = self.path.glob(f"{kind}-*{suffix}")
        numbers = (path.name.removesuffix(suffix).partition("-")[2] for path in paths)
        return sorted(int(number) for number in numbers if number.isdecimal())


class NewerFormat(Exception):
    """A newer Bellwire wrote the file. Unlike damage, that is no reason to use an earlier checkpoint."""


def check_format(path: Path, stated: str | int) -> None:
    if int(stated) > FORMAT:
        raise NewerFormat(f"{path} has format {stated}, which is from a newer Bellwire; upgrade")


def damaged(path: Path, error: Exception) -> Unreadable:
    return Unreadable(f"{path} is damaged: {error}" if path.exists() else f"{path} is missing")


def _checksum(tensors: Tensors, metadata: str) -> str:
    checksum = zlib.crc32(metadata.encode())
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().data, checksum)
    return str(checksum)
