#nullable enable
using System;
using System.Threading;
using System.Threading.Tasks;
using Bellwire.V1;

namespace Bellwire
{
    /// <summary>A server's HTTP endpoint. Any number of threads may share it.</summary>
    public sealed class Client : IDisposable
    {
        /// <param name="address">What `bellwire serve --http` was given, or the URL that it printed.</param>
        public Client(string address = "127.0.0.1:50058", ClientOptions? options = null)
        {
            Connection = new Connection(address, options ?? new ClientOptions());
            Runs = new RunServiceClient(Connection);
            Learning = new LearningServiceClient(Connection);
            Queries = new QueryServiceClient(Connection);
        }

        public RunServiceClient Runs { get; }

        public LearningServiceClient Learning { get; }

        public QueryServiceClient Queries { get; }

        internal Connection Connection { get; }

        /// <summary>Creates a run. Fails with AlreadyExists if the name is taken.</summary>
        public async Task<RemoteRun> CreateRunAsync(
            string name, Space observations, Space actions, Settings? settings = null, CancellationToken cancel = default)
        {
            await Runs.CreateRunAsync(
                new() { Name = name, ObservationSpace = observations, ActionSpace = actions, Settings = settings }, cancel);
            return new RemoteRun(this, name, actions);
        }

        /// <summary>Finds a run that exists. Fails with NotFound if there is none.</summary>
        public async Task<RemoteRun> FindRunAsync(string name, CancellationToken cancel = default)
        {
            GetRunResponse found = await Runs.GetRunAsync(new() { Run = name }, cancel);
            return new RemoteRun(this, name, found.Run?.ActionSpace);
        }

        public void Dispose() => Connection.Dispose();
    }
}
