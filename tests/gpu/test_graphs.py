"""The lifetime of CUDA graphs: when they are captured and freed, and what survives a failure."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from bellwire_server import devices
from bellwire_server.devices import Graphs, streams

CUDA = torch.device("cuda")
ONES = np.ones((3, 2), np.float32)


@contextlib.contextmanager
def gpu_thread():
    """Yields a function that makes a call on one new thread, which has a stream, and returns its result."""
    with ThreadPoolExecutor(1, initializer=devices.enter, initargs=[CUDA]) as thread:
        yield lambda function, *arguments: thread.submit(function, *arguments).result()


def on_gpu_thread(function):
    with gpu_thread() as call:
        return call(function)


class Model:
    """Multiplies by `factor` with a matrix product, which needs cuBLAS, and counts its calls in a tensor."""

    def __init__(self, factor, device=CUDA):
        self.matrix = factor * torch.eye(2, device=device)
        self.calls = torch.zeros(1, device=device)
        self.graphs = Graphs(device)
        self.forward = self.graphs.wrap(self._forward, [self.calls], key=self._key)

    def _forward(self, x, hook=None):
        self.calls.add_(1)
        if hook:
            hook(x)
        return {"y": x @ self.matrix}

    def _key(self):
        return None

    def factor(self, hook=None):
        return self.forward.fetch(ONES, hook=hook)["y"][0, 0]


def in_capture(action):
    """Returns a hook that does nothing in the warm-up, which is its first call, and `action` in the next."""
    actions = iter([lambda _: None, action])
    return lambda x: next(actions)(x)


def fail(_):
    raise ValueError("the function failed")


def test_closing_one_owner_leaves_the_others_of_its_stream_working(gpu):
    def check():
        kept = Model(2)
        for factor in range(3):
            closed = Model(factor)
            assert (kept.factor(), closed.factor()) == (2, factor)
            closed.graphs.close()
        assert kept.factor() == 2
        assert kept.calls.item() == 4

    on_gpu_thread(check)


def test_a_result_that_feeds_another_graph_outlives_the_graph_that_made_it(gpu):
    def check():
        first = Model(2)
        second = Graphs(CUDA).wrap(lambda batch: {"z": batch["y"] + 1})
        for value in range(3):
            batch = first.forward(value * ONES)
            bystander = Model(1)
            bystander.factor()
            assert second.fetch(batch)["z"][0, 0] == 2 * value + 1
            bystander.graphs.close()
            assert second.fetch(batch)["z"][0, 0] == 2 * value + 1

    on_gpu_thread(check)


@pytest.mark.parametrize(
    ("make_hook", "error"),
    [
        (lambda: fail, ValueError),
        (lambda: in_capture(fail), ValueError),
        (lambda: in_capture(lambda x: x.sum().item()), RuntimeError),
    ],
    ids=["in the warm-up", "in the capture", "at the end of the capture"],
)
def test_a_failed_capture_changes_no_state_and_later_captures_work(gpu, make_hook, error):
    def check():
        other = Model(3)
        model = Model(2)
        other.factor()
        with pytest.raises(error):
            model.factor(make_hook())
        assert gc.isenabled()
        assert model.calls.item() == 0
        assert (other.factor(), model.factor()) == (3, 2)

    on_gpu_thread(check)
    assert on_gpu_thread(lambda: Model(5).factor()) == 5


def test_closing_waits_for_another_threads_capture_and_asking_about_failure_does_not(gpu):
    capturing = threading.Event()
    asked = threading.Event()
    closed = threading.Event()

    def pause(_):
        capturing.set()
        assert asked.wait(20)
        assert not closed.wait(0.1)

    with gpu_thread() as call, ThreadPoolExecutor(1) as background:
        model = call(Model, 2)
        call(model.factor)
        captured = background.submit(on_gpu_thread, lambda: Model(3).factor(in_capture(pause)))
        assert capturing.wait(20)
        assert call(devices.failure, CUDA) == ""
        asked.set()
        call(model.graphs.close)
        closed.set()
        assert captured.result() == 3


def test_closing_frees_the_graphs_and_their_pinned_memory(pretended):
    def check():
        model = Model(2)
        model.factor()
        assert (pretended.live_graphs, len(pretended.pinned)) == (1, 2)
        model.graphs.close()
        assert (pretended.live_graphs, len(pretended.pinned)) == (0, 0)

    on_gpu_thread(check)


def test_graphs_that_another_thread_closes_are_freed_by_their_own(pretended):
    with gpu_thread() as call:
        kept = call(Model, 2)
        closed = call(Model, 3)
        call(kept.factor)
        call(closed.factor)
        closed.graphs.close()
        assert pretended.live_graphs == 2
        assert call(kept.factor) == 2
        assert pretended.live_graphs == 1


def test_the_garbage_collector_frees_no_graph(pretended):
    def check():
        kept = Model(2)
        kept.factor()
        Model(3).factor()
        gc.collect()
        assert pretended.live_graphs == 2
        assert kept.factor() == 2

    on_gpu_thread(check)


def test_a_function_with_ever_new_keys_has_a_bounded_number_of_graphs(pretended):
    def check():
        other = Model(2)
        scale = Graphs(CUDA).wrap(lambda x, factor: {"y": x * factor})
        for factor in range(streams.MAX_GRAPHS_PER_FUNCTION + 2):
            assert scale.fetch(ONES, factor)["y"][0, 0] == factor
            assert other.factor() == 2
            assert pretended.live_graphs <= streams.MAX_GRAPHS_PER_FUNCTION + 1

    on_gpu_thread(check)


def test_no_thread_gets_the_stream_of_a_live_one(pretended):
    with gpu_thread() as call:
        taken = call(torch.cuda.current_stream)
        later = [on_gpu_thread(torch.cuda.current_stream) for _ in range(streams.STREAM_POOL_SIZE + 1)]
    assert taken not in later


def test_a_failed_device_is_reported_and_its_owners_can_still_be_closed(pretended):
    def check():
        model = Model(2)
        model.factor()
        pretended.error = "CUDA error: an illegal memory access was encountered\nAdvice on debugging"
        assert devices.failure(CUDA).endswith("an illegal memory access was encountered")
        assert devices.failure(torch.device("cpu")) == ""
        model.graphs.close()
        assert pretended.live_graphs == 1

    on_gpu_thread(check)


@pytest.mark.parametrize("device", [torch.device("cpu"), CUDA], ids=str)
def test_a_closed_owner_refuses_calls_and_dies_without_the_collector(gpu, device):
    def check():
        model = Model(2, device)
        assert model.factor() == 2
        model.graphs.close()
        model.graphs.close()
        forward = model.forward
        reference = weakref.ref(model)
        del model
        assert reference() is None
        with pytest.raises(RuntimeError, match="was closed"):
            forward(ONES)

    on_gpu_thread(check)


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.ones(2), lambda x: x.cpu()],
    ids=["item", "mask", "host tensor", "copy"],
)
def test_the_pretended_gpu_refuses_what_cuda_does(pretended, mistake):
    with pytest.raises((AssertionError, RuntimeError), match="device"):
        on_gpu_thread(lambda: Model(1).factor(mistake))


def test_the_pretended_gpu_models_the_harm_of_destroying_a_graph(pretended):
    def captured(during=lambda: None):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        during()
        graph.capture_end()
        return graph

    def check():
        first = captured()
        second = captured()
        first.reset()
        with pytest.raises(AssertionError, match="workspace that was freed"):
            second.replay()
        with pytest.raises(RuntimeError, match="invalidated"):
            captured(during=second.reset)
        assert pretended.faults.pop() == "a graph was destroyed during a capture"

    on_gpu_thread(check)
