"""Runs one function eagerly on a CPU, and as CUDA graphs on a GPU."""

import ctypes
import gc
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.errors import not_now
from bellwire.tensors import Array

Function = Callable[..., dict[str, Tensor]]

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MAX_GRAPHS = 32
ONE_CAPTURE = threading.Lock()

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


class Graphed:
    """A function from columns to named tensors.

    NumPy arguments reach it as tensors. On a GPU they are padded with rows of zeros to one of a few
    sizes, and so are its results, which hold until the next call. Other arguments are baked into the
    graph, so a tensor among them must stay where it is. `state` lists the tensors that it changes.
    """

    def __init__(self, function: Function, device: torch.device, state: Sequence[Tensor] = ()) -> None:
        self._function, self._device, self._state = function, device, state
        self._eager = device.type != "cuda"
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def __call__(self, *arguments: Any) -> dict[str, Tensor]:
        if self._eager:
            return self._function(*[torch.from_numpy(a) if type(a) is np.ndarray else a for a in arguments])
        return self._replay(arguments, to_host=False)

    def fetch(self, *arguments: Any, rows: int | None = None) -> dict[str, Array]:
        """Calls the function, and returns the first `rows` of each result as an array to keep."""
        if self._eager:
            return {name: result.numpy() for name, result in self(*arguments).items()}
        return {name: result.numpy()[:rows].copy() for name, result in self._replay(arguments, True).items()}

    def _replay(self, arguments: Sequence[Any], to_host: bool) -> dict[str, Tensor]:
        key = (to_host, *map(_signature, arguments))
        if key not in self._graphs:
            if len(self._graphs) >= MAX_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = _Graph(self._function, arguments, self._device, self._state, to_host)
        self._graphs.move_to_end(key)
        return self._graphs[key].replay(arguments)


class _Graph:
    """The copies from and to pinned memory are part of the graph, so a call is one launch."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Any],
        device: torch.device,
        state: Sequence[Tensor],
        to_host: bool,
    ) -> None:
        self._arguments = [_pinned(a) if type(a) is np.ndarray else a for a in arguments]
        self._staging = {
            i: self._arguments[i].numpy() for i, a in enumerate(arguments) if type(a) is np.ndarray
        }
        self._stream = torch.cuda.current_stream()

        def run() -> dict[str, Tensor]:
            inputs = list(self._arguments)
            for index in self._staging:
                inputs[index] = inputs[index].to(device, non_blocking=True)
            return function(*inputs)

        # Libraries load and allocate on first use, which a capture forbids. The rehearsal is undone.
        saved = [tensor.clone() for tensor in state]
        self._results = run()
        for tensor, copy in zip(state, saved, strict=True):
            tensor.copy_(copy)
        if to_host:
            self._results = {
                name: torch.empty(result.shape, dtype=result.dtype, pin_memory=True)
                for name, result in self._results.items()
            }
        self._stream.synchronize()

        self._graph = torch.cuda.CUDAGraph()
        with ONE_CAPTURE:
            # A collection could free another graph from this thread, which would break the capture.
            gc.disable()
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                for name, result in run().items():
                    if to_host:
                        self._results[name].copy_(result, non_blocking=True)
                    else:
                        self._results[name] = result
            finally:
                self._graph.capture_end()
                gc.enable()

    def replay(self, arguments: Sequence[Any]) -> dict[str, Tensor]:
        for index, staging in self._staging.items():
            rows = len(arguments[index])
            staging[:rows] = arguments[index]
            staging[rows:] = 0
        self._graph.replay()
        self._stream.synchronize()
        return self._results


def _padded(rows: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    step = 1 << max(rows.bit_length() - 2, 0)
    return -(-rows // step) * step


def _pinned(array: Array) -> Tensor:
    return torch.from_numpy(np.zeros((_padded(len(array)), *array.shape[1:]), array.dtype)).pin_memory()


def _signature(argument: Any) -> Hashable:
    if type(argument) is np.ndarray:
        return _padded(len(argument)), argument.shape[1:], argument.dtype
    return id(argument) if isinstance(argument, dict | Tensor) else argument
