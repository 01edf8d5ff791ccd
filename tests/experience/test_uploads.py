import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from bellwire import Box, Discrete, Trajectory, Transitions, experience
from bellwire.v1.learning_service_pb2 import SendTrajectoriesRequest, UpdateRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from bellwire_server.devices import Graphs
from bellwire_server.experience.replay import Replay
from bellwire_server.experience.tape import CUT, STEP, TERMINAL, Lacks
from bellwire_server.experience.uploads import Assembler, Upload
from bellwire_server.settings.spec import RunSpec
from helpers import invalid, refused, state


def loose(count):
    return Transitions([0] * count, [0] * count, [1] * count, [1] * count, [True] * count)


def settled(run):
    run.checkpoint()
    info = run.info()
    assert info.steps == info.learned + info.waiting + info.dropped
    return info


def test_uploads_from_many_clients_all_count(new_run):
    run = new_run(Discrete(8), rule="monte_carlo", critic="v", batch_size=1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: run.send([Trajectory([n % 8, 0], [0], [n], True)]), range(64)))
    assert (settled(run).learned, run.info().episodes) == (64, 64)
    assert run.values(range(8)).v == pytest.approx(np.arange(8) + 28)


def test_a_repeated_upload_or_update_counts_once(new_run, channel):
    run, stub = new_run(Discrete(2), rule="td", learning="manual"), LearningServiceStub(channel)
    upload, update = (
        SendTrajectoriesRequest(run=run.name, request_id="a"),
        UpdateRequest(run=run.name, request_id="b"),
    )
    experience.write(upload.experience, loose(3), run.observation_space, run.action_space)
    assert [(ack.request_id, ack.transitions) for ack in stub.SendTrajectories(iter([upload] * 2))] == [
        ("a", 3)
    ] * 2
    assert [stub.Update(update).version for _ in range(2)] == [1, 1]
    assert (run.info().steps, run.info().updates) == (3, 1)


def test_a_part_waits_for_its_ending_under_monte_carlo_and_not_under_td(new_run):
    waits, hurries = (
        new_run(Discrete(4), rule=r, critic="v", gamma=1, learning="lockstep") for r in ("monte_carlo", "td")
    )
    for run in (waits, hurries):
        run.send(
            [Trajectory([0, 1], [0], [1], episode="a", partial=True), Trajectory([3, 0], [0], [7], True)]
        )
        run.send([Trajectory([1, 2], [0], [2], episode="a", partial=True)])
        assert (settled(run).waiting, run.values([0]).v) == ((2, 0) if run is waits else (0, 1))
        with refused("FAILED_PRECONDITION", "does not begin with the last observation"):
            run.send([Trajectory([1, 3], [0], [4], True, episode="a")])
        run.send([Trajectory([2, 3], [0], [4], True, episode="a")])
        assert [(episode.total_reward, episode.length) for episode in run.episodes()] == [(7, 1), (7, 3)]
    assert waits.values([0, 1, 2]).v == pytest.approx([7, 6, 4])
    with invalid("parts of episodes"):
        waits.update([Trajectory([0, 1], [0], [1], episode="b", partial=True)])


def test_parts_whose_ending_never_comes_are_cut_when_room_runs_out(new_run):
    run = new_run(Discrete(2), rule="monte_carlo", critic="v", learning="lockstep", experience_bytes=2000)
    for number in range(50):
        run.send([Trajectory([0, 1], [0], [1], episode=str(number), partial=True)])
    assert settled(run).waiting < 15
    assert run.values([0]).v == [1]


def test_a_large_upload_is_learned_from_batch_by_batch(new_run):
    run = new_run(Discrete(2), rule="td", learning="lockstep", batch_size=10)
    run.send(loose(1005))
    assert (run.info().updates, run.info().waiting) == (101, 0)
    assert run.update().version == 101


def test_an_upload_that_cannot_be_held_is_refused_and_what_was_acknowledged_stays(new_run):
    run = new_run(Discrete(2), rule="td", learning="manual", replay=False, experience_bytes=10_000)
    run.send(loose(100))
    with refused("RESOURCE_EXHAUSTED", "experience_bytes"):
        run.send(loose(100))
    assert len(run.update().td_errors) == 100
    run.send(loose(100))
    with refused("RESOURCE_EXHAUSTED", "the replay holds 50"):
        new_run(Discrete(2), rule="td", learning="manual", replay_size=50).send(loose(26))


def test_a_replay_is_sampled_as_often_as_its_ratio_says(new_run):
    sample = {"replay_sequences": 10, "sequence_length": 5, "samples_per_insert": 3}
    run = new_run(Discrete(2), rule="td", replay=True, learning="lockstep", **sample)
    for _ in range(4):
        run.send(loose(500))
    assert run.info().updates == 2000 * 3 / 50


@given(st.integers(0, 2**32), st.integers(2, 60))
def test_a_replay_holds_the_latest_rows_and_its_samples_join_only_true_neighbours(seed, capacity):
    random = np.random.default_rng(seed)
    settings = {"rule": "td", "replay_size": capacity, "replay_sequences": 4, "sequence_length": 3}
    spec = RunSpec.create(Box(shape=()), Discrete(2), settings)
    replay = Replay(spec.settings, capacity, 100, spec.row, Graphs(torch.device("cpu")), random)
    rows = accounted = added = 0
    for _ in range(12):
        tape = spec.row.blank(random.integers(2, 40))
        tape.roles[:-1], tape.roles[-1] = STEP, CUT
        tape.observations[:, 0] = np.arange(rows, rows := rows + len(tape.roles))
        added, accounted = added + tape.transitions, accounted + replay.add(tape)
        if random.random() < 0.5:
            sample, new, _ = replay.draw(everything=True)
            accounted, numbers, steps = (
                accounted + new,
                sample.observations,
                np.flatnonzero(sample.roles == STEP),
            )
            assert (numbers[steps + 1] == numbers[steps] + 1).all()
            assert numbers.min() >= rows - capacity
        assert accounted + replay.waiting == added
    assert replay.since(0).observations.ravel().tolist() == list(range(rows))[-capacity:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observations": [0, 1]}, r"T steps need T \+ 1 observations"),
        ({"observations": [0, 1, 9]}, "observation of step 2 of trajectory 1 is 9"),
        ({"actions": [0, 2]}, "action of step 1 of trajectory 1 is 2"),
        ({"rewards": [math.nan, 0]}, "reward of step 0 of trajectory 1 is nan"),
        ({"rewards": [0, 1e20]}, "reward of step 1 of trajectory 1 is 1e.20"),
        ({"log_probs": [0.5, 0.5]}, "the log of a probability"),
        ({"log_probs": None}, "trajectory 1 has no log_probs"),
        ({"masks": [[0, 1]] * 3}, "action of step 0 of trajectory 1 is masked"),
        ({"masks": [[1, 1], [1, 1], [0, 0]]}, "allows no action"),
        ({"terminated": [False, True]}, "one flag"),
        ({"partial": True}, "an episode's name"),
    ],
)
def test_a_bad_upload_names_its_cause_and_none_of_it_is_taken(new_run, change, cause):
    run, good = (
        new_run(Discrete(3)),
        {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [1, 1], "log_probs": [-1, -1]},
    )
    before = state(run)
    with invalid(cause):
        run.send([Trajectory(**good), Trajectory(**good | change)])
    assert state(run) == before


def test_an_uploaded_box_action_must_be_within_its_bounds(new_run):
    with invalid("within its bounds"):
        new_run(Discrete(2), Box(-1, 1, (1,))).send([Trajectory([0, 1], [[1.5]], [0], True, [0])])


def test_weights_move_from_one_run_to_another(new_run):
    trained, fresh, observations = (
        new_run(rule="td", learning="manual"),
        new_run(rule="td", seed=1),
        np.eye(2) * 50,
    )
    trained.update([Trajectory(observations, [1], [30], True)], steps=20)
    assert fresh.set_weights(trained.weights()) == fresh.values(observations).version == 1
    assert fresh.values(observations).q.tolist() == trained.values(observations).q.tolist()
    assert fresh.values(observations).q[0, 1] > 20


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x80\x04pickled", "not a safetensors file"),
        (safetensors.numpy.save({"other": np.zeros(2)}), "no tensor 'other'"),
        (safetensors.numpy.save({"encoder.moments.mean": np.zeros(3)}), r"shape \(3,\)"),
        (
            safetensors.numpy.save({"encoder.moments.mean": np.ones(2), "encoder.moments.std": np.zeros(2)}),
            "range",
        ),
        (safetensors.numpy.save({"encoder.moments.mean": np.full(2, np.nan)}), "not finite"),
    ],
    ids=range(5),
)
def test_bad_weights_are_refused_whole(new_run, content, cause):
    run = new_run()
    before = state(run)
    with invalid(cause):
        run.set_weights(content)
    assert state(run) == before


def test_an_update_in_auto_mode_learns_from_what_has_been_stepped(new_run):
    run = new_run(batch_size=64)
    with run.agents() as agents:
        agents.reset(np.zeros((64, 2)))
        for _ in range(10):
            agents.step(np.zeros((64, 2)), np.ones(64))
        assert (len(run.update().td_errors), run.info().learned) == (640, 640)


def test_an_episode_that_expires_frees_its_name_and_has_no_return_if_it_comes_back():
    spec = RunSpec.create(Discrete(4), Discrete(2), {"rule": "monte_carlo"})

    def part(first, role):
        tape = spec.row.blank(2)
        tape.roles[:, 0], tape.observations[:, 0], tape.rewards[0] = (STEP, role), (first, first + 1), 1
        tape.lacks[:] = Lacks.ENDING * (role == CUT)
        return Upload(tape, ["robot"])

    for first, returns in ((1, []), (0, [1])):
        assembler = Assembler(whole_episodes=True, max_bytes=2**20)
        assembler.add(part(0, CUT))
        assert (assembler.silent(60), assembler.silent(-1)) == ([], ["robot"])
        assert ([tape.transitions for tape in assembler.cut("robot")], assembler.waiting) == ([1], 0)
        assert assembler.add(part(first, TERMINAL)).returns.tolist() == returns
