import contextlib
import time

import grpc
import numpy as np
import pytest
import safetensors.numpy

import bellwire
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2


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


CALLS = [
    call
    for module in (run_service_pb2, learning_service_pb2, query_service_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for call in service.methods
]


def call_with(channel, call, content, metadata=()):
    """Makes any call with these bytes as its one request, and returns the name of its status code."""
    method = channel.stream_stream(f"/{call.containing_service.full_name}/{call.name}")
    try:
        list(method(iter([content]), metadata=metadata, timeout=60))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
