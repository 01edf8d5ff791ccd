"""What a run holds is freed on purpose, and without a garbage collection."""

import gc
import threading
import weakref

import numpy as np
import psutil
import pytest

from bellwire import Box, Discrete, Error, Trajectory
from bellwire.agents import FIRST, MID
from bellwire_server.acting.checkpoint_cache import MAX_LOADED
from bellwire_server.acting.snapshot import Query
from bellwire_server.acting.step import Step
from bellwire_server.devices import Graphs
from bellwire_server.learning.learner import Learner
from bellwire_server.runs import checkpoints
from bellwire_server.settings.spec import RunSpec
from helpers import eventually
from in_process_runs import serve, until

OBSERVATIONS = np.ones((4, 2), np.float32)
SETTINGS = {"learning": "lockstep", "horizon": 1, "batch_size": 4}


def spec():
    return RunSpec.create(Box(shape=(2,)), Discrete(2), SETTINGS | {"rule": "actor_critic"})


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def open_graphs(monkeypatch):
    """The `Graphs` that the event loop's thread has made, and has not closed."""
    opened = set()
    initialize, close = Graphs.__init__, Graphs.close

    def note_opening(graphs, *arguments):
        initialize(graphs, *arguments)
        if threading.current_thread() is threading.main_thread():
            opened.add(graphs)

    def note_closing(graphs):
        close(graphs)
        opened.discard(graphs)

    monkeypatch.setattr(Graphs, "__init__", note_opening)
    monkeypatch.setattr(Graphs, "close", note_closing)
    return opened


@pytest.fixture
def closed_learners(monkeypatch):
    """For each learner that has been closed, a weak reference and the name of the thread that closed it."""
    closed = []
    close = Learner.close

    def note_closing(learner):
        close(learner)
        closed.append((weakref.ref(learner), threading.current_thread().name))

    monkeypatch.setattr(Learner, "close", note_closing)
    return closed


async def use(run):
    """Makes a call that the learner refuses, steps until it has learned, and queries a checkpoint."""
    try:
        await run.set_weights({"unknown": np.zeros(1, np.float32)})
    except Error:
        pass
    else:
        pytest.fail("the learner took a tensor that it does not have")
    for sequence, kind in enumerate([FIRST, MID, MID], 1):
        rows = {"ids": np.arange(4), "kinds": np.full(4, kind, np.uint8), "rewards": np.ones((4, 1))}
        await run.step(Step(simulator="game", sequence=sequence, observations=OBSERVATIONS, **rows))
    assert run.counts.updates
    await checkpoints.create_checkpoint(run, "kept")
    (await run.snapshot("kept")).values(Query(OBSERVATIONS))


def test_a_deleted_run_is_freed_without_a_garbage_collection(
    tmp_path, no_garbage_collection, open_graphs, closed_learners
):
    async def scene(runs):
        run = await runs.create("a", spec())
        await use(run)
        parts = [run, run.actor, run.actor.model, (await run.snapshot("kept")).model]
        references = [weakref.ref(part) for part in parts]
        assert len(open_graphs) == 2
        del run, parts

        await runs.delete("a")
        assert not open_graphs
        await until(lambda: closed_learners)
        ((learner, thread),) = closed_learners
        assert thread == "learner"
        # A round of housekeeping may hold the run until the round ends.
        await until(lambda: not any(reference() for reference in [*references, learner]))

    serve(tmp_path, scene)


def test_deleting_a_run_gives_the_memory_of_its_experience_back_to_the_system(server, client, new_run):
    def resident_bytes():
        process = psutil.Process(server.process.pid)
        return sum(each.memory_info().rss for each in [process, *process.children()])

    # This is over the size from which the server gives a block of memory a mapping of its own.
    observations = np.ones((2200, 4096), np.float32)
    run = new_run(Box(shape=(4096,)), learning="manual", rule="td", replay=False, hidden_layers=0)
    run.send(Trajectory(observations, np.zeros(2199, int), np.zeros(2199), terminated=True))
    # ComputeTargets is answered only after the learner has taken the upload in.
    run.targets(Trajectory(observations[:2], [0], [0], terminated=True))
    before = resident_bytes()
    client.delete_run(run.name)
    eventually(lambda: resident_bytes() < before - 0.9 * observations.nbytes, seconds=5)


def test_a_run_that_fails_to_start_is_closed(tmp_path, monkeypatch, open_graphs, closed_learners):
    async def scene(runs):
        with pytest.raises(Error, match="the learner failed"):
            await runs.create("a", spec())
        await until(lambda: closed_learners)
        assert not open_graphs

    monkeypatch.setattr(Learner, "start", lambda *_: 1 / 0)
    serve(tmp_path, scene)


def test_an_evicted_checkpoint_is_closed_and_still_answers_the_call_that_holds_it(tmp_path, open_graphs):
    async def scene(runs):
        run = await runs.create("a", spec())
        await checkpoints.create_checkpoint(run, "first")
        held = await run.snapshot("first")
        before = held.policy(Query(OBSERVATIONS))["probs"]
        for _ in range(MAX_LOADED):
            await run.set_weights({})
            await checkpoints.create_checkpoint(run, "latest")
            await run.snapshot("latest")
        assert np.array_equal(held.policy(Query(OBSERVATIONS))["probs"], before)
        # One more is the live version's.
        assert len(open_graphs) == MAX_LOADED + 1
        assert await run.snapshot("first") is not held

    serve(tmp_path, scene)
    assert not open_graphs
