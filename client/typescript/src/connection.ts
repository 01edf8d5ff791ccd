/** The channel to a server, and the one place where calls are retried and failures translated. */

import { readFileSync } from "node:fs";
import { isIPv4 } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import * as grpc from "@grpc/grpc-js";
import { BellwireError, invalid } from "./error.js";
import { LearningServiceClient } from "./generated/bellwire/v1/learning_service.js";
import { QueryServiceClient } from "./generated/bellwire/v1/query_service.js";
import { RunServiceClient } from "./generated/bellwire/v1/run_service.js";

export interface Options {
  token?: string;
  /** If left out, TLS is used when there is a `certificate`, or a token that is to go to another machine. */
  tls?: boolean;
  /** The path of a PEM certificate to trust in place of Node's own. */
  certificate?: string;
  /** The name in the server's certificate, if that is not the address. */
  serverName?: string;
  /** How long a call waits for a server that has gone away. 30,000 if left out. */
  patienceMs?: number;
}

/** Makes one attempt at a call, and tells `done` how it went. */
export type Attempt<Reply> = (done: (failure: Failure | null, reply?: Reply) => void) => unknown;
export type Failure = Pick<grpc.StatusObject, "code" | "details">;

export const NO_REPLY: Failure = { code: grpc.status.UNAVAILABLE, details: "the stream ended with no reply" };

const MAX_MESSAGE_BYTES = 256 * 2 ** 20;
const CHANNEL: grpc.ChannelOptions = {
  "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
  "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
  "grpc.enable_http_proxy": 0,
  // With a shared pool, a new client would inherit the back-off of an earlier one to the same address.
  "grpc.use_local_subchannel_pool": 1,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  // Calls have no deadline, as an update may be long. Pings find a server that has gone silent.
  "grpc.keepalive_time_ms": 20_000,
};
// The wait is short if the server has never answered, because the address is then probably wrong.
const FIRST_PATIENCE_MS = 2000;

/** Whether only this machine can reach the address. */
export function isLocal(address: string): boolean {
  const host = address.replace(/:\d+$/, "");
  if (isIPv4(host)) return host.startsWith("127.");
  return host === "localhost" || host === "[::1]" || address.startsWith("unix:");
}

function credentials(address: string, { token, tls, certificate }: Options): grpc.ChannelCredentials {
  // TLS is the default when a token would leave this machine.
  if (!(tls ?? (certificate || (token && !isLocal(address))))) return grpc.credentials.createInsecure();
  try {
    return grpc.credentials.createSsl(certificate ? readFileSync(certificate) : null);
  } catch (cause) {
    throw invalid(`cannot read ${certificate}; certificate must be the path of a PEM certificate: ${cause}`);
  }
}

/** Adds the token to each call. gRPC's call credentials would do so only over TLS. */
function bearing(token: string): grpc.Interceptor {
  if (!/^[ -~]*$/.test(token)) throw invalid("a token must be printable ASCII text");
  return (options, next) =>
    new grpc.InterceptingCall(next(options), {
      start(metadata, listener, proceed) {
        metadata.set("authorization", `Bearer ${token}`);
        proceed(metadata, listener);
      },
    });
}

export class Connection {
  readonly runs: RunServiceClient;
  readonly learning: LearningServiceClient;
  readonly queries: QueryServiceClient;
  /** An open stream keeps Node running, so these are closed with the connection. */
  readonly simulators = new Set<{ close(): Promise<void> }>();
  readonly #address: string;
  readonly #patienceMs: number;
  #reached = false;
  #closed = false;

  constructor(address: string, options: Options) {
    const { token, serverName, patienceMs = 30_000 } = options;
    const interceptors = token ? [bearing(token.trim())] : [];
    const named = serverName ? { "grpc.ssl_target_name_override": serverName } : {};
    const security = credentials(address, options);
    try {
      this.runs = new RunServiceClient(address, security, { ...CHANNEL, ...named, interceptors });
    } catch (cause) {
      throw invalid(`the address must be HOST:PORT or unix:PATH, not "${address}": ${cause}`);
    }
    const shared = { channelOverride: this.runs.getChannel(), interceptors };
    this.learning = new LearningServiceClient(address, security, shared);
    this.queries = new QueryServiceClient(address, security, shared);
    this.#address = address;
    this.#patienceMs = patienceMs;
  }

  /** Repeats `attempt` until the server answers or patience runs out. */
  async call<Reply>(attempt: Attempt<Reply>): Promise<Reply> {
    let deadline: number | undefined;
    while (!this.#closed) {
      const [failure, reply] = await new Promise<[Failure | null, Reply?]>((resolve) =>
        attempt((...outcome) => resolve(outcome)),
      );
      // A server that is stopping cancels the calls that it will not finish.
      if (failure?.code !== grpc.status.UNAVAILABLE && failure?.code !== grpc.status.CANCELLED) {
        this.#reached = true;
        if (failure) throw new BellwireError(failure.code, failure.details);
        return reply as Reply;
      }
      if (deadline === undefined) {
        deadline =
          performance.now() + Math.min(this.#patienceMs, this.#reached ? Infinity : FIRST_PATIENCE_MS);
      } else if (performance.now() < deadline) {
        await sleep(100);
      } else {
        const hint = this.#reached ? "" : " (check the address, and whether it needs TLS)";
        const message = `the server at ${this.#address} is unavailable${hint}: ${failure.details}`;
        throw new BellwireError(grpc.status.UNAVAILABLE, message);
      }
    }
    throw new BellwireError(grpc.status.FAILED_PRECONDITION, "this client is closed; connect again");
  }

  async close(): Promise<void> {
    this.#closed = true;
    await Promise.all([...this.simulators].map((simulator) => simulator.close()));
    this.runs.close();
  }
}
