import type { Resolved, Source } from "../engine/source.ts";
import type { ByName, Entry } from "../format/entries.ts";
import { Fault } from "../format/errors.ts";
import type { Candidate, Header } from "../format/header_reader.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import { firstLeafOf, isPlain, type Leaf } from "../tensor/expression.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { HomeAmendment } from "./home.ts";
import type { Settings } from "./weights/settings.ts";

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

/** Where on a disk a model was opened. */
export interface Provenance {
  /** The full path of its file or its index. */
  readonly path: string;
  /** The versions of its files that were opened, and those that saves of it have put in their place. */
  readonly stamps: Set<string>;
}

/** What a model and all its selections share. */
export interface Catalog {
  /** What to call the model in messages. */
  readonly label: string;
  /** Its file or its index, if it has one. */
  readonly path?: string;
  readonly origin?: Provenance;
  /** The folder that it was opened by, as a full path or a URL. The other files there are the rest of the model. */
  readonly folder?: string;
  /** For a computed model: how the files that belong with it differ from those of that folder. */
  readonly amendHome?: HomeAmendment;
  /** For a folder on the web: the paths of the model's own files in it. */
  readonly ownNames?: readonly string[];
  /** For a pipeline: its models, by their folders. Its own tensors are theirs, with the folder and `/` before each name. */
  readonly components?: ReadonlyMap<string, Catalog>;
  /** Checks the checksums that cover `tensors`, and yields the bytes of each step. Throws a `TensorfileError`. */
  check?(tensors: Iterable<Stored>): Iterable<number>;
  /** The rows of its index, if it has one. Its shards may hold more tensors. */
  readonly weightMap?: ReadonlyMap<string, string>;
  readonly metadata: Metadata;
  readonly tensors: ByName<Stored>;
  readonly listings: readonly Listing[];
  /** Gives what the configuration beside it says of quantization. */
  readonly readSettings?: () => Settings | undefined;
  /** What `get` has given out. In a `WeakMap`, they would cost V8 more than opening a small model does. */
  handouts?: { readonly catalog: Catalog };
  /** Called once its files are closed. */
  onClose?(): void;
  closed: boolean;
}

/** Runs `reader` on `file`. Its entries refer to the result. */
export function listWith<More>(reader: Reader<More>, file: Candidate, holder: Holder): Listing & More {
  const listing = { ...holder } as Listing;
  return Object.assign(listing, reader(file, listing));
}

/** The catalog of one listing, or of several that are one model. Throws a `Fault`. */
export function catalogOf(
  about: Pick<Catalog, "label" | "path" | "origin" | "weightMap" | "readSettings">,
  listings: readonly Listing[],
): Catalog {
  const { entries: tensors, metadata } = listings.length === 1
    ? listings[0]
    : { entries: joinEntries(listings), metadata: agreedMetadata(listings.map(({ metadata }) => metadata)) };
  return { ...about, metadata, tensors, listings, closed: false };
}

/** What a reader gives for a file whose tensors it cannot name yet. */
export function noHeader(): Header<Listing> {
  return { entries: new Map(), metadata: toMetadata([]), dataOffset: 0 };
}

/** Lets go of a model's files. Jobs under way finish. */
export function closeCatalog(catalog: Catalog): void {
  catalog.closed = true;
  catalog.components?.forEach((component) => component.closed = true);
  for (let i = 0; i < catalog.listings.length; i++) catalog.listings[i].close?.();
  catalog.onClose?.();
}

function joinEntries(listings: readonly Listing[]): Map<string, Stored> {
  const tensors = new Map<string, Stored>();
  for (const listing of listings) {
    for (const entry of listing.entries.values()) {
      const { name } = entry;
      const twin = tensors.get(name);
      if (twin) {
        const [first, second] = [twin.listing, listing].map(({ path = "" }) => quote(path));
        throw new Fault("duplicate-name", `the tensor ${quote(name)} is in both ${first} and ${second}.`, name);
      }
      tensors.set(name, entry);
    }
  }
  return tensors;
}

/** The keys that have the same value in all of `records`. */
function agreedMetadata([first = {}, ...rest]: readonly Metadata[]): Metadata {
  return toMetadata(Object.entries(first).filter(([key, value]) => rest.every((other) => other[key] === value)));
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
