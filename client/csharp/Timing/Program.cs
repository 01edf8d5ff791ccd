// Prints the median microseconds of a step, from arrays to arrays, for a run of Box(4) and Discrete(2).
using System;
using System.Diagnostics;
using System.Linq;
using Bellwire;
using Bellwire.V1;

// Long enough for the runtime to compile the hot methods again, with optimisation.
const double WarmUpSeconds = 2;

if (args.Length != 4 || !int.TryParse(args[2], out int count) || !int.TryParse(args[3], out int steps) || count < 1 || steps < 1)
{
    Console.Error.WriteLine("usage: Timing ADDRESS RUN AGENTS STEPS, with at least one agent and one step");
    return 2;
}
using var client = new Client(args[0]);
await using Agents agents = (await client.FindRunAsync(args[1])).Agents();
var random = new Random(0);
float[] observations = Enumerable.Range(0, 4 * count).Select(_ => (float)random.NextDouble()).ToArray();
float[] rewards = Enumerable.Repeat(1f, count).ToArray();
StepKind[] kinds = Enumerable.Repeat(StepKind.Mid, count).ToArray();

await agents.ResetAsync(count, observations);
for (var warming = Stopwatch.StartNew(); warming.Elapsed.TotalSeconds < WarmUpSeconds;)
    (await agents.StepAsync(kinds, observations, rewards)).ToLongs();
var ticks = new long[steps];
for (int step = 0; step < steps; step++)
{
    long start = Stopwatch.GetTimestamp();
    (await agents.StepAsync(kinds, observations, rewards)).ToLongs();
    ticks[step] = Stopwatch.GetTimestamp() - start;
}
Array.Sort(ticks);
Console.WriteLine($"{(ticks[(steps - 1) / 2] + ticks[steps / 2]) / 2 * 1e6 / Stopwatch.Frequency:F1}");
return 0;
