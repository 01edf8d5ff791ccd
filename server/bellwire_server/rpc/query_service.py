"""QueryService."""

from bellwire.errors import invalid
from bellwire.tensors import Array
from bellwire.v1 import query_service_pb2 as pb
from bellwire_server.rpc.columns import Reader, read_settings, write_all, write_nested
from bellwire_server.rpc.uploads import read_upload
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.runs import Runs


class QueryService:
    DESCRIPTOR = pb.DESCRIPTOR.services_by_name["QueryService"]

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def GetValues(self, request: pb.GetValuesRequest) -> pb.GetValuesResponse:
        run = self._runs[request.run]
        observations, masks = _decode(run, request)
        actions = None
        if request.HasField("actions"):
            if run.blueprint.model.critic != "q" or run.blueprint.actions.indexed:
                raise invalid("actions are for a Q critic over a Box; over a Discrete, q has every action")
            actions = Reader(run, len(observations)).actions(request.actions)
        reply = pb.GetValuesResponse(version=run.actor.version)
        write_all(reply, run.actor.values(observations, masks, actions))
        return reply

    async def GetPolicy(self, request: pb.GetPolicyRequest) -> pb.GetPolicyResponse:
        run = self._runs[request.run]
        reply = pb.GetPolicyResponse(version=run.actor.version)
        for name, column in run.actor.policy(*_decode(run, request)).items():
            write_nested(getattr(reply, name), run.blueprint.actions.unpack(name, column))
        return reply

    async def ComputeTargets(self, request: pb.ComputeTargetsRequest) -> pb.ComputeTargetsResponse:
        run = self._runs[request.run]
        version, columns = await run.targets(
            read_settings(request.settings), read_upload(run, request.experience).tape
        )
        reply = pb.ComputeTargetsResponse(version=version)
        write_all(reply, columns)
        return reply


def _decode(run: Run, request: pb.GetValuesRequest | pb.GetPolicyRequest) -> tuple[Array, Array | None]:
    reader = Reader(run)
    observations = reader.observations(request.observations)
    return observations, reader.masks(request.masks) if request.HasField("masks") else None
