"""Checkpoint files: safetensors, with the other facts as JSON in the header."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from bellwire_storage.records import StorageError

FORMAT = 1

Tensors = dict[str, NDArray[Any]]


def write(path: Path, tensors: Tensors, facts: Mapping[str, Any]) -> str:
    """The file is whole and on disk, or absent. Returns its SHA-256."""
    content = safetensors.numpy.save(tensors, {"format": str(FORMAT), "facts": json.dumps(facts)})
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
    return hashlib.sha256(content).hexdigest()


def read(path: Path, sha256: str) -> tuple[Tensors, dict[str, Any]]:
    if hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
        raise StorageError(f"checkpoint {path} is damaged: its checksum has changed")
    with safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, json.loads(file.metadata()["facts"])  # noqa: SIM118


def sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder has been synced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
