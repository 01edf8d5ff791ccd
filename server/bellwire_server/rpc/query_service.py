"""QueryService."""

from bellwire import tensors
from bellwire.spaces import Box
from bellwire.tensors import Array
from bellwire.v1 import query_service_pb2 as pb
from bellwire_server.rpc.columns import Reader, write_actions
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.runs import Runs


class QueryService:
    DESCRIPTOR = pb.DESCRIPTOR.services_by_name["QueryService"]

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def GetValues(self, request: pb.GetValuesRequest) -> pb.GetValuesResponse:
        run = self._runs[request.run]
        reply = pb.GetValuesResponse(version=run.actor.version)
        for name, column in run.actor.values(*_decode(run, request)).items():
            tensors.write(getattr(reply, name), column, name)
        return reply

    async def GetPolicy(self, request: pb.GetPolicyRequest) -> pb.GetPolicyResponse:
        run = self._runs[request.run]
        space, columns = run.blueprint.action_space, run.actor.policy(*_decode(run, request))
        reply = pb.GetPolicyResponse(version=run.actor.version)
        write_actions(reply.actions, columns.pop("actions"), space)
        for name, column in columns.items():
            shaped = column.reshape(-1, *space.shape) if isinstance(space, Box) else column
            tensors.write(getattr(reply, name), shaped, name)
        return reply


def _decode(run: Run, request: pb.GetValuesRequest | pb.GetPolicyRequest) -> tuple[Array, Array | None]:
    reader = Reader(run)
    observations = reader.points(request.observations, "observation", run.blueprint.observation_space)
    return observations, reader.masks(request.masks) if request.HasField("masks") else None
