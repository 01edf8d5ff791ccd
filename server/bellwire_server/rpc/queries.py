"""The calls that ask a version for its values or its policy."""

import numpy as np

from bellwire import tensors
from bellwire.errors import invalid
from bellwire.v1 import query_service_pb2 as pb
from bellwire_server.acting.snapshot import Query
from bellwire_server.rpc.columns import Reader, read_arm, write_all, write_nested
from bellwire_server.runs.stepping import FindRun, ServedRun

# A history's length is limited, as it is processed one step at a time while all other calls wait.
MAX_HISTORY = 10_000


async def get_values(find_run: FindRun, request: pb.GetValuesRequest) -> pb.GetValuesResponse:
    run = await find_run(request.run)
    snapshot = await run.snapshot(request.checkpoint)
    query = _read_query(run, request)
    if request.HasField("actions"):
        if run.spec.settings.critic != "q" or run.spec.actions.one_choice:
            raise invalid("actions are for a Q critic, and not over one Discrete, where q has every action")
        rows = len(query.observations if query.lengths is None else query.lengths)
        query = query._replace(actions=Reader(run, rows).actions(request.actions))
    reply = pb.GetValuesResponse(version=snapshot.version)
    write_all(reply, snapshot.values(query))
    return reply


async def get_policy(find_run: FindRun, request: pb.GetPolicyRequest) -> pb.GetPolicyResponse:
    run = await find_run(request.run)
    snapshot = await run.snapshot(request.checkpoint)
    columns = snapshot.policy(_read_query(run, request))
    reply = pb.GetPolicyResponse(version=snapshot.version)
    tensors.write(reply.states, columns.pop("states", None), "states")
    fields = {"actions": reply.actions, "probs": reply.probs, "mean": reply.mean, "std": reply.std}
    for name, column in columns.items():
        write_nested(fields[name], run.spec.actions.unpack(name, column))
    return reply


def _read_query(run: ServedRun, request: pb.GetValuesRequest | pb.GetPolicyRequest) -> Query:
    reader = Reader(run)
    state_size = run.spec.settings.state_size
    lengths = None
    if request.HasField("lengths"):
        if not state_size:
            raise invalid(
                f'run "{run.identity.name}" has no memory, so ask about the last observations alone'
            )
        lengths = reader.integers(request.lengths, "length", 1, MAX_HISTORY)
        observations = Reader(run, int(lengths.sum())).observations(request.observations)
    else:
        observations = reader.observations(request.observations)
    masks = reader.masks(request.masks) if request.HasField("masks") else None
    states = np.zeros((reader.rows or 0, state_size), np.float32) if state_size else None
    if request.HasField("states"):
        states = reader.states(request.states)
    return Query(observations, masks, states=states, lengths=lengths, arm=read_arm(run, request.arm))
