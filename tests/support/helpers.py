import contextlib
import json
import time

import grpc
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from click.testing import CliRunner

import bellwire
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2
from bellwire_server.cli import main


@contextlib.contextmanager
def refused(code, match):
    """Expects the SDK's error, or a raw gRPC one, with that code and a message that matches."""
    with pytest.raises((bellwire.Error, grpc.RpcError), match=match) as caught:
        yield
    error = caught.value
    assert (error.code if isinstance(error, bellwire.Error) else error.code()).name == code


def invalid(match):
    return refused("INVALID_ARGUMENT", match)


def command(*arguments, **given):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False, **given
    )


def result_of(*arguments, **given):
    result = command(*arguments, "--json", **given)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def state(run):
    """All that a refused request must leave alone."""
    info = run.info()
    return info.steps, info.episodes, info.version, info.waiting, run.weights()


def set_table(run, values, part="critic"):
    """V, Q or logits, with a row for each state."""
    entries = np.float32(values).reshape(len(values), -1)
    run.set_weights(safetensors.numpy.save({f"{part}.approximator.entries": entries}))


def scramble(run, seed=0):
    """Random weights, as a new policy is uniform and a new critic says 0."""
    random, weights = np.random.default_rng(seed), safetensors.numpy.load(run.weights())
    for name, old in sorted(weights.items()):
        if name.startswith(("policy.approximator", "critic.approximator")):
            weights[name] = np.float32(random.normal(0, len(old) ** -0.5, old.shape))
    run.set_weights(safetensors.numpy.save(weights))


def arrays_in(batch, name=""):
    """A nested batch's arrays, under the names that an ONNX export has for them."""
    if not isinstance(batch, dict | tuple):
        return {} if batch is None else {name: np.asarray(batch)}
    members = batch.items() if isinstance(batch, dict) else enumerate(batch)
    return {path: array for key, part in members for path, array in arrays_in(part, f"{name}/{key}").items()}


def answers(run, observations, masks=None):
    """All that the server says of these observations, by those names."""
    results = [run.policy(observations, masks=masks)]
    if run.info().settings["critic"] != "none":
        results.append(run.values(observations, masks=masks))
    found = [
        arrays_in(batch, name)
        for result in results
        for name, batch in vars(result).items()
        if name != "version"
    ]
    return {name: array for each in found for name, array in each.items()}


def assert_export_agrees(run, observations, masks=None):
    session = onnxruntime.InferenceSession(run.export_onnx(), providers=["CPUExecutionProvider"])
    outputs = session.run(None, arrays_in(observations, "observations") | arrays_in(masks, "masks"))
    exported = {output.name: array for output, array in zip(session.get_outputs(), outputs, strict=True)}
    served = answers(run, observations, masks)
    assert exported.keys() == served.keys()
    for name, array in served.items():
        # float16 itself is no finer than that.
        close = 1e-3 if array.dtype == np.float16 else 1e-5
        # An advantage is a difference of values, and has their rounding.
        size = max(abs(served["v"]).max(), 1) if name == "advantages" else 1
        np.testing.assert_allclose(exported[name], array, close, close * size, err_msg=name, strict=True)
    return exported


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
