"""A server that records what it is sent and fails when told to, which a real one cannot be made to do."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from bellwire import tensors
from bellwire.v1 import learning_service_pb2 as learning
from bellwire.v1 import learning_service_pb2_grpc, run_service_pb2, run_service_pb2_grpc

# Odd and past 2^63, so that neither a double nor a signed integer holds it.
COUNT = 2**63 + 1
RUN_ID = "the run"


class StandIn(learning_service_pb2_grpc.LearningServiceServicer, run_service_pb2_grpc.RunServiceServicer):
    def __init__(self):
        self.requests, self.failures, self.actions = [], [], np.int64([1])
        self.server = grpc.server(ThreadPoolExecutor(4))
        learning_service_pb2_grpc.add_LearningServiceServicer_to_server(self, self.server)
        run_service_pb2_grpc.add_RunServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def GetRun(self, request, context):
        spaces = {"observation_space": {"box": {"shape": [2]}}, "action_space": {"box": {}}}
        run = run_service_pb2.Run(name=request.run, version=COUNT, steps=COUNT, **spaces)
        return run_service_pb2.GetRunResponse(run=run)

    def Step(self, request, context):
        self._record(request, context)
        reply = learning.StepResponse(version=COUNT, run_id="" if request.run_id else RUN_ID)
        tensors.write(reply.actions, self.actions, "actions")
        return reply

    def StepStream(self, requests, context):
        return (self.Step(request, context) for request in requests)

    def SendTrajectories(self, requests, context):
        for request in requests:
            self._record(request, context)
            yield learning.SendTrajectoriesResponse(request_id=request.request_id, transitions=1)

    def _record(self, request, context):
        self.requests.append(request)
        if self.failures:
            context.abort(grpc.StatusCode[self.failures.pop(0)], "as ordered")
