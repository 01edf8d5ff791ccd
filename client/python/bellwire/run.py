"""A run on a server: stepping it, updating it and asking it questions."""

import uuid
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from bellwire import experience, spaces, tensors
from bellwire import settings as wire_settings
from bellwire.agents import Agent, Agents
from bellwire.connection import Connection
from bellwire.errors import invalid
from bellwire.experience import Data
from bellwire.play import Played, play
from bellwire.results import Checkpoint, Episode, Metric, Policy, RunInfo, Targets, Update, Values
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2


class Run:
    """A handle on a run, from `Client.create_run` or `Client.run`. Threads may share it."""

    def __init__(self, connection: Connection, message: run_service_pb2.Run) -> None:
        self._connection = connection
        self._call = connection.call
        self.name = message.name
        self.observation_space = spaces.from_message(message.observation_space)
        self.action_space = spaces.from_message(message.action_space)

    def agents(self, *, realtime: bool = False, evaluate: bool = False) -> Agents:
        """Opens a simulator that steps many agents in one message.

        A `realtime` one is never slowed for the learner. One that is to `evaluate` acts greedily
        and teaches nothing.
        """
        return Agents(self._connection, self.name, self.observation_space, realtime, evaluate)

    def agent(self, *, realtime: bool = False, evaluate: bool = False) -> Agent:
        """Opens a simulator with one agent."""
        return Agent(self.agents(realtime=realtime, evaluate=evaluate))

    def play(
        self,
        env: Any,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        target_return: float | None = None,
        seed: int | None = None,
        evaluate: bool = False,
        progress: Callable[[Played], object] | None = None,
    ) -> Played:
        """Drives a plain or a vector Gymnasium environment, calling `progress` after each step.

        It stops after `steps` transitions or `episodes` episodes, or once the last 100 episodes
        average `target_return`, whichever comes first. `seed` seeds the environment.
        """
        with self.agents(evaluate=evaluate) as agents:
            return play(agents, env, steps, episodes, target_return, seed, progress)

    def send(self, data: Data, *, version: int | None = None) -> None:
        """Adds trajectories, or loose transitions, to the run's experience: all of them or none.

        `version` is the run's version that chose the actions, if it was one.
        """
        request = learning_service_pb2.SendTrajectoriesRequest(run=self.name, request_id=uuid.uuid4().hex)
        if version is not None:
            request.version = _count(version, "version", least=0, bits=63)
        experience.write(request.experience, data, self.observation_space)
        self._call(lambda one: list(self._connection.learning.SendTrajectories(iter([one]))), request)

    def update(self, data: Data | None = None, *, steps: int = 1, **settings: Any) -> Update:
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
            experience.write(request.experience, data, self.observation_space)
        return Update.from_message(self._call(self._connection.learning.Update, request))

    def targets(self, data: Data, **settings: Any) -> Targets:
        """What `update` would learn from `data`, by the learner's own weights. Nothing changes."""
        request = query_service_pb2.ComputeTargetsRequest(
            run=self.name, settings=wire_settings.to_message(settings)
        )
        experience.write(request.experience, data, self.observation_space)
        return Targets.from_message(self._call(self._connection.queries.ComputeTargets, request))

    def values(
        self, observations: ArrayLike, *, masks: ArrayLike | None = None, actions: ArrayLike | None = None
    ) -> Values:
        """The critic's estimates for a batch of observations, in reward units.

        A Q critic over Box actions gives `q` for the `actions` that are passed.
        """
        request = query_service_pb2.GetValuesRequest(run=self.name)
        tensors.write(request.actions, actions, "actions")
        return Values.from_message(
            self._ask(self._connection.queries.GetValues, request, observations, masks)
        )

    def policy(self, observations: ArrayLike, *, masks: ArrayLike | None = None) -> Policy:
        """The action probabilities and greedy actions for a batch of observations."""
        request = query_service_pb2.GetPolicyRequest(run=self.name)
        return Policy.from_message(
            self._ask(self._connection.queries.GetPolicy, request, observations, masks)
        )

    def _ask(self, method: Any, request: Any, observations: ArrayLike, masks: ArrayLike | None) -> Any:
        batch = spaces.as_batch(self.observation_space, observations, "observations")
        tensors.write(request.observations, batch, "observations")
        tensors.write(request.masks, masks, "masks")
        return self._call(method, request)

    def info(self) -> RunInfo:
        """The run's settings and progress."""
        request = run_service_pb2.GetRunRequest(run=self.name)
        return RunInfo.from_message(self._call(self._connection.runs.GetRun, request).run)

    def checkpoint(self) -> Checkpoint:
        """Saves the run, and returns once it is on disk."""
        request = run_service_pb2.CreateCheckpointRequest(run=self.name)
        return Checkpoint.from_message(self._call(self._connection.runs.CreateCheckpoint, request).checkpoint)

    def weights(self) -> bytes:
        """The weights and normalisers that are acting now, as the contents of a safetensors file."""
        request = run_service_pb2.GetWeightsRequest(run=self.name)
        return bytes(self._call(self._connection.runs.GetWeights, request).safetensors)

    def set_weights(self, safetensors: bytes) -> int:
        """Replaces some or all of the tensors that `weights` gives, and returns the new version."""
        if not isinstance(safetensors, bytes):
            raise invalid(
                f"weights must be the bytes of a safetensors file, not {type(safetensors).__name__}"
            )
        request = run_service_pb2.SetWeightsRequest(run=self.name, safetensors=safetensors)
        return int(self._call(self._connection.runs.SetWeights, request).version)

    def episodes(self, limit: int = 1000) -> list[Episode]:
        """The latest finished training episodes, oldest first."""
        request = run_service_pb2.ListEpisodesRequest(run=self.name, limit=_count(limit, "limit"))
        reply = self._call(self._connection.runs.ListEpisodes, request)
        return [Episode.from_message(episode) for episode in reply.episodes]

    def metrics(self, limit: int = 1000) -> list[Metric]:
        """The latest measurements of learning, oldest first."""
        request = run_service_pb2.ListMetricsRequest(run=self.name, limit=_count(limit, "limit"))
        reply = self._call(self._connection.runs.ListMetrics, request)
        return [Metric.from_message(metric) for metric in reply.metrics]


def _count(value: Any, name: str, least: int = 1, bits: int = 32) -> int:
    if not (hasattr(value, "__index__") and least <= value < 2**bits):
        raise invalid(f"{name} must be a whole number from {least} to 2^{bits}, not {value!r:.60}")
    return int(value)
