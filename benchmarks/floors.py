"""Bellwire beside what no server could beat. Each function yields rows of the table."""

import gymnasium as gym
import numpy as np
import safetensors.numpy
import torch

import bellwire
import echo
import streams
from bellwire_server import devices
from bellwire_server.acting.snapshot import Query, Snapshot
from bellwire_server.settings.spec import RunSpec
from common import Row, client_of_new_server, median_seconds, new_run, seconds, server
from updates import trajectories


def step_times(agent, count):
    """Of the call alone, on real episodes, in µs."""
    env, action, times = gym.make("CartPole-v1"), None, []

    def step(outcome):
        nonlocal action
        action = agent.step(*outcome)

    for _ in range(count):
        if action is None:
            action = agent.reset(env.reset()[0])
        times.append(1e6 * seconds(step, env.step(action)[:4]))
    return times


def step(repeats):
    medians, tails = [], []
    with (
        client_of_new_server() as client,
        new_run(client, "CartPole-v1", seed=0).agent() as agent,
        echo.echo() as round_trip,
    ):
        for _ in range(3 * repeats):
            times = step_times(agent, 2100)
            medians.append((np.median(times), 1e6 * median_seconds(round_trip, repeats=2100)))
            tails.append((np.percentile(times, 99), 5000))
    yield Row("One agent's step while learning", "The echo", "µs", medians, 0.5)
    yield Row("Its p99", "The target", "µs", tails, 1)


def many_streams(repeats, count=256, messages=50):
    pairs = {"sync": [], "aio": []}
    with (
        server() as address,
        bellwire.connect(address) as client,
        echo.server("sync") as sync,
        echo.server("aio") as aio,
    ):
        run = new_run(client, "CartPole-v1", seed=0)
        for _ in range(repeats):
            ours = streams.of_steps(address, [run], count, messages)
            for kind, floor in (("sync", sync), ("aio", aio)):
                pairs[kind].append(
                    (ours, streams.messages_a_second(floor, echo.PATH, [[bytes(64)] * messages] * count))
                )
    for kind, each in pairs.items():
        yield Row(f"{count} one-agent streams, learning", f"The echo, {kind} server", "messages/s", each, 0.5)


def values(repeats, rows=4096):
    observations = np.random.default_rng(0).random((rows, 4), np.float32)
    devices.enter(cpu := torch.device("cpu"))
    with client_of_new_server() as client:
        for rule in ("actor_critic", "retrace"):
            run = new_run(client, "CartPole-v1", rule=rule)
            run.play(gym.make_vec("CartPole-v1", 64), 3000)
            run.change(paused=True)
            local = Snapshot(
                RunSpec.create(run.observation_space, run.action_space, run.info().settings), cpu
            )
            local.model.assign(safetensors.numpy.load(run.weights()))
            calls = (run.values, observations), (local.values, Query(observations))
            pairs = [[1e6 * median_seconds(*call, repeats=100) for call in calls] for _ in range(3 * repeats)]
            yield Row(f"GetValues, {rows:,} rows, {rule}", "The model in process", "µs", pairs, 0.6)


def uploads(repeats):
    data = trajectories(512, 128)
    with client_of_new_server() as client:
        run = new_run(client, "CartPole-v1", rule="td", learning="manual")
        pairs = [(512 * 128 / median_seconds(run.send, data, repeats=10), 1e6) for _ in range(repeats)]
    yield Row("Durable uploads of 512 × 128 steps", "The target", "transitions/s", pairs, 1)
