"""Lets a rule train its wide layers in bfloat16 on a CPU that has it, at three to four times the speed.

Weights, first and last layers, and everything that answers a step or a query stay in float32.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor

# Without this instruction, torch emulates bfloat16 more slowly than it computes float32.
HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))

_reduced = contextvars.ContextVar("reduced", default=False)


@contextlib.contextmanager
def reduced_precision(allowed: bool) -> Iterator[None]:
    """Makes `inner_dtype` bfloat16 within the block, if that is `allowed` and the CPU has it."""
    token = _reduced.set(allowed and HAS_BFLOAT16)
    try:
        yield
    finally:
        _reduced.reset(token)


def inner_dtype(inputs: Tensor) -> torch.dtype:
    """The dtype in which a network computes its inner layers for these inputs."""
    reduced = not torch.compiler.is_exporting() and _reduced.get() and inputs.is_cpu
    return torch.bfloat16 if reduced else torch.float32
