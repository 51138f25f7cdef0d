// From what the readers of checkpoints have found to one model.

import { collectAfter } from "../../ffi/garbage.ts";
import { lastAtMost } from "../engine/ranges.ts";
import type { Resolved, Source } from "../engine/source.ts";
import { explain, Fault } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { byteLengthOf, type Description } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { expressionOf } from "../formats/array.ts";
import type { Container } from "../formats/container.ts";
import { checkGrowth } from "../formats/faults.ts";
import { previewOf } from "../formats/preview.ts";
import { checkMembers, type Member } from "../formats/zip/member.ts";
import { type Listing, type Stored, storedOf } from "../listing/listing.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { type Bytes, bytesAt, forEachLeaf } from "../tensor/expression.ts";
import { nameTensors, type NamingOptions } from "./naming.ts";
import type { Opened } from "./summary.ts";

/** One file of a checkpoint, or all files of a set. The listing's entries are filled in once the tensors have names. */
interface Shard {
  readonly listing: Listing;
  readonly container: Container;
}

interface Joining extends NamingOptions {
  readonly isWhole?: boolean;
  readonly isListingOnly?: boolean;
  /** The size of the files, if they are not the listings' own sources. */
  readonly heldBytes?: number;
}

/** Keys that describe the GGUF file itself, and would be untrue of a copy in another format. */
const GGUF_LAYOUT_KEY = /^general\.(?:alignment|file_type|quantization_version)$/;

/** Names the tensors of all shards together. Throws a `Fault`. */
export function catalogOfShards(
  shards: readonly Shard[],
  path: string,
  options: Joining,
): Opened {
  const containers = shards.map(({ container }) => container);
  const listings = shards.map(({ listing }) => listing);
  collectAfter(containers.reduce((sum, { tensors }) => sum + tensors.length, 0));
  // The containers stay with the model, and need not hold each tensor a second time.
  const listed = shards.flatMap(({ listing, container }) =>
    container.tensors.splice(0).map(({ path, group, found }) => ({ path, group, found, listing }))
  );
  let totalBytes = 0;
  const naming = nameTensors(listed, { ...options, unwrap: options.isWhole }, (name, found, { listing }) => {
    const entries = listing.entries as Map<string, Stored>;
    if (entries.has(name)) {
      throw new Fault(
        "duplicate-name",
        `two paths in it give the name ${quote(name)}. Choose one part with --select.`,
        name,
      );
    }
    const expression = "extent" in found ? expressionOf(found) : options.isListingOnly ? unreadOf(found) : found.join();
    entries.set(name, storedOf(name, expression, listing));
    totalBytes += expression.byteLength;
  });
  const heldBytes = options.heldBytes ?? listings.reduce((sum, { source }) => sum + source.byteLength, 0);
  if (!options.isListingOnly) checkGrowth("the size of expanded and repeated views", totalBytes, heldBytes);

  const { format = "pytorch", gguf } = containers.at(0) ?? {};
  const summary = {
    ...naming,
    format,
    skipped: [...naming.skipped, ...containers.flatMap(({ asides }) => asides)],
    others: containers.flatMap(({ others }) => others),
    notes: [...new Set(containers.flatMap(({ notes }) => notes))],
    ...gguf && { gguf: Object.assign(Object.create(null), Object.fromEntries(gguf)) },
  };
  const scalars = [...gguf ?? []].filter(([key, { value }]) => !Array.isArray(value) && !GGUF_LAYOUT_KEY.test(key));
  const metadata = toMetadata([...scalars.map(([key, { value }]) => [key, String(value)] as const), ["format", "pt"]]);
  const catalog = { ...catalogOf({ path, label: quote(path) }, listings), metadata, check: checker(shards) };
  return { catalog, summary, containers };
}

function unreadOf({ dtype, shape }: Description): Resolved {
  return bytesAt(new Uint8Array(), 0, { dtype, shape, byteLength: byteLengthOf(dtype, shape) });
}

/**
 * Checks the members that some tensors start in, each once. An optimizer's state is often most of a checkpoint. Members
 * that must be waited for check themselves.
 */
function checker(shards: readonly Shard[]): NonNullable<Catalog["check"]> {
  return function* (tensors) {
    const starts = new Map<Source, number[]>();
    const note = ({ source, byteOffset, byteLength }: Bytes<Source>): void => {
      if (byteLength > 0) (starts.get(source) ?? starts.set(source, []).get(source)!).push(byteOffset);
    };
    for (const stored of tensors) forEachLeaf(stored.expression ?? stored, note);
    for (const list of starts.values()) list.sort((a, b) => a - b);
    const isDue = ([, member]: readonly [string, Member]): boolean => {
      const list = starts.get(member.source) ?? [];
      return list[lastAtMost(list, member.byteOffset + member.byteLength - 1)] >= member.byteOffset &&
        !previewOf(member.source);
    };
    for (const { listing, container } of shards) {
      try {
        yield* checkMembers(container.members.entries().filter(isDue));
      } catch (error) {
        throw explain("read", error, listing.path);
      }
    }
  };
}
