"""Stepping by a version of a run, and asking it questions."""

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
    """Whichever version of a run is acting or, from the run's `at`, a checkpoint."""

    def __init__(self, connection: Connection, message: run_service_pb2.Run, checkpoint: str = "") -> None:
        self._connection, self._message, self._call = connection, message, connection.call
        self.name = message.name
        self._which: dict[str, Any] = {"run": self.name, "checkpoint": checkpoint}
        self.observation_space = spaces.from_message(message.observation_space)
        self.action_space = spaces.from_message(message.action_space)

    def agents(self, *, realtime: bool = False, evaluate: bool = False, arm: int = 0) -> AsyncAgents:
        """Opens a simulator that steps many agents in one message.

        A `realtime` one is never slowed for the learner. One that is to `evaluate` acts greedily,
        by the `arm` that is named. It teaches nothing, and is reported apart.
        """
        template = learning_service_pb2.StepRequest(
            **self._which, realtime=bool(realtime), evaluate=bool(evaluate), arm=whole(arm, "arm", least=0)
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
        """The critic's estimates for a batch of observations, in reward units.

        A Q critic over Box actions gives `q` for the `actions` that are passed. A run with memory goes on
        from the `states` of an earlier answer. With `lengths`, the observations are histories end to end,
        and the answer is for the last of each.
        """
        request = query_service_pb2.GetValuesRequest(**self._which, arm=whole(arm, "arm", least=0))
        batches.write(request.actions, batches.gather(self.action_space, actions, "actions"), "actions")
        return Values.from_message(
            await self._ask("GetValues", request, observations, masks, states, lengths)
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
        """The action probabilities and greedy actions for a batch of observations, given as to `values`."""
        request = query_service_pb2.GetPolicyRequest(**self._which, arm=whole(arm, "arm", least=0))
        reply = await self._ask("GetPolicy", request, observations, masks, states, lengths)
        actions, probs, mean, std = (
            batches.read(getattr(reply, name), self.action_space)
            for name in ("actions", "probs", "mean", "std")
        )
        return Policy(reply.version, actions, probs, mean, std, batches.read(reply.states, spaces.Box()))

    async def _ask(
        self, call: str, request: Any, observations: Batch, masks: Batch, states: object, lengths: object
    ) -> Any:
        observations = batches.gather(self.observation_space, observations, "observations")
        batches.write(request.observations, observations, "observations")
        batches.write(request.masks, batches.gather_masks(self.action_space, masks), "masks")
        batches.write(request.states, states, "states")
        batches.write(request.lengths, lengths, "lengths")
        return await self._call(call, request)

    async def weights(self) -> bytes:
        """The weights and normalisers, as the contents of a safetensors file."""
        request = run_service_pb2.GetWeightsRequest(**self._which)
        return bytes((await self._call("GetWeights", request)).safetensors)

    async def export_onnx(self) -> bytes:
        """The policy and the critic, as the contents of an ONNX file."""
        request = run_service_pb2.ExportOnnxRequest(**self._which)
        return bytes((await self._call("ExportOnnx", request)).onnx)
