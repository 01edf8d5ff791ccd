"""Chooses the device, and prepares a thread to compute on it."""

import ctypes
import warnings

import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

# Inputs are views of received bytes, and are never written to.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def choose(name: str) -> torch.device:
    """Takes "auto", "cpu" or "cuda"."""
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise not_now(f"torch {torch.__version__} finds no CUDA device; use --device cpu or auto")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def enter(device: torch.device, urgent: bool = False) -> None:
    """Readies this thread to compute. On a GPU it gets a stream of its own, which capturing needs."""
    # Small models lose more to handing work between threads than they gain.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.autograd.set_multithreading_enabled(False)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc would give each large tensor back to the system, and fault its pages in again for the next.
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 64 * 2**20)
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1 if urgent else 0))  # type: ignore[no-untyped-call]


def has_room(device: torch.device, size: int) -> bool:
    """Whether that many bytes would leave a GPU most of its free memory."""
    return device.type == "cpu" or size <= torch.cuda.mem_get_info()[0] // 4


def to_array(tensor: Tensor) -> Array:
    return tensor.to("cpu", copy=True).numpy()


def failure(device: torch.device) -> str:
    """Why the device can no longer compute, or else nothing."""
    return ""
