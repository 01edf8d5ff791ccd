"""A run on a server: stepping it, updating it and asking it questions."""

import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from bellwire import batches, experience, spaces
from bellwire import settings as wire_settings
from bellwire.agents import AsyncAgent, AsyncAgents
from bellwire.batches import Batch
from bellwire.connection import Connection
from bellwire.errors import invalid
from bellwire.experience import Data
from bellwire.play import Played, Script, play
from bellwire.results import Checkpoint, Episode, Metric, Policy, RunInfo, Targets, Update, Values
from bellwire.stream import Stream
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2


class AsyncRun:
    """A handle on a run, from a client's `create_run` or `run`. Tasks may share it."""

    def __init__(self, connection: Connection, message: run_service_pb2.Run) -> None:
        self._connection = connection
        self._call = connection.call
        self.name = message.name
        self.observation_space = spaces.from_message(message.observation_space)
        self.action_space = spaces.from_message(message.action_space)

    def agents(self, *, realtime: bool = False, evaluate: bool = False, arm: int = 0) -> AsyncAgents:
        """Opens a simulator that steps many agents in one message.

        A `realtime` one is never slowed for the learner. One that is to `evaluate` acts greedily,
        by the `arm` that is named. It teaches nothing, and is reported apart.
        """
        template = learning_service_pb2.StepRequest(
            run=self.name, realtime=bool(realtime), evaluate=bool(evaluate), arm=_count(arm, "arm", least=0)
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
        others: "Mapping[Any, AsyncRun | Script] | None" = None,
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
            and all(isinstance(p, AsyncRun) or callable(p) for p in others.values())
        ):
            raise invalid("others must map agents to runs, or to functions of an observation and a mask")
        async with contextlib.AsyncExitStack() as stack:
            runs = [self, *(player for player in others.values() if isinstance(player, AsyncRun))]
            opened = {
                run: await stack.enter_async_context(
                    run.agents(evaluate=evaluate, arm=arm if run is self else 0)
                )
                for run in dict.fromkeys(runs)
            }
            players = {
                agent: opened[player] if isinstance(player, AsyncRun) else player
                for agent, player in others.items()
            }
            return await play(opened[self], players, env, steps, episodes, target_return, seed, progress)

    async def send(self, data: Data, *, version: int | None = None) -> None:
        """Adds trajectories, or loose transitions, to the run's experience: all of them or none.

        `version` is the run's version that chose the actions, if it was one.
        """
        request = learning_service_pb2.SendTrajectoriesRequest(run=self.name, request_id=uuid.uuid4().hex)
        if version is not None:
            request.version = _count(version, "version", least=0, bits=63)
        experience.write(request.experience, data, self.observation_space, self.action_space)
        stream = Stream(self._connection, "SendTrajectories")
        await stream.send(request)
        await stream.close()

    async def update(self, /, data: Data | None = None, *, steps: int = 1, **settings: Any) -> Update:
        """Learns from just `data`, or else from the run's experience, `steps` times over.

        `settings` change the rule for this update only, as in `rule="td", learning_rate=0.1`.
        """
        request = learning_service_pb2.UpdateRequest(
            run=self.name,
            request_id=uuid.uuid4().hex,
            steps=_count(steps, "steps"),
            settings=wire_settings.to_message(settings),
        )
        if data is not None:
            experience.write(request.experience, data, self.observation_space, self.action_space)
        return Update.from_message(await self._call("Update", request))

    async def targets(self, /, data: Data, *, arm: int = 0, **settings: Any) -> Targets:
        """What `update` would learn from `data`, by the learner's own weights. Nothing changes."""
        request = query_service_pb2.ComputeTargetsRequest(
            run=self.name, settings=wire_settings.to_message(settings), arm=_count(arm, "arm", least=0)
        )
        experience.write(request.experience, data, self.observation_space, self.action_space)
        return Targets.from_message(await self._call("ComputeTargets", request))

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
        request = query_service_pb2.GetValuesRequest(run=self.name, arm=_count(arm, "arm", least=0))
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
        request = query_service_pb2.GetPolicyRequest(run=self.name, arm=_count(arm, "arm", least=0))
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

    async def info(self) -> RunInfo:
        """The run's settings and progress."""
        request = run_service_pb2.GetRunRequest(run=self.name)
        return RunInfo.from_message((await self._call("GetRun", request)).run)

    async def checkpoint(self) -> Checkpoint:
        """Saves the run, and returns once it is on disk."""
        request = run_service_pb2.CreateCheckpointRequest(run=self.name)
        return Checkpoint.from_message((await self._call("CreateCheckpoint", request)).checkpoint)

    async def weights(self) -> bytes:
        """The weights and normalisers that are acting now, as the contents of a safetensors file."""
        request = run_service_pb2.GetWeightsRequest(run=self.name)
        return bytes((await self._call("GetWeights", request)).safetensors)

    async def set_weights(self, safetensors: bytes) -> int:
        """Replaces some or all of the tensors that `weights` gives, and returns the new version."""
        if not isinstance(safetensors, bytes):
            raise invalid(
                f"weights must be the bytes of a safetensors file, not {type(safetensors).__name__}"
            )
        request = run_service_pb2.SetWeightsRequest(run=self.name, safetensors=safetensors)
        return int((await self._call("SetWeights", request)).version)

    async def export_onnx(self) -> bytes:
        """The policy and the critic that are acting now, as the contents of an ONNX file."""
        request = run_service_pb2.ExportOnnxRequest(run=self.name)
        return bytes((await self._call("ExportOnnx", request)).onnx)

    async def episodes(self, limit: int = 1000, *, evaluation: bool = False) -> list[Episode]:
        """The latest finished episodes of training, or of evaluation, oldest first."""
        request = run_service_pb2.ListEpisodesRequest(
            run=self.name, limit=_count(limit, "limit"), evaluation=bool(evaluation)
        )
        reply = await self._call("ListEpisodes", request)
        return [Episode.from_message(episode) for episode in reply.episodes]

    async def metrics(self, limit: int = 1000) -> list[Metric]:
        """The latest measurements of learning, oldest first."""
        request = run_service_pb2.ListMetricsRequest(run=self.name, limit=_count(limit, "limit"))
        reply = await self._call("ListMetrics", request)
        return [Metric.from_message(metric) for metric in reply.metrics]


def _count(value: Any, name: str, least: int = 1, bits: int = 32) -> int:
    if not (hasattr(value, "__index__") and least <= value < 2**bits):
        raise invalid(f"{name} must be a whole number from {least} to 2^{bits}, not {value!r:.60}")
    return int(value)
