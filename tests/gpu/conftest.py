import contextlib

import pytest
import torch

from bellwire_server.models import precision
from pretend_gpu import pretending


@pytest.fixture(autouse=True)
def float32_on_the_cpu(monkeypatch):
    """Results on a GPU are compared with those on the CPU, so both must compute in float32."""
    monkeypatch.setattr(precision, "HAS_BFLOAT16", False)


@pytest.fixture
def gpu():
    """Provides the real GPU if there is one, and otherwise a pretended one."""
    with contextlib.nullcontext() if torch.cuda.is_available() else pretending():
        yield


@pytest.fixture
def pretended():
    """Provides a pretended GPU, whose state a test can inspect, even where there is a real one."""
    with pretending() as gpu:
        yield gpu
