import { explain, TensorfileError, UsageError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { ModelSource } from "../../model/model_source.ts";
import { catalogOf } from "../../model/shards.ts";
import type { ByteSource, Store } from "../../model/source.ts";
import { groupingOf } from "../../model/weights/catalog.ts";
import { fetchMarkers } from "../../model/weights/markers.ts";
import { cannotWait, DistantStore, fetchHeader, REMOTE_HOST } from "./store.ts";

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
  const stores = await Promise.all(all.map(storeOf)), label = all.length > 1 ? "the shards" : labelOf(all[0]);
  try {
    const catalog = catalogOf({ label, path: all.length > 1 ? undefined : stores[0].path }, stores, REMOTE_HOST);
    await fetchMarkers(catalog, groupingOf(catalog).weights.values());
    return new ModelSource(catalog, catalog.tensors);
  } catch (error) {
    throw explain(`open ${label}`, error);
  }
}

function labelOf(blob: Blob): string {
  const { name } = blob as Partial<File>;
  return name ? quote(name) : "the blob";
}

async function storeOf(blob: Blob): Promise<Store> {
  const byteLength = blob.size, label = labelOf(blob);
  const read = async (start: number, end: number): Promise<Uint8Array> => {
    const bytes = new Uint8Array(await blob.slice(start, end).arrayBuffer().catch(() => new ArrayBuffer(0)));
    if (bytes.length === Math.min(end, byteLength) - start) return bytes;
    throw new TensorfileError("file-changed", `Cannot read ${label}: it was changed or removed. Open it again.`);
  };
  const source: ByteSource = {
    byteLength,
    fetching: { maxGapBytes: 2 ** 16, asyncOnly: true },
    readInto: async (target, byteOffset) => target.set(await read(byteOffset, byteOffset + target.length)),
    readIntoSync: cannotWait,
    verify() {},
  };
  const store = new DistantStore((blob as Partial<File>).name || undefined, source);
  try {
    store.header = await fetchHeader<Store>({ byteLength, start: (end) => read(0, end) }, store, FIRST_READ_BYTES);
    return store;
  } catch (error) {
    throw explain(`open ${label}`, error);
  }
}
