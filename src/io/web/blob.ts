import { type ByteSource, changedSinceOpening } from "../../engine/source.ts";
import { explain, UsageError } from "../../format/errors.ts";
import { readHeader } from "../../format/header_reader.ts";
import { quote } from "../../format/text.ts";
import { catalogOf, type Listing, listWith } from "../../model/listing.ts";
import { ModelSource } from "../../model/model_source.ts";
import { groupingOf } from "../../model/weights/catalog.ts";
import { fetchMarkers } from "../../model/weights/markers.ts";
import { cannotWait, readDistant } from "./distant.ts";

const FIRST_READ_BYTES = 2 ** 15;

/**
 * Opens a `Blob` or a `File`, or several that are the shards of one model. Only headers are read.
 *
 * ```ts
 * import assert from "node:assert/strict";
 * import { serialize, Tensor } from "@tensorfile/tensorfile/core";
 *
 * const model = await openBlob(new Blob([serialize({ bias: new Tensor("F32", [2], new Float32Array([1, 2])) })]));
 * assert.deepEqual((await model.read({ slices: { bias: [[1, 2]] } })).get("bias")?.data, new Float32Array([2]));
 * ```
 */
export async function openBlob(blobs: Blob | Iterable<Blob>): Promise<ModelSource> {
  const all = blobs instanceof Blob ? [blobs] : [...blobs];
  if (all.length === 0 || !all.every((blob) => blob instanceof Blob)) throw new UsageError("Give one Blob or more.");
  const listings = await Promise.all(all.map(listingOf)), label = all.length > 1 ? "the shards" : labelOf(all[0]);
  try {
    const catalog = catalogOf({ label, path: all.length > 1 ? undefined : listings[0].path }, listings);
    await fetchMarkers(catalog, groupingOf(catalog).weights.values());
    return new ModelSource(catalog, catalog.tensors);
  } catch (error) {
    throw explain("open", error, { label });
  }
}

function labelOf(blob: Blob): string {
  const { name } = blob as Partial<File>;
  return name ? quote(name) : "the blob";
}

async function listingOf(blob: Blob): Promise<Listing> {
  const byteLength = blob.size, label = labelOf(blob), path = (blob as Partial<File>).name || undefined;
  const read = async (start: number, end: number): Promise<Uint8Array> => {
    const bytes = new Uint8Array(await blob.slice(start, end).arrayBuffer().catch(() => new ArrayBuffer(0)));
    if (bytes.length === Math.min(end, byteLength) - start) return bytes;
    throw explain("read", changedSinceOpening(), { label, path });
  };
  const source: ByteSource = {
    byteLength,
    fetching: { maxGapBytes: 2 ** 16, asyncOnly: true },
    readInto: async (target, byteOffset) => target.set(await read(byteOffset, byteOffset + target.length)),
    readIntoSync: cannotWait,
  };
  try {
    const file = { byteLength, start: (end: number) => read(0, end) };
    return await readDistant(file, FIRST_READ_BYTES, (start) => listWith(readHeader, start, { path, source }));
  } catch (error) {
    throw explain("open", error, { label, path });
  }
}
