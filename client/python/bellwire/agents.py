"""The classes that step agents: many in one message, or one whose values have no batch dimension."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellwire import batches, spaces, tensors
from bellwire.arguments import flag, flags
from bellwire.batches import Batch
from bellwire.connection import Connection
from bellwire.errors import invalid
from bellwire.spaces import Space
from bellwire.stream import StepStream
from bellwire.tensors import Array
from bellwire.v1 import learning_service_pb2 as pb

FIRST = pb.STEP_KIND_FIRST
MID = pb.STEP_KIND_MID
TERMINATED = pb.STEP_KIND_TERMINATED
TRUNCATED = pb.STEP_KIND_TRUNCATED


def kind_of(terminated: object, truncated: object) -> int:
    """Returns the step kind for Gymnasium's two flags. If both are true, the episode has terminated."""
    terminated = flag(terminated, "terminated")
    truncated = flag(truncated, "truncated")
    return TERMINATED if terminated else TRUNCATED if truncated else MID


class AsyncAgents:
    """Steps the agents of one simulator, one call at a time. Use it in a `with` block, or `close` it.

    Each argument has a row for each agent. `ids` are integers, and 0, 1, 2... if left out.
    In `masks`, true means that an action is allowed.
    """

    def __init__(
        self, connection: Connection, template: pb.StepRequest, observation_space: Space, action_space: Space
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self._stream = StepStream(connection, template.run, spaces.to_message(action_space))
        self._template = template
        self._reply = pb.StepResponse()

    @property
    def version(self) -> int:
        """The version that chose the latest actions."""
        return self._reply.version

    @property
    def log_probs(self) -> Array:
        """The log-probabilities of the latest actions."""
        return tensors.read(self._reply.log_probs, "log_probs").copy()

    async def reset(self, observations: Batch, *, ids: ArrayLike | None = None, masks: Batch = None) -> Batch:
        """Begins an episode for each agent, and returns their actions."""
        return await self.step(observations, None, first=True, ids=ids, masks=masks)

    async def step(
        self,
        observations: Batch,
        rewards: ArrayLike | None,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        *,
        first: ArrayLike = False,
        ids: ArrayLike | None = None,
        masks: Batch = None,
        intrinsic_rewards: ArrayLike | None = None,
        taken_actions: Batch = None,
        overridden: ArrayLike | None = None,
        taken_log_probs: ArrayLike | None = None,
    ) -> Batch:
        """Reports the result of each agent's last action, and returns each agent's next action.

        Rows where `first` is true begin an episode. Ignore the actions of rows that end one.

        If agents did not take the actions that they were given, `taken_actions` says what they did, and
        `taken_log_probs` how likely that was, if it is known. `overridden` is true in the rows where those
        apply, and defaults to all rows.
        """
        observations = batches.gather(self.observation_space, observations, "observations")
        kinds = np.full(batches.count(observations), MID, np.uint8)
        for kind, given, name in (
            (TRUNCATED, truncated, "truncated"),
            (TERMINATED, terminated, "terminated"),
            (FIRST, first, "first"),
        ):
            rows = flags(given, name)
            if rows.shape not in ((), kinds.shape):
                raise invalid(f"{name} has shape {rows.shape}, but there are {kinds.size} observations")
            kinds[rows] = kind
        return await self.send(
            observations,
            masks,
            taken_actions,
            kinds=kinds,
            rewards=rewards,
            agent_ids=ids,
            intrinsic_rewards=intrinsic_rewards,
            overridden=overridden,
            taken_log_probs=taken_log_probs,
        )

    async def send(self, /, observations: Batch, masks: Batch, taken_actions: Batch, **columns: Any) -> Batch:
        """Sends one step, and returns the actions. It is the low-level form of `step`.

        `observations` must come from `batches.gather`. `columns` are the other tensors of a StepRequest.
        """
        request = pb.StepRequest()
        request.CopyFrom(self._template)
        batches.write(request.observations, observations, "observations")
        if masks is not None:
            batches.write(request.masks, batches.gather_masks(self.action_space, masks), "masks")
        if taken_actions is not None:
            taken_actions = batches.gather(self.action_space, taken_actions, "taken_actions")
            batches.write(request.taken_actions, taken_actions, "taken_actions")
        for name, column in columns.items():
            if column is not None:
                tensors.write(getattr(request, name), column, name)
        self._reply = await self._stream.send(request)
        return batches.read(self._reply.actions, self.action_space)

    async def close(self) -> None:
        """Leaves the run. Open episodes are truncated, and bootstrap from their last observation."""
        await self._stream.close()

    async def __aenter__(self) -> "AsyncAgents":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncAgent:
    """Steps one agent, with no dimension for rows.

    An action is an int for a Discrete space, a dict for a Dict, a tuple for a Tuple, and otherwise an array.
    """

    def __init__(self, agents: AsyncAgents) -> None:
        self._agents = agents

    @property
    def version(self) -> int:
        """The version that chose the latest action."""
        return self._agents.version

    @property
    def log_prob(self) -> float:
        """The log-probability of the latest action."""
        return float(self._agents.log_probs[0])

    async def reset(self, observation: Any, *, mask: Any = None) -> Any:
        """Begins an episode, and returns its first action."""
        return await self._send(FIRST, observation, mask, None)

    async def step(
        self,
        observation: Any,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        mask: Any = None,
        intrinsic_reward: float | None = None,
        taken_action: Any = None,
        taken_log_prob: float | None = None,
    ) -> Any:
        """Reports what followed the last action, and returns the next: None at the episode's end.

        If the agent did something other than it was told, `taken_action` says what, and
        `taken_log_prob` how likely that was, if it is known.
        """
        kind = kind_of(terminated, truncated)
        columns = {
            "rewards": [reward],
            "intrinsic_rewards": intrinsic_reward,
            "taken_log_probs": taken_log_prob,
        }
        action = await self._send(kind, observation, mask, taken_action, **columns)
        return action if kind == MID else None

    async def _send(self, kind: int, observation: Any, mask: Any, taken: Any, **columns: Any) -> Any:
        actions = await self._agents.send(
            batches.gather(self._agents.observation_space, [observation], "observation"),
            None if mask is None else [mask],
            None if taken is None else [taken],
            kinds=np.array([kind], np.uint8),
            **columns,
        )
        return batches.member(actions, 0)

    async def close(self) -> None:
        """Leaves the run. An open episode is truncated, and bootstraps from its last observation."""
        await self._agents.close()

    async def __aenter__(self) -> "AsyncAgent":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
