"""Says which function answers each call of the contract."""

from bellwire.v1 import learning_service_pb2 as learning_pb
from bellwire.v1 import query_service_pb2 as query_pb
from bellwire.v1 import run_service_pb2 as run_pb
from bellwire_server.rpc import checkpoints, queries, runs, steps, updates
from bellwire_server.rpc.calls import Route, route
from bellwire_server.runs.registry import Runs
from bellwire_server.runs.stepping import FindRun


def acting(find_run: FindRun) -> list[Route]:
    """Returns the calls that need no learner. A cluster's front end answers these itself."""
    return [
        route(learning_pb.StepRequest, steps.step, find_run),  # Both Step and StepStream.
        route(query_pb.GetValuesRequest, queries.get_values, find_run),
        route(query_pb.GetPolicyRequest, queries.get_policy, find_run),
    ]


def everything(registry: Runs) -> list[Route]:
    return [
        *acting(registry.find),
        route(learning_pb.SendTrajectoriesRequest, updates.send_trajectories, registry),
        route(learning_pb.UpdateRequest, updates.update, registry),
        route(query_pb.ComputeTargetsRequest, updates.compute_targets, registry),
        route(run_pb.CreateRunRequest, runs.create_run, registry),
        route(run_pb.GetRunRequest, runs.get_run, registry),
        route(run_pb.ListRunsRequest, runs.list_runs, registry),
        route(run_pb.ChangeRunRequest, runs.change_run, registry),
        route(run_pb.DeleteRunRequest, runs.delete_run, registry),
        route(run_pb.ForkRunRequest, runs.fork_run, registry),
        route(run_pb.ExportRunRequest, runs.export_run, registry),
        route(run_pb.ImportRunRequest, runs.import_run, registry),
        route(run_pb.ListEpisodesRequest, runs.list_episodes, registry),
        route(run_pb.ListMetricsRequest, runs.list_metrics, registry),
        route(run_pb.CreateCheckpointRequest, checkpoints.create_checkpoint, registry),
        route(run_pb.ListCheckpointsRequest, checkpoints.list_checkpoints, registry),
        route(run_pb.NameCheckpointRequest, checkpoints.name_checkpoint, registry),
        route(run_pb.DeleteCheckpointRequest, checkpoints.delete_checkpoint, registry),
        route(run_pb.RestoreRunRequest, checkpoints.restore_run, registry),
        route(run_pb.GetWeightsRequest, checkpoints.get_weights, registry),
        route(run_pb.SetWeightsRequest, checkpoints.set_weights, registry),
        route(run_pb.ExportOnnxRequest, checkpoints.export_onnx, registry),
    ]
