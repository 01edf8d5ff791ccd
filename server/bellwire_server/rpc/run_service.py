"""RunService."""

from google.protobuf import json_format

from bellwire import settings, spaces
from bellwire.errors import Error, too_much
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.rpc.columns import read_settings
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.runs import Identity, Runs

MAX_LISTED = 100_000


class RunService:
    DESCRIPTOR = pb.DESCRIPTOR.services_by_name["RunService"]

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        both = spaces.from_message(request.observation_space), spaces.from_message(request.action_space)
        run = await self._runs.create(request.name, *both, read_settings(request.settings))
        return pb.CreateRunResponse(run=_describe(run.identity, run))

    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        run = self._runs[request.run]
        return pb.GetRunResponse(run=_describe(run.identity, run))

    async def ListRuns(self, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(runs=[_describe(identity, run) for identity, run in self._runs.all()])

    async def DeleteRun(self, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        await self._runs.delete(request.run)
        return pb.DeleteRunResponse()

    async def CreateCheckpoint(self, request: pb.CreateCheckpointRequest) -> pb.CreateCheckpointResponse:
        saved = await self._runs.checkpoint(request.run)
        checkpoint = pb.Checkpoint(version=saved.version, steps=saved.steps)
        checkpoint.create_time.FromDatetime(saved.created_at)
        return pb.CreateCheckpointResponse(checkpoint=checkpoint)

    async def GetWeights(self, request: pb.GetWeightsRequest) -> pb.GetWeightsResponse:
        run = self._runs[request.run]
        return pb.GetWeightsResponse(safetensors=run.weights(), version=run.actor.version)

    async def SetWeights(self, request: pb.SetWeightsRequest) -> pb.SetWeightsResponse:
        return pb.SetWeightsResponse(version=await self._runs[request.run].set_weights(request.safetensors))

    async def ExportOnnx(self, request: pb.ExportOnnxRequest) -> pb.ExportOnnxResponse:
        onnx, version = await self._runs.export(request.run)
        return pb.ExportOnnxResponse(onnx=onnx, version=version)

    async def ListEpisodes(self, request: pb.ListEpisodesRequest) -> pb.ListEpisodesResponse:
        episodes = await self._runs.episodes(request.run, _limit(request.limit), request.evaluation)
        names = list(pb.Episode.DESCRIPTOR.fields_by_name)
        return pb.ListEpisodesResponse(episodes=[{n: getattr(each, n) for n in names} for each in episodes])

    async def ListMetrics(self, request: pb.ListMetricsRequest) -> pb.ListMetricsResponse:
        metrics = await self._runs.metrics(request.run, _limit(request.limit))
        return pb.ListMetricsResponse(metrics=[metric._asdict() for metric in metrics])


def _limit(limit: int) -> int:
    if limit > MAX_LISTED:
        raise too_much(f"limit is {limit:,}, and the most is {MAX_LISTED:,}")
    return limit or 1000


def _describe(identity: Identity, run: Run | Error) -> pb.Run:
    """A run that cannot be served is listed with the reason."""
    message = pb.Run(name=identity.name, settings=settings.to_message(identity.settings))
    json_format.ParseDict(identity.observation_space, message.observation_space)
    json_format.ParseDict(identity.action_space, message.action_space)
    message.create_time.FromDatetime(identity.created_at)
    if isinstance(run, Error):
        message.problem = run.message
        return message
    progress = pb.Run(
        device=run.device.type,
        **run.counts._asdict(),
        learned=run.progress.learned,
        waiting=run.waiting,
        dropped=run.dropped,
        mean_return=run.history.training.mean_return,
        evaluation_return=run.history.evaluation.mean_return,
        metrics=run.progress.metrics,
        problem=run.problem,
        arms=_arms(run),
        cut_episodes=run.progress.cut_episodes,
    )
    message.MergeFrom(progress)
    return message


def _arms(run: Run) -> list[pb.Arm]:
    arms, minds = run.actor.model.arms, run.actor.minds
    if minds is None or isinstance(gammas := arms.gammas(run.blueprint.rule.gamma), int | float):
        return []
    return [
        pb.Arm(beta=beta, gamma=gamma, episodes=episodes, mean_return=mean if episodes else None)
        for beta, gamma, episodes, mean in zip(
            arms.betas.tolist(), gammas.tolist(), *minds.bandit.standings(), strict=False
        )
    ]
