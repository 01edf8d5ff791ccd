#nullable enable
using System.Linq;
using System.Threading;
using System.Threading.Tasks;
using Bellwire.V1;

namespace Bellwire
{
    /// <summary>One agent, whose tensors have no dimension for rows. Open it with `await using`.</summary>
    public sealed class Agent
    {
        private readonly Agents _agents;

        internal Agent(Agents agents) => _agents = agents;

        /// <summary>The version that chose the latest action.</summary>
        public ulong Version => _agents.Version;

        /// <summary>The log-probability of the latest action.</summary>
        public float LogProb => _agents.LogProbs.FirstOrDefault();

        /// <summary>Begins an episode, and returns its first action.</summary>
        public async Task<Tensor> ResetAsync(Tensor observation, Tensor? mask = null, CancellationToken cancel = default) =>
            OnlyRow(await _agents.ResetAsync(1, AsRow(observation)!, masks: AsRow(mask), cancel: cancel));

        /// <summary>Reports what followed the last action, and returns the next: null at the episode's end.</summary>
        /// <param name="takenAction">What the agent did in place of its last action, because a player took over, say.</param>
        public async Task<Tensor?> StepAsync(
            Tensor observation, double reward, bool terminated = false, bool truncated = false, Tensor? mask = null,
            Tensor? takenAction = null, double? takenLogProb = null, double? intrinsicReward = null,
            CancellationToken cancel = default)
        {
            StepKind kind = terminated ? StepKind.Terminated : truncated ? StepKind.Truncated : StepKind.Mid;
            Tensor actions = await _agents.StepAsync(
                new[] { kind }, AsRow(observation)!, reward, masks: AsRow(mask), takenActions: AsRow(takenAction),
                takenLogProbs: takenLogProb, intrinsicRewards: intrinsicReward, cancel: cancel);
            return kind == StepKind.Mid ? OnlyRow(actions) : null;
        }

        /// <summary>Leaves the run. An open episode is cut, and bootstraps from its last observation.</summary>
        public Task DisposeAsync() => _agents.DisposeAsync();

        // A copy, as the caller may send the same tensor again.
        private static Tensor? AsRow(Tensor? tensor)
        {
            if (tensor == null) return null;
            var row = new Tensor { Dtype = tensor.Dtype, Data = tensor.Data };
            row.Values.AddRange(tensor.Values);
            if (tensor.Shape.Count != 0) row.Shape.AddRange(tensor.Shape.Prepend(1));
            foreach (var member in tensor.Members) row.Members[member.Key] = AsRow(member.Value)!;
            return row;
        }

        private static Tensor OnlyRow(Tensor rows)
        {
            if (rows.Shape.Count != 0) rows.Shape.RemoveAt(0);
            foreach (Tensor member in rows.Members.Values) OnlyRow(member);
            return rows;
        }
    }
}
