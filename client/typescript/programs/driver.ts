// Does what each line of stdin says, and answers with a line. tests/clients describes the commands.

import { createInterface } from "node:readline";
import * as bellwire from "bellwire";
import { box, dict, discrete, multiBinary, multiDiscrete, StepKind, tuple } from "bellwire";
import type { ListRunsResponse } from "bellwire/v1/run_service";
import { isLocal } from "../src/connection.js";

const name = process.argv[2]!;
const options: bellwire.Options = {};
let client!: bellwire.Client;
let agent: bellwire.Agent;

async function nested(): Promise<string> {
  const seen = dict({ place: box([2], { low: -1, high: 1 }), bag: tuple(discrete(3, 1), multiBinary([2])) });
  const done = dict({ move: discrete(3, -1), hands: tuple(multiDiscrete([2, 3]), multiBinary([1])) });
  const run = await client.createRun(name, seen, done, { gamma: 0, seed: 2n ** 62n + 1n });

  const observations = {
    place: Float32Array.of(9, 0, 0.5, 1, -1).subarray(1),
    bag: [
      [1, 3],
      [0, 1, 1, 1],
    ],
  };
  const move = [true, false, false, false, false, true];
  const masks = { move, hands: [Uint8Array.of(0, 1, 0, 0, 1, 1, 0, 0, 1, 0), [0, 1, 1, 0]] };
  const two = await run.agents().reset(2, observations, { agentIds: [7, 9], masks });
  const mask = {
    move: [0, 1, 0],
    hands: [
      [1, 0, 0, 0, 1],
      [0, 1],
    ],
  };
  const one = await run.agent().reset({ place: [0, 0], bag: [2, [1, 0]] }, { masks: mask });
  const { probs } = await run.policy(observations, { masks });
  return `${two.move} ${two.hands.join(" ")} | ${one.move.toFixed()} ${one.hands.join(" ")} | ${probs?.move}`;
}

async function upload(run: bellwire.Run): Promise<string> {
  const trajectory = { observations: [0, 0, 1, 1, 2, 2], actions: [0, 1], rewards: [3, 4] };
  const transition = { observations: [[0, 0]], actions: 1, rewards: 5, nextObservations: [[1, 1]] };
  const first = await run.send({ ...trajectory, lengths: 2, endings: [StepKind.TERMINATED] });
  return `${first} ${await run.send({ ...transition, terminated: false }, (await run.info()).version)}`;
}

async function recall(run: bellwire.Run, checkpoint: string): Promise<string> {
  const question = { arm: 1, checkpoint };
  const first = await run.policy([1, 0], question);
  const second = await run.values([0, 1], { ...question, states: first.states });
  const third = await run.values([1, 1], { ...question, states: second.states });
  return `${third.v} ${(await run.values([1, 0, 0, 1, 1, 1], { ...question, lengths: 3 })).v}`;
}

const orders: Record<string, (argument: string) => unknown> = {
  token: (token) => (options.token = token),
  certificate: (path) => (options.certificate = path),
  server_name: (serverName) => (options.serverName = serverName),
  plaintext: () => (options.tls = false),
  patience: (ms) => (options.patienceMs = Number(ms)),
  connect: (address) => (client = bellwire.connect(address, options)),
  open: async (mode) => (agent = (await client.run(name)).agent({ [mode]: true })),
  serve: async (checkpoint) => (agent = (await client.run(name)).agent({ arm: 1, checkpoint })),
  close: () => agent.close(),
};

const takeover = { takenActions: 1, overridden: true, takenLogProbs: -0.5, intrinsicRewards: 0.25 };
const questions: Record<string, (argument: string) => unknown> = {
  local: (address) => (isLocal(address) ? "yes" : "no"),
  reset: () => agent.reset([0, 0]),
  step: () => agent.step([0, 1], 1),
  terminate: () => agent.step([1, 1], 2, { terminated: true, truncated: true }),
  truncate: () => agent.step([1, 1], 2, { truncated: true }),
  misshape: () => agent.step([0, 1, 2], 100),
  take_over: () => agent.step([0, 1], 1, takeover),
  version: () => agent.version,
  steps: async () => (await (await client.run(name)).info()).steps,
  value: async () => (await (await client.run(name)).values([0.5, -0.5])).v,
  large: async (rows) => {
    const { actions } = await (await client.run<number>(name)).policy(new Float32Array(2 * Number(rows)));
    return actions.length;
  },
  recall: async (checkpoint) => recall(await client.run(name), checkpoint),
  upload: async () => upload(await client.run(name)),
  nested,
  list: async () =>
    (await client.call<ListRunsResponse>((done) => client.stubs.runs.listRuns({}, done))).runs.length,
  // The last three are mistakes that a C++ compiler would catch, or that its API has no room for.
  create: async (settings) =>
    (await client.createRun(name, box([2]), discrete(2), JSON.parse(settings))).name,
  values: async (rows) => (await (await client.run(name)).values(JSON.parse(rows))).v.length,
  hurry: async () =>
    (await Promise.allSettled([agent.step([0], 1), agent.step([0, 1], 1), agent.step([0, 1], 1)])).map(
      ({ status }) => status,
    ),
};

for await (const line of createInterface(process.stdin)) {
  const [command = "", ...words] = line.split(" ");
  try {
    const answer = await (orders[command] ?? questions[command]!)(words.join(" "));
    console.log(command in orders ? "ok" : String(answer ?? ""));
  } catch (error) {
    if (!(error instanceof bellwire.BellwireError)) throw error;
    console.log(`error ${error.code} ${error.message.replaceAll("\n", " ")}`);
  }
}
await client?.close();
