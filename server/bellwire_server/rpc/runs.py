"""The calls that make, show, change and remove runs."""

from google.protobuf import json_format

from bellwire import settings, spaces
from bellwire.errors import too_much
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.rpc.columns import read_id, read_settings
from bellwire_server.runs import history, lifecycle
from bellwire_server.runs.registry import Runs, UnavailableRun
from bellwire_server.runs.run import Run
from bellwire_server.settings.spec import RunSpec
from bellwire_server.settings.table import Given
from bellwire_server.tasks import finish
from bellwire_storage.records import Identity

MAX_LISTED = 100_000


async def create_run(runs: Runs, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
    run = await finish(runs.create(request.name, read_spec(request)))
    return pb.CreateRunResponse(run=_describe(run))


async def get_run(runs: Runs, request: pb.GetRunRequest) -> pb.GetRunResponse:
    return pb.GetRunResponse(run=_describe(runs[request.run]))


async def list_runs(runs: Runs, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
    return pb.ListRunsResponse(runs=[_describe_for_listing(run) for run in runs.all()])


async def change_run(runs: Runs, request: pb.ChangeRunRequest) -> pb.ChangeRunResponse:
    run = runs[request.run]
    paused = request.paused if request.HasField("paused") else None
    await finish(lifecycle.change(run, read_settings(request.settings), paused))
    return pb.ChangeRunResponse(run=_describe(run))


async def delete_run(runs: Runs, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
    await finish(runs.delete(request.run))
    return pb.DeleteRunResponse()


async def fork_run(runs: Runs, request: pb.ForkRunRequest) -> pb.ForkRunResponse:
    given = read_settings(request.settings)
    run = await finish(runs.fork(request.run, request.checkpoint, request.name, given))
    return pb.ForkRunResponse(run=_describe(run))


async def export_run(runs: Runs, request: pb.ExportRunRequest) -> pb.ExportRunResponse:
    run = runs[request.run]
    transfer_id = read_id(request.transfer_id, "transfer_id")
    return pb.ExportRunResponse(data=await finish(lifecycle.export_chunk(run, transfer_id, request.offset)))


async def import_run(runs: Runs, request: pb.ImportRunRequest) -> pb.ImportRunResponse:
    transfer_id = read_id(request.transfer_id, "transfer_id")
    run = await finish(runs.import_chunk(request.name, transfer_id, request.offset, request.data))
    return pb.ImportRunResponse(run=_describe(run) if run else None)


async def list_episodes(runs: Runs, request: pb.ListEpisodesRequest) -> pb.ListEpisodesResponse:
    reply = pb.ListEpisodesResponse()
    for each in await history.list_episodes(runs[request.run], _limit(request.limit), request.evaluation):
        reply.episodes.add(
            number=each.number,
            merged=each.merged,
            total_reward=each.total_reward,
            length=each.length,
            steps=each.steps,
        )
    return reply


async def list_metrics(runs: Runs, request: pb.ListMetricsRequest) -> pb.ListMetricsResponse:
    reply = pb.ListMetricsResponse()
    for each in await history.list_metrics(runs[request.run], _limit(request.limit)):
        reply.metrics.add(name=each.name, value=each.value, steps=each.steps, version=each.version)
    return reply


def read_spec(request: pb.CreateRunRequest) -> RunSpec:
    observations = spaces.from_message(request.observation_space)
    actions = spaces.from_message(request.action_space)
    return RunSpec.create(observations, actions, read_settings(request.settings))


def _limit(limit: int) -> int:
    if limit > MAX_LISTED:
        raise too_much(f"limit is {limit:,}, and the most is {MAX_LISTED:,}")
    return limit or 1000


def _describe_for_listing(run: Run | UnavailableRun) -> pb.Run:
    """Describes a run without ever failing, so that one damaged run cannot hide the others."""
    try:
        return _describe(run) if isinstance(run, Run) else _describe_unavailable(run)
    except Exception as error:
        problem = f"the run cannot be described: {error!r:.300}"
        return pb.Run(name=run.identity.name, problem=problem if isinstance(run, Run) else run.error.message)


def _describe_unavailable(run: UnavailableRun) -> pb.Run:
    message = _describe_identity(run.identity, run.identity.settings)
    message.problem = run.error.message
    # Raise here if a space is damaged. If it were sent, the client would fail to decode the whole listing.
    for space in (message.observation_space, message.action_space):
        spaces.from_message(space)
    return message


def _describe_identity(identity: Identity, in_force: Given) -> pb.Run:
    known = {name: value for name, value in in_force.items() if name in settings.FIELDS}
    message = pb.Run(name=identity.name, settings=settings.to_message(known), paused=identity.paused)
    json_format.ParseDict(identity.observation_space, message.observation_space)
    json_format.ParseDict(identity.action_space, message.action_space)
    message.create_time.FromDatetime(identity.created_at)
    return message


def _describe(run: Run) -> pb.Run:
    run.update_peak()
    counts = run.counts
    figures = pb.Run(
        device=run.device.type,
        steps=counts.steps,
        episodes=counts.episodes,
        updates=counts.updates,
        version=counts.version,
        evaluations=counts.evaluations,
        learned=run.progress.learned,
        waiting=run.waiting,
        dropped=run.dropped,
        outliers=run.progress.outliers,
        mean_return=run.statistics.training.mean_return,
        evaluation_return=run.statistics.evaluation.mean_return,
        metrics=run.progress.metrics,
        problem=run.problem,
        steps_per_second=run.statistics.steps_per_second,
        arms=_describe_arms(run),
        cut_episodes=run.progress.cut_episodes,
    )
    message = _describe_identity(run.identity, run.spec.in_force())
    message.MergeFrom(figures)
    return message


def _describe_arms(run: Run) -> list[pb.Arm]:
    arms = run.actor.model.arms
    gammas = arms.gammas(run.spec.settings.gamma)
    # A run with one arm has a single γ, and lists no arms.
    if isinstance(gammas, int | float):
        return []
    counts, means = run.actor.episodes.bandit.standings()
    columns = zip(arms.betas.tolist(), gammas.tolist(), counts, means, strict=False)
    return [
        pb.Arm(beta=beta, gamma=gamma, episodes=episodes, mean_return=mean if episodes else None)
        for beta, gamma, episodes, mean in columns
    ]
