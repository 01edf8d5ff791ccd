using System;
using System.IO;
using System.Text.Json;
using System.Threading.Tasks;
using Bellwire;
using Bellwire.V1;

static class Scenes
{
    private static readonly Settings Manual = new() { Learning = "manual", Seed = 0 };

    public static async Task Nested(string address)
    {
        using var client = new Client(address);
        Space seen = Spaces.Dict(("grid", Spaces.Box(2, 3)), ("state", Spaces.Tuple(Spaces.Discrete(3), Spaces.MultiBinary(2))));
        Space done = Spaces.Dict(
            ("move", Spaces.Discrete(4, start: -1)), ("aim", Spaces.Box(new long[] { 2 }, -1, 1)), ("use", Spaces.MultiDiscrete(2, 3)));
        RemoteRun run = await client.CreateRunAsync("nested", seen, done, Manual);
        Tensor observation = Tensor.Dict(("grid", new float[2, 3]), ("state", Tensor.Tuple(2, new[] { true, false })));
        Tensor mask = Tensor.Dict(("move", new[] { true, false, false, false }), ("use", new[] { false, true, false, false, true }));
        await using (Agent agent = run.Agent())
        {
            Tensor action = await agent.ResetAsync(observation, mask);
            Say(action["move"].ToInt(), action["use"].ToInts(), action["aim"].Shape, action["aim"].ToFloats());
            Say(await agent.StepAsync(observation, 1, terminated: true) == null);
        }
        await using Agents agents = run.Agents();
        Tensor observations = Tensor.Dict(("grid", new float[2, 2, 3]), ("state", Tensor.Tuple(new[] { 0, 1 }, new bool[2, 2])));
        Tensor masks = Tensor.Dict(("move", new[,] { { 0, 0, 0, 1 }, { 0, 1, 0, 0 } }));
        Say((await agents.ResetAsync(2, observations, masks: masks))["move"].ToLongs());
    }

    public static async Task Takeover(string address)
    {
        using var client = new Client(address);
        var settings = new Settings { Rule = "td", Critic = "q", Learning = "manual", LearningRate = 1 };
        RemoteRun run = await client.CreateRunAsync("takeover", Spaces.Discrete(2), Spaces.Discrete(2), settings);
        await using Agent agent = run.Agent();
        int chosen = (await agent.ResetAsync(0)).ToInt();
        await agent.StepAsync(1, 5, terminated: true, takenAction: 1 - chosen);
        await run.UpdateAsync();
        float[] q = (await run.ValuesAsync(0)).Q!.ToFloats();
        Say(q[chosen], q[1 - chosen]);
    }

    public static async Task Recall(string address, string name, string checkpoint)
    {
        using var client = new Client(address);
        RemoteRun run = await client.FindRunAsync(name);
        Tensor? states = (await run.PolicyAsync(new[] { 1, 0 }, arm: 1, checkpoint: checkpoint)).States;
        states = (await run.ValuesAsync(new[] { 0, 1 }, states: states, arm: 1, checkpoint: checkpoint)).States;
        GetValuesResponse third = await run.ValuesAsync(new[] { 1, 1 }, states: states, arm: 1, checkpoint: checkpoint);
        GetValuesResponse whole = await run.ValuesAsync(new[] { 1, 0, 0, 1, 1, 1 }, lengths: 3, arm: 1, checkpoint: checkpoint);
        await using Agent agent = run.Agent(arm: 1, checkpoint: checkpoint);
        await agent.ResetAsync(new float[2]);
        Say(third.V!.ToFloats()[0], whole.V!.ToFloats()[0], agent.Version);
    }

    public static async Task Errors(string address)
    {
        using var client = new Client(address);
        await Try(() => client.FindRunAsync("n\"ö\\ne"));
        RemoteRun run = await client.CreateRunAsync("errors", Spaces.Box(2), Spaces.Discrete(2), Manual);
        await Try(() => client.CreateRunAsync("errors", Spaces.Box(2), Spaces.Discrete(2)));
        Agent agent = run.Agent();
        await agent.ResetAsync(new float[2]);
        await Try(() => agent.StepAsync(new float[3], 1));
        await Try(() => agent.StepAsync(new[] { new float[2] }, 1));
        await Try(() => agent.StepAsync(new float[2], 1, terminated: true));
        await agent.DisposeAsync();
        await Try(() => agent.ResetAsync(new float[2]));
    }

    /// <summary>Every other reply is lost after the server has acted.</summary>
    public static async Task LostReplies(string address)
    {
        int posts = 0;
        var lossy = new Relay(async (url, body) =>
        {
            HttpReply reply = await Relay.Forward(url, body);
            return posts++ % 2 == 0 ? throw new IOException("lost") : reply;
        });
        using var client = new Client(address, new() { Transport = lossy });
        RemoteRun run = await client.FindRunAsync("lossy");
        await using (Agent agent = run.Agent())
        {
            await agent.ResetAsync(0);
            for (int step = 1; step <= 3; step++) await agent.StepAsync(0, 1, terminated: step == 3);
            var one = new Transitions { Observations = 0, Actions = 0, NextObservations = 1, Rewards = 1, Terminated = 1 };
            await run.SendAsync(new Experience { Transitions = one });
            Say(posts);
        }
    }

    public static async Task Leave(string address)
    {
        byte[] last = Array.Empty<byte>();
        using var client = new Client(address, new() { Transport = new Relay((url, body) => Relay.Forward(url, last = body)) });
        RemoteRun run = await client.CreateRunAsync("leave", Spaces.Discrete(2), Spaces.Discrete(2), Manual);
        await using (Agent agent = run.Agent())
        {
            await agent.ResetAsync(0);
            Say(last);
        }
        Say(last);
    }

    /// <summary>The run is made again with the same actions, and then with others.</summary>
    public static async Task Recreated(string address)
    {
        using var client = new Client(address);
        RemoteRun old = await client.CreateRunAsync("recreated", Spaces.Discrete(2), Spaces.Discrete(2), Manual);
        await using Agent stepped = old.Agent();
        await stepped.ResetAsync(0);
        foreach (int actions in new[] { 2, 50 })
        {
            await old.DeleteAsync();
            await client.CreateRunAsync("recreated", Spaces.Discrete(2), Spaces.Discrete(actions), Manual);
            await Try(() => stepped.StepAsync(0, 1));
            await using Agent fresh = old.Agent();
            await Try(() => fresh.ResetAsync(0));
        }
    }

    /// <summary>Waits for a line in mid-episode.</summary>
    public static async Task Restart(string address)
    {
        using var client = new Client(address);
        RemoteRun run = await client.CreateRunAsync("restart", Spaces.Box(2), Spaces.Discrete(2), Manual);
        await using Agent agent = run.Agent();
        await agent.ResetAsync(new float[2]);
        await agent.StepAsync(new float[2], 1);
        Say(agent.Version);
        Console.ReadLine();
        for (int step = 1; step <= 3; step++) await agent.StepAsync(new float[2], 1, terminated: step == 3);
        Say(agent.Version);
    }

    public static async Task Guarded(string address, string token, string certificate, string serverName)
    {
        var options = new ClientOptions
        {
            Token = token, Patience = TimeSpan.Zero, ServerName = serverName == "" ? null : serverName,
            Certificate = certificate == "" ? null : File.ReadAllText(certificate),
        };
        using var client = new Client(address, options);
        await Try(() => client.Runs.ListRunsAsync(new()));
    }

    /// <summary>Says where a token would go. Nothing is sent.</summary>
    public static Task Route(string address, string allowPlaintext) => Try(async () =>
    {
        var nowhere = new Relay((url, _) =>
        {
            Say(url.GetLeftPart(UriPartial.Authority));
            return Task.FromResult(new HttpReply(200, null));
        });
        using var client = new Client(address, new() { Token = "secret", Transport = nowhere, AllowPlaintextToken = allowPlaintext == "yes" });
        await client.Runs.ListRunsAsync(new());
    });

    /// <summary>Reads a Run from the given GetRunResponse, and writes parts of it back. Nothing is sent.</summary>
    public static Task Echo(string address, string status, string base64) => Try(async () =>
    {
        byte[] sent = Array.Empty<byte>();
        var canned = new Relay((_, body) =>
        {
            sent = body;
            return Task.FromResult(new HttpReply(int.Parse(status), Convert.FromBase64String(base64)));
        });
        using var client = new Client(address, new() { Transport = canned, Patience = TimeSpan.Zero });
        Run run = (await client.Runs.GetRunAsync(new())).Run!;
        await client.CreateRunAsync(run.Name, run.ObservationSpace!, run.ActionSpace!, run.Settings);
        Say(run.Steps, run.Version, run.MeanReturn, run.EvaluationReturn, run.Metrics, run.CreateTime!.Seconds, sent);
    });

    public static Task Elements(string dtype, string base64)
    {
        var tensor = new Tensor { Dtype = Enum.Parse<Dtype>(dtype, ignoreCase: true), Data = Convert.FromBase64String(base64) };
        Say(tensor.ToDoubles(), dtype.StartsWith("float") ? tensor.ToFloats() : tensor.ToLongs());
        return Task.CompletedTask;
    }

    private static async Task Try(Func<Task> action)
    {
        try
        {
            await action();
            Say("Ok", "");
        }
        catch (BellwireException failure)
        {
            Say(failure.Code.ToString(), failure.Message);
        }
    }

    private static void Say(params object?[] facts) => Console.WriteLine(JsonSerializer.Serialize(facts));
}
