/** The client, which creates and finds a server's runs. */

import { type Attempt, Connection, type Options } from "./connection.js";
import { invalid } from "./error.js";
import {
  CreateRunRequest,
  type CreateRunResponse,
  type GetRunResponse,
} from "./generated/bellwire/v1/run_service.js";
import { Settings as Message } from "./generated/bellwire/v1/settings.js";
import { Run } from "./run.js";
import type { Space } from "./spaces.js";
import type { Value } from "./tensors.js";

/** The contract's Settings. Its 64-bit ones, such as `seed`, may also be plain numbers. */
export type Settings = {
  [Name in keyof Message]: NonNullable<Message[Name]> extends bigint ? bigint | number : Message[Name];
};

/** Returns a client of the server at HOST:PORT or unix:PATH. Nothing is sent until the first call. */
export function connect(address = "127.0.0.1:50057", options: Options = {}): Client {
  return new Client(new Connection(address, options));
}

export class Client {
  /** The generated stubs, for the rest of the contract. Their calls carry the token. */
  readonly stubs: Pick<Connection, "runs" | "learning" | "queries">;
  readonly #connection: Connection;

  constructor(connection: Connection) {
    this.stubs = this.#connection = connection;
  }

  async createRun<Action>(
    name: string,
    observationSpace: Space<unknown>,
    actionSpace: Space<Action>,
    settings: Settings = {},
  ): Promise<Run<Action>> {
    const request = CreateRunRequest.create({
      name,
      observationSpace,
      actionSpace,
      settings: checked(settings),
    });
    const reply = await this.call<CreateRunResponse>((done) => this.stubs.runs.createRun(request, done));
    return new Run(this.#connection, reply.run!);
  }

  /** Finds a run that exists. Give the type of its actions, as in `run<number>("maze")`. */
  async run<Action = Value>(name: string): Promise<Run<Action>> {
    const reply = await this.call<GetRunResponse>((done) => this.stubs.runs.getRun({ run: name }, done));
    return new Run(this.#connection, reply.run!);
  }

  /** Makes a stub's unary call with this client's retries and errors. */
  call<Reply>(attempt: Attempt<Reply>): Promise<Reply> {
    return this.#connection.call(attempt);
  }

  /** Closes the connection, and any agents that are still open. */
  close(): Promise<void> {
    return this.#connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** Checks settings here, because encoding would drop a misspelt name or fail on a fraction. */
function checked(settings: Settings): Message {
  const names = Object.keys(Message.create());
  const unknown = Object.keys(settings).find((name) => !names.includes(name));
  if (unknown) throw invalid(`there is no setting "${unknown}"; the settings are ${names.join(", ")}`);
  for (const [name, value] of Object.entries(settings)) {
    try {
      Message.encode(Message.create({ [name]: value }));
    } catch (cause) {
      throw invalid(`setting ${name} cannot be ${value}; see its type in the contract: ${cause}`);
    }
  }
  return Message.create(settings);
}
