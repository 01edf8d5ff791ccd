// Prints the median microseconds of a step, for a run that observes 4 floats and has 2 actions.

import { connect, StepKind } from "bellwire";

const WARM_UP = 200;

const [address, name] = process.argv.slice(2);
const [count = 0, steps = 0] = process.argv.slice(4).map(Number);
if (!(address && name && count >= 1 && steps >= 1)) {
  console.error("give ADDRESS RUN AGENTS STEPS, with at least one agent and one step");
  process.exit(2);
}
const observations = Float32Array.from({ length: 4 * count }, (_, i) => Math.sin(i));
const rewards = new Float32Array(count).fill(1);
const kinds = new Uint8Array(count).fill(StepKind.MID);

await using client = connect(address);
const agents = (await client.run<number>(name)).agents();
await agents.reset(count, observations);
const times = new Float64Array(steps);
for (let step = -WARM_UP; step < steps; step++) {
  const start = performance.now();
  await agents.step(kinds, observations, rewards);
  if (step >= 0) times[step] = performance.now() - start;
}
console.log(String(Math.round(1000 * times.sort()[steps >> 1]!)));
