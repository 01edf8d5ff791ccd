"""Real processes, signals, disks and databases that fail."""

import signal
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import bellwire
from bellwire import Box, Discrete, Trajectory, experience
from bellwire.v1.learning_service_pb2 import UpdateRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire_server.cli import main
from bellwire_storage.files import Folder
from helpers import eventually, refused
from servers import Server


def episode(seed, steps=40):
    random = np.random.default_rng(seed)
    columns = random.normal(size=(steps + 1, 2)), random.integers(2, size=steps), random.normal(size=steps)
    return [Trajectory(*columns, True, np.full(steps, -0.7))]


def create(client, name, **settings):
    usual = {"learning": "manual"} | ({} if "preset" in settings else {"rule": "actor_critic"})
    return client.create_run(name, Box(shape=(2,)), Discrete(2), seed=0, **usual | settings)


def healthy(server):
    return CliRunner().invoke(main, ["health", "--server", server.address]).exit_code == 0


def folder_of_only_run(server):
    (path,) = (server.folder / "runs").iterdir()
    return Folder(path)


@pytest.mark.long
def test_ten_updates_equal_five_a_restart_and_five_more(tmp_path, database_url):
    server = Server(tmp_path / "data", "--database", database_url).start()
    kinds = {
        "retrace": {
            "rule": "retrace",
            "replay_size": 150,
            "replay_sequences": 4,
            "target_period": 3,
            "epsilon_steps": 500,
        },
        "policy_gradient": {"rule": "policy_gradient", "minibatch_size": 16},
        "off_policy": {"rule": "off_policy", "replay_size": 300, "replay_sequences": 16},
        "agent57": {"preset": "agent57", "replay_size": 300, "replay_sequences": 4, "bandit_epsilon": 0.1},
    }

    def train(run, rounds):
        """Each round leaves an upload, a part of an episode and some steps waiting for the next."""
        named = {"episode": "open", "state": np.zeros(64) if run.name.startswith("agent57") else None}
        for number in rounds:
            if number:
                run.update()
                run.send([Trajectory([[1, 1], [2, 2]], [0], [1], True, [-1], **named)])
            part = Trajectory([[0, 0], [1, 1]], [0], [1], False, [-1], **named, partial=True)
            run.send([*episode(number), part])
            with run.agent() as agent:
                agent.step([1, 1], agent.reset([0, 0]), truncated=True)
            if number % 2 == 0:
                run.checkpoint()

    try:
        with bellwire.connect(server.address) as client:
            pairs = [[create(client, f"{rule} {n}", **more) for n in "12"] for rule, more in kinds.items()]
            for stopped, unbroken in pairs:
                train(stopped, range(6))
                train(unbroken, range(11))
            server.restart()
            for stopped, unbroken in pairs:
                train(stopped, range(6, 11))
                assert stopped.weights() == unbroken.weights()
                ours, theirs = (vars(run.info()) for run in (stopped, unbroken))
                for count in ("version", "updates", "steps", "episodes", "learned", "dropped", "mean_return"):
                    assert ours[count] == theirs[count]
                assert (ours["updates"], stopped.episodes()) == (10, unbroken.episodes())
    finally:
        server.stop()
    assert server.log.read_text() == ""


@pytest.mark.long
def test_kills_at_random_moments_lose_and_double_nothing():
    script = Path(__file__).parents[2] / "benchmarks" / "crashes.py"
    result = subprocess.run([sys.executable, script, "--kills", "2"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_kill_keeps_uploads_and_an_update_that_is_rolled_back_takes_its_id_with_it(own_server):
    with bellwire.connect(own_server.address) as client:
        run = create(client, "a")

        def update(request_id):
            request = UpdateRequest(run="a", request_id=request_id)
            experience.write(request.experience, episode(0), run.observation_space, run.action_space)
            with grpc.insecure_channel(own_server.address) as channel:
                return LearningServiceStub(channel).Update(request, wait_for_ready=True).version

        saved = update("saved")
        run.checkpoint()
        lost = update("lost")
        run.send(episode(1))
        own_server.restart(signal.SIGKILL)
        assert (run.info().updates, run.info().steps, update("saved"), run.info().updates) == (
            1,
            40,
            saved,
            1,
        )
        assert (update("lost") > lost, run.info().updates, len(run.update().td_errors)) == (True, 2, 40)


def test_a_damaged_checkpoint_is_reported_and_a_run_beyond_repair_stops_no_other(own_server):
    with bellwire.connect(own_server.address) as client:
        run = create(client, "hurt")
        hurt = folder_of_only_run(own_server)
        create(client, "lost")
        run.send(episode(0))
        own_server.stop()
        (hurt.path / "checkpoint-2.safetensors").write_bytes(b"rot")
        for path in own_server.folder.glob("runs/*/checkpoint-1.safetensors"):
            if path.parent != hurt.path:
                path.unlink()
        own_server.start()
        assert (run.info().steps, len(run.update().td_errors)) == (40, 40)
        assert "checkpoint-2.safetensors is damaged" in run.info().problem
        assert "checkpoint-2.safetensors is damaged" in own_server.log.read_text()
        with refused("DATA_LOSS", "damaged"):
            client.run("lost")
        assert "damaged" in client.runs()[1].problem
        client.delete_run("lost")


def test_counters_stay_exact_past_32_bits(own_server):
    with bellwire.connect(own_server.address) as client:
        run = create(client, "old")
        own_server.stop()
        folder = folder_of_only_run(own_server)
        checkpoint = folder.read("checkpoint", 1)
        checkpoint.metadata["statistics"] |= {"steps": 2**53 - 1, "episodes": 2**31 - 1}
        folder.write("checkpoint", 1, checkpoint)
        own_server.start()
        run.send(episode(0, steps=2))
        assert (run.checkpoint().steps, run.info().episodes) == (2**53 + 1, 2**31)
        assert [(episode.number, episode.steps) for episode in run.episodes()] == [(2**31, 2**53 + 1)]


def test_a_learner_that_dies_is_restarted_and_the_simulator_goes_on(tmp_path):
    server = Server(tmp_path / "data", "--device", "cpu").start()
    try:
        with bellwire.connect(server.address) as client:
            uploaded, stepped = create(client, "a"), create(client, "b", learning="lockstep", horizon=1)
            uploaded.send(episode(0))
            with stepped.agent() as agent:
                agent.reset([0, 0])
                agent.step([0, 0], 1)
                (learner,) = psutil.Process(server.process.pid).children()
                learner.kill()
                for _ in range(5):
                    agent.step([0, 0], 1)
            assert (stepped.info().updates, stepped.info().version > 1000) == (4, True)
            assert len(uploaded.update().td_errors) == 40
    finally:
        assert server.stop() == 0
    assert "learner process died" in server.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's file sizes")
def test_a_full_disk_is_never_acknowledged_and_the_server_recovers(own_server):
    process = psutil.Process(own_server.process.pid)
    with bellwire.connect(own_server.address, patience=0) as client:
        run, unlimited = create(client, "a"), process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (2000, unlimited[1]))
        for call in (lambda: run.send(episode(0, 500)), run.checkpoint):
            with refused("RESOURCE_EXHAUSTED", "data folder failed"):
                call()
        eventually(lambda: not healthy(own_server))
        assert (run.info().steps, run.values([[0, 0]]).version) == (0, 0)
        process.rlimit(psutil.RLIMIT_FSIZE, unlimited)
        eventually(lambda: healthy(own_server))
        run.send(episode(0, 500))
        own_server.restart(signal.SIGKILL)
    with bellwire.connect(own_server.address) as client:
        assert client.run("a").info().steps == 500


def test_while_the_database_is_away_steps_go_on_and_afterwards_it_is_caught_up(tmp_path, postgres):
    server = Server(tmp_path / "data", "--database", postgres.new_database()).start()
    try:
        with (
            bellwire.connect(server.address, patience=0) as client,
            (run := create(client, "a")).agent() as agent,
        ):
            postgres.stop()
            try:
                agent.reset([0, 0])
                agent.step([0, 0], 7, terminated=True)
                for call in (run.checkpoint, lambda: create(client, "b"), lambda: client.delete_run("a")):
                    with refused("UNAVAILABLE", "^(?!.*hunter2).*database failed"):
                        call()
                eventually(lambda: not healthy(server))
            finally:
                postgres.start()
            eventually(lambda: healthy(server))
            assert (run.checkpoint().steps, run.episodes()[0].total_reward) == (1, 7)
            assert [info.name for info in client.runs()] == ["a"]
    finally:
        server.stop()
    assert "hunter2" not in server.log.read_text()
