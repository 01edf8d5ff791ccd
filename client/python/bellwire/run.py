"""The calls that train, inspect and checkpoint a run on a server."""

import uuid
from pathlib import Path
from typing import Any

from bellwire import experience, transfers
from bellwire import settings as wire_settings
from bellwire.arguments import checkpoint_of, text, whole
from bellwire.errors import invalid
from bellwire.experience import Data
from bellwire.results import Checkpoint, Episode, Metric, RunInfo, Targets, Update
from bellwire.stream import Stream
from bellwire.v1 import learning_service_pb2, query_service_pb2, run_service_pb2
from bellwire.version import AsyncVersion


class AsyncRun(AsyncVersion):
    """A handle on a run, from a client's `create_run` or `run`. Tasks may share it."""

    def at(self, checkpoint: str | int | Checkpoint) -> AsyncVersion:
        """Returns a handle that queries a checkpoint, or acts greedily with it.

        A name is looked up again on every call, so the handle follows the name if it is moved.
        """
        return AsyncVersion(self._connection, self._message, checkpoint_of(checkpoint))

    async def send(self, data: Data, *, version: int | None = None) -> None:
        """Adds trajectories, or loose transitions, to the run's experience: all of them or none.

        If one of this run's versions chose the actions, `version` says which.
        """
        request = learning_service_pb2.SendTrajectoriesRequest(run=self.name, request_id=uuid.uuid4().hex)
        if version is not None:
            request.version = whole(version, "version", least=0, bits=63)
        experience.write(request.experience, data, self.observation_space, self.action_space)
        stream = Stream(self._connection, "SendTrajectories")
        await stream.send(request)
        await stream.close()

    async def update(self, /, data: Data | None = None, *, steps: int = 1, **settings: Any) -> Update:
        """Makes `steps` updates from `data` alone, or from the run's experience if there is no `data`.

        `settings` change the rule for this update only, as in `rule="td", learning_rate=0.1`.
        """
        request = learning_service_pb2.UpdateRequest(
            run=self.name,
            request_id=uuid.uuid4().hex,
            steps=whole(steps, "steps"),
            settings=wire_settings.to_message(settings),
        )
        if data is not None:
            experience.write(request.experience, data, self.observation_space, self.action_space)
        return Update.from_message(await self._call("Update", request))

    async def targets(self, /, data: Data, *, arm: int = 0, **settings: Any) -> Targets:
        """Computes the targets that `update` would use for `data`, without changing the run.

        They come from the learner's own weights, which may differ from those that are acting.
        """
        request = query_service_pb2.ComputeTargetsRequest(
            run=self.name, settings=wire_settings.to_message(settings), arm=whole(arm, "arm", least=0)
        )
        experience.write(request.experience, data, self.observation_space, self.action_space)
        return Targets.from_message(await self._call("ComputeTargets", request))

    async def info(self) -> RunInfo:
        """Returns the run's settings and progress."""
        request = run_service_pb2.GetRunRequest(run=self.name)
        return RunInfo.from_message((await self._call("GetRun", request)).run)

    async def change(self, /, *, paused: bool | None = None, **settings: Any) -> RunInfo:
        """Changes live settings. A `paused` run acts and collects, but learns only on `update`."""
        request = run_service_pb2.ChangeRunRequest(
            run=self.name,
            settings=wire_settings.to_message(settings),
        )
        if paused is not None:
            request.paused = bool(paused)
        return RunInfo.from_message((await self._call("ChangeRun", request)).run)

    async def checkpoint(self, name: str = "") -> Checkpoint:
        """Takes a checkpoint, gives it the `name` if there is one, and returns once it is on disk."""
        request = run_service_pb2.CreateCheckpointRequest(
            run=self.name, name=text(name, "a checkpoint's name")
        )
        return Checkpoint.from_message((await self._call("CreateCheckpoint", request)).checkpoint)

    async def checkpoints(self) -> list[Checkpoint]:
        """Lists the run's checkpoints, oldest first."""
        reply = await self._call("ListCheckpoints", run_service_pb2.ListCheckpointsRequest(run=self.name))
        return [Checkpoint.from_message(each) for each in reply.checkpoints]

    async def name_checkpoint(self, name: str, checkpoint: str | int | Checkpoint | None) -> None:
        """Moves a name to a checkpoint atomically. If `checkpoint` is None, the name is removed."""
        request = run_service_pb2.NameCheckpointRequest(
            run=self.name,
            name=text(name, "a checkpoint's name"),
            checkpoint="" if checkpoint is None else checkpoint_of(checkpoint),
        )
        await self._call("NameCheckpoint", request)

    async def delete_checkpoint(self, checkpoint: str | int | Checkpoint) -> None:
        """Stops keeping a checkpoint that has no name."""
        request = run_service_pb2.DeleteCheckpointRequest(run=self.name, checkpoint=checkpoint_of(checkpoint))
        await self._call("DeleteCheckpoint", request)

    async def restore(self, checkpoint: str | int | Checkpoint) -> int:
        """Restores a checkpoint's weights and optimiser as a new version, and returns that version."""
        request = run_service_pb2.RestoreRunRequest(run=self.name, checkpoint=checkpoint_of(checkpoint))
        return int((await self._call("RestoreRun", request)).version)

    async def fork(
        self, /, name: str, checkpoint: str | int | Checkpoint | None = None, **settings: Any
    ) -> "AsyncRun":
        """Creates a run called `name` from a checkpoint of this run. `settings` override this run's.

        Without a `checkpoint`, one is taken now and kept.
        """
        request = run_service_pb2.ForkRunRequest(
            run=self.name, name=text(name), settings=wire_settings.to_message(settings)
        )
        if checkpoint is not None:
            request.checkpoint = checkpoint_of(checkpoint)
        return AsyncRun(self._connection, (await self._call("ForkRun", request)).run)

    async def export_run(self, path: str | Path) -> None:
        """Writes all of the run to one file, for a client's `import_run`."""
        await transfers.download(self._connection, self.name, path)

    async def set_weights(self, safetensors: bytes) -> int:
        """Replaces some or all of the tensors that `weights` gives, and returns the new version."""
        if not isinstance(safetensors, bytes):
            raise invalid(
                f"weights must be the bytes of a safetensors file, not {type(safetensors).__name__}"
            )
        request = run_service_pb2.SetWeightsRequest(run=self.name, safetensors=safetensors)
        return int((await self._call("SetWeights", request)).version)

    async def episodes(self, limit: int = 1000, *, evaluation: bool = False) -> list[Episode]:
        """Lists the latest finished episodes of training, or of evaluation, oldest first."""
        request = run_service_pb2.ListEpisodesRequest(
            run=self.name, limit=whole(limit, "limit"), evaluation=bool(evaluation)
        )
        reply = await self._call("ListEpisodes", request)
        return [Episode.from_message(episode) for episode in reply.episodes]

    async def metrics(self, limit: int = 1000) -> list[Metric]:
        """Lists the latest measurements of learning, oldest first."""
        request = run_service_pb2.ListMetricsRequest(run=self.name, limit=whole(limit, "limit"))
        reply = await self._call("ListMetrics", request)
        return [Metric.from_message(metric) for metric in reply.metrics]
