"""The calls for a run's checkpoints and weights."""

import safetensors.numpy

from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.runs.registry import Checkpoint, Runs
from bellwire_server.tasks import finish


class CheckpointCalls:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    async def CreateCheckpoint(self, request: pb.CreateCheckpointRequest) -> pb.CreateCheckpointResponse:
        saved = await finish(self._runs[request.run].checkpoint(request.name))
        return pb.CreateCheckpointResponse(checkpoint=_describe(saved))

    async def ListCheckpoints(self, request: pb.ListCheckpointsRequest) -> pb.ListCheckpointsResponse:
        checkpoints = await self._runs[request.run].checkpoints()
        return pb.ListCheckpointsResponse(checkpoints=map(_describe, checkpoints))

    async def NameCheckpoint(self, request: pb.NameCheckpointRequest) -> pb.NameCheckpointResponse:
        await finish(self._runs[request.run].name(request.name, request.checkpoint))
        return pb.NameCheckpointResponse()

    async def DeleteCheckpoint(self, request: pb.DeleteCheckpointRequest) -> pb.DeleteCheckpointResponse:
        await finish(self._runs[request.run].delete_checkpoint(request.checkpoint))
        return pb.DeleteCheckpointResponse()

    async def RestoreRun(self, request: pb.RestoreRunRequest) -> pb.RestoreRunResponse:
        return pb.RestoreRunResponse(
            version=await finish(self._runs[request.run].restore_checkpoint(request.checkpoint))
        )

    async def GetWeights(self, request: pb.GetWeightsRequest) -> pb.GetWeightsResponse:
        queries = await self._runs[request.run].run.queries(request.checkpoint)
        content = safetensors.numpy.save(queries.model.named(queries.weights()))
        return pb.GetWeightsResponse(safetensors=content, version=queries.version)

    async def SetWeights(self, request: pb.SetWeightsRequest) -> pb.SetWeightsResponse:
        return pb.SetWeightsResponse(
            version=await self._runs[request.run].run.set_weights(request.safetensors)
        )

    async def ExportOnnx(self, request: pb.ExportOnnxRequest) -> pb.ExportOnnxResponse:
        run = self._runs[request.run].run
        queries = await run.queries(request.checkpoint)
        version = queries.version
        onnx = await self._runs.exporter.export(run.spec, queries.weights(), version)
        return pb.ExportOnnxResponse(onnx=onnx, version=version)


def _describe(saved: Checkpoint) -> pb.Checkpoint:
    checkpoint = pb.Checkpoint(version=saved.version, steps=saved.steps, names=saved.names, kept=saved.kept)
    checkpoint.create_time.FromDatetime(saved.created_at)
    return checkpoint
