"""One small task for any spaces, which a release begins to learn and later code goes on with.

Observations are noise, and an action's reward depends only on its height within its bounds.
Episodes are truncated, so the best policy's value is the best reward / (1 − γ) everywhere.
"""

import grpc
import numpy as np

from bellwire import Box, Discrete, Trajectory, batches, spaces, tensors
from bellwire.agents import FIRST, MID
from bellwire.v1.learning_service_pb2 import StepRequest
from bellwire.v1.learning_service_pb2_grpc import LearningServiceStub
from helpers import arrays_in

GAMMA = 0.5
AGENTS = 32
EPISODE_STEPS = 4
COUNTS = "steps", "episodes", "updates", "learned", "waiting", "dropped", "mean_return", "paused"


def noise(space, rows, random):
    if isinstance(space, spaces.Nest):
        return batches.nest(space, [noise(member, rows, random) for member in space.members.values()])
    shape = (rows, *space.shape)
    if isinstance(space, Box) and space.dtype.kind == "f":
        return random.normal(3, 2, shape).astype(space.dtype)
    if isinstance(space, Box):
        # Each channel of each image has a brightness of its own, or all images would look alike.
        brightness = random.uniform(0, 255, (rows, 1, 1, shape[-1]))
        return (brightness * random.random_sample(shape)).astype(space.dtype)
    low, high = spaces.bounds(space)
    return random.randint(low, high + 1, shape).astype(space.dtype)


def masks_for(space, rows, random):
    """A Discrete's lowest and highest actions are always allowed, and the others half of the time."""
    if not (isinstance(space, Discrete) and space.n > 2):
        return None
    masks = random.random_sample((rows, space.n)) < 0.5
    masks[:, [0, -1]] = True
    return masks


def height(space, actions):
    """For each row, 0 for the lowest action and 1 for the highest."""
    if isinstance(space, spaces.Nest):
        parts = actions.values() if isinstance(actions, dict) else actions
        return np.mean([height(*each) for each in zip(space.members.values(), parts, strict=True)], 0)
    low, high = spaces.bounds(space)
    return ((actions - low) / (high - low)).reshape(len(actions), -1).mean(1)


def play(run, agents, reward, random):
    """Plays one episode with each agent. `reward` maps the heights of their actions to their rewards."""
    observations = noise(run.observation_space, AGENTS, random)
    actions = agents.reset(observations, masks=masks_for(run.action_space, AGENTS, random))
    for step in range(1, EPISODE_STEPS + 1):
        actions = agents.step(
            noise(run.observation_space, AGENTS, random),
            reward(height(run.action_space, actions)),
            truncated=step == EPISODE_STEPS,
            masks=masks_for(run.action_space, AGENTS, random),
        )


def questions(version):
    """Observations and masks that never change, as NumPy has frozen the stream of `RandomState`."""
    random = np.random.RandomState(0)
    return noise(version.observation_space, 3, random), masks_for(version.action_space, 3, random)


def answers(version, settings):
    """All that a run or a checkpoint says of those questions, as lists under their names."""
    observations, masks = questions(version)
    said = vars(version.policy(observations, masks=masks))
    if settings["critic"] != "none":
        said = said | vars(version.values(observations, masks=masks))
    arrays = arrays_in({name: batch for name, batch in said.items() if name != "version"})
    return {name.removeprefix("/"): array.tolist() for name, array in arrays.items()}


def targets(run):
    """The learner's own weights and its target network show only in these, for two steps of the questions."""
    observations, _ = questions(run)
    actions = batches.apply(lambda array: array[:2], run.policy(observations).actions)
    found = run.targets([Trajectory(observations, actions, [0.5, 0.25], log_probs=[-1, -1])])
    return {"values": found.values.tolist(), "targets": found.targets.tolist()}


def step_open_episodes(address, sequence):
    """Sends that message of two simulators whose episodes never end, and returns the actions' log_probs."""
    random, log_probs = np.random.RandomState(sequence), []
    with grpc.insecure_channel(address) as channel:
        for simulator in ("z", "a"):
            request = StepRequest(run="open", simulator_id=simulator, sequence=sequence)
            tensors.write(request.agent_ids, np.arange(20)[::-1] * 3, "ids")
            tensors.write(request.kinds, np.full(20, FIRST if sequence == 1 else MID), "kinds")
            tensors.write(request.observations, random.normal(size=(20, 2)), "observations")
            tensors.write(request.rewards, np.zeros(20), "rewards")
            reply = LearningServiceStub(channel).Step(request)
            log_probs += tensors.read(reply.log_probs, "log_probs").tolist()
    return log_probs
