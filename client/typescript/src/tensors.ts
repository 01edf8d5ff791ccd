/** Converts between arrays and the contract's Tensor. It assumes a little-endian machine. */

import { status } from "@grpc/grpc-js";
import { BellwireError, invalid } from "./error.js";
import type { Space } from "./generated/bellwire/v1/space.js";
import { Dtype, type Tensor } from "./generated/bellwire/v1/tensor.js";

const ARRAYS = [
  [Dtype.FLOAT16, Float16Array],
  [Dtype.FLOAT32, Float32Array],
  [Dtype.FLOAT64, Float64Array],
  [Dtype.INT8, Int8Array],
  [Dtype.INT16, Int16Array],
  [Dtype.INT32, Int32Array],
  [Dtype.INT64, BigInt64Array],
  [Dtype.UINT8, Uint8Array],
  [Dtype.UINT8, Uint8ClampedArray],
  [Dtype.UINT16, Uint16Array],
  [Dtype.UINT32, Uint32Array],
  [Dtype.UINT64, BigUint64Array],
  [Dtype.BOOL, Uint8Array],
] as const;

/** The elements of a tensor from the server, in row-major order. 64-bit integers come as a Float64Array. */
export type Numbers =
  Float32Array | Float64Array | Int8Array | Int16Array | Int32Array | Uint8Array | Uint16Array | Uint32Array;
/** One action: a number for a Discrete, an array for a Tuple, an object for a Dict, or else its elements. */
export type Value = number | Numbers | Value[] | { [name: string]: Value };
/** Many actions of type `T`, with all rows of each member in one array. */
export type Batch<T> = Value extends T
  ? Value
  : T extends number | Numbers
    ? Numbers
    : { [K in keyof T]: Batch<T[K]> };
/**
 * The data of a tensor to send. The server cuts a flat array into rows, and a typed one is copied as it is.
 * For a Dict give an object, and for a Tuple an array, with all rows of each member together.
 */
export type Data =
  | number
  | boolean
  | Numbers
  | Float16Array
  | Uint8ClampedArray
  | BigInt64Array
  | BigUint64Array
  | readonly (Data | undefined)[]
  | { readonly [name: string]: Data | undefined };

/** `space` is needed only if it is nested. `one` says that the data has no dimension for rows. */
export function encode(
  data: Data | undefined,
  field: string,
  space?: Space,
  one = false,
): Tensor | undefined {
  if (data === undefined) return undefined;
  const tensor: Tensor = { dtype: Dtype.UNSPECIFIED, shape: [], data: NO_BYTES, values: [], members: {} };
  if (space?.dict || space?.tuple) {
    if (typeof data !== "object" || data === null || ArrayBuffer.isView(data)) {
      throw invalid(
        `${field} must be ${space.dict ? "an object" : "an array"} with an entry for each member`,
      );
    }
    for (const [name, part] of Object.entries(data)) {
      const member = encode(part, `${field}.${name}`, memberOf(space, name), one);
      if (member) tensor.members[name] = member;
    }
    return tensor;
  }
  const typed = ARRAYS.find(([, type]) => data instanceof type);
  if (typed && ArrayBuffer.isView(data)) {
    tensor.dtype = typed[0];
    // A copy, so that a retry sends the same numbers even if the caller has reused its array.
    tensor.data = Buffer.from(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    return tensor;
  }
  const [numbers, shape] = flatten(data, field);
  tensor.dtype = Dtype.FLOAT64;
  tensor.data = new Uint8Array(numbers.buffer);
  if (shape.length > 1) tensor.shape = (one ? [1, ...shape] : shape).map(BigInt);
  return tensor;
}

/** `space` is needed only to tell a Tuple from a Dict. With `one`, a Discrete's one row becomes a number. */
export function decode(tensor: Tensor, space?: Space, one = false): Value {
  const members = Object.entries(tensor.members);
  if (members.length) {
    const parts = members.map(([name, member]) => [name, decode(member, memberOf(space, name), one)]);
    return Object.assign(space?.tuple ? [] : {}, Object.fromEntries(parts));
  }
  const numbers = elements(tensor);
  return one && space?.discrete ? numbers[0]! : numbers;
}

const NO_BYTES = new Uint8Array();

function memberOf(space: Space | undefined, name: string): Space | undefined {
  return space?.dict?.spaces[name] ?? space?.tuple?.spaces[Number(name)];
}

function isList(data: unknown): data is ArrayLike<unknown> {
  return Array.isArray(data) || ArrayBuffer.isView(data);
}

function flatten(data: unknown, field: string): [Float64Array, number[]] {
  const shape: number[] = [];
  for (let part = data; isList(part); part = part[0]) shape.push(part.length);
  const numbers = new Float64Array(shape.reduce((size, length) => size * length, 1));
  let filled = 0;
  const visit = (part: unknown, depth: number): void => {
    if (depth === shape.length && (typeof part === "number" || typeof part === "boolean")) {
      numbers[filled++] = Number(part);
    } else if (isList(part) && part.length === shape[depth]) {
      for (let i = 0; i < part.length; i++) visit(part[i], depth + 1);
    } else {
      throw invalid(`${field} must be a typed array, or numbers or booleans in arrays of equal length`);
    }
  };
  visit(data, 0);
  return [numbers, shape];
}

function elements({ dtype, data, values }: Tensor): Numbers {
  if (dtype === Dtype.UNSPECIFIED) return Float64Array.from(values);
  // The bytes lie at any offset in their message, and a typed array must be aligned.
  const { buffer } = new Uint8Array(data);
  if (dtype === Dtype.FLOAT16) return new Float32Array(new Float16Array(buffer));
  if (dtype === Dtype.INT64) return fromWords(new Int32Array(buffer));
  if (dtype === Dtype.UINT64) return fromWords(new Uint32Array(buffer));
  const type = ARRAYS.find(([code]) => code === dtype)?.[1];
  if (!type) throw new BellwireError(status.UNIMPLEMENTED, `dtype ${dtype} is unknown; upgrade this client`);
  return new type(buffer) as Numbers;
}

/** Reads 64-bit integers as doubles, which is faster than bigints and exact within ±2^53. */
function fromWords(words: Int32Array | Uint32Array): Float64Array {
  const numbers = new Float64Array(words.length / 2);
  for (let i = 0; i < numbers.length; i++) numbers[i] = words[2 * i + 1]! * 2 ** 32 + (words[2 * i]! >>> 0);
  return numbers;
}
