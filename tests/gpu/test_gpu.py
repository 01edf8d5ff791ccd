"""Whole runs on a GPU: graphs against eager CUDA and against the CPU, and runs that come and go.

With no GPU, a pretended one holds the code to CUDA's rules. With one, the shared test server uses it too.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch

from bellwire import Box, Dict, Discrete, MultiDiscrete, Tuple
from bellwire.agents import FIRST, MID, TERMINATED
from bellwire_server import devices
from in_process import LocalRun, with_padding, without_graphs

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

# Updates are few and small, because a rounding error grows once it has changed the greedy action.
GENTLE = {
    "samples_per_insert": 3,
    "replay_sequences": 32,
    "sequence_length": 8,
    "target_period": 2,
    "learning_rate": 1e-4,
}
OFF_POLICY = {
    "rule": "off_policy",
    "samples_per_insert": 3,
    "replay_sequences": 32,
    "minibatch_size": 64,
    "learning_rate": 1e-4,
}
SCENE = Dict(
    {"eye": Box(0, 255, (9, 9, 3), "uint8"), "speed": Box(shape=(2,)), "gear": MultiDiscrete([3, 2])}
)
PLAIN = Box(shape=(5,)), Discrete(3)
each_kind_of_run = pytest.mark.parametrize(
    ("observation_space", "action_space", "settings"),
    [
        (Box(shape=(5,)), Discrete(3), {"epochs": 2, "minibatch_size": 30}),
        (Box(shape=(5,)), Box(-1, 2, (2,)), {"entropy_weight": 0.01}),
        (Discrete(7), Discrete(3), {}),
        (Box(shape=(5,)), Box(-1, 2, (2,)), {"critic": "q"}),
        (Box(shape=(5,)), Discrete(3), {"rule": "policy_gradient", "discount_gradient": True}),
        (Discrete(7), Discrete(3), {"rule": "monte_carlo", "model": "mlp", "first_visit": True}),
        (Box(shape=(5,)), Discrete(3), {"rule": "td", "n_steps": 3, "replay_size": 400, **GENTLE}),
        (
            Box(shape=(5,)),
            Discrete(3),
            {"rule": "retrace", "intrinsic_weight": 0.3, "value_transform": True, **GENTLE},
        ),
        (SCENE, Tuple([MultiDiscrete([2, 3]), Box(-1, 2, (2,))]), {"learning_rate": 1e-4}),
        (Box(shape=(5,)), Discrete(3), {"memory": "gru", "minibatch_size": 30}),
        (Box(shape=(5,)), Box(-1, 2, (2,)), OFF_POLICY),
        (Box(shape=(5,)), Discrete(3), OFF_POLICY | {"memory": "gru", "sequence_length": 4}),
        (SCENE, Tuple([MultiDiscrete([2, 3]), Box(-1, 2, (2,))]), OFF_POLICY | {"image_shift": 0.2}),
        (SCENE, Discrete(3), {"preset": "agent57", **GENTLE}),
    ],
)


def in_new_thread(function, *arguments):
    """Keeps a stream, and the rules of a pretended GPU, away from the thread that runs the other tests."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def start_run(spaces, settings, device_name):
    device = torch.device(device_name)
    devices.enter(device)
    rule = {} if "preset" in settings else {"rule": "actor_critic"}
    return LocalRun(*spaces, {"seed": 0, "horizon": 3} | rule | settings, device)


def train(spaces, settings, device_name):
    """Steps a changing number of agents and learns from them. Returns the actions, weights and answers."""
    run = start_run(spaces, settings, device_name)
    random = np.random.default_rng(0)
    actions = []
    for turn in range(1, 41):
        rows = 37 if turn == 1 else int(random.integers(1, 38 - turn // 2))
        kinds = np.full(rows, FIRST if turn == 1 else MID, np.uint8)
        ids = np.arange(rows)
        if turn % 2 == 0:
            ids[-1] = 37 - turn // 2
            kinds[-1] = TERMINATED
        observations = run.random_observations(rows, random)
        masks = None
        if run.choices and turn % 3:
            masks = np.arange(run.choices) != random.integers(run.choices, size=(rows, 1))
        rewards = random.random((rows, run.spec.settings.heads))
        actions.append(run.step(ids, kinds, observations, rewards, masks))
        run.learn_if_due()
    assert run.version >= 3
    answers = run.answers(observations, masks)
    weights = run.weights()
    run.close()
    return {
        "actions": np.concatenate(actions),
        "weights": weights,
        "values": answers["v"],
        "best actions": answers["actions"],
    }


def assert_close(ours, theirs):
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-3, atol=2e-3, err_msg=name)


def filled_replay(**settings):
    """Returns a run on the GPU that has stored some steps, and has made two updates from them."""
    run = start_run(PLAIN, GENTLE | {"rule": "retrace", "learning": "manual"} | settings, "cuda")
    random = np.random.default_rng(0)
    for turn in range(12):
        kinds = np.full(8, MID if turn else FIRST, np.uint8)
        run.step(np.arange(8), kinds, run.random_observations(8, random), random.random((8, 1)))
    run.store_steps()
    run.update(2)
    return run


@on_gpu
def test_the_server_takes_the_gpu(new_run):
    assert new_run().info().device == "cuda"


@on_gpu
@pytest.mark.parametrize("rule", ["actor_critic", "retrace"])
def test_deleting_runs_leaves_another_runs_weights_as_if_it_were_alone(client, new_run, rule):
    def trained(turns, after_turn=lambda turn: None):
        run = new_run(rule=rule, learning="lockstep", hidden_size=512, horizon=4, batch_size=1024)
        random = np.random.default_rng(0)
        with run.agents() as agents:
            for turn in range(turns):
                observations = random.normal(size=(256, 2))
                agents.step(observations, observations[:, 0], first=turn == 0)
                after_turn(turn)
        return run

    def train_and_delete_another(turn):
        if turn % 6 == 5:
            client.delete_run(trained(10).name)

    alone = trained(30)
    disturbed = trained(30, train_and_delete_another)
    assert disturbed.info().version == alone.info().version >= 3
    np.testing.assert_equal(*(safetensors.numpy.load(run.weights()) for run in (disturbed, alone)))


@on_gpu
def test_closed_runs_give_their_memory_back():
    def held_after_a_run():
        run = filled_replay(hidden_size=1024)
        in_use = torch.cuda.memory_reserved()
        run.close()
        del run
        assert torch.cuda.memory_reserved() < in_use
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return np.array([torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), pinned])

    first, *_, last = in_new_thread(lambda: [held_after_a_run() for _ in range(6)])
    # The allocator reserves memory in segments of 20 MiB, and may come to use one more.
    slack = np.array([1, 24, 0]) * 2**20
    assert (last <= first + slack).all(), f"allocated, reserved and pinned bytes went from {first} to {last}"


@on_gpu
def test_threads_capture_replay_and_free_at_the_same_time():
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(lambda _: train(PLAIN, {}, "cuda"), range(6))
    for other in others:
        np.testing.assert_array_equal(first["weights"], other["weights"])


def test_a_closed_run_leaves_no_graph_and_no_pinned_memory(pretended):
    in_new_thread(lambda: filled_replay().close())
    assert pretended.captures > 0
    assert (pretended.live_graphs, len(pretended.pinned)) == (0, 0)


def test_changing_the_learning_rate_captures_no_graph(pretended):
    def check():
        run = filled_replay()
        captures = pretended.captures
        for rate in np.geomspace(1e-3, 1e-6, 5):
            run.change(learning_rate=float(rate))
            run.update(1)
        assert pretended.captures == captures

    in_new_thread(check)


@each_kind_of_run
def test_graphed_eager_and_cpu_training_agree(gpu, observation_space, action_space, settings):
    spaces = observation_space, action_space
    graphed = in_new_thread(train, spaces, settings, "cuda")
    with without_graphs():
        assert_close(graphed, in_new_thread(train, spaces, settings, "cuda"))
    assert_close(graphed, in_new_thread(train, spaces, settings, "cpu"))


def test_a_replay_that_does_not_fit_the_gpu_gives_the_same_from_the_host(gpu, monkeypatch):
    settings = {"rule": "retrace"} | GENTLE
    on_device = in_new_thread(train, PLAIN, settings, "cuda")
    monkeypatch.setattr(devices, "has_room", lambda *_: False)
    on_host = in_new_thread(train, PLAIN, settings, "cuda")
    np.testing.assert_array_equal(on_host["weights"], on_device["weights"])


def test_answers_hold_under_changing_sizes_and_settings_while_runs_come_and_go(client, new_run):
    def traffic(seed):
        random = np.random.default_rng(seed)
        run = new_run(memory="gru", horizon=4, batch_size=64, learning="lockstep")
        states = np.zeros((40, 64), np.float32)
        with run.agents() as agents:
            for turn in range(24):
                observations = random.normal(size=(random.integers(1, 41) if turn else 40, 2))
                rows = slice(len(observations))
                policy = run.policy(observations, states=states[rows])
                actions = agents.step(observations, observations[:, 0], first=turn == 0)
                states[rows] = policy.states
                probabilities = np.take_along_axis(policy.probs, actions[:, None], 1)[:, 0]
                np.testing.assert_allclose(np.exp(agents.log_probs), probabilities, atol=1e-3)
                if turn % 6 == 5:
                    run.change(learning_rate=random.uniform(0.005, 0.01))
                    other = new_run()
                    other.policy(observations)
                    client.delete_run(other.name)
            return agents.version

    with ThreadPoolExecutor() as threads:
        assert min(threads.map(traffic, range(3))) >= 3


@each_kind_of_run
def test_rows_of_padding_change_nothing(observation_space, action_space, settings):
    spaces = observation_space, action_space
    plain = in_new_thread(train, spaces, settings, "cpu")
    with with_padding():
        assert_close(in_new_thread(train, spaces, settings, "cpu"), plain)
