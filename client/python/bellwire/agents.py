"""Stepping: many agents in one message, or one agent with plain numbers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellwire import tensors
from bellwire.connection import Connection
from bellwire.errors import invalid
from bellwire.spaces import Space, as_batch
from bellwire.stream import StepStream
from bellwire.tensors import Array, as_array
from bellwire.v1 import learning_service_pb2 as pb

FIRST, MID, TERMINATED, TRUNCATED = (
    pb.STEP_KIND_FIRST,
    pb.STEP_KIND_MID,
    pb.STEP_KIND_TERMINATED,
    pb.STEP_KIND_TRUNCATED,
)


class Agents:
    """The agents of one simulator, for one thread at a time. Use it in a `with` block, or `close` it.

    Each argument has a row for each agent. `ids` are integers, and 0, 1, 2... if left out.
    In `masks`, true means that an action is allowed.
    """

    def __init__(
        self, connection: Connection, run: str, space: Space, realtime: bool, evaluate: bool
    ) -> None:
        self.observation_space = space
        self._stream = StepStream(connection, run)
        self._template = pb.StepRequest(run=run, realtime=bool(realtime), evaluate=bool(evaluate))
        self._reply = pb.StepResponse()

    @property
    def version(self) -> int:
        """The version that chose the latest actions."""
        return self._reply.version

    @property
    def log_probs(self) -> Array:
        """The log-probabilities of the latest actions."""
        return tensors.read(self._reply.log_probs, "log_probs").copy()

    def reset(
        self, observations: ArrayLike, *, ids: ArrayLike | None = None, masks: ArrayLike | None = None
    ) -> Array:
        """Begins an episode for each agent, and returns their actions."""
        return self.step(observations, None, first=True, ids=ids, masks=masks)

    def step(
        self,
        observations: ArrayLike,
        rewards: ArrayLike | None,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        *,
        first: ArrayLike = False,
        ids: ArrayLike | None = None,
        masks: ArrayLike | None = None,
        intrinsic_rewards: ArrayLike | None = None,
    ) -> Array:
        """Reports what followed each agent's last action, and returns the next ones.

        Rows where `first` is true begin an episode. Ignore the actions of rows that end one.
        """
        observations = as_batch(self.observation_space, observations, "observations")
        kinds = np.full(observations.shape[:1], MID, np.uint8)
        for kind, flags, name in (
            (TRUNCATED, truncated, "truncated"),
            (TERMINATED, terminated, "terminated"),
            (FIRST, first, "first"),
        ):
            flags = as_array(flags, name)
            if flags.shape not in ((), kinds.shape):
                raise invalid(f"{name} has shape {flags.shape}, but there are {kinds.size} observations")
            kinds[flags.astype(bool)] = kind
        return self.send(
            kinds, observations, rewards, ids=ids, masks=masks, intrinsic_rewards=intrinsic_rewards
        )

    def send(
        self,
        kinds: ArrayLike,
        observations: ArrayLike,
        rewards: ArrayLike | None,
        *,
        ids: ArrayLike | None = None,
        masks: ArrayLike | None = None,
        intrinsic_rewards: ArrayLike | None = None,
    ) -> Array:
        """`step`, with the contract's StepKind for each row in place of the flags."""
        request = pb.StepRequest()
        request.CopyFrom(self._template)
        tensors.write(request.kinds, kinds, "kinds")
        tensors.write(request.observations, observations, "observations")
        tensors.write(request.rewards, rewards, "rewards")
        tensors.write(request.agent_ids, ids, "ids")
        tensors.write(request.masks, masks, "masks")
        tensors.write(request.intrinsic_rewards, intrinsic_rewards, "intrinsic_rewards")
        self._reply = self._stream.send(request)
        return tensors.read(self._reply.actions, "actions").copy()

    def close(self) -> None:
        """Leaves the run. Open episodes are cut, and bootstrap from their last observation."""
        self._stream.close()

    def __enter__(self) -> "Agents":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Agent:
    """One agent. Its action is an int for a Discrete space, and an array for a Box."""

    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    @property
    def version(self) -> int:
        """The version that chose the latest action."""
        return self._agents.version

    @property
    def log_prob(self) -> float:
        """The log-probability of the latest action."""
        return float(self._agents.log_probs[0])

    def reset(self, observation: ArrayLike, *, mask: ArrayLike | None = None) -> Any:
        """Begins an episode, and returns its first action."""
        return self._send(FIRST, observation, 0.0, mask, None)

    def step(
        self,
        observation: ArrayLike,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        mask: ArrayLike | None = None,
        intrinsic_reward: float | None = None,
    ) -> Any:
        """Reports what followed the last action, and returns the next: None at the episode's end."""
        try:
            kind = TERMINATED if terminated else TRUNCATED if truncated else MID
        except ValueError as error:
            raise invalid("terminated and truncated must each be one flag; for many, use agents()") from error
        action = self._send(kind, observation, reward, mask, intrinsic_reward)
        return action if kind == MID else None

    def _send(
        self,
        kind: int,
        observation: ArrayLike,
        reward: float,
        mask: ArrayLike | None,
        intrinsic: float | None,
    ) -> Any:
        masks = None if mask is None else as_array(mask, "mask")[None]
        observations = as_array(observation, "observation")[None]
        actions = self._agents.send(
            np.array([kind], np.uint8), observations, [reward], masks=masks, intrinsic_rewards=intrinsic
        )
        return actions.item() if actions.dtype.kind == "i" and actions.ndim == 1 else actions[0]

    def close(self) -> None:
        """Leaves the run. An open episode is cut, and bootstraps from its last observation."""
        self._agents.close()

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
