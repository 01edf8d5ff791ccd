"""The calls that act with a version of a run, or query it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from bellwire import batches, spaces
from bellwire.agents import AsyncAgent, AsyncAgents
from bellwire.arguments import whole
from bellwire.batches import Batch
from bellwire.connection import Connection
from bellwire.errors import invalid
from bellwire.play import Played, Script, play
from bellwire.results import Policy, Values
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2


class AsyncVersion:
    """A handle that acts with and queries a run's current version or, if `Run.at` made it, a checkpoint."""

    def __init__(self, connection: Connection, message: run_service_pb2.Run, checkpoint: str = "") -> None:
        self._connection = connection
        self._message = message
        self._call = connection.call
        self.name = message.name
        self._run_and_checkpoint: dict[str, Any] = {"run": self.name, "checkpoint": checkpoint}
        self.observation_space = spaces.from_message(message.observation_space)
        self.action_space = spaces.from_message(message.action_space)

    def agents(self, *, realtime: bool = False, evaluate: bool = False, arm: int = 0) -> AsyncAgents:
        """Opens a simulator that steps many agents in one message.

        A `realtime` simulator never waits for the learner. With `evaluate`, the agents act greedily by the
        given `arm`: the run does not learn from their steps, and reports their returns separately.
        """
        template = learning_service_pb2.StepRequest(
            **self._run_and_checkpoint,
            realtime=bool(realtime),
            evaluate=bool(evaluate),
            arm=whole(arm, "arm", least=0),
        )
        return AsyncAgents(self._connection, template, self.observation_space, self.action_space)

    def agent(self, *, realtime: bool = False, evaluate: bool = False, arm: int = 0) -> AsyncAgent:
        """Opens a simulator with one agent."""
        return AsyncAgent(self.agents(realtime=realtime, evaluate=evaluate, arm=arm))

    async def play(
        self,
        env: Any,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        target_return: float | None = None,
        seed: int | None = None,
        evaluate: bool = False,
        arm: int = 0,
        others: "Mapping[Any, AsyncVersion | Script] | None" = None,
        progress: Callable[[Played], object] | None = None,
    ) -> Played:
        """Drives a Gymnasium or PettingZoo env, or a list of them, calling `progress` after each step.

        It stops after `steps` transitions or `episodes` episodes, or once the last 100 episodes
        average `target_return`, whichever comes first. `seed` seeds the environment.

        This run plays all agents but those that `others` maps to another run, or to a function from an
        observation and a mask to an action. Steps and returns are those of its own agents.
        """
        others = others or {}
        if not (
            isinstance(others, Mapping)
            and all(isinstance(p, AsyncVersion) or callable(p) for p in others.values())
        ):
            raise invalid("others must map agents to runs, or to functions of an observation and a mask")
        async with contextlib.AsyncExitStack() as stack:
            runs = [self, *(player for player in others.values() if isinstance(player, AsyncVersion))]
            opened = {
                run: await stack.enter_async_context(
                    run.agents(evaluate=evaluate, arm=arm if run is self else 0)
                )
                for run in dict.fromkeys(runs)
            }
            players = {
                agent: opened[player] if isinstance(player, AsyncVersion) else player
                for agent, player in others.items()
            }
            return await play(opened[self], players, env, steps, episodes, target_return, seed, progress)

    async def values(
        self,
        observations: Batch,
        *,
        masks: Batch = None,
        actions: Batch = None,
        states: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        arm: int = 0,
    ) -> Values:
        """Returns the critic's estimates for a batch of observations, in reward units.

        Unless the action is one Discrete, a Q critic values the `actions` passed. A run with memory goes on
        from the recurrent `states` of an earlier answer. With `lengths`, the observations are histories of
        those lengths laid end to end, and there is one answer for the last observation of each. In a run with
        several policies, `arm` chooses one.
        """
        request = query_service_pb2.GetValuesRequest(
            **self._run_and_checkpoint, arm=whole(arm, "arm", least=0)
        )
        batches.write(request.actions, batches.gather(self.action_space, actions, "actions"), "actions")
        return Values.from_message(
            await self._query("GetValues", request, observations, masks, states, lengths)
        )

    async def policy(
        self,
        observations: Batch,
        *,
        masks: Batch = None,
        states: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        arm: int = 0,
    ) -> Policy:
        """Returns the action probabilities and greedy actions. The arguments are those of `values`."""
        request = query_service_pb2.GetPolicyRequest(
            **self._run_and_checkpoint, arm=whole(arm, "arm", least=0)
        )
        reply = await self._query("GetPolicy", request, observations, masks, states, lengths)
        actions, probs, mean, std = (
            batches.read(getattr(reply, name), self.action_space)
            for name in ("actions", "probs", "mean", "std")
        )
        return Policy(reply.version, actions, probs, mean, std, batches.read(reply.states, spaces.Box()))

    async def _query(
        self, call: str, request: Any, observations: Batch, masks: Batch, states: object, lengths: object
    ) -> Any:
        observations = batches.gather(self.observation_space, observations, "observations")
        batches.write(request.observations, observations, "observations")
        batches.write(request.masks, batches.gather_masks(self.action_space, masks), "masks")
        batches.write(request.states, states, "states")
        batches.write(request.lengths, lengths, "lengths")
        return await self._call(call, request)

    async def weights(self) -> bytes:
        """Returns the weights and normalisers, as the contents of a safetensors file."""
        request = run_service_pb2.GetWeightsRequest(**self._run_and_checkpoint)
        return bytes((await self._call("GetWeights", request)).safetensors)

    async def export_onnx(self) -> bytes:
        """Returns the policy and the critic, as the contents of an ONNX file."""
        request = run_service_pb2.ExportOnnxRequest(**self._run_and_checkpoint)
        return bytes((await self._call("ExportOnnx", request)).onnx)
