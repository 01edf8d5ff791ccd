/** Steps many agents in one message, or one agent with plain numbers. */

import { StepKind, StepResponse } from "./generated/bellwire/v1/learning_service.js";
import type { Spaces } from "./spaces.js";
import type { StepStream } from "./stream.js";
import { type Batch, type Data, decode, encode, type Numbers, type Value } from "./tensors.js";

/** The optional columns of a step, as StepRequest in the contract describes them. */
export interface Extras {
  /** Integers that name the agents: 0, 1, 2... if left out. */
  agentIds?: Data;
  /** True where an action is allowed. */
  masks?: Data;
  intrinsicRewards?: Data;
  /** What agents did in place of their last actions, in the rows where `overridden` is true, or in all. */
  takenActions?: Data;
  overridden?: Data;
  takenLogProbs?: Data;
}

export interface Outcome extends Extras {
  /** The episode has no future. It wins over `truncated`. */
  terminated?: boolean;
  /** The episode was stopped, by a time limit say. Learning bootstraps from this observation. */
  truncated?: boolean;
}

abstract class Simulator {
  protected abstract readonly one: boolean;
  readonly #stream: StepStream;
  readonly #spaces: Spaces;
  #reply = StepResponse.create();

  constructor(stream: StepStream, spaces: Spaces) {
    this.#stream = stream;
    this.#spaces = spaces;
  }

  /** The version that chose the latest actions. */
  get version(): bigint {
    return this.#reply.version;
  }

  /** The log-probabilities of the latest actions. */
  get logProbs(): Numbers {
    return this.#reply.logProbs ? (decode(this.#reply.logProbs) as Numbers) : new Float32Array();
  }

  /** Leaves the run. Open episodes are cut, and bootstrap from their last observation. */
  close(): Promise<void> {
    return this.#stream.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  protected async send(kinds: Data, seen: Data, rewards: Data | undefined, extras: Extras): Promise<Value> {
    const { observationSpace, actionSpace } = this.#spaces;
    this.#reply = await this.#stream.send({
      kinds: encode(kinds, "kinds"),
      observations: encode(seen, "observations", observationSpace, this.one),
      rewards: encode(rewards, "rewards"),
      agentIds: encode(extras.agentIds, "agentIds"),
      masks: encode(extras.masks, "masks", actionSpace, this.one),
      intrinsicRewards: encode(extras.intrinsicRewards, "intrinsicRewards"),
      takenActions: encode(extras.takenActions, "takenActions", actionSpace, this.one),
      overridden: encode(extras.overridden, "overridden"),
      takenLogProbs: encode(extras.takenLogProbs, "takenLogProbs"),
    });
    return decode(this.#reply.actions!, actionSpace, this.one);
  }
}

/** The agents of one simulator. Each argument has a row for each agent. */
export class Agents<Action = Value> extends Simulator {
  protected readonly one = false;

  /** Begins an episode for each of `count` agents, and returns their actions. */
  async reset(count: number, observations: Data, extras: Extras = {}): Promise<Batch<Action>> {
    const kinds = new Uint8Array(count).fill(StepKind.FIRST);
    return (await this.send(kinds, observations, undefined, extras)) as Batch<Action>;
  }

  /**
   * Reports what followed each agent's last action, and returns the next ones. Ignore the actions of rows
   * that end an episode.
   */
  async step(
    kinds: readonly StepKind[] | Uint8Array,
    observations: Data,
    rewards: Data,
    extras: Extras = {},
  ): Promise<Batch<Action>> {
    return (await this.send(kinds, observations, rewards, extras)) as Batch<Action>;
  }
}

/** A simulator with one agent. */
export class Agent<Action = Value> extends Simulator {
  protected readonly one = true;

  /** Begins an episode, and returns its first action. */
  async reset(observation: Data, extras: Extras = {}): Promise<Action> {
    return (await this.send(Uint8Array.of(StepKind.FIRST), observation, undefined, extras)) as Action;
  }

  /** Reports what followed the last action, and returns the next: undefined at the episode's end. */
  async step(observation: Data, reward: number, outcome: Outcome = {}): Promise<Action | undefined> {
    const { terminated, truncated } = outcome;
    const kind = terminated ? StepKind.TERMINATED : truncated ? StepKind.TRUNCATED : StepKind.MID;
    const action = await this.send(Uint8Array.of(kind), observation, reward, outcome);
    return kind === StepKind.MID ? (action as Action) : undefined;
  }
}
