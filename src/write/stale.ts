// Metadata that holds a hash or a signature of a file's bytes, and must be dropped when they change.
import type { Metadata } from "../format/header_scanner.ts";
import type { Layout } from "../format/header_writer.ts";
import type { Listing } from "../listing/listing.ts";
import { isPlain } from "../tensor/expression.ts";
import type { OutputTensor } from "./inputs.ts";

/** What is to go into one file. */
export type Draft = Pick<Layout<OutputTensor>, "tensors" | "metadata">;

/** Hashes of a file's data, as ModelSpec and kohya's scripts store them. */
export const DATA_HASH_KEYS: readonly string[] = ["modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash"];
/** What the keys of a seal start with: a file's checksums, and its signature if it has one. */
export const SEAL_PREFIX = "tensorfile.seal.";

/** Whether a metadata key is part of a seal. */
export function isSealKey(key: string): boolean {
  return key.startsWith(SEAL_PREFIX);
}

/** Whether a file claims to have a seal. */
export function isSealed(metadata: Metadata): boolean {
  return Object.keys(metadata).some(isSealKey);
}

/** Whether a file claims to have a signature. */
export function isSigned(metadata: Metadata): boolean {
  return `${SEAL_PREFIX}signature` in metadata;
}

/** The data hashes in `layout` that no longer hold. One that no source has is the caller's own, and is trusted. */
export function staleHashes(layout: Draft, listings: readonly Listing[]): string[] {
  const { metadata } = layout;
  return DATA_HASH_KEYS.filter((key) => {
    const carriers = key in metadata ? listings.filter((listing) => listing.metadata[key] === metadata[key]) : [];
    return carriers.length > 0 && !carriers.some((listing) => keepsData(listing, layout));
  });
}

/** Whether `layouts` repeat `listings` in all that a seal covers. It binds the whole set, so it is all or nothing. */
export function keepsSeal(layouts: readonly Draft[], listings: readonly Listing[]): boolean {
  return layouts.length === listings.length && layouts.every((layout) => {
    const listing = layout.tensors.at(0)?.listing ?? listings[0];
    return isSame(listing.metadata, layout.metadata) && keepsEntries(listing, layout) && keepsData(listing, layout);
  });
}

function isSame(left: Metadata, right: Metadata): boolean {
  const keys = Object.keys(left);
  return keys.length === Object.keys(right).length && keys.every((key) => left[key] === right[key]);
}

function keepsEntries({ entries, dataOffset }: Listing, { tensors }: Draft): boolean {
  let position = dataOffset;
  return tensors.length === entries.size && tensors.every(({ name, dtype, shape, byteLength }) => {
    const entry = entries.get(name);
    position += byteLength;
    return entry?.dtype === dtype && String(entry.shape) === String(shape) &&
      entry.byteOffset + byteLength === position;
  });
}

/** Whether `layout` has the very data of `listing`. A tensor that was handed out may have been edited. */
function keepsData({ source, dataOffset }: Listing, { tensors }: Draft): boolean {
  let position = dataOffset;
  for (const { content, byteLength } of tensors) {
    if (byteLength === 0) continue;
    if ("load" in content || !isPlain(content) || content.source !== source || content.byteOffset !== position) {
      return false;
    }
    position += byteLength;
  }
  return position === source.byteLength;
}
