"""A real Ray cluster on PostgreSQL, with TLS and tokens. The tests go in order, on one cluster.

Only the second node claims to have a GPU, and so it gets the learners of networks.
"""

import contextlib
import signal
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import grpc
import gymnasium as gym
import numpy as np
import pytest

import bellwire
import network
from bellwire import Discrete, Trajectory, experience
from bellwire.connection import open_channel
from bellwire.v1.learning_service_pb2 import SendTrajectoriesRequest, UpdateRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire_server.cluster import feed
from helpers import assert_export_agrees, eventually, refused, set_table
from nodes import HEAD, Nodes
from servers import Server

pytestmark = [pytest.mark.skipif(not network.is_isolated(), reason=network.WHY_NOT), pytest.mark.timeout(400)]

ENV, SEEN = gym.make("CartPole-v1"), np.eye(4)
SPACES = ENV.observation_space, ENV.action_space
EPISODE = Trajectory(np.zeros((8, 4)), [0] * 7, [1] * 7, terminated=True, log_probs=[-0.7] * 7)


class Service(Server):
    def start(self, front_ends=1):
        self.address = "0.0.0.0:0"
        self.addresses = [super().start().address.replace("0.0.0.0", "127.0.0.1")]
        self.addresses += [self.next_address() for _ in range(front_ends - 1)]
        self.addresses.sort()
        self.tokens = tomllib.loads((self.folder / "tokens.toml").read_text())
        return self

    def next_address(self):
        """Ray reports a dead node or actor on stdout too."""
        return next(line for line in self.process.stdout if line.startswith("listening on ")).split()[-1]

    def connect(self, addresses=None, scope="admin"):
        access = {
            "token": self.tokens[scope],
            "tls": self.folder / "certificate.pem",
            "server_name": "bellwire",
        }
        return bellwire.connect(addresses or self.addresses, patience=120, **access)


@pytest.fixture(scope="module")
def nodes():
    with contextlib.closing(Nodes()) as started:
        started.second = started.add("--num-gpus=1")
        yield started


@pytest.fixture(scope="module")
def alone(tmp_path_factory, postgres):
    """A single server's folder and database, with a run that it has trained a little."""
    single = Service(
        tmp_path_factory.mktemp("shared") / "data", "--database", postgres.new_database()
    ).start()
    with single.connect() as client:
        run = client.create_run("early", *SPACES, rule="actor_critic", seed=0)
        run.play(gym.make_vec("CartPole-v1", 64), 5000, seed=0)
        run.update()
        single.left = run.info().steps, run.checkpoint("first").version, run.values(SEEN).v.tolist()
    assert single.stop() == 0
    return single


@pytest.fixture(scope="module")
def service(nodes, alone):
    started = Service(alone.folder, *alone.options, "--ray", HEAD).start(front_ends=2)
    yield started
    started.stop()


@pytest.fixture
def both(service):
    with service.connect(service.addresses[0]) as first, service.connect(service.addresses[1]) as second:
        yield first, second


def second_front_end(nodes):
    (front_end,) = [each for each in nodes.tree(nodes.second) if "FrontEnd" in " ".join(each.cmdline())]
    return front_end


def test_a_run_from_one_machine_is_there_whole_at_every_front_end(alone, nodes, both):
    for run in (client.run("early") for client in both):
        assert (
            run.info().steps,
            run.values(SEEN).version,
            run.at("first").values(SEEN).v.tolist(),
        ) == alone.left
        assert run.info().node == nodes.second


def test_simulators_on_two_front_ends_train_one_run_and_both_then_give_the_same_values(both):
    runs = both[0].run("early"), both[1].run("early")
    before = runs[0].info().steps
    with ThreadPoolExecutor() as pool:
        played = list(
            pool.map(
                lambda run, seed: run.play(
                    gym.make_vec("CartPole-v1", 32), 10**6, target_return=475, seed=seed
                ),
                runs,
                (1, 100),
            )
        )
    assert all(each.solved for each in played)
    runs[0].change(paused=True)
    first, second = (run.values(SEEN) for run in runs)
    assert (first.version, first.v.tolist()) == (second.version, second.v.tolist())
    info = runs[1].change(paused=False)
    assert info.steps == before + sum(each.steps for each in played) == info.learned + info.waiting
    assert max(each.value for each in runs[0].metrics() if each.name == "policy_lag") <= 6


def test_what_is_done_at_one_front_end_holds_at_the_other_by_the_time_that_it_returns(both):
    here = both[0].create_run(
        "table", Discrete(2), Discrete(2), rule="td", learning="manual", learning_rate=0.5
    )
    there = both[1].run("table")
    with there.agent() as agent:
        action = agent.reset(0)
        agent.step(1, 8, terminated=True)
        assert here.info().waiting == 1
        for expected in (4, 6, 7):
            version = here.update().version
            assert (there.values([0]).version, there.values([0]).q[0, action]) == (version, expected)
            here.checkpoint("best")
            assert there.at("best").values([0]).version == version
    assert [run.name for run in both[1].runs()] == ["early", "table"]
    with refused("ALREADY_EXISTS", "already"):
        both[1].create_run("table", Discrete(2), Discrete(2))
    both[0].delete_run("table")
    with refused("NOT_FOUND", "no run"):
        there.values([0])


def test_a_run_leaves_as_a_file_at_one_front_end_and_comes_back_at_the_other(both, tmp_path):
    both[0].run("early").export_run(tmp_path / "early.zip")
    copy = both[1].import_run("copy", tmp_path / "early.zip")
    assert (
        copy.at("first").values(SEEN).v.tolist() == both[0].run("early").at("first").values(SEEN).v.tolist()
    )
    copy.change(paused=True)
    assert_export_agrees(copy, np.float32(SEEN), np.ones((4, 2), bool))
    both[0].delete_run("copy")


def test_a_peak_earned_at_one_front_end_is_served_and_forked_at_the_other(both):
    here = both[0].create_run("peaked", Discrete(2), Discrete(2), rule="td", learning="manual", epsilon=0)
    there = both[1].run("peaked")
    for table in ([[0, 1]] * 2, [[1, 0]] * 2):
        set_table(here, table)
        with here.agents() as agents:
            agents.step([1] * 40, agents.reset([0] * 40), terminated=True)
    assert [each.policy([0]).actions[0] for each in (there.at("peak"), there)] == [1, 0]
    assert there.fork("rescued", "peak").policy([0]).actions[0] == 1
    with refused("ALREADY_EXISTS", "already"):
        there.fork("rescued")
    assert not [each for each in there.checkpoints() if each.kept]
    for name in ("peaked", "rescued"):
        both[0].delete_run(name)


def test_a_long_update_costs_no_front_end_its_seat_or_its_steps(both):
    fork = both[0].run("early").fork("busy", "first", epochs=1000)
    with ThreadPoolExecutor() as pool, both[1].run("busy").agent() as agent:
        fork.change(paused=True)
        agent.reset(SEEN[0])
        start, updates = time.monotonic(), []
        while time.monotonic() - start < feed.WAIT_SECONDS + 2:
            agent.step(SEEN[0], 1)
            updates.append(pool.submit(fork.update, [EPISODE], steps=10_000) if len(updates) < 2 else None)
            time.sleep(0.5)
        agent.step(SEEN[0], 1, terminated=True)
        assert (fork.info().waiting, fork.info().mean_return) == (len(updates) + 1, len(updates) + 1)
        both[1].delete_run("busy")
    assert [each.exception().code.name for each in updates[:2]] == ["NOT_FOUND"] * 2


def test_the_default_rule_learns_from_both_front_ends_above_its_least_pace(both):
    runs = both[0].create_run("slow", *SPACES, seed=0), both[1].run("slow")
    steps = sum(run.play(gym.make("CartPole-v1"), 600, seed=0).steps for run in runs)
    # The least pace would make two updates of these steps.
    eventually(lambda: runs[0].info().updates > 50, 60)
    runs[0].change(paused=True)
    runs[0].update()
    first, second = (run.values(SEEN) for run in runs)
    assert (first.version, first.q.tolist()) == (second.version, second.q.tolist())
    assert runs[1].info().learned == steps
    both[0].delete_run("slow")


def test_two_busy_front_ends_let_uploads_in_and_a_quiet_one_keeps_no_steps_until_they_are_old(both):
    runs = both[0].create_run("crowd", *SPACES, rule="actor_critic", epochs=10), both[1].run("crowd")
    stop = threading.Event()

    def play(run):
        with run.agents() as agents:
            agents.reset(seen := np.zeros((64, 4)))
            while not stop.is_set():
                agents.step(seen, np.ones(64))

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(stop.set)
        playing = [pool.submit(play, run) for run in runs]
        eventually(lambda: runs[0].info().updates > 3, 60)
        for _ in range(3):
            pool.submit(runs[0].send, [EPISODE]).result(timeout=30)
    assert [each.result() for each in playing] == [None, None]
    with runs[1].agent() as agent:
        agent.reset(SEEN[0])
        agent.step(SEEN[0], 1)
        runs[0].play(gym.make_vec("CartPole-v1", 64), 40_000)
        # An update calls in all steps. Had that one waited, it would be some twenty versions old.
        runs[0].update()
        assert runs[0].info().metrics["policy_lag"] < 8
    both[0].delete_run("crowd")


def test_a_front_end_that_stalls_keeps_its_steps(nodes, both):
    here = both[0].create_run("stalled", Discrete(2), Discrete(2), rule="td", learning="manual")
    front_end = second_front_end(nodes)
    with both[1].run("stalled").agent() as agent:
        agent.reset(0)
        agent.step(0, 1)
        front_end.suspend()
        try:
            here.info()
        finally:
            front_end.resume()
        agent.step(1, 2, terminated=True)
    eventually(lambda: here.info().episodes)
    assert (here.info().mean_return, here.info().waiting, here.info().dropped) == (3, 2, 0)
    both[0].delete_run("stalled")


def test_an_upload_and_an_update_that_are_retried_at_another_front_end_count_once(service, both):
    run = both[0].run("early")
    before = run.change(paused=True)
    upload, update = (
        SendTrajectoriesRequest(run="early", request_id="u"),
        UpdateRequest(run="early", request_id="v"),
    )
    for request in (upload, update):
        experience.write(request.experience, [EPISODE], run.observation_space, run.action_space)
    for address in service.addresses:
        with open_channel(address, service.folder / "certificate.pem", "bellwire") as channel:
            stub, token = (
                LearningServiceStub(channel),
                [("authorization", f"Bearer {service.tokens['admin']}")],
            )
            list(stub.SendTrajectories(iter([upload]), metadata=token))
            stub.Update(update, metadata=token)
            with pytest.raises(grpc.RpcError, match="needs a token"):
                stub.Update(update)
    assert (run.info().steps - before.steps, run.info().updates - before.updates) == (7, 1)
    run.change(paused=False)


def test_a_front_end_dies_and_then_the_learners_node_and_nothing_acknowledged_is_lost(service, nodes):
    stop, steps, versions = threading.Event(), [0, 0], {}

    class Stopped(Exception):
        pass

    def simulate(number):
        with service.connect(service.addresses, "play") as client, contextlib.suppress(Stopped):
            client.inner._connection.place = number
            run = client.run("early")

            def count(played):
                steps[number] = played.steps
                if played.seconds and played.steps % 50 == 0:
                    answer = run.values(SEEN)
                    assert versions.setdefault(answer.version, answer.v.tolist()) == answer.v.tolist()
                if stop.wait(0.002):
                    raise Stopped

            run.play(gym.make_vec("CartPole-v1", 16), 10**9, progress=count)

    def all_go_on(run):
        marks, version = [each + 3000 for each in steps], run.info().version
        eventually(
            lambda: (
                any(each.done() for each in playing)
                or (min(np.subtract(steps, marks)) > 0 and run.info().version > version)
            ),
            120,
        )
        assert not [each.result() for each in playing if each.done()]

    # The first node's front end is the one that must live, as the others will be on new ports.
    with service.connect() as client, ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(stop.set)
        run, log = client.run("early"), client.create_run("log", *SPACES, learning="manual")
        playing = [pool.submit(simulate, number) for number in range(2)]
        all_go_on(run)
        second_front_end(nodes).kill()
        all_go_on(run)

        saved = run.checkpoint("safe")
        values = run.at("safe").values(SEEN).v.tolist()
        for _ in range(5):
            log.send([EPISODE])
        all_go_on(run)
        client.create_run("homeless", *SPACES)
        highest = run.info().version
        nodes.kill(nodes.second)
        client.delete_run("homeless")
        nodes.third = nodes.add("--num-gpus=1")
        log.send([EPISODE])
        all_go_on(run)
        stop.set()
        info = run.info()
        assert (info.node, info.version > highest + 10**8, info.steps > saved.steps) == (
            nodes.third,
            True,
            True,
        )
        assert (run.at("safe").values(SEEN).v.tolist(), log.info().steps) == (values, 6 * 7)
    assert [each.result() for each in playing] == [None, None]
    assert len(versions) > 3


def test_a_node_that_joins_gets_a_front_end(service, nodes):
    while not (address := service.next_address()).startswith(nodes.third):
        pass
    with service.connect(address) as client:
        assert [run.name for run in client.runs() if not run.problem] in (["early", "log"], ["log", "early"])


def test_the_clusters_runs_go_on_at_one_machine(service, alone):
    with service.connect(service.addresses[0]) as client:
        made = client.create_run("late", *SPACES, preset="agent57")
        made.play(gym.make_vec("CartPole-v1", 16), 1500)
        made.change(paused=True)
        left = (
            [(run.name, run.steps, run.version, run.arms) for run in client.runs()],
            made.values(SEEN).q.tolist(),
        )
    assert service.stop(signal.SIGINT) == 0
    with alone.start().connect() as client:
        made = client.run("late")
        assert (
            [(run.name, run.steps, run.version, run.arms) for run in client.runs()],
            made.values(SEEN).q.tolist(),
        ) == left
        assert made.update().version > left[0][-1][2] > 0
    assert alone.stop() == 0
