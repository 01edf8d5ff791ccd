"""Random nested spaces through every call. Gymnasium says what is a member of each."""

import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

import bellwire
from bellwire import Trajectory, Transitions, spaces
from helpers import answers, arrays_in, assert_export_agrees, scramble

SEEDS = int(os.environ.get("BELLWIRE_TEST_SEEDS", "2"))
DTYPES = "float32 float64 float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split()  # noqa: SIM905
IMAGES = (8, 9), (2, 7, 7), (17, 16, 3), (2, 7, 8, 1), (36, 40, 1)


def random_space(random, images, depth=0):
    shape = tuple(random.integers(1, 4, random.integers(0, 4)).tolist())
    match random.integers(2 if depth == 0 and random.random() < 0.7 else 8) + (2 if depth == 2 else 0):
        case 0:
            keys = random.permutation(["b", "a", "Z", "0", "key"])[: random.integers(1, 4)].tolist()
            return gym.spaces.Dict([(key, random_space(random, images, depth + 1)) for key in keys])
        case 1:
            return gym.spaces.Tuple(
                [random_space(random, images, depth + 1) for _ in range(random.integers(1, 4))]
            )
        case 2:
            return gym.spaces.Discrete(
                random.integers(1, 5), start=random.integers(-3, 3), dtype=random.choice(DTYPES[3:7])
            )
        case 3:
            shape = shape or (2,)
            return gym.spaces.MultiDiscrete(random.integers(1, 5, shape), start=random.integers(-3, 3, shape))
        case 4:
            return gym.spaces.MultiBinary(list(shape or (30,)))
        case 5 if images:
            return gym.spaces.Box(
                0, 255, IMAGES[random.integers(len(IMAGES))], random.choice(["uint8", "uint8", "float32"])
            )
    dtype = np.dtype(random.choice(DTYPES if random.random() < 0.5 else DTYPES[:3]))
    low, high = {"b": (0, 1), "u": (2, 5), "i": (-2, 1), "f": (-0.5, 3)}[dtype.kind]
    return gym.spaces.Box(low, high, shape, dtype)


def batch_of(space, members):
    return concatenate(space, members, create_empty_array(space, len(members)))


def random_masks(random, space, rows):
    """Returns masks, and for each array of the space the values that they forbid: one for each element."""
    if isinstance(space, gym.spaces.Dict):
        pairs = {key: random_masks(random, member, rows) for key, member in space.items()}
        return tuple({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    if isinstance(space, gym.spaces.Tuple):
        return tuple(zip(*(random_masks(random, member, rows) for member in space), strict=True))
    if isinstance(space, gym.spaces.Box):
        if space.dtype.kind == "f":
            return None, None
        starts, sizes = space.low.astype(int), space.high.astype(int) - space.low.astype(int) + 1
    elif isinstance(space, gym.spaces.MultiBinary):
        starts, sizes = 0, np.full(space.shape, 2)
    else:
        starts, sizes = space.start, np.array(space.n if space.shape == () else space.nvec)
    # An element with one value has one past its end forbidden.
    forbidden = np.where(sizes > 1, random.integers(sizes, size=(rows, *sizes.shape)), 1)
    columns = zip(sizes.ravel(), forbidden.reshape(rows, -1).T, strict=True)
    return np.hstack([np.arange(size) != column[:, None] for size, column in columns]), forbidden + starts


def assert_legal(space, actions, forbidden):
    assert actions in batch_space(space, 5)
    for name, values in arrays_in(forbidden).items():
        assert (arrays_in(actions)[name] != values).all()


@pytest.mark.long
def test_random_nested_spaces_go_through_step_upload_update_query_restart_and_export(own_server):
    cases = []
    with bellwire.connect(own_server.address) as client:
        for seed in range(SEEDS):
            random = np.random.default_rng(seed)
            seen, done = random_space(random, images=True), random_space(random, images=False)
            seen.seed(seed)
            rule = ["actor_critic", "policy_gradient"][seed % 2]
            run = client.create_run(str(seed), seen, done, rule=rule, learning="manual", seed=seed)
            assert (run.observation_space, run.action_space) == (spaces.convert(seen), spaces.convert(done))
            scramble(run)
            members = [seen.sample() for _ in range(5)]
            observations, (masks, forbidden) = batch_of(seen, members), random_masks(random, done, 5)

            with run.agents() as agents:
                actions = agents.reset(observations, masks=masks)
                assert_legal(done, actions, forbidden)
                log_probs = agents.log_probs
                agents.step(members[::-1], np.arange(5), terminated=True)
            with run.agent() as agent:
                alone = agent.reset(members[0])
                assert alone in done

            # What was stepped and what is uploaded are the same to a rule only if π/μ comes out as 1.
            loose = Transitions(
                members, actions, np.arange(5), observations, [True] * 5, log_probs, masks=masks
            )
            if rule == "actor_critic":
                np.testing.assert_allclose(run.targets(loose, max_ratio=100).targets, np.arange(5), atol=2e-3)
            run.send(Trajectory(members[:3], [alone, done.sample()], [1, 2], True, [-1, -1]))
            before = run.values(members).v
            assert len(run.update().td_errors) == 7
            assert not np.allclose(run.values(observations).v, before)

            assert_legal(done, run.policy(members, masks=masks).actions, forbidden)
            cases.append((run, observations, masks, answers(run, members, masks)))
        own_server.restart()
        for run, observations, masks, before in cases:
            np.testing.assert_equal(answers(run, observations, masks), before)
            assert_export_agrees(run, observations, masks)
