"""Runs one function eagerly on a CPU, and as CUDA graphs on a GPU."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array

Function = Callable[..., dict[str, Tensor]]

MAX_GRAPHS = 32
ONE_CAPTURE = threading.Lock()


class Graphs:
    """Owns the CUDA graphs of one learner or snapshot."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def wrap(
        self, function: Function, state: Sequence[Tensor] = (), key: Callable[[], Hashable] = lambda: None
    ) -> "Graphed":
        """`state` lists the tensors that the function changes, and `key` gives all else that it reads."""
        return Graphed(function, self.device, state, key)

    def close(self) -> None:
        """Frees the graphs."""


class Graphed:
    """A function from columns to named tensors.

    NumPy arguments reach it as tensors. On a GPU they are padded with rows of zeros to one of a few
    sizes, and so are its results, which hold until the next call. Other arguments are baked into the
    graph, so a tensor among them must stay where it is. `state` lists the tensors that it changes.
    """

    def __init__(
        self, function: Function, device: torch.device, state: Sequence[Tensor], key: Callable[[], Hashable]
    ) -> None:
        self._function, self._device, self._state, self._key = function, device, state, key
        self._eager = device.type != "cuda"
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def __call__(self, *arguments: Any, **columns: Any) -> dict[str, Tensor]:
        if self._eager:
            named = {name: _as_tensor(column) for name, column in columns.items()}
            return self._function(*map(_as_tensor, arguments), **named)
        return self._replay(arguments, columns, to_host=False)

    def fetch(self, *arguments: Any, rows: int | None = None, **columns: Any) -> dict[str, Array]:
        """Calls the function, and returns the first `rows` of each result as an array to keep."""
        if self._eager:
            return {name: result.numpy() for name, result in self(*arguments, **columns).items()}
        results = self._replay(arguments, columns, to_host=True)
        return {name: result.numpy()[:rows].copy() for name, result in results.items()}

    def _replay(self, arguments: Sequence[Any], columns: dict[str, Any], to_host: bool) -> dict[str, Tensor]:
        count, names = len(arguments), tuple(columns)
        arguments = (*arguments, *columns.values())
        key = (to_host, self._key(), names, *map(_signature, arguments))

        def function(*given: Any) -> dict[str, Tensor]:
            return self._function(*given[:count], **dict(zip(names, given[count:], strict=True)))

        if key not in self._graphs:
            if len(self._graphs) >= MAX_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = _Graph(function, arguments, self._device, self._state, to_host)
        self._graphs.move_to_end(key)
        return self._graphs[key].replay(arguments)


def _as_tensor(argument: Any) -> Any:
    return torch.from_numpy(argument) if type(argument) is np.ndarray else argument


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
