"""Captures and frees CUDA graphs, a whole stream's at a time.

Destroying a graph frees the cuBLAS workspace of the stream that captured it, although the stream's other
graphs still write there (torch 2.13 and 2.14). It also frees memory, which breaks a capture on any thread.
Four rules make that safe:

1. A stream belongs to one thread, and only that thread uses its graphs.
2. A stream's graphs are freed all together. Those that are still needed are captured again on demand.
3. Capturing and freeing both hold one lock, so they never overlap.
4. This module holds every graph until it frees it, so the garbage collector never does.
"""

import contextlib
import gc
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bellwire.tensors import Array

Function = Callable[..., dict[str, Tensor]]

# Each of a function's sizes needs a graph, and 1 to 65,536 rows are 32 sizes.
MAX_GRAPHS_PER_FUNCTION = 64
# torch hands out this many streams of each priority in turn, and then the same ones again.
STREAM_POOL_SIZE = 32

_lock = threading.Lock()
_caches: dict[torch.cuda.Stream, "GraphCache"] = {}
_this_thread = threading.local()
# The graphs in this list are kept until the process ends, as freeing them is unsafe in two cases. After a
# capture that could not end, torch's pinned-memory allocator keeps a pointer to the CUDAGraph. After a device
# failure, freeing pinned memory raises inside a C++ destructor, which aborts the process.
_never_freed: list[object] = []


def claim_stream(priority: int) -> None:
    """Gives this thread a stream that no other live thread has, unless it has one already."""
    if hasattr(_this_thread, "cache"):
        return
    with _lock:
        for _ in range(STREAM_POOL_SIZE):
            stream = torch.cuda.Stream(priority=priority)  # type: ignore[no-untyped-call]
            if stream not in _caches:
                _caches[stream] = GraphCache(stream)
            elif _caches[stream].thread.is_alive():
                continue
            _caches[stream].thread = threading.current_thread()
            _this_thread.cache = _caches[stream]
            torch.cuda.set_stream(stream)
            return
    raise RuntimeError(f"at most {STREAM_POOL_SIZE} threads can compute on a GPU")


def current_cache() -> "GraphCache":
    """Returns the graphs of this thread's stream."""
    try:
        cache: GraphCache = _this_thread.cache
    except AttributeError:
        raise RuntimeError("this thread has no CUDA stream; call devices.enter first") from None
    if cache.stale:
        with _lock:
            cache.free_all()
    return cache


def free_graphs_of(owners: Collection[Hashable]) -> None:
    """Frees the graphs of each stream on which one of the `owners` has any.

    Another thread may be replaying its graphs, so it is left to free them at its next call.
    """
    with _lock:
        for cache in _caches.values():
            if not any(owner in cache.graphs for owner in owners):
                continue
            if cache.thread is threading.current_thread() or not cache.thread.is_alive():
                cache.free_all()
            else:
                cache.stale = True


def release_unused_memory() -> None:
    """Returns to the driver the device memory that torch has cached but no tensor uses."""
    with _lock:
        if not stream_error(torch.cuda.current_stream()):
            torch.cuda.empty_cache()


def stream_error(stream: torch.cuda.Stream) -> str:
    """Returns the error that CUDA reports for the stream, or "". It does not wait for the stream."""
    try:
        stream.query()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


class GraphCache:
    """Holds all the graphs that were captured on one stream, by their owner and then by their key."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.thread = threading.current_thread()
        self.graphs: dict[Hashable, dict[Hashable, Graph]] = {}
        self.stale = False  # Whether another thread has asked for the graphs to be freed.

    def find(self, owner: Hashable, key: Hashable) -> "Graph | None":
        graphs = self.graphs.get(owner)
        return graphs.get(key) if graphs else None

    def capture(
        self,
        owner: Hashable,
        key: Hashable,
        function: Function,
        arguments: Sequence[Any],
        state: Sequence[Tensor],
        to_host: bool,
    ) -> "Graph":
        """Captures `function` as a new graph. A failure keeps `state`, and frees all the stream's graphs."""
        self.stream.synchronize()
        if len(self.graphs.get(owner, ())) >= MAX_GRAPHS_PER_FUNCTION:
            with _lock:
                self.free_all()
        graph = Graph(self.stream)
        self.graphs.setdefault(owner, {})[key] = graph
        try:
            graph.warm_up(function, arguments, state, to_host)
            with _lock:
                graph.capture(function, to_host)
        except BaseException:
            # Freeing a half-made graph harms the stream's other graphs just as freeing a whole one does.
            with _lock:
                self.free_all()
            raise
        return graph

    def free_all(self) -> None:
        """Frees every graph of the stream, and returns their memory. The caller must hold the lock."""
        graphs = [graph for by_key in self.graphs.values() for graph in by_key.values()]
        self.graphs = {}
        self.stale = False
        if stream_error(self.stream):
            _never_freed.extend(graphs)
            return
        for graph in graphs:
            graph.free()
        torch.cuda.empty_cache()
        _empty_pinned_cache()


class Graph:
    """One captured call. It includes the copies from and to pinned memory, so a replay is one launch.

    Pinned tensors and the CUDAGraph are kept in attributes and never in local variables. A traceback
    would keep those alive after `free`, until some thread's garbage collection.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._graph: Any = None
        # Holding the baked-in arguments keeps their memory valid, and their ids unique as keys.
        self._arguments: list[Any] = []
        self._staging: dict[int, Array] = {}
        self._results: dict[str, Tensor] = {}

    def warm_up(
        self, function: Function, arguments: Sequence[Any], state: Sequence[Tensor], to_host: bool
    ) -> None:
        """Allocates the pinned buffers, and calls the function once without changing `state`.

        Libraries load kernels and allocate workspaces on first use, which a capture forbids.
        """
        self._arguments = list(arguments)
        for index, argument in enumerate(arguments):
            if type(argument) is np.ndarray:
                zeros = np.zeros((padded_rows(len(argument)), *argument.shape[1:]), argument.dtype)
                self._arguments[index] = torch.from_numpy(zeros).pin_memory()
                self._staging[index] = self._arguments[index].numpy()
        saved = [tensor.clone() for tensor in state]
        try:
            results = function(*self._inputs())
        finally:
            for tensor, before in zip(state, saved, strict=True):
                tensor.copy_(before)
        if to_host:
            for name, result in results.items():
                self._results[name] = torch.empty(result.shape, dtype=result.dtype, pin_memory=True)
        self._stream.synchronize()

    def capture(self, function: Function, to_host: bool) -> None:
        """Records the function's kernels without running them. The caller must hold the lock."""
        # A capture allocates from a private pool, and cannot take back what torch has cached.
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        self._graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection():
            # In the default mode, other threads' ordinary CUDA calls would break the capture.
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for name, result in function(*self._inputs()).items():
                    if to_host:
                        self._results[name].copy_(result, non_blocking=True)
                    else:
                        self._results[name] = result
            finally:
                self._end_capture(pool)

    def replay(self, arguments: Sequence[Any]) -> dict[str, Tensor]:
        """Runs the graph on these arguments, and waits for it. Each replay returns the same tensors."""
        for index, staging in self._staging.items():
            rows = len(arguments[index])
            staging[:rows] = arguments[index]
            staging[rows:] = 0
        self._graph.replay()
        self._stream.synchronize()
        return self._results

    def free(self) -> None:
        """Destroys the graph and its buffers. Results that a caller still holds stay valid."""
        if self._graph is not None:
            self._graph.reset()
        self._graph = None
        self._arguments = []
        self._staging = {}
        self._results = {}

    def _inputs(self) -> list[Any]:
        return [
            self._arguments[index].to(self._stream.device, non_blocking=True)
            if index in self._staging
            else self._arguments[index]
            for index in range(len(self._arguments))
        ]

    def _end_capture(self, pool: Any) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            _never_freed.append(self._graph)
            # Until its allocator hears that the capture is over, torch returns no memory to the driver.
            # No public function tells it. This one raises if `capture_end` got far enough to do so.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, pool)
                torch._C._cuda_releasePool(self._stream.device_index, pool)
            raise


def padded_rows(rows: int) -> int:
    """Rounds up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    step = 1 << max(rows.bit_length() - 2, 0)
    return -(-rows // step) * step


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the collector, because a capture would record whatever CUDA work a finaliser does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _empty_pinned_cache() -> None:
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    else:
        # Older versions of torch have only the private name.
        torch._C._host_emptyCache()
