// A model whose headers have passed, and whose data is checked as it is read.
import { Cache } from "../engine/cache.ts";
import type { Steps } from "../engine/steps.ts";
import { explain, UsageError } from "../format/errors.ts";
import { quoteSome } from "../format/text.ts";
import type { Listing } from "../listing/listing.ts";
import { type Part, rebindPart, type Stored } from "../listing/part.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { contentsOf, ModelSource } from "../model/model_source.ts";
import { CACHE_BYTES, checkedSource, type ChunkCache, type ChunkHasher } from "./checked_source.ts";
import { checkSeal, type Seal } from "./seal.ts";
import { type Cryptography, refusal } from "./trust.ts";

/** `catalog` with sources that deliver only what matches `seals`. */
export function checkedCatalog(catalog: Catalog, seals: readonly Seal[], digest?: ChunkHasher): Catalog {
  const cache: ChunkCache = new Cache(CACHE_BYTES);
  const listings = new Map(catalog.files.listings.map((listing, i): [Listing, Listing] => {
    // It has no view, since a mapping would show later changes to its file.
    return [listing, {
      ...listing,
      source: checkedSource(listing, seals[i], { cache, digest }),
      view: undefined,
    }];
  }));
  // Tensors that the model has already handed out are not taken over, since they were never verified.
  const tensors = new Map<string, Stored>();
  for (const [name, { dtype, shape, byteOffset, byteLength, listing: unchecked }] of catalog.tensors) {
    const listing = listings.get(unchecked)!;
    tensors.set(name, { name, dtype, shape, byteOffset, byteLength, source: listing.source, listing });
  }
  const { label, path, metadata, files, home } = catalog;
  return catalogOf({
    label,
    path,
    tensors,
    metadata,
    home,
    files: {
      ...files,
      listings: [...listings.values()],
      close() {
        cache.clear();
        files.close();
      },
    },
    // No seal covers config.json, so its settings may make a job fail, but must not change how weights are decoded.
    readSettings() {
      const settings = catalog.config.readSettings();
      return settings && { ...settings, isUntrusted: true };
    },
  });
}

/** What `model` selects, taken from the `checked` form of its catalog. */
export function checkedSelection(model: ModelSource, checked: Catalog): ModelSource {
  const { parts } = contentsOf(model);
  const rebase = (part: Part): Part => rebindPart(part, ({ name }) => checked.tensors.get(name)!, false);
  return new ModelSource(checked, new Map(Array.from(parts, ([name, part]) => [name, rebase(part)])));
}

/** Checks the header of each of a model's files, and that they are one whole set. Returns their seals. */
export function* sealsOf(catalog: Catalog, cryptography: Cryptography): Steps<Seal[]> {
  if (catalog.components) throw new UsageError("Each component of a pipeline has its own seal: open one at a time.");
  const seals: Seal[] = [];
  for (const listing of catalog.files.listings) {
    try {
      seals.push(yield* checkSeal(listing, listing.source.byteLength - listing.dataOffset, cryptography));
    } catch (error) {
      throw explain("trust", error, listing.path ?? catalog);
    }
  }
  const problem = problemOfSet(catalog.files.listings.map(({ path = "" }) => path), seals);
  if (problem !== undefined) throw explain("trust", refusal(problem), catalog);
  return seals;
}

function problemOfSet(paths: readonly string[], seals: readonly Seal[]): string | undefined {
  if (seals.length === 0) return "it has no shard, and so no seal";
  const first = seals[0].membership;
  const count = first?.count ?? 1;
  const numbers = new Set<number>();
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
