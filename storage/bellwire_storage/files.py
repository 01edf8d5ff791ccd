"""A run's folder: checkpoints, segments of its experience, and uploads.

Each is a safetensors file whose header has the format's version, facts as JSON, and a checksum.
"""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from bellwire_storage.records import Contents, Superseded, Tensors, Unreadable

FORMAT = 2


class Folder:
    """Files are named KIND-NUMBER. A segment's number is that of the row after its last.

    A file comes and goes by a rename through the `writer`'s desk, a subfolder. So once a later writer
    has cleared that desk away, an earlier one can change nothing, however long it was stalled.
    """

    def __init__(self, path: Path, writer: int = 0) -> None:
        self.path, self.writer = path, writer
        self._desk = path / f"writer-{writer}"

    def claim(self) -> None:
        self._desk.mkdir(parents=True, exist_ok=True)
        for desk in list(self.path.glob("writer-[0-9]*")):
            if int(desk.name.partition("-")[2]) < self.writer:
                shutil.rmtree(desk.rename(self._desk / desk.name), ignore_errors=True)

    def numbers(self, kind: str) -> list[int]:
        return sorted(
            int(path.stem.partition("-")[2]) for path in self.path.glob(f"{kind}-[0-9]*.safetensors")
        )

    def write(self, kind: str, number: int, contents: Contents) -> None:
        """Afterwards the file is whole and on disk, or else absent."""
        tensors = {name: np.ascontiguousarray(array) for name, array in contents.tensors.items()}
        facts = json.dumps(contents.facts)
        header = {"format": str(FORMAT), "facts": facts, "crc32": _checksum(tensors, facts)}
        partial, path = self._desk / "partial", self._file(kind, number)
        try:
            with partial.open("wb") as file:
                file.write(safetensors.numpy.save(tensors, header))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync(self.path)
        except OSError:
            partial.unlink(missing_ok=True)
            self.remove(kind, [number])
            raise

    def read(self, kind: str, number: int) -> Contents:
        path = self._file(kind, number)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata()
                if int(header["format"]) > FORMAT:
                    raise NewerFormat(
                        f"{path} has format {header['format']}, which is from a newer Bellwire; upgrade"
                    )
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            if header["crc32"] != _checksum(tensors, header["facts"]):
                raise ValueError("its checksum has changed")
        except (safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise Unreadable(f"{path} is damaged: {error}") from error
        return Contents(tensors, json.loads(header["facts"]))

    def remove(self, kind: str, numbers: list[int]) -> None:
        for number in numbers:
            try:
                self._file(kind, number).replace(self._desk / "removed").unlink()
            except FileNotFoundError:
                if self.path.exists() and not self._desk.exists():
                    raise Superseded from None

    def _file(self, kind: str, number: int) -> Path:
        return self.path / f"{kind}-{number}.safetensors"


class NewerFormat(Exception):
    """Unlike damage, this is no reason to go back to an earlier checkpoint."""


def sync(path: Path) -> None:
    """A new name survives a power cut only once its folder has been synced."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(tensors: Tensors, facts: str) -> str:
    checksum = zlib.crc32(facts.encode())
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.ravel().data, checksum)
    return str(checksum)
