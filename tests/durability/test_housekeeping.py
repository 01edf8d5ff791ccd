"""The task that looks after all runs, in this process and on real SQL, so that its jobs can be broken."""

import asyncio
import functools

import torch

from bellwire import Discrete
from bellwire_server.learning import worker_loop as workshop
from bellwire_server.learning.workers import ThreadHost
from bellwire_server.runs.archive import Archive
from bellwire_server.runs.registry import Runs
from bellwire_server.settings.spec import RunSpec
from bellwire_storage import transfers


def serving(folder, scene):
    """Plays the scene with two runs, whose housekeeping comes round every hundredth of a second."""

    async def serve():
        device = torch.device("cpu")
        host = ThreadHost(functools.partial(workshop.work, device=device))
        await host.start()
        runs = Runs(Archive(folder, None), device, host, checkpoint_interval=0.01, idle_timeout=0.05)
        try:
            async with asyncio.timeout(30), runs.opened():
                spec = RunSpec.create(Discrete(2), Discrete(2), {})
                await scene(runs, *[await runs.create(name, spec) for name in "ab"])
        finally:
            host.stop()

    asyncio.run(serve())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def fail(*_):
    raise ZeroDivisionError("a bug")


def test_a_failing_job_is_its_runs_problem_and_is_logged_once_while_all_else_goes_on(tmp_path, caplog):
    async def scene(runs, broken, sound):
        broken.expire = fail
        await until(lambda: "a bug" in broken.problem)
        for run in (broken, sound):
            run.history.steps = 5
        await until(lambda: all(run.shelf.checkpoints[-1].steps == 5 for run in (broken, sound)))
        assert (sound.problem, caplog.text.count("ending idle episodes failed")) == ("", 1)
        del broken.expire
        await until(lambda: not broken.problem)

    serving(tmp_path, scene)


def test_while_housekeeping_as_a_whole_fails_the_server_is_not_healthy(tmp_path, monkeypatch, caplog):
    async def scene(runs, *_):
        reports = [True]

        async def report(healthy):
            reports.append(healthy)

        runs.report_health = report
        with monkeypatch.context() as patch:
            patch.setattr(transfers, "expire", fail)
            await until(lambda: reports[-4:] == [False] * 4)
        await until(lambda: reports[-1])
        assert caplog.text.count("Housekeeping failed") == 1

    serving(tmp_path, scene)


def test_an_import_that_its_caller_has_left_is_removed(tmp_path):
    async def scene(runs, *_):
        await runs.take_piece("c", "left", 0, b"a piece")
        await until(lambda: not any((tmp_path / "transfers").iterdir()))

    serving(tmp_path, scene)
