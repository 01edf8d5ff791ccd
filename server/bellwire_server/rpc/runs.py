"""The calls that make, show, change and remove runs."""

from google.protobuf import json_format

from bellwire import settings, spaces
from bellwire.errors import Error, too_much
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.rpc.columns import read_id, read_settings
from bellwire_server.runs.registry import Identity, Runs
from bellwire_server.runs.run import Run
from bellwire_server.settings.spec import RunSpec
from bellwire_server.tasks import finish

MAX_LISTED = 100_000


class RunCalls:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def CreateRun(self, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
        run = await finish(self._runs.create(request.name, read_spec(request)))
        return pb.CreateRunResponse(run=_describe(run.identity, run))

    async def GetRun(self, request: pb.GetRunRequest) -> pb.GetRunResponse:
        run = self._runs[request.run].run
        return pb.GetRunResponse(run=_describe(run.identity, run))

    async def ListRuns(self, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        return pb.ListRunsResponse(runs=[_listed(identity, run) for identity, run in self._runs.all()])

    async def ChangeRun(self, request: pb.ChangeRunRequest) -> pb.ChangeRunResponse:
        stored, paused = self._runs[request.run], request.paused if request.HasField("paused") else None
        await finish(stored.change(read_settings(request.settings), paused))
        return pb.ChangeRunResponse(run=_describe(stored.run.identity, stored.run))

    async def DeleteRun(self, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        await finish(self._runs.delete(request.run))
        return pb.DeleteRunResponse()

    async def ForkRun(self, request: pb.ForkRunRequest) -> pb.ForkRunResponse:
        settings = read_settings(request.settings)
        run = await finish(self._runs.fork(request.run, request.checkpoint, request.name, settings))
        return pb.ForkRunResponse(run=_describe(run.identity, run))

    async def ExportRun(self, request: pb.ExportRunRequest) -> pb.ExportRunResponse:
        stored, transfer = self._runs[request.run], read_id(request.transfer_id, "transfer_id")
        return pb.ExportRunResponse(data=await finish(stored.export(transfer, request.offset)))

    async def ImportRun(self, request: pb.ImportRunRequest) -> pb.ImportRunResponse:
        transfer = read_id(request.transfer_id, "transfer_id")
        run = await finish(self._runs.take_piece(request.name, transfer, request.offset, request.data))
        return pb.ImportRunResponse(run=_describe(run.identity, run) if run else None)

    async def ListEpisodes(self, request: pb.ListEpisodesRequest) -> pb.ListEpisodesResponse:
        episodes = await self._runs[request.run].episodes(_limit(request.limit), request.evaluation)
        names = list(pb.Episode.DESCRIPTOR.fields_by_name)
        return pb.ListEpisodesResponse(episodes=[{n: getattr(each, n) for n in names} for each in episodes])

    async def ListMetrics(self, request: pb.ListMetricsRequest) -> pb.ListMetricsResponse:
        metrics = await self._runs[request.run].metrics(_limit(request.limit))
        return pb.ListMetricsResponse(metrics=[metric._asdict() for metric in metrics])


def read_spec(request: pb.CreateRunRequest) -> RunSpec:
    both = spaces.from_message(request.observation_space), spaces.from_message(request.action_space)
    return RunSpec.create(*both, read_settings(request.settings))


def _limit(limit: int) -> int:
    if limit > MAX_LISTED:
        raise too_much(f"limit is {limit:,}, and the most is {MAX_LISTED:,}")
    return limit or 1000


def _listed(identity: Identity, run: Run | Error) -> pb.Run:
    """One run's damaged state must not fail the listing of all."""
    try:
        return _describe(identity, run)
    except Exception as error:
        message = pb.Run(name=identity.name, problem=f"the run cannot be described: {error!r:.300}")
        if isinstance(run, Error):
            message.problem = run.message
        return message


def _describe(identity: Identity, run: Run | Error) -> pb.Run:
    """A run that cannot be served is listed with the reason."""
    in_force = identity.settings if isinstance(run, Error) else run.spec.in_force()
    known = {name: value for name, value in in_force.items() if name in settings.FIELDS}
    message = pb.Run(name=identity.name, settings=settings.to_message(known), paused=identity.paused)
    json_format.ParseDict(identity.observation_space, message.observation_space)
    json_format.ParseDict(identity.action_space, message.action_space)
    message.create_time.FromDatetime(identity.created_at)
    if isinstance(run, Error):
        message.problem = run.message
        # A client could not read a listing that had a damaged space in it.
        for space in (message.observation_space, message.action_space):
            spaces.from_message(space)
        return message
    run.update_peak()
    progress = pb.Run(
        device=run.device.type,
        **run.counts._asdict(),
        learned=run.progress.learned,
        waiting=run.waiting,
        dropped=run.dropped,
        outliers=run.progress.outliers,
        mean_return=run.history.training.mean_return,
        evaluation_return=run.history.evaluation.mean_return,
        metrics=run.progress.metrics,
        problem=run.problem,
        steps_per_second=run.history.steps_per_second,
        arms=_arms(run),
        cut_episodes=run.progress.cut_episodes,
    )
    message.MergeFrom(progress)
    return message


def _arms(run: Run) -> list[pb.Arm]:
    arms, minds = run.actor.model.arms, run.actor.minds
    if minds is None or isinstance(gammas := arms.gammas(run.spec.settings.gamma), int | float):
        return []
    return [
        pb.Arm(beta=beta, gamma=gamma, episodes=episodes, mean_return=mean if episodes else None)
        for beta, gamma, episodes, mean in zip(
            arms.betas.tolist(), gammas.tolist(), *minds.bandit.standings(), strict=False
        )
    ]
