"""The task that looks after all runs. It runs in this process, so that its jobs can be broken."""

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from bellwire import Discrete
from bellwire_server import devices
from bellwire_server.rpc.listener import Health
from bellwire_server.settings.spec import RunSpec
from bellwire_storage import transfers
from in_process_runs import serve, until


async def create(runs, name):
    return await runs.create(name, RunSpec.create(Discrete(2), Discrete(2), {}))


def fail(*_):
    raise ZeroDivisionError("a bug")


class Reports(list):
    """All that housekeeping has reported of the server's health."""

    def __init__(self):
        super().__init__([True])
        self.health = Health()

    async def add(self, healthy):
        await self.health.report(healthy)
        self.append(healthy)

    async def status(self):
        reply = await self.health.servicer.Check(HealthCheckRequest(), None)
        return HealthCheckResponse.ServingStatus.Name(reply.status)


@pytest.fixture
def reports():
    return Reports()


def test_a_failing_job_is_its_runs_problem_and_is_logged_once_while_all_else_goes_on(tmp_path, caplog):
    async def scene(runs):
        broken = await create(runs, "broken")
        sound = await create(runs, "sound")
        broken.actor.expire = fail
        await until(lambda: "a bug" in broken.problem)
        for run in (broken, sound):
            run.statistics.steps = 5
        await until(lambda: all(run.checkpoints.listed[-1].steps == 5 for run in (broken, sound)))
        assert (sound.problem, caplog.text.count("ending idle episodes failed")) == ("", 1)
        del broken.actor.expire
        await until(lambda: not broken.problem)

    serve(tmp_path, scene)


def test_while_housekeeping_as_a_whole_fails_the_server_is_not_healthy(
    tmp_path, monkeypatch, caplog, reports
):
    async def scene(runs):
        with monkeypatch.context() as patch:
            patch.setattr(transfers, "expire", fail)
            await until(lambda: reports[-4:] == [False] * 4)
        await until(lambda: reports[-1])
        assert caplog.text.count("Housekeeping failed") == 1

    serve(tmp_path, scene, reports.add)


def test_a_failed_device_fails_health_checks_and_is_its_runs_problem(tmp_path, monkeypatch, reports):
    async def scene(runs):
        run = await create(runs, "a")
        await until(lambda: len(reports) > 1)
        assert (await reports.status(), run.problem) == ("SERVING", "")
        monkeypatch.setattr(devices, "failure", lambda _: "the GPU has failed")
        await until(lambda: not reports[-1])
        assert (await reports.status(), run.problem) == ("NOT_SERVING", "the GPU has failed")

    serve(tmp_path, scene, reports.add)


def test_an_import_that_its_caller_has_left_is_removed(tmp_path):
    async def scene(runs):
        await runs.import_chunk("c", "left", 0, b"a chunk")
        await until(lambda: not any((tmp_path / "transfers").iterdir()))

    serve(tmp_path, scene)
