"""LearningService."""

from collections.abc import AsyncIterator

import numpy as np

from bellwire import tensors
from bellwire.agents import FIRST, MID
from bellwire.errors import invalid
from bellwire.v1 import learning_service_pb2 as pb
from bellwire_server.rpc.columns import Reader, write_actions
from bellwire_server.runtime.actor import Step
from bellwire_server.runtime.run import Run
from bellwire_server.runtime.runs import Runs


class LearningService:
    DESCRIPTOR = pb.DESCRIPTOR.services_by_name["LearningService"]

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def Step(self, request: pb.StepRequest) -> pb.StepResponse:
        run = self._runs[request.run]
        actions, log_probs, version = await run.step(_decode_step(run, request))
        reply = pb.StepResponse(version=version)
        write_actions(reply.actions, actions, run.blueprint.action_space)
        tensors.write(reply.log_probs, log_probs.ravel(), "log_probs")
        return reply

    async def StepStream(self, requests: AsyncIterator[pb.StepRequest]) -> AsyncIterator[pb.StepResponse]:
        last = None
        async for last in requests:
            yield await self.Step(last)
        if last is not None:
            self._runs[last.run].actor.forget(last.simulator_id)

    async def Update(self, request: pb.UpdateRequest) -> pb.UpdateResponse:
        progress = await self._runs[request.run].update()
        return pb.UpdateResponse(version=progress.version, metrics=progress.metrics)


def _decode_step(run: Run, request: pb.StepRequest) -> Step:
    simulator = request.simulator_id
    if not 0 < len(simulator) <= 128:
        raise invalid("simulator_id must be 1 to 128 characters that no other simulator uses, such as a UUID")
    if not request.sequence:
        raise invalid("sequence is missing; a simulator numbers its messages from 1")
    reader = Reader(run)
    kinds = reader.kinds(request.kinds, "kind")
    ids = (
        reader.integers(request.agent_ids, "agent id")
        if request.HasField("agent_ids")
        else np.arange(len(kinds))
    )
    reader.label = lambda row: f"agent {ids[row]}"
    observations = reader.points(request.observations, "observation", run.blueprint.observation_space)
    if request.HasField("rewards") or (kinds != FIRST).any():
        rewards = reader.numbers(request.rewards, "reward")
    else:
        rewards = np.zeros(len(kinds), np.float32)
    masks = reader.masks(request.masks, live=kinds <= MID) if request.HasField("masks") else None
    flags = request.realtime, request.evaluate
    return Step(simulator, request.sequence, *flags, ids, kinds, observations, rewards, masks)
