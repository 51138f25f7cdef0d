import type { Resolved, Source } from "../engine/source.ts";
import type { Entry } from "../format/entries.ts";
import type { Candidate, Header } from "../format/header_reader.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { firstLeafOf, isPlain, type Leaf } from "../tensor/expression.ts";
import type { Tensor } from "../tensor/tensor.ts";

/** A file, or other bytes that hold tensors. */
export interface Holder {
  readonly path?: string;
  readonly source: Source;
  /** A view of a tensor's stored bytes, if one can be had without reading them. */
  view?(entry: Entry<Listing>): Uint8Array | undefined;
  close?(): void;
}

/** What a reader has found in one holder. A format with no header before its data has a `dataOffset` of 0. */
export interface Listing extends Holder, Header<Listing> {}

/** Lists the tensors of one format, from the start of a file or from `listing.source`. Throws a `Fault`. */
export type Reader<More = unknown> = (file: Candidate, listing: Listing) => Header<Listing> & More;

/** A tensor as it is stored. */
export interface Stored extends Entry<Listing>, Leaf {
  /** Gives its bytes if they do not lie at its `byteOffset` as they are, as for a transposed tensor of a checkpoint. */
  readonly expression?: Resolved;
  /** For values that were decoded from a quantized weight and then changed: the width of that weight's codes. */
  readonly changedCodeBits?: number;
  /** What a user has been given and may have edited. From then on it is the source. */
  tensor?: Tensor;
}

/** Runs `reader` on `file`. Its entries refer to the result. */
export function listWith<More>(reader: Reader<More>, file: Candidate, holder: Holder): Listing & More {
  const listing = { ...holder } as Listing;
  return Object.assign(listing, reader(file, listing));
}

/** What a reader gives for a file whose tensors it cannot name yet. */
export function noHeader(): Header<Listing> {
  return { entries: new Map(), metadata: toMetadata([]), dataOffset: 0 };
}

/** The entry of a tensor that `expression` gives. */
export function storedOf(name: string, expression: Resolved, listing: Listing): Stored {
  const { dtype, shape, byteLength } = expression;
  const { source } = listing;
  const leaf = firstLeafOf(expression);
  const stored = {
    name,
    dtype,
    shape,
    // V8 boxes a computed number until it has been rounded.
    byteOffset: leaf.source === source ? Math.trunc(leaf.byteOffset) : 0,
    byteLength: Math.trunc(byteLength),
    source,
    listing,
  };
  return byteLength === 0 || (leaf.source === source && isPlain(expression)) ? stored : { ...stored, expression };
}

/** The files of a model, in the order in which they are best read. */
export interface ListedFiles {
  readonly listings: readonly Listing[];
}
