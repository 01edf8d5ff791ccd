"""Chooses the device, and prepares a thread to compute on it."""

import ctypes
import warnings

import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array
from bellwire_server.devices import streams

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

# Inputs are views of received bytes, and are never written to.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def choose(name: str) -> torch.device:
    """Returns the device for "cpu" or "cuda". "auto" is a GPU if there is one."""
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise not_now(f"torch {torch.__version__} finds no CUDA device; use --device cpu or auto")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def enter(device: torch.device, urgent: bool = False) -> None:
    """Prepares this thread to compute. On a GPU it gets its own stream, of high priority if `urgent`."""
    # Small models lose more to handing work between threads than they gain.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.autograd.set_multithreading_enabled(False)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        # glibc would give each large tensor back to the system, and fault its pages in again for the next.
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 64 * 2**20)
    if device.type == "cuda":
        # With TF32, cuDNN's default, convolutions would differ from a CPU's and an export's by about 3e-4.
        torch.backends.cudnn.allow_tf32 = False
        streams.claim_stream(priority=-1 if urgent else 0)


def has_room(device: torch.device, size: int) -> bool:
    """Returns whether `size` bytes take at most a quarter of a GPU's free memory. A CPU always has room."""
    if device.type == "cpu":
        return True
    # The driver counts what torch has cached from deleted runs as used.
    streams.release_unused_memory()
    return size <= torch.cuda.mem_get_info()[0] // 4


def to_array(tensor: Tensor) -> Array:
    return tensor.to("cpu", copy=True).numpy()


def failure(device: torch.device) -> str:
    """Returns why the device can no longer compute, or "" if it can.

    After a fault such as an illegal address, CUDA fails every call until the process ends. This asks only
    about the calling thread's stream and waits for nothing, so it cannot disturb another thread's capture.
    """
    if device.type != "cuda":
        return ""
    error = streams.stream_error(torch.cuda.current_stream())
    return f"the GPU has failed, and the server must be restarted: {error}" if error else ""
