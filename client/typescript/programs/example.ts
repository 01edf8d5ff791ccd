// Teaches a basket to catch apples that fall in any of five columns.

import { box, type Client, connect, discrete, type Run, StepKind } from "bellwire";

const HEIGHT = 4;
// A catch earns 1 and a miss -1, so moving at random earns about -0.6.
const TARGET = 0.8;

class Orchard {
  basket = 0;
  apple = Math.floor(Math.random() * 5) - 2;
  height = HEIGHT;

  observe(): number[] {
    return [this.apple - this.basket, this.height];
  }

  /** Moves the basket by -1, 0 or 1, and returns the reward. */
  move(by: number): number {
    this.basket += by;
    return --this.height ? 0 : this.basket === this.apple ? 1 : -1;
  }
}

async function train(client: Client, name: string): Promise<Run<number>> {
  const run = await client.createRun(name, box([2]), discrete(3, -1), { batchSize: 128, epochs: 8 });
  await using agent = run.agent();
  for (let episode = 1; episode <= 4000; episode++) {
    const orchard = new Orchard();
    let action: number | undefined = await agent.reset(orchard.observe());
    while (action !== undefined) {
      const reward = orchard.move(action);
      action = await agent.step(orchard.observe(), reward, { terminated: orchard.height === 0 });
    }
    if (episode % 100 === 0 && ((await run.info()).meanReturn ?? 0) >= TARGET) break;
  }
  return run;
}

await using client = connect(process.argv[2]);
const run = await train(client, process.argv[3] ?? `apples-${Date.now()}`);
const { meanReturn = 0, steps } = await run.info();
console.log(`mean return ${meanReturn.toFixed(2)} after ${steps} steps`);

// The end of a catch by a player who chose each of the three moves with the same chance.
const sent = await run.send({
  lengths: [2],
  endings: [StepKind.TERMINATED],
  observations: [
    [1, 2],
    [0, 1],
    [0, 0],
  ],
  actions: [1, 0],
  rewards: [0, 1],
  logProbs: [Math.log(1 / 3), Math.log(1 / 3)],
});
console.log(`sent a trajectory of ${sent} steps`);

const { v } = await run.values([[0, 1]]);
console.log(`an apple just above the basket is worth ${v[0]?.toFixed(2)}`);
if (meanReturn < TARGET) {
  console.error(`the mean return fell short of ${TARGET}`);
  process.exitCode = 1;
}
