"""One client's trouble is no other's."""

import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import bellwire
from bellwire import Box, Discrete, Trajectory, experience
from bellwire.agents import FIRST, MID
from bellwire.v1.learning_service_pb2 import SendTrajectoriesRequest, StepRequest, UpdateRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire_server.cli import main
from helpers import eventually, refused, scramble
from servers import Server

ORIGIN = [0.0, 0.0]
EPISODE = [Trajectory([ORIGIN, ORIGIN], [0], [1], True, [-1])]


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """Its agents and streams expire after a second. A GPU's graphs would count into its memory."""
    folder = tmp_path_factory.mktemp("impatient") / "data"
    server = Server(folder, "--idle-timeout", "1", "--device", "cpu").start()
    with bellwire.connect(server.address) as server.client:
        yield server
    server.stop()
    assert server.log.read_text() == ""


@pytest.mark.long
def test_ten_thousand_episodes_half_of_them_abandoned_are_learned_from_and_leave_nothing_behind(impatient):
    run = impatient.client.create_run("many", Box(shape=(1000,)), Discrete(2), gamma=0.5, hidden_size=4)
    process, observations, sizes = (
        psutil.Process(impatient.process.pid),
        np.zeros((100, 1000), np.float32),
        [],
    )
    with run.agents() as agents:
        for round_ in range(3):
            for ids in np.arange(10_000 * round_, 10_000 * (round_ + 1)).reshape(100, 100):
                agents.reset(observations, ids=ids)
                agents.step(observations, np.ones(100), truncated=ids % 2, ids=ids)
            # The simulator stays, so its silent agents must expire one by one.
            for _ in range(25):
                agents.reset(observations[:1], ids=[-1])
                time.sleep(0.1)
            sizes.append((process.memory_info().rss, process.num_threads()))
    # Each round abandons 20 MB of observations.
    assert sizes[2][0] - sizes[0][0] < 25e6
    assert sizes[2][1] <= sizes[0][1] + 2
    assert (run.info().episodes, run.info().learned > 25_000) == (15_000, True)
    assert run.values(observations[:1]).v == pytest.approx([2], abs=0.1)


def test_a_simulator_that_was_silent_past_the_timeout_carries_on(impatient):
    run = impatient.client.create_run(
        "silent", Discrete(4), Discrete(2), rule="monte_carlo", critic="v", gamma=1, learning="manual"
    )
    with run.agent() as agent:
        agent.reset(0)
        agent.step(1, 1)
        time.sleep(2.5)
        assert agent.step(2, 10) in (0, 1)
        agent.step(3, 100, terminated=True)
    run.update()
    # The step across the silence is not known to be one, so it is not learned from.
    assert (run.values([0, 1, 2]).v.tolist(), run.info().episodes) == ([1, 0, 100], 0)


def test_agents_that_were_silent_past_the_timeout_keep_their_recurrent_states(impatient):
    run = impatient.client.create_run(
        "pensive", Box(shape=(2,)), Discrete(9), memory="gru", learning="manual"
    )
    scramble(run)
    seen = np.random.default_rng(0).normal(size=(3, 3, 2))
    # A client with another address to go to must stay where its states are.
    with bellwire.connect([impatient.address] * 2) as client, client.run(run.name).agents() as agents:
        agents.reset(seen[0])
        agents.step(seen[1], np.zeros(3))
        time.sleep(2.5)
        # They come back in another order, and the last begins again.
        actions = agents.step(seen[2], np.zeros(3), first=[False, False, True], ids=[1, 0, 2])
    histories = [*seen[:2, 1], seen[2, 0], *seen[:2, 0], seen[2, 1], seen[2, 2]]
    probs = run.policy(histories, lengths=[3, 3, 1]).probs
    assert agents.log_probs == pytest.approx(np.log(probs[range(3), actions]), abs=1e-5)


def test_a_stream_that_waits_for_the_learner_is_not_idle(impatient):
    with bellwire.connect(impatient.address, patience=0) as client:
        run = client.create_run("waiting", Discrete(2), Discrete(2), rule="td", learning="lockstep")
        update = UpdateRequest(run="waiting", request_id="endless", steps=100_000)
        experience.write(update.experience, [Trajectory([0] * 999, [0] * 998, [1] * 998)], *[Discrete(2)] * 2)
        with grpc.insecure_channel(impatient.address) as channel, run.agent() as agent:
            grpc.channel_ready_future(channel).result()
            updating = LearningServiceStub(channel).Update.future(update, timeout=3)
            while not updating.done():
                agent.reset(0)
                agent.step(1, 1, terminated=True)
        assert updating.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_an_episode_with_no_steps_comes_and_goes_while_another_is_open(new_run):
    run = new_run(learning="manual", rule="policy_gradient")
    with run.agents() as agents:
        agents.reset([ORIGIN] * 2)
        agents.reset([ORIGIN], ids=[1])
        with run.agent() as passing:
            passing.reset(ORIGIN)
        agents.step([ORIGIN] * 2, [1, 2], terminated=True)
    assert (run.update().td_errors.tolist(), run.info().episodes) == ([1, 2], 2)


def test_large_observations_are_learned_from_in_smaller_batches(new_run):
    run, observations = (
        new_run(Box(shape=(1000,)), experience_bytes=2**20, learning="lockstep"),
        np.zeros((8, 1000)),
    )
    with run.agents() as agents:
        agents.reset(observations)
        for _ in range(100):
            agents.step(observations, np.ones(8))
    assert (run.info().dropped, run.info().learned > 600) == (0, True)


def test_a_step_that_is_retried_on_a_new_stream_gets_its_first_reply(new_run, channel):
    run, stub = new_run(action_space=Discrete(1000)), LearningServiceStub(channel)
    for simulator in map(str, range(10)):
        columns = {"observations": {"values": ORIGIN}, "rewards": {"values": [1]}}
        first, second = (
            StepRequest(
                run=run.name, simulator_id=simulator, sequence=number, kinds={"values": [kind]}, **columns
            )
            for number, kind in ((1, FIRST), (2, MID))
        )
        assert list(stub.StepStream(iter([first, second])))[1:] == list(stub.StepStream(iter([second])))
    assert run.info().steps == 10


def test_a_long_update_stalls_no_one_and_is_undone_at_its_deadline(new_run, channel):
    run, other = new_run(horizon=1), new_run(horizon=1, learning="lockstep")
    request = UpdateRequest(run=run.name, request_id="long", steps=100_000, settings={"epochs": 1000})
    experience.write(request.experience, EPISODE, run.observation_space, run.action_space)
    update = LearningServiceStub(channel).Update.future(request, timeout=3)
    with run.agent(realtime=True) as realtime, other.agent() as patient:
        for agent in (realtime, patient):
            agent.reset(ORIGIN)
            for _ in range(20):
                agent.step(ORIGIN, 0)
    assert (update.done(), other.info().updates) == (False, 20)
    assert update.exception().code() == grpc.StatusCode.DEADLINE_EXCEEDED
    run.checkpoint()
    # Only the realtime agent's rewards of 0 have been learned from.
    assert run.info().updates <= 20
    assert run.values([ORIGIN]).v == [0]


def test_a_stop_does_not_wait_for_a_long_update(own_server):
    with bellwire.connect(own_server.address, patience=0) as client, ThreadPoolExecutor(1) as pool:
        run = client.create_run("long", Box(shape=(2,)), Discrete(2))
        update = pool.submit(run.update, EPISODE, steps=100_000, epochs=1000)
        time.sleep(0.5)
        assert own_server.stop(signal.SIGTERM) == 0
        assert update.exception().code == grpc.StatusCode.UNAVAILABLE
        own_server.start()


def test_open_streams_do_not_starve_health_checks_or_queries(server, new_run):
    run = new_run()
    agents = [run.agent() for _ in range(300)]
    for agent in agents:
        agent.reset(ORIGIN)
    assert CliRunner().invoke(main, ["health", "--server", server.address]).exit_code == 0
    assert run.values([ORIGIN]).v == [0]
    for agent in agents:
        agent.close()


def test_a_run_may_be_deleted_while_it_steps_and_saves(client, new_run):
    def until_gone(work, started):
        with refused("NOT_FOUND", "no run"):
            while True:
                work()
                started.set()

    for _ in range(5):
        run, started = new_run(horizon=1), threading.Event()
        with run.agent() as agent, ThreadPoolExecutor(3) as pool:
            agent.reset(ORIGIN)
            works = lambda a=agent: a.step(ORIGIN, 1), run.checkpoint, lambda r=run: r.send(EPISODE)
            jobs = [pool.submit(until_gone, work, started) for work in works]
            started.wait()
            time.sleep(0.05)
            client.delete_run(run.name)
            for job in jobs:
                job.result()


def test_a_run_that_keeps_diverging_says_why_while_another_learns(new_run):
    each_step = {"replay_sequences": 4, "sequence_length": 4, "samples_per_insert": 16}
    unscaled = {"normalize_observations": False, "hidden_layers": 0}
    sick, well = (new_run(rule="td", learning="lockstep", **each_step, **unscaled) for _ in range(2))
    for run, size in ((sick, 3e38), (well, 1)) * 3:
        run.send([Trajectory([[size, size]] * 4, [0] * 3, [1] * 3, True)])
    with refused("FAILED_PRECONDITION", "not finite"):
        sick.update()
    assert ("not finite" in sick.info().problem, well.info().problem) == (True, "")
    assert (sick.info().version, sick.values([ORIGIN]).v, well.info().updates) == (0, 0, 9)


FORK = """
import os, sys, bellwire

def attempt(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        except bellwire.Error:
            os._exit(3)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

with bellwire.connect(sys.argv[1]) as client, client.run(sys.argv[2]).agent() as agent:
    agent.reset([0, 0])
    attempt(client.runs)
    attempt(lambda: agent.step([0, 0], 1))
    attempt(lambda: bellwire.connect(sys.argv[1]).runs())
    attempt(lambda: (agent.close(), client.close()))
    agent.step([0, 0], 1)
attempt(lambda: bellwire.connect(sys.argv[1]).runs())
"""


def test_after_a_fork_a_client_works_or_raises_and_never_hangs(server, new_run):
    run = new_run()
    result = subprocess.run(
        [sys.executable, "-c", FORK, server.address, run.name], capture_output=True, text=True, timeout=60
    )
    assert (result.stdout.split(), run.info().steps) == (["3", "3", "3", "0", "0"], 1), result.stderr


def test_uploads_that_give_up_waiting_are_not_taken_and_hold_up_no_stop(own_server):
    with bellwire.connect(own_server.address) as client, grpc.insecure_channel(own_server.address) as channel:
        run = client.create_run("slow", Box(shape=(2,)), Discrete(2), rule="td", samples_per_insert=10_000)
        run.send(EPISODE * 1000)
        eventually(lambda: run.info().updates)
        for number in range(3):
            request = SendTrajectoriesRequest(run="slow", request_id=str(number))
            experience.write(request.experience, EPISODE, run.observation_space, run.action_space)
            with refused("DEADLINE_EXCEEDED", "Deadline"):
                list(LearningServiceStub(channel).SendTrajectories(iter([request]), timeout=0.2))
        own_server.restart()
        assert run.info().steps == 1000
        assert run.info().updates < 1000 * 10_000 / 256
