"""Live settings, and pausing."""

import numpy as np
import pytest

from bellwire import Box, Discrete, Trajectory
from helpers import eventually, invalid, refused, set_table, state


def steps(run, count, agents=64):
    with run.agents() as simulator:
        simulator.reset(np.zeros((agents, 2)))
        for _ in range(count):
            simulator.step(np.ones((agents, 2)), np.ones(agents))


def test_a_changed_setting_holds_from_the_next_update(new_run):
    run = new_run(Discrete(2), Discrete(2), rule="td", learning="manual")
    set_table(run, [[0, 0], [10, 0]])
    run.change(gamma=0.5, learning_rate=0.25, epsilon=0.5)
    run.update([Trajectory([0, 1], [1], [1])] * 2)
    # Two visits of α = 1/4 go 7/16 of the way to 1 + 10 γ.
    assert run.values([0]).q[0].tolist() == pytest.approx([0, 6 * 7 / 16])
    assert run.policy([1]).probs[0].tolist() == pytest.approx([0.75, 0.25])


def test_a_learning_rate_of_zero_stops_the_critic_too(new_run):
    run = new_run(learning="lockstep", horizon=16, batch_size=1024)
    steps(run, 17)
    run.change(learning_rate=0)
    weights = run.weights()
    steps(run, 40)
    assert (run.weights() == weights, run.info().updates) == (True, 3)
    assert run.change(learning_rate=0.25).settings["critic_learning_rate"] == pytest.approx(0.75)


def test_a_run_that_is_resumed_with_new_settings_learns_its_backlog_by_them(new_run):
    run = new_run(Discrete(2), Discrete(2), rule="td", learning="lockstep", learning_rate=1)
    run.change(paused=True)
    run.send([Trajectory([0, 1], [1], [8], terminated=True)])
    run.change(paused=False, learning_rate=0.25)
    eventually(lambda: run.info().updates)
    assert run.values([0]).q.tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("created", "changed", "cause"),
    [
        ({}, {"hidden_size": 8}, "hidden_size is fixed .* can change clip, "),
        ({}, {"rule": "td"}, "rule is fixed"),
        ({}, {"gamma": 2}, "from 0 to 1"),
        ({}, {"epsilon": 0.5}, "no effect"),
        ({"rule": "td"}, {"backup": "sarsa"}, "changing backup would change whose values"),
        ({"rule": "retrace"}, {"target_policy": "epsilon_greedy"}, "target_policy is fixed"),
        ({"rule": "td"}, {"n_steps": 5}, "sequences have a length of 4"),
    ],
)
def test_what_cannot_change_is_refused_and_changes_nothing(new_run, created, changed, cause):
    run = new_run(**created)
    before = state(run), run.info().settings
    with invalid(cause):
        run.change(paused=True, **changed)
    assert ((state(run), run.info().settings), run.info().paused) == (before, False)
    assert run.change(**before[1]).settings == before[1]


def test_a_rule_comes_to_need_log_probs_only_where_no_upload_may_lack_them(client, new_run):
    run = new_run(Discrete(2), Discrete(2), learning="manual")
    assert [run.change(vtrace=each).settings["vtrace"] for each in (False, True, False)] == [
        False,
        True,
        False,
    ]
    run.send([Trajectory([0, 1], [1], [8])])
    with refused("FAILED_PRECONDITION", "needs log_probs.*fork"):
        run.change(vtrace=True)
    assert run.fork(f"{run.name} again", vtrace=True).info().settings["vtrace"]


def test_a_paused_run_never_slows_a_step_counts_what_it_drops_and_learns_the_rest_once_resumed(new_run):
    run = new_run(Box(shape=(2,)), experience_bytes=400_000)
    run.change(paused=True)
    steps(run, 400)
    info = run.info()
    assert (info.version, info.steps, info.waiting + info.dropped) == (0, 25_600, 25_600)
    assert min(info.dropped, info.waiting) > 5000
    run.change(paused=False)
    eventually(lambda: run.info().waiting < 3072)
    assert run.info().learned + run.info().waiting == info.waiting


def test_explained_variance_is_that_of_the_targets_before_the_update(new_run):
    run = new_run(Discrete(3), Discrete(2), rule="monte_carlo", critic="v", learning="manual")
    set_table(run, [1, 3, 0])
    episodes = [Trajectory([start, 2], [0], [reward], terminated=True) for start, reward in ((0, 0), (1, 4))]
    # The targets 0 and 4 have a variance of 4, and the errors −1 and 1 have one of 1.
    assert run.update(episodes).metrics["explained_variance"] == 0.75


def test_a_fork_that_is_given_the_settings_in_force_goes_on_with_its_sources_schedule(new_run):
    run = new_run(rule="td", learning="manual", epsilon_steps=4)
    run.send([Trajectory(np.zeros((3, 2)), [0, 1], [0, 0])])
    run.update()
    # Two of four steps take ε halfway from 1 to 0.01.
    fork = run.fork(f"{run.name} again", **run.info().settings)
    assert fork.info().settings["epsilon_start"] == pytest.approx(0.505)
