import type { ByName } from "../format/entries.ts";
import { Fault } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import type { Listing, Stored } from "../listing/listing.ts";
import type { Settings } from "../quantized/settings.ts";
import type { HomeAmendment } from "./home.ts";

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
