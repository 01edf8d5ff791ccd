"""The calls for a run's checkpoints and weights."""

import safetensors.numpy

from bellwire.errors import invalid
from bellwire.v1 import run_service_pb2 as pb
from bellwire_server.runs import checkpoints
from bellwire_server.runs.registry import Runs
from bellwire_server.tasks import finish
from bellwire_storage.records import Checkpoint, Tensors


async def create_checkpoint(runs: Runs, request: pb.CreateCheckpointRequest) -> pb.CreateCheckpointResponse:
    checkpoint = await finish(checkpoints.create_checkpoint(runs[request.run], request.name))
    return pb.CreateCheckpointResponse(checkpoint=_describe(checkpoint))


async def list_checkpoints(runs: Runs, request: pb.ListCheckpointsRequest) -> pb.ListCheckpointsResponse:
    listed = await checkpoints.list_checkpoints(runs[request.run])
    return pb.ListCheckpointsResponse(checkpoints=map(_describe, listed))


async def name_checkpoint(runs: Runs, request: pb.NameCheckpointRequest) -> pb.NameCheckpointResponse:
    await finish(checkpoints.name_checkpoint(runs[request.run], request.name, request.checkpoint))
    return pb.NameCheckpointResponse()


async def delete_checkpoint(runs: Runs, request: pb.DeleteCheckpointRequest) -> pb.DeleteCheckpointResponse:
    await finish(checkpoints.delete_checkpoint(runs[request.run], request.checkpoint))
    return pb.DeleteCheckpointResponse()


async def restore_run(runs: Runs, request: pb.RestoreRunRequest) -> pb.RestoreRunResponse:
    version = await finish(checkpoints.restore_checkpoint(runs[request.run], request.checkpoint))
    return pb.RestoreRunResponse(version=version)


async def get_weights(runs: Runs, request: pb.GetWeightsRequest) -> pb.GetWeightsResponse:
    snapshot = await runs[request.run].snapshot(request.checkpoint)
    content = safetensors.numpy.save(snapshot.named_weights())
    return pb.GetWeightsResponse(safetensors=content, version=snapshot.version)


async def set_weights(runs: Runs, request: pb.SetWeightsRequest) -> pb.SetWeightsResponse:
    version = await runs[request.run].set_weights(_read_weights(request.safetensors))
    return pb.SetWeightsResponse(version=version)


async def export_onnx(runs: Runs, request: pb.ExportOnnxRequest) -> pb.ExportOnnxResponse:
    run = runs[request.run]
    snapshot = await run.snapshot(request.checkpoint)
    # The live version may move on during the export.
    version = snapshot.version
    onnx = await runs.exporter.export(run.spec, snapshot.weights(), version)
    return pb.ExportOnnxResponse(onnx=onnx, version=version)


def _read_weights(content: bytes) -> Tensors:
    try:
        return {name: array.astype("float32") for name, array in safetensors.numpy.load(content).items()}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise invalid(f"the weights are not a safetensors file of a dtype that NumPy has: {error}") from None


def _describe(checkpoint: Checkpoint) -> pb.Checkpoint:
    message = pb.Checkpoint(
        version=checkpoint.version, steps=checkpoint.steps, names=checkpoint.names, kept=checkpoint.kept
    )
    message.create_time.FromDatetime(checkpoint.created_at)
    return message
