import contextlib
import dataclasses
import signal
import socket
import sqlite3
import subprocess

import numpy as np
import psutil
import pytest
import safetensors.numpy

import bellwire
from bellwire import Box, Discrete
from servers import Server

OBSERVATIONS = np.random.default_rng(0).normal(5, 3, (8, 2))


def episode(agents):
    agents.reset(OBSERVATIONS)
    agents.step(OBSERVATIONS[::-1], OBSERVATIONS[:, 0], terminated=True)


def test_a_restarted_server_has_its_runs_back_and_goes_on_as_if_it_had_not_stopped(own_server):
    with bellwire.connect(own_server.address) as client:
        settings = {"seed": 2**60 + 1, "learning": "lockstep", "horizon": 1, "gamma": 0.0}
        stopped, unbroken, _ = (
            client.create_run(name, Box(shape=(2,)), Discrete(3, start=1), rule="actor_critic", **settings)
            for name in "abc"
        )
        client.delete_run("c")

        def stored():
            runs = [dataclasses.replace(each, steps_per_second=0) for each in client.runs()]
            return runs, stopped.episodes(), stopped.values(OBSERVATIONS).v.tolist()

        with stopped.agents() as first, unbroken.agents() as second:
            for agents in [first] * 5 + [second] * 10:
                episode(agents)
            before = stored()
            assert own_server.stop(signal.SIGINT) == 0
            own_server.start()
            assert stored() == before
            for _ in range(5):
                episode(first)
        assert (stopped.weights(), stopped.info().version) == (unbroken.weights(), 10)
        stopped.checkpoint()

    with contextlib.closing(sqlite3.connect(own_server.folder / "bellwire.db")) as sql:
        query = "SELECT steps, value FROM runs JOIN settings s ON id = run_id WHERE s.name = 'rule'"
        assert sql.execute(query).fetchall() == [(80, '"actor_critic"')] * 2
    assert len(list((own_server.folder / "runs").iterdir())) == 2
    for path in own_server.folder.glob("runs/*/checkpoint-*"):
        assert "model/encoder.moments.mean" in safetensors.numpy.load_file(path)
    assert own_server.log.read_text() == ""


def test_after_a_kill_a_run_is_at_its_checkpoint_and_reuses_no_version(own_server):
    with bellwire.connect(own_server.address) as client:
        run = client.create_run(
            "a", Box(shape=(2,)), Discrete(2), rule="actor_critic", learning="lockstep", horizon=1
        )
        with run.agents() as agents:
            episode(agents)
            saved, weights = run.checkpoint(), run.weights()
            episode(agents)
            assert len(run.episodes()) == 16
            agents.reset(OBSERVATIONS)
            children = psutil.Process(own_server.process.pid).children()
            own_server.restart(signal.SIGKILL)
            assert not [child for child in children if child.is_running() and child.status() != "zombie"]
            assert (run.info().steps, run.weights(), len(run.episodes())) == (saved.steps, weights, 8)
            assert run.info().version > 2

            # The open episodes go on from here. Their returns are partial, and so are not reported.
            agents.step(OBSERVATIONS, np.ones(8))
            agents.step(OBSERVATIONS, np.ones(8), terminated=True)
        assert (run.info().steps, run.info().dropped, run.info().episodes) == (24, 8, 8)


def test_agents_that_lose_the_same_address_all_go_to_the_next(own_server, server, new_run):
    run = new_run()
    with socket.create_server(("127.0.0.1", 0)) as third:
        third.setblocking(False)
        addresses = own_server.address, server.address, f"127.0.0.1:{third.getsockname()[1]}"
        with bellwire.connect(addresses) as client:
            client.inner._connection.place = 0
            twin = client.create_run(run.name, run.observation_space, run.action_space)
            with twin.agent() as first, twin.agent() as second:
                for agent in (first, second):
                    agent.reset([0, 0])
                own_server.stop(signal.SIGKILL)
                for agent in (first, second) * 2:
                    agent.step([0, 0], 1)
        with pytest.raises(BlockingIOError):
            third.accept()
    assert (run.info().steps, run.info().dropped) == (4, 2)


def test_a_run_with_a_setting_that_this_server_lacks_stops_no_other_and_can_be_deleted(own_server):
    with bellwire.connect(own_server.address) as client:
        for name in ("odd", "plain"):
            client.create_run(name, bellwire.Discrete(2), bellwire.Discrete(2))
        with contextlib.closing(sqlite3.connect(own_server.folder / "bellwire.db")) as database, database:
            database.execute("INSERT INTO settings SELECT id, 'flair', '1' FROM runs WHERE name = 'odd'")
        own_server.restart()
        assert ["flair is unknown" in run.problem for run in client.runs()] == [True, False]
        client.delete_run("odd")


def test_a_second_server_on_the_same_port_or_folder_refuses_to_start(server, tmp_path):
    same_port, same_folder = Server(tmp_path / "data"), Server(server.folder)
    same_port.address = server.address
    for second, cause in ((same_port, "cannot listen on"), (same_folder, "another server is using")):
        result = subprocess.run(second.command(), capture_output=True, text=True, input="")
        assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (1, True, False)
