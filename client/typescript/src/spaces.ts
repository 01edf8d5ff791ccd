/** Builders of spaces, which mean what Gymnasium's spaces of the same names mean. */

import { Space as Message } from "./generated/bellwire/v1/space.js";
import { Dtype } from "./generated/bellwire/v1/tensor.js";
import type { Numbers, Value } from "./tensors.js";

declare const member: unique symbol;

/** The contract's Space. `T` exists only for the compiler: it is the type of one action from the space. */
export type Space<T = Value> = Message & { readonly [member]?: T };
type Members<S> = { [K in keyof S]: S[K] extends Space<infer T> ? T : never };

export interface Spaces {
  readonly observationSpace: Message;
  readonly actionSpace: Message;
}

export interface BoxOptions {
  /** One bound for all elements, or one for each. Unbounded if left out. */
  low?: number | number[];
  high?: number | number[];
  dtype?: Dtype;
}

export function box(shape: number[], options: BoxOptions = {}): Space<Numbers> {
  const { low = [], high = [], dtype = Dtype.FLOAT32 } = options;
  return Message.create({ box: { shape, dtype, low: [low].flat(), high: [high].flat() } });
}

export function discrete(n: number, start = 0): Space<number> {
  return Message.create({ discrete: { n, start } });
}

export function multiDiscrete(nvec: number[], start: number[] = []): Space<Numbers> {
  return Message.create({ multiDiscrete: { nvec, start } });
}

export function multiBinary(shape: number[]): Space<Numbers> {
  return Message.create({ multiBinary: { shape } });
}

export function tuple<S extends Space<unknown>[]>(...spaces: S): Space<Members<S>> {
  return Message.create({ tuple: { spaces } });
}

export function dict<S extends Record<string, Space<unknown>>>(spaces: S): Space<Members<S>> {
  return Message.create({ dict: { spaces } });
}
