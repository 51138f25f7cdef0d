import { explain, Fault } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { listBlob, pathsOf, subjectOf } from "../io/web/blob_place.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { ModelSource } from "../model/model_source.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import { checkNumbering } from "./folder.ts";

/**
 * Opens a safetensors `Blob` or `File`, or several that are all the shards of one model. Only headers are read.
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
  const catalog = await catalogOfBlobs(pathsOf(blobs));
  await fetchMarkers(catalog, groupingOf(catalog).weights.values());
  return new ModelSource(catalog, catalog.tensors);
}

/** Lists a safetensors file, or shards that have no index. */
export async function catalogOfBlobs(all: readonly (readonly [path: string, blob: Blob])[]): Promise<Catalog> {
  const subject = all.length > 1 ? { label: "the shards" } : subjectOf(all[0][0]);
  try {
    const catalog = catalogOf(subject, await Promise.all(all.map((file) => listBlob(file, readHeader))));
    if (all.length > 1) checkNumbering(all.map(([path]) => path));
    return catalog;
  } catch (error) {
    throw explain("open", error, subject);
  }
}

/** The blob behind a `blob:` URL, or `undefined` for any other address. */
export async function blobAt(address: unknown): Promise<Blob | undefined> {
  if (!(typeof address === "string" || address instanceof URL) || !/^blob:/i.test(String(address))) return undefined;
  try {
    return await (await fetch(address)).blob();
  } catch {
    const detail = "it has been revoked or is another page's, or the page's connect-src does not allow blob:.";
    throw explain("open", new Fault("file-not-found", detail), String(address));
  }
}
