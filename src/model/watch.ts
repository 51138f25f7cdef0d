// A caller's arrays are written while the caller runs on. A file must not get some old values and some new.
import { Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { Item } from "./inputs.ts";
import type { Piece, Supply } from "./plan.ts";

/** Up to this much in all, every byte is looked at. */
const EXACT_BYTES = 2 ** 20;
/** Beyond it, so many words of each array. A step of training changes nearly all of them. */
const SAMPLES = 32;

/** A hash of `bytes`: of all of them if there are at most `exactBytes`, and else of samples. */
export function fingerprintOf(bytes: Uint8Array, exactBytes = 0): number {
  const { length } = bytes,
    words = Math.ceil(length / 4),
    count = length <= exactBytes ? words : Math.min(words, SAMPLES);
  let hash = length;
  for (let i = 0; i < count; i++) {
    // Even steps could land in one column of a matrix, or in one half of every F64.
    const spread = Math.floor((i + i * 0.6180339887 % 1) * words / count);
    const at = 4 * (count === words ? i : i === count - 1 ? words - 1 : spread);
    hash = Math.imul(hash ^ (bytes[at] | bytes[at + 1] << 8 | bytes[at + 2] << 16 | bytes[at + 3] << 24), 0x9e3779b1);
    hash ^= hash >>> 15;
  }
  return hash;
}

/** The fault for a tensor whose memory changed before it was written. */
export function changedMeanwhile(name: string, advice: string): Fault {
  return new Fault("tensor-changed", `the tensor ${quote(name)} changed while it was being written. ${advice}`);
}

/** Holds the arrays of one save to the values that they have now: by a copy of each, or by noticing a change. */
export class Watch {
  readonly #copies = new Map<Uint8Array, Uint8Array>();
  readonly #watched = new Map<unknown, { readonly name: string; readonly fingerprint: number }>();
  readonly #exactBytes: number;

  constructor(items: readonly Item[], { snapshot = false }) {
    const arrays = new Map<Uint8Array, string>();
    for (const { name, content } of items) {
      if (!("load" in content) && content.source instanceof Uint8Array) arrays.set(content.source, name);
    }
    this.#exactBytes = arrays.keys().reduce((sum, { length }) => sum + length, 0) <= EXACT_BYTES ? EXACT_BYTES : 0;
    for (const [bytes, name] of arrays) {
      if (snapshot) this.#copies.set(bytes, new Uint8Array(bytes));
      else this.#watched.set(bytes, { name, fingerprint: fingerprintOf(bytes, this.#exactBytes) });
    }
  }

  /** `supply`, from the snapshot if there is one. */
  held(supply: Supply): Supply {
    const source = this.#copies.get(supply.source as Uint8Array);
    return source ? { ...supply, source } : supply;
  }

  /** Throws a `Fault` if an array that `pieces` have just been read from is no longer as it was. */
  check(pieces: readonly Piece[]): void {
    let last: unknown;
    for (const { supply: { source } } of this.#watched.size > 0 ? pieces : []) {
      const known = source === last ? undefined : this.#watched.get(last = source);
      if (!known || fingerprintOf(source as Uint8Array, this.#exactBytes) === known.fingerprint) continue;
      throw changedMeanwhile(known.name, "Await the save before you change it, or pass snapshot: true.");
    }
  }
}
