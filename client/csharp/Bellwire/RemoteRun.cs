#nullable enable
using System;
using System.Threading;
using System.Threading.Tasks;
using Bellwire.V1;

namespace Bellwire
{
    /// <summary>A run on a server. The client's Runs, Learning and Queries have the calls that are not here.</summary>
    public sealed class RemoteRun
    {
        private readonly Client _client;
        private readonly Space? _actionSpace;

        internal RemoteRun(Client client, string name, Space? actionSpace) => (_client, Name, _actionSpace) = (client, name, actionSpace);

        public string Name { get; }

        /// <param name="realtime">Never wait for the learner, which drops what it has no time for.</param>
        /// <param name="evaluate">Act greedily, and do not learn from these steps.</param>
        /// <param name="arm">In an evaluation, the arm that acts. 0 exploits.</param>
        /// <param name="checkpoint">The name or the version of a checkpoint that is to act. It implies an evaluation.</param>
        public Agents Agents(bool realtime = false, bool evaluate = false, uint arm = 0, string checkpoint = "") =>
            new(_client, Name, _actionSpace, realtime, evaluate, arm, checkpoint);

        /// <inheritdoc cref="Agents"/>
        public Agent Agent(bool realtime = false, bool evaluate = false, uint arm = 0, string checkpoint = "") =>
            new(Agents(realtime, evaluate, arm, checkpoint));

        /// <summary>The run's spaces, settings and progress.</summary>
        public async Task<Run> InfoAsync(CancellationToken cancel = default) =>
            (await _client.Runs.GetRunAsync(new() { Run = Name }, cancel)).Run!;

        /// <summary>Adds to the run's experience, once however often it is retried, and returns how many transitions that was.</summary>
        /// <param name="version">The version that chose the actions, if it was this run's.</param>
        public async Task<ulong> SendAsync(Experience experience, ulong? version = null, CancellationToken cancel = default) =>
            (await _client.Learning.SendTrajectoriesAsync(
                new() { Run = Name, RequestId = NewId(), Experience = experience, Version = version }, cancel)).Transitions;

        /// <summary>Learns now, from the given experience or else from the run's own.</summary>
        public Task<UpdateResponse> UpdateAsync(
            Experience? experience = null, uint steps = 1, Settings? settings = null, CancellationToken cancel = default) =>
            _client.Learning.UpdateAsync(
                new() { Run = Name, RequestId = NewId(), Experience = experience, Steps = steps, Settings = settings }, cancel);

        /// <summary>The critic's estimates for each row of observations. <see cref="GetValuesRequest"/> describes the arguments.</summary>
        public Task<GetValuesResponse> ValuesAsync(
            Tensor observations, Tensor? masks = null, Tensor? actions = null, Tensor? states = null, Tensor? lengths = null,
            uint arm = 0, string checkpoint = "", CancellationToken cancel = default) =>
            _client.Queries.GetValuesAsync(new()
            {
                Run = Name, Observations = observations, Masks = masks, Actions = actions,
                States = states, Lengths = lengths, Arm = arm, Checkpoint = checkpoint,
            }, cancel);

        /// <summary>What the policy would do for each row of observations.</summary>
        public Task<GetPolicyResponse> PolicyAsync(
            Tensor observations, Tensor? masks = null, Tensor? states = null, Tensor? lengths = null,
            uint arm = 0, string checkpoint = "", CancellationToken cancel = default) =>
            _client.Queries.GetPolicyAsync(new()
            {
                Run = Name, Observations = observations, Masks = masks,
                States = states, Lengths = lengths, Arm = arm, Checkpoint = checkpoint,
            }, cancel);

        /// <summary>Removes the run with its checkpoints and history.</summary>
        public Task DeleteAsync(CancellationToken cancel = default) => _client.Runs.DeleteRunAsync(new() { Run = Name }, cancel);

        internal static string NewId() => Guid.NewGuid().ToString("N");
    }
}
