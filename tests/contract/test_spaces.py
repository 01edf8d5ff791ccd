"""Structured observations and actions, against answers worked out by hand."""

import math

import gymnasium as gym
import numpy as np
import onnx
import pytest
import safetensors.numpy

import bellwire
from bellwire import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Trajectory, Transitions, Tuple, batches
from bellwire.v1.query_service_pb2 import GetValuesRequest
from bellwire.v1.query_service_pb2_grpc import QueryServiceStub
from bellwire.v1.run_service_pb2 import CreateRunRequest
from bellwire.v1.run_service_pb2_grpc import RunServiceStub
from bellwire_server.models.layout import Layout, image_shape
from helpers import answers, assert_export_agrees, invalid, refused, scramble, set_table, state

HERE = np.zeros((1, 2), np.float32)


def set_outputs(run, outputs):
    """Makes a new policy's logits and means the same in every state."""
    run.set_weights(safetensors.numpy.save({"policy.approximator.layers.2.bias": np.float32(outputs)}))


def test_start_holds_in_steps_uploads_masks_queries_and_exports(new_run):
    run = new_run(MultiDiscrete([2, 2], start=[5, -9]), Discrete(3, start=-1), rule="td", learning="manual")
    # The state (6, -9) is the third, and the actions -1, 0 and 1 are its columns.
    run.update(Transitions([[6, -9]] * 2, [-1, 1], [4, 7], [[5, -8]] * 2, [True] * 2))
    assert run.values([[6, -9], [5, -9]]).q.tolist() == [[4, 0, 7], [0, 0, 0]]
    masks = np.array([[True, True, True], [True, True, False]])
    with run.agents(evaluate=True) as agents:
        assert agents.reset([[6, -9]] * 2, masks=masks).tolist() == [1, -1]
    exported = assert_export_agrees(run, np.array([[6, -9]] * 2), masks)
    assert (exported["actions"].tolist(), exported["v"].tolist()) == ([1, -1], [7, 4])
    with invalid(r"observation of row 0 is 0 at \[0\]"):
        run.values([[0, -9]])


def test_the_order_of_a_dicts_keys_has_no_meaning(new_run, channel):
    members = [("x", gym.spaces.Box(-9, 9, (1,))), ("a", gym.spaces.Box(-9, 9, (1,)))]
    one, other = (
        new_run(gym.spaces.Dict(order), gym.spaces.Dict(order)) for order in (members, members[::-1])
    )
    scramble(one)
    other.set_weights(one.weights())
    expected = answers(one, [{"x": [1], "a": [2]}])
    np.testing.assert_equal(answers(other, {"a": [[2]], "x": [[1]]}), expected)
    assert one.values([{"x": [2], "a": [1]}]).v != expected["v"]
    exported = assert_export_agrees(other, {"x": np.float32([[1]]), "a": np.float32([[2]])})
    assert exported["v"] == pytest.approx(expected["v"], abs=1e-5)
    typed = GetValuesRequest(
        run=one.name, observations={"members": {"x": {"values": [1]}, "a": {"values": [2]}}}
    )
    assert QueryServiceStub(channel).GetValues(typed).v.data == expected["v"].tobytes()


def test_a_mixed_action_is_drawn_as_often_as_its_probabilities_say(new_run):
    parts = {"gear": MultiDiscrete([3, 2], start=[-1, 7]), "fire": MultiBinary(1), "aim": Box(0, 20, (1,))}
    run = new_run(action_space=Dict(parts), learning="manual")
    # By key: fire's logits, gear's, and aim's mean as a share of its radius. Gear's best value is masked.
    set_outputs(run, [*np.log([1, 4]), *np.log([1, 3, 99]), *np.log([9, 1]), 0.2])
    rows = 20_000
    masks = {"gear": np.tile([True, True, False, True, True], (rows, 1))}
    policy = run.policy(HERE, masks={"gear": ([[1, 1, 0]], [[1, 1]])})
    assert policy.probs["gear"][0] == pytest.approx([0.25, 0.75, 0, 0.9, 0.1])
    assert policy.probs["fire"][0] == pytest.approx([0.2, 0.8])
    assert (policy.probs["aim"], policy.mean["aim"], policy.std["aim"], policy.mean["gear"]) == (
        None,
        12,
        10,
        None,
    )
    assert [policy.actions[key].tolist() for key in parts] == [[[0, 7]], [[1]], [[12]]]
    with run.agents() as agents:
        gear, fire, aim = map(agents.reset(HERE.repeat(rows, 0), masks=masks).get, parts)
        log_probs = agents.log_probs
    shares = [(gear[:, 0] == 0).mean(), (gear[:, 0] == 1).mean(), (gear[:, 1] == 7).mean(), fire.mean()]
    assert shares == pytest.approx([0.75, 0, 0.9, 0.8], abs=0.01)
    density = np.exp(-0.5 * ((aim[:, 0] - 12) / 10) ** 2) / (10 * math.sqrt(math.tau))
    chances = (
        np.where(gear[:, 0], 0.25, 0.75) * np.where(gear[:, 1] == 7, 0.9, 0.1) * (0.2 + 0.6 * fire[:, 0])
    )
    inside = (aim[:, 0] > 0) & (aim[:, 0] < 20)
    np.testing.assert_allclose(np.exp(log_probs)[inside], (chances * density)[inside], rtol=1e-4)


@pytest.mark.long
def test_each_part_of_a_mixed_action_learns_to_follow_its_part_of_a_mixed_observation(new_run):
    seen = Tuple([Discrete(3), Box(-1, 1, ()), Box(0, 255, (7, 7), "uint8")])
    run = new_run(seen, Tuple([Box(0, 2, (), "int16"), Box(-2, 2, ()), MultiBinary(1)]), learning="lockstep")
    random = np.random.default_rng(0)
    with run.agents() as agents:
        for _ in range(120):
            door, wind, lamp = (
                random.integers(3, size=1024),
                random.uniform(-1, 1, 1024),
                random.integers(2, size=1024),
            )
            observations = door, wind, np.uint8(lamp[:, None, None] * np.eye(7) * 200)
            chosen, lean, switch = agents.reset(observations)
            agents.step(
                observations, 1.0 * (chosen == door) - abs(lean - wind) + (switch[:, 0] == lamp), True
            )
    chosen, lean, switch = run.policy(observations).actions
    assert ((chosen == door).all(), (switch[:, 0] == lamp).all(), abs(lean - wind).mean() < 0.25) == (
        True,
    ) * 3


def test_a_masked_action_is_left_out_of_an_exports_values(new_run):
    run = new_run(Discrete(1), Dict({"move": Discrete(3)}), rule="retrace", intrinsic_weight=0.5)
    set_table(run, [[1, 2, 9, 0, 3, 0]])
    exported = assert_export_agrees(run, np.array([0]), {"move": np.array([[True, False, True]])})
    assert (exported["q"].tolist(), exported["v"], exported["actions/move"]) == ([[2, -np.inf, 3]], 3, 2)


@pytest.mark.parametrize(
    ("action_space", "settings"),
    [(Discrete(4), {"rule": "retrace", "value_transform": True}), (Box(-1, 3, (2,)), {"critic": "q"})],
)
@pytest.mark.long
def test_an_export_has_the_scaling_of_a_trained_run_inside(new_run, action_space, settings):
    run, random = (
        new_run(action_space=action_space, learning="lockstep", horizon=16, batch_size=1024, **settings),
        np.random.default_rng(0),
    )
    with run.agents() as agents:
        agents.reset(HERE.repeat(256, 0))
        for _ in range(17):
            observations = np.float32(random.normal([500, -3], [100, 0.01], (256, 2)))
            agents.step(observations, observations[:, 0] / 100)
    masks = random.random((256, 4)) < [0.5, 0.5, 0.5, 1] if isinstance(action_space, Discrete) else None
    assert assert_export_agrees(run, observations, masks)["v"].min() > 3
    content = run.export_onnx()
    assert (onnx.load_from_string(content).model_version, b".py" in content) == (run.info().version, False)


def test_bounds_that_float32_cannot_hold_are_never_overshot(new_run):
    run = new_run(action_space=Tuple([Box(0.1, 0.3, (2,), "float64"), Box(-0.3, 0.3, (2,), "float16")]))
    set_outputs(run, [-9, 9, -9, 9])
    exported = assert_export_agrees(run, HERE)
    for name, low in (("actions/0", 0.1), ("actions/1", -0.3)):
        ((least, most),) = exported[name].tolist()
        assert low <= least < low + 1e-3
        assert 0.299 < most <= 0.3
    run.send(Trajectory(HERE.repeat(2, 0), run.policy(HERE).actions, [0], True, [0]))


def test_an_image_means_the_same_with_its_channels_first_or_last(new_run):
    images = np.random.default_rng(0).integers(256, size=(4, 20, 24, 3), dtype=np.uint8)
    values = []
    for batch in (images, images.transpose(0, 3, 1, 2)):
        run = new_run(Box(0, 255, batch.shape[1:], "uint8"), learning="manual")
        run.update(Trajectory(batch, [0, 1, 0], [1, 2, 3], True, [-0.7] * 3), steps=5)
        values.append(run.values(batch).v)
    assert (run.info().settings["model"], np.ptp(values[0]) > 0.1) == ("cnn", True)
    np.testing.assert_allclose(*values, rtol=1e-4)


def test_an_image_of_bytes_takes_a_byte_a_pixel_beside_other_observations():
    space = Dict({"eye": Box(0, 255, (9, 9, 3), "uint8"), "speed": Box(shape=(2,)), "gear": Discrete(5)})
    assert Layout.of_observations(space, "auto").blank(1).nbytes == 243 + 3 * 4 + 1


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((210, 160, 3), (1, 210, 160, 3)),
        ((4, 84, 84), (4, 84, 84, 1)),
        ((8, 8, 111), (1, 8, 8, 111)),
        ((119, 8, 8), (119, 8, 8, 1)),
        ((4, 60, 80, 3), (4, 60, 80, 3)),
        ((60, 80), (1, 60, 80, 1)),
    ],
)
def test_the_channels_of_usual_images_are_found(shape, axes):
    assert image_shape(shape) == axes


@pytest.mark.parametrize(
    ("action_space", "settings"),
    [
        (MultiDiscrete([2, 2]), {"rule": "td"}),
        (Box(-1, 1, (1,)), {"rule": "retrace"}),
        (Tuple([Discrete(2), Box(-1, 1, ())]), {"rule": "monte_carlo"}),
        (MultiBinary(3), {"critic": "q"}),
    ],
)
def test_a_space_that_a_rule_cannot_serve_is_refused_with_one_that_can(new_run, action_space, settings):
    with invalid("use off_policy"):
        new_run(action_space=action_space, **settings)
    new_run(action_space=action_space, rule="off_policy")


def test_spaces_past_their_limits_are_refused():
    deep = Discrete(2)
    for _ in range(8):
        deep = Tuple([deep])
    for members in ([deep], [Discrete(2)] * 1025, [Box(shape=(2**22,))] * 2):
        with refused("RESOURCE_EXHAUSTED", "4,194,304 numbers, in 1,024 arrays, 8 deep"):
            Tuple(members)


def test_a_member_that_is_no_space_of_bellwires_is_named(new_run, channel):
    spaces = gym.spaces
    for member, code, cause in [
        (spaces.Text(5), "INVALID_ARGUMENT", "a space must be a Box.* not Text"),
        (spaces.Discrete(2**23), "RESOURCE_EXHAUSTED", "a discrete space has 8,388,608 values"),
    ]:
        nested = spaces.Dict(eye=spaces.Discrete(2), hands=spaces.Tuple([spaces.Discrete(2), member]))
        with refused(code, f'^member "hands.1": {cause}'):
            new_run(nested)
    with invalid("printable characters, not 7"):
        Dict({"eye": Discrete(2), 7: Discrete(2)})
    crossed = {"dict": {"spaces": {"grip": {"box": {"low": [1], "high": [0]}}}}}
    request = CreateRunRequest(name="crossed", observation_space={"discrete": {"n": 2}}, action_space=crossed)
    with invalid('member "grip": a Box needs low <= high'):
        RunServiceStub(channel).CreateRun(request)


def test_a_member_that_cannot_be_gathered_is_named(new_run):
    many = {f"sensor {number:02}": Discrete(2) for number in range(40)}
    run = new_run(
        Dict(many | {"speed": Box(shape=(2,))}), Dict({"keys": MultiDiscrete([2, 2])}), learning="manual"
    )
    sensors, action = dict.fromkeys(many, 0), {"keys": [0, 0]}
    good = sensors | {"speed": [0, 0]}
    for observation, masks, cause in [
        (sensors | {"sped": [0, 0]}, None, r"add \['speed'\] and leave out \['sped'\]"),
        (sensors | {"speed": "fast"}, None, "observations.speed must hold real numbers"),
        (good, {"keys": ([[1, 1]], [[1, 1], [1, 1]])}, "in masks.keys, the masks .* do not fit"),
    ]:
        with invalid(cause):
            run.policy([observation], masks=masks)
    episodes = [Trajectory([each] * 2, [action], [0]) for each in (good, sensors | {"speed": [0, 0, 0]})]
    with invalid(r"observations.speed of trajectory 1 have shape \(2, 3\)"):
        run.send(episodes)


def test_a_bad_member_is_refused_by_its_name_and_agent(new_run):
    run = new_run(
        Dict({"arm": Tuple([Discrete(2), Box(shape=(2,))])}),
        Dict({"a": MultiDiscrete([2, 2]), "b": Box(0, 1, ())}),
    )
    good, before = {"arm": (1, [0, 0])}, state(run)
    with run.agents() as agents:
        for observation, masks, cause in [
            ({"arm": (1, [0, math.nan])}, None, r"observation.arm.1 of agent 7 is nan at \[1\]"),
            ({"arm": (1,)}, None, "observations.arm must have 2 members"),
            ({"leg": (1, [0, 0])}, None, r"must have the keys \['arm'\], but has the keys \['leg'\]"),
            (good, {"a": [[1, 1, 0, 0]]}, "mask of agent 7 allows no action"),
            (good, {"a": [[1, 1]]}, r"mask.a of agent 7 has shape \(2,\), but .* expects \(4,\)"),
            (good, {"b": [[1]]}, "not the floats"),
        ]:
            with invalid(cause):
                agents.reset([observation], ids=[7], masks=masks)
    with invalid("action of step 0 of trajectory 0 is masked"):
        run.send(
            Trajectory([good] * 2, [{"a": [0, 1], "b": 0}], [0], True, [0], masks={"a": [[1, 1, 1, 0]] * 2})
        )
    assert state(run) == before


@pytest.mark.parametrize(
    "rows",
    [
        [(1, 2), (3, 4)],
        ((1, 2), (3, 4)),
        np.array([[1, 2], [3, 4]]),
        (np.array([1, 3]), np.array([2, 4])),
        ([1, 3], [2, 4]),
    ],
)
def test_each_usual_form_of_a_batch_of_tuples_means_the_same(rows):
    space = bellwire.Tuple([Discrete(9), Discrete(9)])
    np.testing.assert_equal(batches.gather(space, rows, "rows"), ([1, 3], [2, 4]))
