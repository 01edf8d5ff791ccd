"""The calls that step agents."""

import grpc
import numpy as np

from bellwire import spaces, tensors
from bellwire.agents import FIRST, MID
from bellwire.errors import Error, invalid
from bellwire.v1 import learning_service_pb2 as pb
from bellwire_server.acting.snapshot import Snapshot
from bellwire_server.acting.step import Step
from bellwire_server.experience.collector import Overrides
from bellwire_server.experience.tape import UNKNOWN
from bellwire_server.rpc.columns import Reader, read_arm, read_id, write_nested
from bellwire_server.runs.stepping import FindRun, ServedRun


async def step(find_run: FindRun, request: pb.StepRequest) -> pb.StepResponse:
    run = await find_run(request.run)
    _check_same_run(run, request)
    if request.leave:
        if request.HasField("kinds"):
            raise invalid("a message that leaves has no rows; send them first")
        run.actor.forget(request.simulator_id)
        return pb.StepResponse()
    snapshot = await run.snapshot(request.checkpoint) if request.checkpoint else None
    actions, log_probs, version = await run.step(_read_step(run, request, snapshot))
    reply = pb.StepResponse(version=version)
    if not request.run_id:
        reply.run_id = run.identity.id
    write_nested(reply.actions, run.spec.actions.unpack("actions", actions))
    tensors.write(reply.log_probs, log_probs.ravel(), "log_probs")
    return reply


def _check_same_run(run: ServedRun, request: pb.StepRequest) -> None:
    """Refuses a simulator that was opened for an earlier run of this name."""
    if request.run_id:
        if request.run_id != run.identity.id:
            raise Error(
                grpc.StatusCode.NOT_FOUND,
                f'the run that these agents were stepping has been deleted, and "{request.run}" is now '
                "another run; find the run again, and open new agents",
            )
    elif request.HasField("action_space"):
        expected = spaces.from_message(request.action_space)
        actual = run.spec.actions.space
        if expected != actual:
            raise Error(
                grpc.StatusCode.NOT_FOUND,
                f'these agents are for a run with the actions {expected!r:.200}, but "{request.run}" is now '
                f"another run, with {actual!r:.200}; find the run again, and open new agents",
            )


def _read_step(run: ServedRun, request: pb.StepRequest, snapshot: Snapshot | None) -> Step:
    simulator = read_id(request.simulator_id, "simulator_id")
    if not request.sequence:
        raise invalid("sequence is missing; a simulator numbers its messages from 1")
    evaluate = request.evaluate or snapshot is not None
    if request.arm and not evaluate:
        raise invalid("only an evaluation names its arm; in training the bandit picks one")
    reader = Reader(run, experience=True)
    kinds = reader.kinds(request.kinds, "kind")
    ids = (
        reader.integers(request.agent_ids, "agent id")
        if request.HasField("agent_ids")
        else np.arange(len(kinds))
    )
    reader.label = lambda row: f"agent {ids[row]}"
    observations = reader.observations(request.observations)
    if request.HasField("rewards") or (kinds != FIRST).any():
        rewards = reader.rewards(request)
    else:
        rewards = np.zeros((len(kinds), run.spec.settings.heads), np.float32)
    masks = reader.masks(request.masks, live=kinds <= MID) if request.HasField("masks") else None
    return Step(
        simulator=simulator,
        sequence=request.sequence,
        ids=ids,
        kinds=kinds,
        observations=observations,
        rewards=rewards,
        masks=masks,
        overrides=_read_overrides(reader, request),
        realtime=request.realtime,
        greedy=evaluate,
        record=not evaluate,
        arm=read_arm(run, request.arm),
        snapshot=snapshot,
    )


def _read_overrides(reader: Reader, request: pb.StepRequest) -> Overrides | None:
    if not request.HasField("taken_actions"):
        if request.HasField("overridden") or request.HasField("taken_log_probs"):
            raise invalid("overridden and taken_log_probs need taken_actions, to say what was done")
        return None
    actions = reader.actions(request.taken_actions, "taken action")
    rows = np.arange(len(actions))
    log_probs = np.full(len(actions), UNKNOWN, np.float32)
    if request.HasField("overridden"):
        rows = reader.integers(request.overridden, "overridden", 0, 1).nonzero()[0]
    if request.HasField("taken_log_probs"):
        log_probs = reader.log_probs(request.taken_log_probs, "taken log_prob")
    return Overrides(rows, actions[rows], log_probs[rows, None])
