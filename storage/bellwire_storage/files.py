"""A run's folder: its manifest, checkpoints, segments of its experience, and uploads.

All but the manifest are safetensors files, whose header has the format's version, facts as JSON, and a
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
from bellwire_storage.records import Contents, Superseded, Tensors, Unreadable

FORMAT = 2
MANIFEST = "run.json"
# What reading a file that is damaged or missing may raise.
DAMAGE = safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError


class Folder:
    """Files are named KIND-NUMBER. A segment's number is that of the row after its last.

    A file comes and goes by a rename through the `writer`'s desk, a subfolder. So once a later writer
    has cleared that desk away, an earlier one can change nothing, however long it was stalled.
    """

    def __init__(self, path: Path, writer: int = 0) -> None:
        self.path, self.writer = path, writer
        self._desk = path / f"writer-{writer}"

    def last_writer(self) -> int:
        return max(self._numbered("writer", ""), default=0)

    def claim(self) -> None:
        if not self.path.is_dir():
            raise Unreadable(f"{self.path} is missing")
        self._desk.mkdir(exist_ok=True)
        for writer in self._numbered("writer", ""):
            if writer < self.writer:
                desk = self.path / f"writer-{writer}"
                shutil.rmtree(desk.rename(self._desk / desk.name), ignore_errors=True)

    def numbers(self, kind: str) -> list[int]:
        return self._numbered(kind, ".safetensors")

    def file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number}.safetensors"

    def stage(self, name: str, content: bytes) -> None:
        """Writes a file on the desk, so that `publish` needs no more room."""
        try:
            with (self._desk / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            (self._desk / name).unlink(missing_ok=True)
            self._check_writer()
            raise

    def publish(self, name: str) -> None:
        (self._desk / name).replace(self.path / name)
        sync(self.path)

    def write(self, kind: str, number: int, contents: Contents) -> None:
        """Afterwards the file is whole and on disk. A failure adds no file."""
        tensors = {name: np.ascontiguousarray(array) for name, array in contents.tensors.items()}
        facts = json.dumps(contents.facts)
        header = {"format": str(FORMAT), "facts": facts, "crc32": _checksum(tensors, facts)}
        path = self.file(kind, number)
        added = [] if path.exists() else [number]
        self.stage(path.name, safetensors.numpy.save(tensors, header))
        try:
            self.publish(path.name)
        except OSError:
            self.remove(kind, added)
            raise

    def read(self, kind: str, number: int) -> Contents:
        path = self.file(kind, number)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata()
                check_format(path, header["format"])
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            if header["crc32"] != _checksum(tensors, header["facts"]):
                raise ValueError("its checksum has changed")
            return Contents(tensors, dict(json.loads(header["facts"])))
        except DAMAGE as error:
            raise damaged(path, error) from error

    def remove(self, kind: str, numbers: list[int]) -> None:
        for number in numbers:
            try:
                self.file(kind, number).replace(self._desk / "removed").unlink()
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
                (self._desk / MANIFEST).unlink(missing_ok=True)
                for kind, numbers in before.items():
                    self.remove(kind, [number for number in self.numbers(kind) if number not in numbers])
            raise

    def _check_writer(self) -> None:
        if self.path.exists() and not self._desk.exists():
            raise Superseded from None

    def _numbered(self, kind: str, suffix: str) -> list[int]:
        """Other files, such as a copy that a user made, are not the server's."""
        names = (path.name.removesuffix(suffix) for path in self.path.glob(f"{kind}-*{suffix}"))
        return sorted(int(digits) for name in names if (digits := name.partition("-")[2]).isdecimal())


class NewerFormat(Exception):
    """Unlike damage, this is no reason to go back to an earlier checkpoint."""


def check_format(path: Path, stated: str | int) -> None:
    if int(stated) > FORMAT:
        raise NewerFormat(f"{path} has format {stated}, which is from a newer Bellwire; upgrade")


def damaged(path: Path, error: Exception) -> Unreadable:
    return Unreadable(f"{path} is damaged: {error}" if path.exists() else f"{path} is missing")


def _checksum(tensors: Tensors, facts: str) -> str:
    checksum = zlib.crc32(facts.encode())
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().data, checksum)
    return str(checksum)
