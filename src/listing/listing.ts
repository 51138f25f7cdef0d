import type { Source } from "../engine/source.ts";
import type { ByName, Entry } from "../format/entries.ts";
import { Fault } from "../format/errors.ts";
import type { Candidate, Header } from "../format/header_reader.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";

/** A file, or other bytes that hold tensors. */
export interface BackingStore {
  readonly path?: string;
  readonly source: Source;
  /** Identifies the version of a file on a disk, by its inode, size and modification time. */
  readonly stamp?: string;
  /** A view of a tensor's stored bytes, if one can be had without reading them. */
  view?(entry: Entry<Listing>): Uint8Array | undefined;
  close?(): void;
}

/** An open file with the tensors that a reader has found in it. `dataOffset` is 0 if no header precedes the data. */
export interface Listing extends BackingStore, Header<Listing> {}

/** Lists the tensors of one format, from the start of a file or from `listing.source`. Throws a `Fault`. */
export type Reader<More = unknown> = (file: Candidate, listing: Listing) => Header<Listing> & More;

/** Runs `reader` on `file`. Its entries refer to the result. */
export function listWith<More>(reader: Reader<More>, file: Candidate, holder: BackingStore): Listing & More {
  const listing = { ...holder } as Listing;
  return Object.assign(listing, reader(file, listing));
}

/** An empty header, for a checkpoint whose tensors get their names only once all its files are listed. */
export function noHeader(): Header<Listing> {
  return { entries: new Map(), metadata: toMetadata([]), dataOffset: 0 };
}

/** The files of a model, in the order in which they are best read. */
export interface ListedFiles {
  readonly listings: readonly Listing[];
}

/** Merges the tensors and the metadata of a model's safetensors shards. Throws a `Fault` for a repeated name. */
export function joinListings(listings: readonly Listing[]): { tensors: ByName<Entry<Listing>>; metadata: Metadata } {
  if (listings.length === 1) return { tensors: listings[0].entries, metadata: listings[0].metadata };
  return { tensors: joinEntries(listings), metadata: agreedMetadata(listings.map(({ metadata }) => metadata)) };
}

function joinEntries(listings: readonly Listing[]): Map<string, Entry<Listing>> {
  const tensors = new Map<string, Entry<Listing>>();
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
