#nullable enable
using System;
using System.Threading;
using System.Threading.Tasks;
using Bellwire.V1;
using Bellwire.Wire;

namespace Bellwire
{
    /// <summary>
    /// The agents of one simulator, which makes one call at a time. Each argument has a row for each agent, and
    /// means what the field of <see cref="StepRequest"/> means. Open it with `await using`.
    /// </summary>
    public sealed class Agents
    {
        private static readonly TimeSpan LeavingTime = TimeSpan.FromSeconds(2);
        private readonly Client _client;
        private readonly string _run, _checkpoint;
        private readonly bool _realtime, _evaluate;
        private readonly uint _arm;
        // Requests identify the run by its action space until a reply gives its id, and then by that id.
        private Space? _actionSpace;
        private string _runId = "";
        private string _simulatorId = RemoteRun.NewId();
        private ulong _sequence = 1;
        private StepResponse _reply = new();
        private int _busy;
        private bool _disposed;

        internal Agents(Client client, string run, Space? actionSpace, bool realtime, bool evaluate, uint arm, string checkpoint)
        {
            (_client, _run, _actionSpace) = (client, run, actionSpace);
            (_realtime, _evaluate, _arm, _checkpoint) = (realtime, evaluate, arm, checkpoint);
        }

        /// <summary>The version that chose the latest actions.</summary>
        public ulong Version => _reply.Version;

        /// <summary>The log-probabilities of the latest actions.</summary>
        public float[] LogProbs => _reply.LogProbs?.ToFloats() ?? Array.Empty<float>();

        /// <summary>Begins an episode for each of <paramref name="count"/> agents, and returns their actions.</summary>
        public Task<Tensor> ResetAsync(
            int count, Tensor observations, Tensor? ids = null, Tensor? masks = null, CancellationToken cancel = default)
        {
            var kinds = new StepKind[count];
            for (int row = 0; row < count; row++) kinds[row] = StepKind.First;
            return StepAsync(kinds, observations, null, ids, masks, cancel: cancel);
        }

        /// <summary>Reports what followed each agent's last action, and returns the next ones. Ignore those of rows that end an episode.</summary>
        public Task<Tensor> StepAsync(
            StepKind[] kinds, Tensor observations, Tensor? rewards, Tensor? ids = null, Tensor? masks = null,
            Tensor? takenActions = null, Tensor? overridden = null, Tensor? takenLogProbs = null,
            Tensor? intrinsicRewards = null, CancellationToken cancel = default) =>
            SendAsync(new StepRequest
            {
                Run = _run, Realtime = _realtime, Evaluate = _evaluate, Arm = _arm, Checkpoint = _checkpoint,
                Kinds = kinds, Observations = observations, Rewards = rewards, AgentIds = ids, Masks = masks,
                TakenActions = takenActions, Overridden = overridden, TakenLogProbs = takenLogProbs,
                IntrinsicRewards = intrinsicRewards,
            }, cancel);

        /// <summary>Leaves the run. Open episodes are cut, and bootstrap from their last observation.</summary>
        public async Task DisposeAsync()
        {
            if (_disposed) return;
            _disposed = true;
            byte[] body = Writer.Encode(new StepRequest { Run = _run, RunId = _runId, SimulatorId = _simulatorId, Leave = true });
            using var limit = new CancellationTokenSource(LeavingTime);
            try
            {
                await _client.Connection.PostAsync("bellwire.v1.LearningService/Step", body, limit.Token);
            }
            catch (Exception failure) when (failure is BellwireException or OperationCanceledException)
            {
                // A failure is harmless, because the server drops a simulator that is silent for long.
            }
        }

        private async Task<Tensor> SendAsync(StepRequest request, CancellationToken cancel)
        {
            if (_disposed) throw new BellwireException(Code.FailedPrecondition, "these agents are disposed; open new ones");
            if (Interlocked.Exchange(ref _busy, 1) == 1)
                throw new BellwireException(Code.FailedPrecondition, "the last step has not returned; await it, or open other agents");
            try
            {
                (request.SimulatorId, request.Sequence) = (_simulatorId, _sequence);
                (request.RunId, request.ActionSpace) = (_runId, _actionSpace);
                _reply = await _client.Learning.StepAsync(request, cancel);
                _sequence++;
                if (_reply.RunId != "") (_runId, _actionSpace) = (_reply.RunId, null);
                return _reply.Actions!;
            }
            catch (Exception failure) when (!IsRefusal(failure))
            {
                // The server may have applied this step, and would take the next one for a retry of it.
                // With a new simulator id, the episodes continue as they do after a server's restart.
                _simulatorId = RemoteRun.NewId();
                throw;
            }
            finally
            {
                Volatile.Write(ref _busy, 0);
            }
        }

        private static bool IsRefusal(Exception failure) => failure is BellwireException
        {
            Code: Code.InvalidArgument or Code.FailedPrecondition or Code.ResourceExhausted or Code.NotFound,
        };
    }
}
