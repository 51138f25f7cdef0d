// The tensors of a model or a selection, before a job binds them to their bytes.
import { type Resolved, type Source, standingFor } from "../engine/source.ts";
import type { Entry, Form } from "../format/entries.ts";
import { type Description, frozenShape } from "../format/shape.ts";
import { codecOf } from "../tensor/codecs.ts";
import { simplify } from "../tensor/evaluate.ts";
import {
  type Bytes,
  bytesAt,
  type Expression,
  firstLeafOf,
  forEachLeaf,
  type Leaf,
  mapInputs,
  mapLeaves,
  rewrite,
  sliceOf,
} from "../tensor/expression.ts";
import { composeRegions, type Region, wholeRegion } from "../tensor/region.ts";
import { currentBytes, isDetached, type Tensor } from "../tensor/tensor.ts";
import type { Listing } from "./listing.ts";

/**
 * A leaf that refers to another expression. It is expanded only when a job starts, so the job sees all earlier edits.
 */
export interface Deferred extends Leaf {
  readonly expression: Unresolved;
  /** The tensor that `get` has returned. The user may have edited it, so jobs read it in place of `expression`. */
  tensor?: Tensor;
}

/** A range of a source, or a reference to another expression. */
export type UnresolvedLeaf = Bytes<Source> | Deferred;

/** An expression whose leaves may still be edited. `resolve` makes it ready for a job. */
export type Unresolved = Expression<UnresolvedLeaf>;

/** A tensor as a file or a computed model has it. */
export interface Stored extends Entry<Listing>, Partial<Pick<Deferred, "expression" | "tensor">>, Leaf {
  /** For a weight that was dequantized and then changed, as by an adapter: the bits per value that it had before. */
  readonly changedCodeBits?: number;
}

/** A tensor that a selection has cut, cast or decoded. */
export interface Selected extends Deferred {
  readonly expression: Expression<Part>;
  /** The stored tensor that it stands for. For a decoded weight, that is its codes. */
  readonly origin: Stored;
  /** Whether it gives the values of a quantized weight, and no longer its codes. */
  readonly isDecoded: boolean;
  /**
   * The region that it takes of its origin, or of the decoded values if it is decoded. Absent if it takes everything.
   */
  readonly region: Region | undefined;
}

/** One tensor of a model or a selection. A stored tensor is its own origin, so that opening makes no second object. */
export type Part = Stored | Selected;

/** How a part relates to the stored tensor that it was made from. */
type Lineage = Pick<Selected, "origin" | "isDecoded" | "region">;

/** What the header says of a tensor. */
export interface TensorInfo extends Description {
  /** Its name in this model or selection. */
  readonly name: string;
  /** The size of its bytes. */
  readonly byteLength: number;
  /** The file that holds it, if there is one. */
  readonly path?: string;
  /** Where it starts, counted from the start of that file. Absent once it is sliced or cast. */
  readonly byteOffset?: number;
}

/** Whether no selection has changed `part`. */
export function isStored(part: Part): part is Stored {
  return !("origin" in part);
}

/** The stored tensor that `part` stands for. */
export function originOf(part: Part): Stored {
  return isStored(part) ? part : part.origin;
}

/** Whether `part` gives the values of a quantized weight, and no longer its codes. */
export function isDecoded(part: Part): boolean {
  return !isStored(part) && part.isDecoded;
}

/** Whether a selection has left out or reordered some elements of `part`. */
export function isCut(part: Part): part is Selected & { readonly region: Region } {
  return !isStored(part) && part.region !== undefined;
}

/** The region that `part` covers of its origin, or of the values that were decoded from that. */
export function regionOf(part: Part): Region {
  return isCut(part) ? part.region : wholeRegion(part.shape);
}

/** A new part that is computed from `from` by `expression`. It inherits the lineage of `from`, except for `changes`. */
export function partFrom(from: Part, expression: Expression<Part>, changes?: Partial<Lineage>): Selected {
  const { dtype, shape, byteLength } = expression;
  const region = isStored(from) ? undefined : from.region;
  return {
    dtype,
    shape,
    byteLength,
    expression,
    origin: originOf(from),
    isDecoded: isDecoded(from),
    region,
    ...changes,
  };
}

/** Cuts `part` to `region`. The result is a new part even if that is all of it, so that edits to it stay its own. */
export function cutPart(part: Part, region: Region): Part {
  const isAll = region.every(({ start, step, count, dropped }, axis) =>
    start === 0 && step === 1 && count === part.shape[axis] && !dropped
  );
  if (isAll) return partFrom(part, part);
  return partFrom(part, sliceOf(part, region), { region: isCut(part) ? composeRegions(part.region, region) : region });
}

/**
 * A stored tensor whose bytes `expression` gives. It keeps the expression only if that is not a plain range of the
 * file.
 */
export function storedOf(name: string, expression: Unresolved, listing: Listing): Stored {
  const { dtype, shape, byteLength } = expression;
  const { source } = listing;
  const leaf = firstLeafOf(expression);
  const start = "source" in leaf && leaf.source === source ? leaf.byteOffset : undefined;
  // `Math.trunc` lets V8 store a computed number as a small integer, and not in an allocation of its own.
  const stored = {
    name,
    dtype,
    shape,
    byteOffset: Math.trunc(start ?? 0),
    byteLength: Math.trunc(byteLength),
    source,
    listing,
  };
  // A tensor of another model is kept as an expression, so that later edits to it are seen.
  const isInPlace = start !== undefined && leaf === expression && !("listing" in leaf) &&
    !("strided" in leaf && leaf.strided);
  return byteLength === 0 || isInPlace ? stored : { ...stored, expression };
}

/** A leaf of `form` whose expression is made each time that a job starts. */
export function deferred({ dtype, shape, byteLength }: Form, make: () => Unresolved): Deferred {
  return {
    dtype,
    shape,
    byteLength,
    get expression(): Unresolved {
      return make();
    },
  };
}

/** The tensor that `get` has returned for a part. One whose buffer was transferred is ignored: its edits are gone. */
export function handedOut({ tensor }: Pick<Deferred, "tensor">): Tensor | undefined {
  return tensor && !isDetached(tensor) ? tensor : undefined;
}

/** Whether a user has been given any tensor that `expression` is made from. */
export function isEditable(expression: Unresolved): boolean {
  // The set is a queue: its iterator reaches what is added during the loop, and visits a shared input only once.
  const pending = new Set([expression]);
  let isFound = false;
  for (const next of pending) {
    forEachLeaf(next, (leaf) => {
      isFound ||= handedOut(leaf as Partial<Deferred>) !== undefined;
      const inner = (leaf as Partial<Deferred>).expression;
      if (inner) pending.add(inner);
    });
    if (isFound) break;
  }
  return isFound;
}

/** Binds `expression` to its sources as of now. */
export function resolve(expression: Unresolved): Resolved {
  return simplify(withSources(expression));
}

function withSources(expression: Unresolved): Resolved {
  const root = narrowed(expression);
  if (root.kind === undefined) return root as Bytes<Source>;
  return rewrite<UnresolvedLeaf, Bytes<Source>>(
    root,
    (node, visit) =>
      node.kind === undefined ? node as Bytes<Source> : mapInputs(node, (input) => visit(narrowed(input))),
  );
}

/**
 * Expands a leaf, or moves a slice below a cast or a concat. `simplify` would do the latter too, but only after all
 * inputs were bound: for each expert of a merged stack, those of every other.
 */
function narrowed(expression: Unresolved): Unresolved {
  let node = expandLeaf(expression);
  while (node.kind === "slice" && node.byteLength > 0) {
    const input = expandLeaf(node.inputs[0]);
    if (input.kind !== "cast" && input.kind !== "concat") return mapInputs(node, () => input);
    node = codecOf(input).slice(input, node.region) as Unresolved;
  }
  return node;
}

/** Follows deferred leaves until it reaches the memory of a handed-out tensor, a range of a source, or an operation. */
function expandLeaf(expression: Unresolved): Unresolved {
  while (expression.kind === undefined) {
    const leaf = expression as Partial<Deferred>;
    const tensor = handedOut(leaf);
    if (tensor) return bytesAt(standingFor(originOf(leaf as Part).source, currentBytes(tensor)), 0, expression);
    const inner = leaf.expression;
    if (!inner) break;
    expression = inner;
  }
  return expression;
}

/** The range of a source that `expression` starts with, even if a tensor that was handed out now stands in for it. */
export function firstRangeOf(expression: Unresolved): Bytes<Source> {
  const leaf = firstLeafOf(expression);
  const inner = (leaf as Partial<Deferred>).expression;
  return inner ? firstRangeOf(inner) : leaf as Bytes<Source>;
}

/** Calls `visit` with each stored tensor that `part` is made from. */
export function forEachStored(part: Part, visit: (stored: Stored) => void): void {
  if (isStored(part)) visit(part);
  else forEachLeaf(part.expression, (input) => forEachStored(input, visit));
}

/**
 * Rebuilds `part` with each stored tensor replaced by `storedFor`. With `keepsEdits`, handed-out tensors carry over.
 */
export function rebindPart(part: Part, storedFor: (stored: Stored) => Stored, keepsEdits: boolean): Part {
  const moved = isStored(part) ? storedFor(part) : partFrom(
    part,
    mapLeaves(part.expression, (input: Part) => rebindPart(input, storedFor, keepsEdits)),
    { origin: storedFor(part.origin) },
  );
  if (keepsEdits && handedOut(part)) moved.tensor = part.tensor;
  return moved;
}

/** The public description of `part`. */
export function infoOf(name: string, part: Part): TensorInfo {
  const { dtype, byteLength } = part;
  const byteOffset = isStored(part) && !part.expression ? part.byteOffset : undefined;
  return { name, dtype, shape: frozenShape(part.shape), byteLength, path: originOf(part).listing.path, byteOffset };
}
