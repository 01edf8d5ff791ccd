/** What agents have already done, as the contract's Experience describes it. */

import type { Experience } from "./generated/bellwire/v1/experience.js";
import type { StepKind } from "./generated/bellwire/v1/learning_service.js";
import type { Spaces } from "./spaces.js";
import { type Data, encode } from "./tensors.js";

interface Columns {
  observations: Data;
  actions: Data;
  rewards: Data;
  logProbs?: Data;
  masks?: Data;
  intrinsicRewards?: Data;
}

/** Trajectories laid end to end. Each has one more observation and mask than it has actions. */
export interface Trajectories extends Columns {
  lengths: Data;
  endings: readonly StepKind[] | Uint8Array;
  /** Names that link the parts of an episode. */
  episodes?: string[];
  /** For a run with memory: the state before each trajectory. */
  states?: Data;
}

/** Transitions that have no order. */
export interface Transitions extends Columns {
  nextObservations: Data;
  terminated: Data;
  nextMasks?: Data;
}

export function encodeExperience(given: Trajectories | Transitions, spaces: Spaces): Experience {
  const { observationSpace, actionSpace } = spaces;
  const columns = {
    observations: encode(given.observations, "observations", observationSpace),
    actions: encode(given.actions, "actions", actionSpace),
    rewards: encode(given.rewards, "rewards"),
    logProbs: encode(given.logProbs, "logProbs"),
    masks: encode(given.masks, "masks", actionSpace),
    intrinsicRewards: encode(given.intrinsicRewards, "intrinsicRewards"),
  };
  if ("nextObservations" in given) {
    const nextObservations = encode(given.nextObservations, "nextObservations", observationSpace);
    const terminated = encode(given.terminated, "terminated");
    const nextMasks = encode(given.nextMasks, "nextMasks", actionSpace);
    return { transitions: { ...columns, nextObservations, terminated, nextMasks } };
  }
  const lengths = encode(given.lengths, "lengths");
  const endings = encode(given.endings, "endings");
  const states = encode(given.states, "states");
  return { trajectories: { ...columns, lengths, endings, states, episodes: given.episodes ?? [] } };
}
