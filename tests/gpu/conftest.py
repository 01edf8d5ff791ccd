import contextlib

import pytest
import torch

from pretend_gpu import pretending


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
