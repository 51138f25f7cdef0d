// A caller's arrays are written while the caller runs on. A file must not get some old values and some new.
import { PAGE_BYTES } from "../engine/buffers.ts";
import { type Resolved, someLeaf, type Source } from "../engine/source.ts";
import type { Piece } from "../engine/task.ts";
import { sourcesOf } from "../engine/work_item.ts";
import { Fault } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { type Bytes, forEachLeaf, mapLeaves } from "../tensor/expression.ts";
import { backingFileOf, guarded, verifiedCopy } from "../tensor/mappings.ts";
import { readFrom } from "../tensor/read.ts";
import type { OutputTensor } from "./inputs.ts";

/** If all arrays together are no larger than this, every byte is hashed. */
const EXACT_BYTES = 2 ** 20;
/** Beyond it, one word in 16 of each array, within these bounds. A step of training changes nearly all of them. */
const MIN_SAMPLES = 4;
const MAX_SAMPLES = 32;
/** Where each sample lies in its share of an array. Even steps could land in one column, or in one half of every F64. */
const PLACES = Float64Array.from({ length: MAX_SAMPLES }, (_, i) => i + i * 0.6180339887 % 1);

const page = new Uint8Array(PAGE_BYTES);

/** A hash of `bytes`: of all of them if there are at most `exactBytes`, and else of samples. */
export function fingerprintOf(bytes: Uint8Array, exactBytes = 0): number {
  const { length } = bytes;
  const words = Math.ceil(length / 4);
  const samples = Math.min(MAX_SAMPLES, Math.max(MIN_SAMPLES, Math.ceil(words / 16)));
  const count = length <= exactBytes ? words : Math.min(words, samples);
  const share = words / count;
  const wordAt = wordReaderOf(bytes);
  let hash = length;
  for (let i = 0; i < count; i++) {
    let word = i;
    if (count < words) word = i === count - 1 ? words - 1 : Math.floor(PLACES[i] * share);
    hash = Math.imul(hash ^ wordAt(4 * word), 0x9e3779b1);
    hash ^= hash >>> 15;
  }
  return hash;
}

/** Reads 32-bit words at ascending offsets. A mapping is not touched, but copied from a page at a time. */
function wordReaderOf(bytes: Uint8Array): (at: number) => number {
  const input = guarded(bytes);
  let start = 0;
  let part = input === bytes ? bytes : page.subarray(0, 0);
  return (at) => {
    if (at >= start + part.length && input !== bytes) {
      start = at;
      part = page.subarray(0, Math.min(page.length, bytes.length - at));
      readFrom(input, part, at);
    }
    const i = at - start;
    return part[i] | part[i + 1] << 8 | part[i + 2] << 16 | part[i + 3] << 24;
  };
}

/** The fault for a tensor whose memory changed before it was written. */
export function changedMeanwhile(name: string, advice: string): Fault {
  return new Fault("tensor-changed", `the tensor ${quote(name)} changed while it was being written. ${advice}`, name);
}

/** Makes sure that a save writes the values that its arrays have now: it copies them, or fails if they change. */
export class Watch {
  readonly #copies = new Map<Source, Uint8Array>();
  readonly #fingerprints = new Map<unknown, number>();
  readonly #items: readonly OutputTensor[];
  readonly #exactBytes: number;

  constructor(items: readonly OutputTensor[], { snapshot = false }) {
    const arrays: Uint8Array[] = [];
    const collect = ({ source }: Bytes<Source>): unknown => source instanceof Uint8Array && arrays.push(source);
    for (const { content } of items) if (!("load" in content)) forEachLeaf(content, collect);
    const known = snapshot ? this.#copies : this.#fingerprints;
    this.#items = items;
    this.#exactBytes = arrays.reduce((sum, { length }) => sum + length, 0) <= EXACT_BYTES ? EXACT_BYTES : 0;
    for (const bytes of arrays) {
      if (known.has(bytes)) continue;
      if (snapshot) this.#copies.set(bytes, verifiedCopy(bytes));
      else this.#fingerprints.set(bytes, fingerprintOf(bytes, this.#exactBytes));
    }
  }

  /** `expression`, from the snapshot if there is one. */
  held(expression: Resolved): Resolved {
    if (this.#copies.size === 0) return expression;
    return mapLeaves(
      expression,
      (leaf: Bytes<Source>) => ({ ...leaf, source: this.#copies.get(leaf.source) ?? leaf.source }),
    );
  }

  /** Throws a `Fault` if an array that `pieces` have just been read from is no longer as it was. */
  check(pieces: readonly Piece[]): void {
    if (this.#fingerprints.size === 0) return;
    for (const source of sourcesOf({ pieces })) {
      const known = this.#fingerprints.get(source);
      if (known === undefined || fingerprintOf(source as Uint8Array, this.#exactBytes) === known) continue;
      backingFileOf(source as Uint8Array)?.verifyInPlace();
      const reads = ({ content }: OutputTensor): boolean =>
        !("load" in content) && someLeaf(content, (leaf) => leaf.source === source);
      throw changedMeanwhile(
        this.#items.find(reads)!.name,
        "Await the save before you change it. To have it copied first, pass { snapshot: true }.",
      );
    }
  }
}
