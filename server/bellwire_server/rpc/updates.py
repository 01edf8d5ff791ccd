"""The calls that bring experience to a run's learner."""

from bellwire import tensors
from bellwire.v1 import learning_service_pb2 as pb
from bellwire.v1.query_service_pb2 import ComputeTargetsRequest, ComputeTargetsResponse
from bellwire_server.rpc.columns import read_arm, read_id, read_settings, write_all
from bellwire_server.rpc.uploads import read_upload
from bellwire_server.runs import uploads
from bellwire_server.runs.registry import Runs


async def send_trajectories(runs: Runs, request: pb.SendTrajectoriesRequest) -> pb.SendTrajectoriesResponse:
    run = runs[request.run]
    version = request.version if request.HasField("version") else None
    upload = read_upload(run, request.experience, version)
    await uploads.receive(run, read_id(request.request_id, "request_id"), upload, version)
    return pb.SendTrajectoriesResponse(request_id=request.request_id, transitions=upload.tape.transitions)


async def update(runs: Runs, request: pb.UpdateRequest) -> pb.UpdateResponse:
    run = runs[request.run]
    request_id = read_id(request.request_id, "request_id")
    tape = read_upload(run, request.experience).tape if request.HasField("experience") else None
    result = await run.update(request_id, read_settings(request.settings), tape, request.steps or 1)
    reply = pb.UpdateResponse(version=result.version, metrics=result.metrics)
    tensors.write(reply.td_errors, result.td_errors, "td_errors")
    return reply


async def compute_targets(runs: Runs, request: ComputeTargetsRequest) -> ComputeTargetsResponse:
    run = runs[request.run]
    settings = read_settings(request.settings)
    tape = read_upload(run, request.experience).tape
    targets = await run.targets(settings, tape, read_arm(run, request.arm))
    reply = ComputeTargetsResponse(version=targets.version)
    write_all(reply, targets.columns)
    return reply
