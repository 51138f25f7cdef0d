// From the stores of a model, wherever they lie, to its catalog.
import { Fault } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import type { Host } from "./host.ts";
import type { Catalog, Store, Stored } from "./source.ts";

/** The catalog of one file, or of several that are one model. Throws a `Fault`. */
export function catalogOf(
  about: Pick<Catalog, "label" | "path" | "origin" | "weightMap" | "readSettings">,
  stores: readonly Store[],
  host: Host,
): Catalog {
  const { entries: tensors, metadata } = stores.length === 1
    ? stores[0].header
    : { entries: joinEntries(stores), metadata: agreedMetadata(stores.map((store) => store.header.metadata)) };
  return { ...about, metadata, tensors, stores, host, closed: false };
}

/** Checks that each of an index's `rows` names the shard that holds the tensor. Throws a `Fault`. */
export function checkIndex(
  rows: Iterable<readonly [name: string, shard: string]>,
  storeOf: (shard: string) => Store | undefined,
): void {
  for (const [name, shard] of rows) {
    if (storeOf(shard)?.header.entries.has(name)) continue;
    throw new Fault(
      "invalid-index",
      `it puts the tensor ${quote(name)} in ${quote(shard)}, which does not hold it. ` +
        "Download the index and its shards again.",
    );
  }
}

function joinEntries(stores: readonly Store[]): Map<string, Stored> {
  const tensors = new Map<string, Stored>();
  for (const store of stores) {
    for (const entry of store.header.entries.values()) {
      const twin = tensors.get(entry.name);
      if (twin) {
        const [first, second] = [twin.store, store].map(({ path = "" }) => quote(path));
        throw new Fault("duplicate-name", `the tensor ${quote(entry.name)} is in both ${first} and ${second}.`);
      }
      tensors.set(entry.name, entry);
    }
  }
  return tensors;
}

/** The keys that have the same value in all of `records`. */
function agreedMetadata([first = {}, ...rest]: readonly Metadata[]): Metadata {
  return toMetadata(Object.entries(first).filter(([key, value]) => rest.every((other) => other[key] === value)));
}
