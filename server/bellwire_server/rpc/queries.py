"""The calls that ask a version."""

import numpy as np

from bellwire import tensors
from bellwire.errors import invalid
from bellwire.v1 import query_service_pb2 as pb
from bellwire_server.acting.snapshot import Question
from bellwire_server.rpc.columns import Reader, read_arm, write_all, write_nested
from bellwire_server.runs.front import Front, Fronts

# A history is gone through a step at a time, while other calls wait.
MAX_HISTORY = 10_000


class QueryCalls:
    def __init__(self, fronts: Fronts) -> None:
        self._fronts = fronts

    async def GetValues(self, request: pb.GetValuesRequest) -> pb.GetValuesResponse:
        run = await self._fronts(request.run)
        queries = await run.queries(request.checkpoint)
        question = _decode(run, request)
        if request.HasField("actions"):
            if run.spec.settings.critic != "q" or run.spec.actions.indexed:
                raise invalid("actions are for a Q critic over a Box; over a Discrete, q has every action")
            rows = len(question.observations if question.lengths is None else question.lengths)
            question = question._replace(actions=Reader(run, rows).actions(request.actions))
        reply = pb.GetValuesResponse(version=queries.version)
        write_all(reply, queries.values(question))
        return reply

    async def GetPolicy(self, request: pb.GetPolicyRequest) -> pb.GetPolicyResponse:
        run = await self._fronts(request.run)
        queries = await run.queries(request.checkpoint)
        reply = pb.GetPolicyResponse(version=queries.version)
        columns = queries.policy(_decode(run, request))
        tensors.write(reply.states, columns.pop("states", None), "states")
        for name, column in columns.items():
            write_nested(getattr(reply, name), run.spec.actions.unpack(name, column))
        return reply


def _decode(run: Front, request: pb.GetValuesRequest | pb.GetPolicyRequest) -> Question:
    reader, size, lengths = Reader(run), run.spec.settings.state_size, None
    if request.HasField("lengths"):
        if not size:
            raise invalid(
                f'run "{run.identity.name}" has no memory, so ask about the last observations alone'
            )
        lengths = reader.integers(request.lengths, "length", 1, MAX_HISTORY)
    observations = (reader if lengths is None else Reader(run, int(lengths.sum()))).observations(
        request.observations
    )
    masks = reader.masks(request.masks) if request.HasField("masks") else None
    states = np.zeros((reader.rows or 0, size), np.float32) if size else None
    if request.HasField("states"):
        states = reader.states(request.states)
    return Question(read_arm(run, request.arm), observations, masks, None, states, lengths)
