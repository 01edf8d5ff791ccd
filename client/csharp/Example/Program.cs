// Learns to catch apples. Random play has a mean return of about -0.7. Usage: Example [ADDRESS]
using System;
using System.Linq;
using Bellwire;
using Bellwire.V1;

const int Games = 32, MostRounds = 2000;
const double Target = 0.9;

using var client = new Client(args.FirstOrDefault() ?? "127.0.0.1:50058");
RemoteRun run = await client.CreateRunAsync(
    $"orchard-{Guid.NewGuid():N}", Spaces.Box(2), Spaces.Discrete(3, start: -1), new Settings { Seed = 0 });

var random = new Random(0);
double meanReturn = -1;
await using (Agents agents = run.Agents())
{
    for (int round = 0; round < MostRounds && meanReturn < Target; round++)
    {
        var orchard = new Orchard(Games, random);
        Tensor moves = await agents.ResetAsync(Games, orchard.Observe());
        while (!orchard.Over)
        {
            float[] rewards = orchard.Step(moves.ToInts());
            StepKind[] kinds = Enumerable.Repeat(orchard.Over ? StepKind.Terminated : StepKind.Mid, Games).ToArray();
            moves = await agents.StepAsync(kinds, orchard.Observe(), rewards);
        }
        meanReturn = (await run.InfoAsync()).MeanReturn ?? -1;
    }
}
Console.WriteLine($"{run.Name}: mean return {meanReturn:F2}, and the target is {Target}");

// The end of a game that was played elsewhere, by a player who was sure of each move.
var played = new Trajectories
{
    Lengths = 2,
    Endings = new[] { StepKind.Terminated },
    Observations = new float[,] { { 1, 2 }, { 0, 1 }, { 0, 0 } },
    Actions = new[] { 1, 0 },
    Rewards = new[] { 0f, 1f },
    LogProbs = new[] { 0f, 0f },
};
Console.WriteLine($"sent {await run.SendAsync(new Experience { Trajectories = played })} transitions");

GetValuesResponse values = await run.ValuesAsync(new[] { 0f, 1f });
Console.WriteLine($"an apple just above the basket is worth {values.V!.ToFloat():F2}");
return meanReturn >= Target ? 0 : 1;
