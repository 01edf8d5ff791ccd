"""CUDA's rules, on a CPU: tensors on two devices do not mix, and a graph repeats just what it captured.

It says nothing of CUDA's own kernels, of streams or of speed.
"""

from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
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

    def __torch_function__(self, function, _, arguments=(), named=None):
        named, name = dict(named or {}), function.__name__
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


class Graph(TorchDispatchMode):
    """Capturing changes nothing. A replay does the same operations, on the same memory."""

    def capture_begin(self, **_):
        self._operations, self._overwritten = [], []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self._overwritten):
            tensor.data.copy_(before)

    def __torch_dispatch__(self, operation, _, arguments=(), named=None):
        if operation is torch.ops.aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in tensors_in(arguments[1]))
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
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
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, arguments, named, results in self._operations:
                for result, new in zip(results, tensors_in(operation(*arguments, **named)), strict=True):
                    if result.untyped_storage() is not new.untyped_storage():
                        result.copy_(new)


def pretending():
    """A thread has the device once it has set its stream."""
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        Stream=mock.Mock(),
        set_stream=lambda _: torch._C._len_torch_function_stack() or Device().__enter__(),
        current_stream=mock.Mock(),
        mem_get_info=lambda: (2**34, 2**34),
        CUDAGraph=Graph,
    )
