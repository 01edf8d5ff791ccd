"""Drives many streams at once. Messages are built beforehand, so the sender costs the same for any server."""

import asyncio
import time
import uuid

import grpc
import numpy as np
import uvloop

from bellwire import tensors
from bellwire.agents import FIRST, MID, TERMINATED
from bellwire.v1.learning_service_pb2 import StepRequest

STEP = "/bellwire.v1.LearningService/StepStream"
EPISODE = 100


def script(run, messages, random):
    """Builds one agent's steps on four floats. Different streams' episodes end at different times."""
    simulator, phase, kind, made = uuid.uuid4().hex, random.integers(EPISODE), TERMINATED, []
    for number, observation in enumerate(random.random((messages, 1, 4), np.float32)):
        kind = FIRST if kind == TERMINATED else TERMINATED if number % EPISODE == phase else MID
        request = StepRequest(run=run, simulator_id=simulator, sequence=number + 1)
        columns = {"kinds": np.uint8([kind]), "observations": observation, "rewards": observation[:, 0]}
        for name, column in columns.items():
            tensors.write(getattr(request, name), column, name)
        made.append(request.SerializeToString())
    return [*made, StepRequest(run=run, simulator_id=simulator, leave=True).SerializeToString()]


def messages_a_second(address, path, scripts):
    """Each stream sends a message once it has the previous reply. Its first message is not timed."""

    async def play(call, messages):
        for message in messages:
            await call.write(message)
            assert await call.read() is not grpc.aio.EOF

    async def main():
        async with grpc.aio.insecure_channel(address) as channel:
            calls = []
            for messages in scripts:
                calls.append(channel.stream_stream(path)())
                await play(calls[-1], messages[:1])
            start = time.perf_counter()
            await asyncio.gather(
                *(play(call, messages[1:]) for call, messages in zip(calls, scripts, strict=True))
            )
            return sum(len(messages) - 1 for messages in scripts) / (time.perf_counter() - start)

    return uvloop.run(main())


def of_steps(address, runs, streams, messages):
    random = np.random.default_rng(0)
    return messages_a_second(
        address, STEP, [script(runs[n % len(runs)].name, messages, random) for n in range(streams)]
    )
