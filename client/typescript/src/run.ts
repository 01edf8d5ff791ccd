/** A run on a server: stepping it, sending it experience and asking it questions. */

import { randomUUID } from "node:crypto";
import { Agent, Agents } from "./agents.js";
import { type Connection, type Failure, NO_REPLY } from "./connection.js";
import { encodeExperience, type Trajectories, type Transitions } from "./experience.js";
import type { SendTrajectoriesResponse } from "./generated/bellwire/v1/learning_service.js";
import type { GetPolicyResponse, GetValuesResponse } from "./generated/bellwire/v1/query_service.js";
import type { GetRunResponse, Run as RunInfo } from "./generated/bellwire/v1/run_service.js";
import type { Space } from "./generated/bellwire/v1/space.js";
import type { Tensor } from "./generated/bellwire/v1/tensor.js";
import { type Mode, StepStream } from "./stream.js";
import { type Batch, type Data, decode, encode, type Value } from "./tensors.js";

/** The critic's estimates, in the units of the rewards. `q` is there only for a Q critic. */
export type Values = { version: bigint; v: Float32Array } & {
  [Field in Exclude<keyof GetValuesResponse, "version" | "v">]?: Float32Array;
};

/** The greedy actions, with the probabilities of integer ones and the normal distribution of the others. */
export interface Policy<Action = Value> {
  version: bigint;
  actions: Batch<Action>;
  probs?: Batch<Action>;
  mean?: Batch<Action>;
  std?: Batch<Action>;
  states?: Float32Array;
}

/** A run with memory goes on from the `states` of an earlier answer, or takes histories of these `lengths`. */
export interface Question {
  masks?: Data;
  states?: Data;
  lengths?: Data;
  arm?: number;
  /** The name or the version of a checkpoint to ask, in place of the version that is acting. */
  checkpoint?: string;
}

export class Run<Action = Value> {
  readonly name: string;
  readonly observationSpace: Space;
  readonly actionSpace: Space;
  readonly #connection: Connection;

  constructor(connection: Connection, info: RunInfo) {
    this.#connection = connection;
    this.name = info.name;
    this.observationSpace = info.observationSpace!;
    this.actionSpace = info.actionSpace!;
  }

  /** Opens a simulator that steps many agents in one message. */
  agents(mode: Mode = {}): Agents<Action> {
    return new Agents(new StepStream(this.#connection, this.name, this.actionSpace, mode), this);
  }

  /** Opens a simulator with one agent. */
  agent(mode: Mode = {}): Agent<Action> {
    return new Agent(new StepStream(this.#connection, this.name, this.actionSpace, mode), this);
  }

  /**
   * Adds the experience to the run, all or nothing, and returns its number of transitions.
   * If one of this run's versions chose the actions, `version` says which.
   */
  async send(given: Trajectories | Transitions, version?: bigint): Promise<number> {
    // Every attempt has this id, so the upload counts once.
    const requestId = randomUUID();
    const request = { run: this.name, requestId, experience: encodeExperience(given, this), version };
    const reply = await this.#connection.call<SendTrajectoriesResponse>((done) => {
      const call = this.#connection.learning.sendTrajectories();
      call.on("data", (reply: SendTrajectoriesResponse) => done(null, reply));
      call.on("error", (failure: Failure) => done(failure));
      call.on("end", () => done(NO_REPLY));
      call.end(request);
    });
    return Number(reply.transitions);
  }

  /** A Q critic over Box actions gives `q` for the `actions` that are passed. */
  async values(
    observations: Data,
    { actions, ...question }: Question & { actions?: Data } = {},
  ): Promise<Values> {
    const request = {
      ...this.#query(observations, question),
      actions: encode(actions, "actions", this.actionSpace),
    };
    const { queries } = this.#connection;
    const reply = await this.#connection.call<GetValuesResponse>((done) => queries.getValues(request, done));
    return decodeAll(reply) as Values;
  }

  async policy(observations: Data, question: Question = {}): Promise<Policy<Action>> {
    const request = this.#query(observations, question);
    const { queries } = this.#connection;
    const reply = await this.#connection.call<GetPolicyResponse>((done) => queries.getPolicy(request, done));
    return decodeAll(reply, this.actionSpace) as Policy<Action>;
  }

  /** The run's settings and progress. */
  async info(): Promise<RunInfo> {
    const { runs } = this.#connection;
    return (await this.#connection.call<GetRunResponse>((done) => runs.getRun({ run: this.name }, done)))
      .run!;
  }

  #query(observations: Data, { masks, states, lengths, arm = 0, checkpoint = "" }: Question) {
    return {
      run: this.name,
      observations: encode(observations, "observations", this.observationSpace),
      masks: encode(masks, "masks", this.actionSpace),
      states: encode(states, "states"),
      lengths: encode(lengths, "lengths"),
      arm,
      checkpoint,
    };
  }
}

function decodeAll({ version, ...tensors }: GetValuesResponse | GetPolicyResponse, space?: Space): object {
  const present = Object.entries<Tensor | undefined>(tensors).filter(([, tensor]) => tensor);
  return {
    version,
    ...Object.fromEntries(
      present.map(([name, tensor]) => [name, decode(tensor!, name === "states" ? undefined : space)]),
    ),
  };
}
