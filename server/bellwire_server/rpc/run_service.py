"""RunService."""

import asyncio

from bellwire import settings, spaces
from bellwire.errors import too_much
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.runs import Runs

MAX_LISTED = 100_000


class RunService:
    """Changes are shielded: one that a caller stops waiting for is still finished, never left halfway."""

    DESCRIPTOR = pb.DESCRIPTOR.services_by_name["RunService"]

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        both = spaces.from_message(request.observation_space), spaces.from_message(request.action_space)
        run = await asyncio.shield(
            self._runs.create(request.name, *both, settings.from_message(request.settings))
        )
        return pb.CreateRunResponse(run=_describe(run))

    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        return pb.GetRunResponse(run=_describe(self._runs[request.run]))

    async def ListRuns(self, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(runs=map(_describe, self._runs.all()))

    async def DeleteRun(self, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        await asyncio.shield(self._runs.delete(request.run))
        return pb.DeleteRunResponse()

    async def CreateCheckpoint(self, request: pb.CreateCheckpointRequest) -> pb.CreateCheckpointResponse:
        saved = await asyncio.shield(self._runs.checkpoint(request.run))
        checkpoint = pb.Checkpoint(version=saved.version, steps=saved.steps)
        checkpoint.create_time.FromDatetime(saved.created_at)
        return pb.CreateCheckpointResponse(checkpoint=checkpoint)

    async def GetWeights(self, request: pb.GetWeightsRequest) -> pb.GetWeightsResponse:
        run = self._runs[request.run]
        return pb.GetWeightsResponse(safetensors=run.weights(), version=run.actor.version)

    async def ListEpisodes(self, request: pb.ListEpisodesRequest) -> pb.ListEpisodesResponse:
        episodes = await self._runs.episodes(request.run, _limit(request.limit))
        return pb.ListEpisodesResponse(episodes=[episode._asdict() for episode in episodes])

    async def ListMetrics(self, request: pb.ListMetricsRequest) -> pb.ListMetricsResponse:
        metrics = await self._runs.metrics(request.run, _limit(request.limit))
        return pb.ListMetricsResponse(metrics=[metric._asdict() for metric in metrics])


def _limit(limit: int) -> int:
    if limit > MAX_LISTED:
        raise too_much(f"limit is {limit:,}, and the most is {MAX_LISTED:,}")
    return limit or 1000


def _describe(run: Run) -> pb.Run:
    message = pb.Run(
        name=run.identity.name,
        observation_space=spaces.to_message(run.blueprint.observation_space),
        action_space=spaces.to_message(run.blueprint.action_space),
        settings=settings.to_message(run.identity.settings),
        device=run.device.type,
        version=run.actor.version,
        updates=run.progress.updates,
        episodes=run.history.episodes,
        steps=run.history.steps,
        learned=run.progress.learned,
        waiting=run.waiting,
        dropped=run.dropped,
        mean_return=run.history.mean_return,
        metrics=run.progress.metrics,
        problem=run.problem,
    )
    message.create_time.FromDatetime(run.identity.created_at)
    return message
