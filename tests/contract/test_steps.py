import math
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bellwire
from bellwire import Box, Discrete, Trajectory, Transitions, tensors
from bellwire.agents import FIRST, MID, TERMINATED
from bellwire.v1.learning_service_pb2 import StepRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from helpers import invalid, refused, state

ORIGIN = [0.0, 0.0]


def typed(run, sequence, kind, rows=1, simulator="typed"):
    """A message as a person would type it: plain numbers and no shapes."""
    columns = {"kinds": [kind] * rows, "observations": ORIGIN * rows, "rewards": [1] * rows}
    columns = {name: {"values": values} for name, values in columns.items()}
    return StepRequest(run=run.name, simulator_id=simulator, sequence=sequence, **columns)


def test_a_repeated_unary_step_gets_the_same_reply_and_counts_once(new_run, channel):
    run, step = new_run(), LearningServiceStub(channel).Step
    step(typed(run, 1, FIRST, rows=50))
    reply = step(typed(run, 2, MID, rows=50))
    assert step(typed(run, 2, MID, rows=50)) == reply
    assert set(tensors.read(reply.actions, "actions")) == {0, 1}
    assert run.info().steps == 50


def test_a_step_out_of_order_is_refused_and_its_number_is_not_used_up(new_run, channel):
    run, step = new_run(), LearningServiceStub(channel).Step
    with refused("FAILED_PRECONDITION", "agent 0 has no open episode"):
        step(typed(run, 1, MID))
    step(typed(run, 1, FIRST))
    with refused("FAILED_PRECONDITION", "message 3 after 1; expected 2"):
        step(typed(run, 3, MID))
    step(typed(run, 2, TERMINATED))
    with refused("FAILED_PRECONDITION", "no open episode"):
        step(typed(run, 3, MID))
    assert (run.info().steps, run.info().episodes) == (1, 1)


def test_bytes_that_are_no_message_are_refused(channel):
    with invalid("not a valid StepRequest"):
        channel.unary_unary("/bellwire.v1.LearningService/Step")(b"\xff\xff\xff")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"observations": np.zeros((2, 5))},
            r"observation of agent 3 has shape \(5,\), but run .* expects \(2,\)",
        ),
        ({"observations": [ORIGIN, [0, math.nan]]}, r"observation of agent 8 is nan at \[1\]"),
        ({"observations": [[1e39, 0], ORIGIN]}, "observation of agent 3 is 1e.39"),
        ({"observations": [["a", "b"], ["c", "d"]]}, "real numbers"),
        ({"rewards": [0, math.inf]}, "reward of agent 8 is inf"),
        ({"rewards": [1]}, "reward has 1 rows, but 2"),
        ({"rewards": None}, "reward is missing"),
        ({"ids": [3, 3]}, "agent 3 has more than one row"),
        ({"ids": [3, 8.5]}, "agent id of row 1 is 8.5"),
        ({"masks": [[1, 1], [0, 0]]}, "mask of agent 8 allows no action"),
        ({"masks": [[1, 1, 1], [1, 1, 1]]}, r"mask of agent 3 has shape \(3,\)"),
        ({"terminated": [True]}, "terminated has shape"),
    ],
)
def test_a_bad_step_names_its_cause_changes_nothing_and_the_agents_go_on(new_run, change, cause):
    run = new_run(learning="lockstep", horizon=1)
    good = {"observations": [ORIGIN, ORIGIN], "rewards": [1, 2], "ids": [3, 8]}
    with run.agents() as agents:
        agents.reset([ORIGIN, ORIGIN], ids=[3, 8])
        agents.step(**good)
        before = state(run)
        with invalid(cause):
            agents.step(**good | change)
        assert state(run) == before
        agents.step(**good, terminated=True)
    assert [(episode.total_reward, episode.length) for episode in run.episodes()] == [(2, 2), (4, 2)]


@pytest.mark.parametrize("observation", [9, 13, 10.5])
def test_a_discrete_observation_must_be_in_its_space(new_run, observation):
    with new_run(Discrete(3, start=10)).agent() as agent, invalid("whole number from 10 to 12"):
        agent.reset(observation)


def test_masks_and_start_bind_actions_and_queries(new_run):
    run, masks = new_run(Discrete(3, start=10), Discrete(4, start=-2)), [[False, True, False, True]] * 4000
    with run.agents() as agents:
        actions = agents.reset([11] * 4000, masks=masks)
        assert agents.log_probs == pytest.approx(np.full(4000, math.log(0.5)))
    assert set(actions) == {-1, 1}
    assert np.mean(actions == 1) == pytest.approx(0.5, abs=0.03)
    policy = run.policy([12], masks=masks[:1])
    assert (policy.probs.tolist(), policy.actions.tolist()) == ([[0, 0.5, 0, 0.5]], [-1])


def test_box_actions_have_their_shape_and_dtype_and_stay_in_bounds(new_run):
    space = Box([[0.1, -math.inf]], [[0.3, 5]], dtype="float64")
    with new_run(action_space=space).agents() as agents:
        actions = agents.reset(np.zeros((500, 2)))
    assert (actions.shape, actions.dtype) == ((500, 1, 2), np.float64)
    assert (actions >= space.low).all()
    assert (actions <= space.high).all()
    assert (actions.std(0) > 0.05).all()


def test_streams_on_several_runs_keep_their_agents_and_masks_apart(new_run):
    runs = new_run(action_space=Discrete(8)), new_run(action_space=Discrete(8))

    def simulate(index):
        mask = None if index == 7 else np.arange(8) == index
        with runs[index % 2].agent() as agent:
            actions = {agent.reset(ORIGIN, mask=mask)}
            actions |= {agent.step(ORIGIN, index, mask=mask) for _ in range(299)}
            assert agent.step(ORIGIN, index, truncated=True) is None
        return actions

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(simulate, range(8))) == [{index} for index in range(7)] + [set(range(8))]
    for parity, run in enumerate(runs):
        assert sorted(episode.total_reward for episode in run.episodes()) == [
            300 * i for i in range(parity, 8, 2)
        ]
        info = run.info()
        assert (info.steps, info.learned + info.waiting, info.dropped) == (1200, 1200, 0)


def test_a_message_over_four_mebibytes_works_and_one_past_the_limit_names_it(new_run):
    run = new_run(Box(shape=(1000,)))
    assert run.values(np.zeros((2000, 1000), np.float32)).v.shape == (2000,)
    with refused("RESOURCE_EXHAUSTED", str(tensors.MAX_MESSAGE_BYTES)):
        run.values(np.zeros((70_000, 1000), np.float32))
    with refused("RESOURCE_EXHAUSTED", "limit is 2,097,152"):
        new_run(Discrete(2)).values(np.zeros(2**21 + 1, np.uint8))


def test_a_query_names_a_wrong_shape(new_run):
    with invalid(r"shape \(2,\), but run .* for each of a batch"):
        new_run().values(ORIGIN)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        *[(info, "old Gym step") for info in ({"lives": 3}, {}, [{}], ({"lives": 3},), np.array([{}]))],
        *[(other, "order of arguments") for other in ("False", "", [], 2, -1, 0.99, math.nan, [0.5])],
    ],
    ids=repr,
)
def test_what_is_no_flag_ends_no_episode_and_is_refused_with_advice(new_run, value, advice):
    run, episode = new_run(rule="td"), ([ORIGIN, ORIGIN], [0], [1])
    with run.agent() as agent, run.agents() as agents:
        agent.reset(ORIGIN)
        agents.reset([ORIGIN])
        for name, call in [
            ("terminated", lambda: agent.step(ORIGIN, 1, value)),
            ("truncated", lambda: agent.step(ORIGIN, 1, False, value)),
            ("truncated", lambda: agent.step(ORIGIN, 1, True, value)),
            ("terminated", lambda: agents.step([ORIGIN], [1], value)),
            ("truncated", lambda: agents.step([ORIGIN], [1], [False], value)),
            ("first", lambda: agents.step([ORIGIN], [1], first=value)),
            ("terminated", lambda: run.send(Trajectory(*episode, value))),
            ("partial", lambda: run.send(Trajectory(*episode, episode="one", partial=value))),
            ("terminated", lambda: run.send(Transitions([ORIGIN], [0], [1], [ORIGIN], value))),
        ]:
            with invalid(f"^{name} must be true or false.*{advice}"):
                call()
    assert run.info().steps == 0


@pytest.mark.parametrize("form", [bool, np.bool_, int, float, np.uint8, np.array, lambda flag: [flag]])
def test_every_form_of_a_flag_is_read_by_its_value(new_run, form):
    run = new_run()
    with run.agent() as agent, run.agents() as agents:
        agent.reset(ORIGIN)
        assert agent.step(ORIGIN, 1, form(False), form(False)) in (0, 1)
        assert agent.step(ORIGIN, 1, truncated={}.get("TimeLimit.truncated")) in (0, 1)
        assert agent.step(ORIGIN, 1, form(False), form(True)) is None
        agents.step([ORIGIN], None, first=form(True))
        agents.step([ORIGIN], [1], form(False), form(False), first=form(False))
        agents.step([ORIGIN], [1], form(True))
    assert [episode.length for episode in run.episodes()] == [3, 2]


def recreate(client, run, action_space):
    client.delete_run(run.name)
    return client.create_run(run.name, run.observation_space, action_space)


@pytest.mark.parametrize("actions", [2, 50])
def test_an_agent_of_a_deleted_run_teaches_no_new_run_of_that_name(client, new_run, actions):
    old = new_run()
    with old.agent() as agent:
        agent.reset(ORIGIN)
        new = recreate(client, old, Discrete(actions))
        for call in (lambda: agent.step(ORIGIN, 7), lambda: agent.reset(ORIGIN)) * 2:
            with refused("NOT_FOUND", "has been deleted.*open new agents"):
                call()
    assert new.info().steps == 0


def test_an_old_handle_opens_agents_of_a_new_run_only_if_that_has_the_same_actions(client, new_run):
    old = new_run()
    recreate(client, old, Discrete(50))
    with old.agent() as agent:
        with refused("NOT_FOUND", r"for a run with the actions Discrete\(n=2.* with Discrete\(n=50"):
            agent.reset(ORIGIN)
        new = recreate(client, old, Discrete(2))
        agent.reset(ORIGIN)
        agent.step(ORIGIN, 1)
    assert new.info().steps == 1


def test_a_simulator_that_leaves_a_deleted_run_cuts_no_episode_of_its_namesake(client, new_run, channel):
    old, step = new_run(), LearningServiceStub(channel).Step
    old_id = step(typed(old, 1, FIRST)).run_id
    new = recreate(client, old, Discrete(2))
    last = typed(new, 2, TERMINATED)
    last.run_id = step(typed(new, 1, FIRST)).run_id
    with refused("NOT_FOUND", "has been deleted"):
        step(StepRequest(run=old.name, run_id=old_id, simulator_id="typed", leave=True))
    assert (step(last).run_id, new.info().episodes) == ("", 1)


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_after_a_restart_an_agent_still_tells_its_own_run_from_a_namesake(own_server, how):
    with bellwire.connect(own_server.address) as client:
        kept, old = (client.create_run(name, Box(shape=(2,)), Discrete(2)) for name in ("kept", "remade"))
        with kept.agent() as welcome, old.agent() as stale:
            welcome.reset(ORIGIN)
            stale.reset(ORIGIN)
            recreate(client, old, Discrete(2))
            own_server.restart(how)
            assert welcome.step(ORIGIN, 1) in (0, 1)
            with refused("NOT_FOUND", "has been deleted"):
                stale.step(ORIGIN, 1)
