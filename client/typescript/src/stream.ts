/** One simulator's numbered step messages, on a stream that is reopened whenever it breaks. */

import { randomUUID } from "node:crypto";
import { type ClientDuplexStream, Metadata, status } from "@grpc/grpc-js";
import { type Attempt, type Connection, type Failure, NO_REPLY } from "./connection.js";
import { BellwireError } from "./error.js";
import { StepRequest, type StepResponse } from "./generated/bellwire/v1/learning_service.js";
import type { Space } from "./generated/bellwire/v1/space.js";

export interface Mode {
  /** The simulator is never slowed for the learner. */
  realtime?: boolean;
  /** The agents act greedily, and the run does not learn from their steps. */
  evaluate?: boolean;
  /** With `evaluate`, the arm that acts. 0 exploits. */
  arm?: number;
  /** The name or the version of a checkpoint that is to act. It implies `evaluate`. */
  checkpoint?: string;
}

type Done = Parameters<Attempt<StepResponse>>[0];

const REFUSALS = [
  status.INVALID_ARGUMENT,
  status.FAILED_PRECONDITION,
  status.RESOURCE_EXHAUSTED,
  status.NOT_FOUND,
];
const LEAVE_MS = 2000;

export class StepStream {
  readonly #connection: Connection;
  /** The fields that every message has. The run's id takes the action space's place after the first reply. */
  readonly #header: StepRequest;
  #call?: ClientDuplexStream<StepRequest, StepResponse>;
  #waiting?: Done;
  #previous: Promise<unknown> = Promise.resolve();
  #closing?: Promise<void>;

  constructor(connection: Connection, run: string, actionSpace: Space, mode: Mode) {
    this.#connection = connection;
    this.#header = StepRequest.create({ ...mode, run, actionSpace, simulatorId: randomUUID(), sequence: 1n });
    connection.simulators.add(this);
  }

  /** A message waits for the reply to the one before, as its number depends on whether that was refused. */
  send(columns: Partial<StepRequest>): Promise<StepResponse> {
    if (this.#closing) {
      throw new BellwireError(status.FAILED_PRECONDITION, "these agents are closed; open new ones");
    }
    const reply = this.#previous.then(() => this.#deliver({ ...this.#header, ...columns }));
    this.#previous = reply.catch(() => {});
    return reply;
  }

  /** Tells the server that the simulator has left, and waits up to two seconds for its answer. */
  close(): Promise<void> {
    return (this.#closing ??= this.#previous.then(() => this.#leave()));
  }

  async #deliver(request: StepRequest): Promise<StepResponse> {
    try {
      const reply = await this.#connection.call<StepResponse>((done) => {
        this.#waiting = done;
        (this.#call ??= this.#open()).write(request);
      });
      this.#header.sequence++;
      if (reply.runId) Object.assign(this.#header, { runId: reply.runId, actionSpace: undefined });
      return reply;
    } catch (error) {
      // The server may have applied this step, and would take the next one for a retry of it.
      // With a new simulator id, the episodes continue as they do after a server's restart.
      const refused = error instanceof BellwireError && REFUSALS.includes(error.code);
      if (!refused) this.#header.simulatorId = randomUUID();
      throw error;
    }
  }

  #open(): ClientDuplexStream<StepRequest, StepResponse> {
    const call = this.#connection.learning.stepStream();
    const ended = (failure: Failure) => {
      // A failure fires an error event and then a status event, by when another stream may be open.
      if (this.#call !== call) return;
      this.#call = undefined;
      this.#waiting?.(failure.code === status.OK ? NO_REPLY : failure);
    };
    call.on("data", (reply: StepResponse) => this.#waiting?.(null, reply));
    return call.on("error", ended).on("status", ended);
  }

  async #leave(): Promise<void> {
    this.#call?.cancel();
    const { run, runId, simulatorId, sequence } = this.#header;
    if (sequence > 1n) {
      const request = StepRequest.create({ run, runId, simulatorId, leave: true });
      const options = { deadline: Date.now() + LEAVE_MS };
      // A failure is harmless, because the server drops a simulator that is silent for long.
      await new Promise((done) => this.#connection.learning.step(request, new Metadata(), options, done));
    }
    this.#connection.simulators.delete(this);
  }
}
