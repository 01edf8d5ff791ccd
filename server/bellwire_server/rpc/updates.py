"""The calls that bring experience to a run's learner."""

from bellwire import tensors
from bellwire.v1 import learning_service_pb2 as pb
from bellwire.v1.query_service_pb2 import ComputeTargetsRequest, ComputeTargetsResponse
from bellwire_server.rpc.columns import read_arm, read_id, read_settings, write_all
from bellwire_server.rpc.uploads import read_upload
from bellwire_server.runs.registry import Runs


class UpdateCalls:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def SendTrajectories(self, request: pb.SendTrajectoriesRequest) -> pb.SendTrajectoriesResponse:
        stored, version = self._runs[request.run], request.version if request.HasField("version") else None
        upload = read_upload(stored.run, request.experience, version)
        await stored.upload(read_id(request.request_id, "request_id"), upload, version)
        return pb.SendTrajectoriesResponse(request_id=request.request_id, transitions=upload.tape.transitions)

    async def Update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        run, request_id = self._runs[request.run].run, read_id(request.request_id, "request_id")
        tape = read_upload(run, request.experience).tape if request.HasField("experience") else None
        version, metrics, errors = await run.update(
            request_id, read_settings(request.settings), tape, request.steps or 1
        )
        reply = pb.UpdateResponse(version=version, metrics=metrics)
        tensors.write(reply.td_errors, errors, "td_errors")
        return reply

    async def ComputeTargets(self, request: ComputeTargetsRequest) -> ComputeTargetsResponse:
        run = self._runs[request.run].run
        version, columns = await run.targets(
            read_settings(request.settings),
            read_upload(run, request.experience).tape,
            read_arm(run, request.arm),
        )
        reply = ComputeTargetsResponse(version=version)
        write_all(reply, columns)
        return reply
