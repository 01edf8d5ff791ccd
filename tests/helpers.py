import contextlib

import grpc
import numpy as np
import pytest
import safetensors.numpy

import bellwire


@contextlib.contextmanager
def refused(code, match):
    """Expects the SDK's error, or a raw gRPC one, with that code and a message that matches."""
    with pytest.raises((bellwire.Error, grpc.RpcError), match=match) as caught:
        yield
    error = caught.value
    assert (error.code if isinstance(error, bellwire.Error) else error.code()).name == code


def invalid(match):
    return refused("INVALID_ARGUMENT", match)


def state(run):
    """All that a refused request must leave alone."""
    info = run.info()
    return info.steps, info.episodes, info.version, info.waiting, run.weights()


def set_table(run, values, part="critic"):
    """V, Q or logits, with a row for each state."""
    entries = np.float32(values).reshape(len(values), -1)
    run.set_weights(safetensors.numpy.save({f"{part}.approximator.entries": entries}))
