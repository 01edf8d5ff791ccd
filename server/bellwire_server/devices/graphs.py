"""Runs one function eagerly on a CPU, and as CUDA graphs on a GPU."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array
from bellwire_server.devices import streams
from bellwire_server.devices.streams import Function, padded_rows


class Graphs:
    """Owns the CUDA graphs of one learner or snapshot."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._functions: list[Graphed] = []
        self._closed = False

    def wrap(
        self, function: Function, state: Sequence[Tensor] = (), key: Callable[[], Hashable] = lambda: None
    ) -> "Graphed":
        """Returns a callable that runs `function`, as a CUDA graph where the device is a GPU.

        `state` lists the tensors that the function changes. `key` returns the Python values that it
        reads apart from its arguments: a new value needs a new graph.
        """
        if self._closed:
            _refuse()
        self._functions.append(Graphed(function, self.device, state, key))
        return self._functions[-1]

    def close(self) -> None:
        """Frees the graphs, and drops the wrapped functions so that their objects need no garbage collection.

        Memory of tensors that were dropped before this call goes back to the driver too. Other owners'
        graphs on the same thread are freed as well, and are captured again when they are next called.
        """
        functions = self._functions
        self._functions = []
        self._closed = True
        for function in functions:
            function.close()
        if functions and self.device.type == "cuda":
            streams.free_graphs_of(functions)
            streams.release_unused_memory()


class Graphed:
    """A function from columns to named tensors.

    NumPy arguments reach the function as tensors. On a GPU they are padded with rows of zeros to one of
    a few sizes, so the results are padded too, and the next call may overwrite them. All other arguments
    are baked into the graph: tensors and dicts by their identity, and the rest by their value.
    """

    def __init__(
        self, function: Function, device: torch.device, state: Sequence[Tensor], key: Callable[[], Hashable]
    ) -> None:
        self._function = function
        self._state = state
        self._key = key
        self._eager = device.type != "cuda"

    def __call__(self, *arguments: Any, **columns: Any) -> dict[str, Tensor]:
        if self._eager:
            if columns:
                columns = {name: _as_tensor(column) for name, column in columns.items()}
            return self._function(*map(_as_tensor, arguments), **columns)
        return self._replay(arguments, columns, to_host=False)

    def fetch(self, *arguments: Any, rows: int | None = None, **columns: Any) -> dict[str, Array]:
        """Calls the function, and returns its results as arrays that the caller may keep.

        `rows` is the number of real rows, after which any padding is cut off.
        """
        if self._eager:
            return {name: result.numpy() for name, result in self(*arguments, **columns).items()}
        results = self._replay(arguments, columns, to_host=True)
        return {name: result.numpy()[:rows].copy() for name, result in results.items()}

    def close(self) -> None:
        """Drops everything that refers to the function's object, and makes later calls raise."""
        self._function = _refuse
        self._key = _refuse
        self._state = ()

    def _replay(self, arguments: Sequence[Any], columns: dict[str, Any], to_host: bool) -> dict[str, Tensor]:
        names = tuple(columns)
        values = (*arguments, *columns.values())
        key = (to_host, self._key(), names, *map(_signature, values))
        cache = streams.current_cache()
        graph = cache.find(self, key)
        if graph is None:
            function = _positional(self._function, len(arguments), names)
            graph = cache.capture(self, key, function, values, self._state, to_host)
        return graph.replay(values)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("this function cannot be used, because the Graphs that owns it was closed")


def _positional(function: Function, count: int, names: Sequence[str]) -> Function:
    """Adapts `function` to take the values of the keywords in `names` after its first `count` arguments."""
    return lambda *values: function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _as_tensor(argument: Any) -> Any:
    return torch.from_numpy(argument) if type(argument) is np.ndarray else argument


def _signature(argument: Any) -> Hashable:
    """Returns what two calls must have in common, in this argument, to share a graph."""
    if type(argument) is np.ndarray:
        return padded_rows(len(argument)), argument.shape[1:], argument.dtype
    return id(argument) if isinstance(argument, dict | Tensor) else argument
