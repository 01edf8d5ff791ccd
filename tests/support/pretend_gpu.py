"""Enforces CUDA's rules on a CPU.

Tensors on two devices do not mix, and a graph repeats only what it captured. Destroying a graph breaks the
other graphs of its stream, and any capture that is under way. CUDA's own kernels, the order of work across
streams and speed are not modelled.
"""

import collections
import contextlib
import itertools
import threading
import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from bellwire_server.devices import streams

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
MOVES = {"to", "cpu", "cuda", "pin_memory"}
# These take tensors from both sides, and `data` is how a module moves its parameters.
BRIDGES = {"copy_", "__getitem__", "__setitem__", "data", "_has_compatible_shallow_copy_type"}


def tensors_in(*nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def placed(nest, place):
    for tensor in tensors_in(nest):
        tensor.untyped_storage().place = place
    return nest


def is_cuda(value):
    return isinstance(value, torch.device) and value.type == "cuda"


class Device(TorchFunctionMode):
    """Marks each tensor's memory as "host", "pinned" or "cuda"."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, _, arguments=(), named=None):
        result = self._call(function, arguments, dict(named or {}))
        if isinstance(result, torch.Tensor) and place_of(result) == "pinned":
            self._gpu.pinned.add(result.untyped_storage())
        return result

    def _call(self, function, arguments, named):
        name = function.__name__
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        given = tensors_in(arguments, named)
        places = [place_of(tensor) for tensor in given]
        if name == "_parse_to":
            return function(*arguments, **named)
        if name in ("device", "is_cpu") and places == ["cuda"]:
            return CUDA if name == "device" else False
        wanted = name == "cuda" or any(map(is_cuda, tree_leaves((arguments, named))))
        capturing = torch._C._len_torch_dispatch_stack()
        assert not (capturing and "host" in places), f"{name} of a host tensor would not be replayed"
        if name in MOVES:
            place = "pinned" if name == "pin_memory" else "cuda" if wanted else "host"
            if name != "to" or wanted or {"cpu", CPU} & set(arguments[1:]):
                assert not capturing or named.get("non_blocking"), f"{name} waits for the device"
                stays = place == places[0] and not named.get("copy")
                return given[0] if stays else placed(given[0].clone(), place)
        if "cuda" in places:
            assert name not in ("numpy", "__array__"), "a tensor on the GPU is no array"
            strays = [
                each for each, place in zip(given, places, strict=True) if place != "cuda" and each.ndim
            ]
            indexes_host = name.endswith("item__") and places[0] != "cuda"
            assert not strays or (name in BRIDGES and not indexes_host), f"{name} mixes two devices"
        pinned = named.pop("pin_memory", False)
        arguments, named = tree_map(lambda each: CPU if is_cuda(each) else each, (arguments, named))
        result = function(*arguments, **named)
        if name != "copy_" and (wanted or pinned or "cuda" in places):
            placed(result, "pinned" if pinned else "cuda")
        return result


class Stream:
    device = CUDA
    device_index = 0

    def __init__(self, gpu):
        self._gpu = gpu
        self.workspace = 0  # The number of the cuBLAS workspace that a capture would use now.

    def query(self):
        if self._gpu.error:
            raise RuntimeError(self._gpu.error)
        if self._gpu.capturing and self._gpu.capturing.stream is self:
            self._gpu.disturb("the capturing stream was waited for")
        return True

    synchronize = query


class Graph(TorchDispatchMode):
    """Capturing changes no tensor. A replay does the same operations, on the same memory."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self.stream = gpu.current_stream()
        self.invalidated = ""  # Why the capture cannot end well.
        self.captured = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode == "thread_local", "other threads' calls would break this capture"
        self._gpu.disturb("a second capture began")
        self._gpu.capturing = self
        self._gpu.open_pools.add(pool)
        self._pool = pool
        self._workspace = self.stream.workspace
        self._operations = []
        self._overwritten = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self._gpu.capturing = None
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)
        self._overwritten = []
        if self.invalidated:
            raise RuntimeError(f"the capture was invalidated: {self.invalidated}")
        self._gpu.open_pools.remove(self._pool)
        self.captured = True
        self._gpu.captures += 1
        self._gpu.live_graphs += 1

    def reset(self):
        self._gpu.disturb("a graph was destroyed")
        self._operations = []
        if self.captured:
            self.captured = False
            self.stream.workspace += 1
            self._gpu.live_graphs -= 1

    def __del__(self):
        if self.captured:
            self._gpu.faults.append("a graph was destroyed by losing its last reference")
            self.reset()

    def __torch_dispatch__(self, operation, _, arguments=(), named=None):
        if operation is torch.ops.aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if waits:
            self.invalidated = f"{operation} waits for the device"
        assert not waits, f"{operation} waits for the device"
        with torch._C.DisableTorchFunction():
            kept = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, named or {}))
            for formal, actual in zip(operation._schema.arguments, kept[0], strict=False):
                if formal.alias_info and formal.alias_info.is_write:
                    self._overwritten += [(tensor, tensor.clone()) for tensor in tensors_in(actual)]
            result = operation(*arguments, **named or {})
            if not operation.is_view:
                self._operations.append((operation, *kept, [each.data for each in tensors_in(result)]))
        return result

    def replay(self):
        assert self.captured, "the graph was destroyed, or never captured"
        assert self._workspace == self.stream.workspace, "the graph writes to a workspace that was freed"
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, arguments, named, results in self._operations:
                for result, new in zip(results, tensors_in(operation(*arguments, **named)), strict=True):
                    if result.untyped_storage() is not new.untyped_storage():
                        result.copy_(new)


class Gpu:
    """The state of the pretended device, for tests to inspect."""

    def __init__(self):
        self.error = ""  # A test sets this to make the device fail for good.
        self.faults = []
        self.capturing = None
        self.captures = 0
        self.live_graphs = 0
        self.open_pools = set()  # The pools whose capture the allocator believes to be under way.
        self.pinned = weakref.WeakSet()
        self._thread = threading.local()
        self._default_stream = Stream(self)
        self._streams = collections.defaultdict(lambda: itertools.cycle([Stream(self) for _ in range(32)]))

    def new_stream(self, priority=0):
        """Hands out 32 streams of each priority in turn, as torch does."""
        return next(self._streams[priority])

    def set_stream(self, stream):
        """Also makes the calling thread's tensors follow the device's rules."""
        self._thread.stream = stream
        if not torch._C._len_torch_function_stack():
            Device(self).__enter__()

    def current_stream(self):
        return getattr(self._thread, "stream", self._default_stream)

    def disturb(self, event):
        """Breaks the capture that is under way on any thread, if there is one."""
        if self.capturing:
            self.capturing.invalidated = event
            self.faults.append(f"{event} during a capture")

    def empty_cache(self):
        self.disturb("memory was freed")
        assert not self.open_pools, "the allocator was not told that a capture had ended"


@contextlib.contextmanager
def pretending():
    """Yields a `Gpu` that stands in for CUDA. Use it from new threads, which keep its rules for good."""
    gpu = Gpu()
    cuda = {
        "is_available": lambda: True,
        "Stream": gpu.new_stream,
        "set_stream": gpu.set_stream,
        "current_stream": gpu.current_stream,
        "synchronize": lambda *_: gpu.disturb("the device was synchronised"),
        "mem_get_info": lambda: (2**34, 2**34),
        "empty_cache": gpu.empty_cache,
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(gpu),
    }
    allocator = {
        "_cuda_endAllocateToPool": lambda _, pool: gpu.open_pools.remove(pool),
        "_cuda_releasePool": lambda *_: None,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch._C, create=True, **allocator),
        mock.patch.object(torch.accelerator, "empty_host_cache", gpu.empty_cache, create=True),
        mock.patch.multiple(streams, _caches={}, _never_freed=[]),
    ):
        yield gpu
        assert not gpu.faults
