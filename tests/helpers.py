import contextlib

import grpc
import pytest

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
