import type { KeyObject } from "node:crypto";
import { Cache } from "../engine/cache.ts";
import { explain, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { quoteSome } from "../format/text.ts";
import type { Catalog, Listing, Stored } from "../model/listing.ts";
import { Model } from "../model/model.ts";
import { contentsOf, ModelSource } from "../model/model_source.ts";
import type { Part } from "../model/part.ts";
import { mapLeaves } from "../tensor/expression.ts";
import { CACHE_BYTES, checkedSource, type ChunkCache } from "./checked_source.ts";
import { keyOf, type Trust, TRUST_OPTIONS } from "./keys.ts";
import { checkSeal, refusal, type Seal } from "./seal.ts";

/**
 * Checks the headers now, and gives a model that checks every byte as it delivers it: to `get`, which then gives a copy,
 * to `read`, `save` or a GPU. Only the chunks that hold those bytes are read. Throws `integrity`.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { readKey } from "@tensorfile/tensorfile/integrity";
 *
 * using model = verified(open("signed.safetensors"), { key: readKey("release.pub") });
 * const share = await model.read({ split: { rank: 1, worldSize: 4, axis: 0 } });
 * ```
 */
export function verified(model: Model, trust: Trust): Model;
/** The same for a selection or a remote model. */
export function verified(model: ModelSource, trust: Trust): ModelSource;
export function verified(model: ModelSource, trust: Trust): ModelSource {
  checkOptions("verified()", trust ?? {}, TRUST_OPTIONS);
  const { catalog, parts } = contentsOf(model), seals = checkSeals(catalog, keyOf(trust ?? {}, "public"));
  const cache: ChunkCache = new Cache(CACHE_BYTES);
  const listings = new Map(catalog.listings.map((listing, i): [Listing, Listing] => {
    const close = (): void => {
      cache.clear();
      listing.close?.();
    };
    // It has no view, since a mapping would show later changes to its file.
    return [listing, { ...listing, source: checkedSource(listing, seals[i], cache), view: undefined, close }];
  }));
  // What `model` has handed out is left behind: nobody has checked it.
  const tensors = new Map<string, Stored>();
  for (const [name, { dtype, shape, byteOffset, byteLength, listing: unchecked }] of catalog.tensors) {
    const listing = listings.get(unchecked)!;
    tensors.set(name, { name, dtype, shape, byteOffset, byteLength, source: listing.source, listing });
  }
  const checked: Catalog = {
    ...catalog,
    tensors,
    listings: [...listings.values()],
    // No seal covers the configuration, so it may stop a job but not choose the numbers.
    readSettings() {
      const settings = catalog.readSettings?.();
      return settings && { ...settings, isUntrusted: true };
    },
    get closed() {
      return catalog.closed;
    },
    set closed(closed) {
      catalog.closed = closed;
    },
  };
  if (model instanceof Model) return new Model(checked);
  const rebase = (part: Part): Part => mapLeaves(part, ({ name }: Stored) => tensors.get(name)!);
  return new ModelSource(checked, new Map(Array.from(parts, ([name, part]) => [name, rebase(part)])));
}

/** Checks the header of each of a model's files, and that they are one whole set. Returns their seals. */
export function checkSeals(catalog: Catalog, key: KeyObject | undefined): Seal[] {
  if (catalog.components) throw new UsageError("Each component of a pipeline has its own seal: open one at a time.");
  const seals = catalog.listings.map((listing) => {
    try {
      return checkSeal(listing, listing.source.byteLength - listing.dataOffset, key);
    } catch (error) {
      throw explain("trust", error, listing.path ?? catalog);
    }
  });
  const problem = problemOfSet(catalog.listings.map(({ path = "" }) => path), seals);
  if (problem !== undefined) throw explain("trust", refusal(problem), catalog);
  return seals;
}

function problemOfSet(paths: readonly string[], seals: readonly Seal[]): string | undefined {
  if (seals.length === 0) return "it has no shard, and so no seal";
  const first = seals[0].membership, count = first?.count ?? 1, numbers = new Set<number>();
  for (const [i, { membership }] of seals.entries()) {
    const number = membership?.number ?? 1;
    if (membership?.set !== first?.set || membership?.count !== first?.count || numbers.has(number)) {
      return `${quoteSome([paths[0], paths[i]])} were not sealed together: one is extra, or from another model`;
    }
    numbers.add(number);
  }
  if (numbers.size === count) return undefined;
  let absent = 1;
  while (numbers.has(absent)) absent++;
  return `it has ${numbers.size} of the ${count} shards that were sealed together, and lacks number ${absent}. ` +
    "Open the whole model, with its own index";
}
