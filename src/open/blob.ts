import { runAsync } from "../engine/steps.ts";
import { explain, Fault } from "../format/errors.ts";
import { isWeightsName, RANK_SHARD_NAME } from "../format/file_kinds.ts";
import { readHeader } from "../format/header_reader.ts";
import { EXTENSION, isIndexPath, modelOfShard } from "../format/shard_index.ts";
import { quoteSome } from "../format/text.ts";
import { BlobPlace, type Blobs, listBlob, pathsOf, subjectOf } from "../io/web/blob_place.ts";
import { joinListings } from "../listing/listing.ts";
import { catalogOf } from "../model/catalog.ts";
import { ownFiles } from "../model/files.ts";
import { ModelSource } from "../model/model_source.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import { checkNumbering } from "./folder.ts";
import { locate } from "./locate.ts";
import { openLocated } from "./open_located.ts";
import type { OpenRequest } from "./read_files.ts";
import { type OpenedModel, withNotes } from "./summary.ts";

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
  const all = pathsOf(blobs);
  const subject = all.length > 1 ? { label: "the shards" } : subjectOf(all[0][0]);
  try {
    const listings = await Promise.all(all.map((file) => listBlob(file, readHeader)));
    const catalog = catalogOf({ ...subject, ...joinListings(listings), files: ownFiles(listings) });
    if (all.length > 1) checkNumbering(all.map(([path]) => path));
    await fetchMarkers(catalog.files, groupingOf(catalog).weights.values());
    return new ModelSource(catalog, catalog.tensors);
  } catch (error) {
    throw explain("open", error, subject);
  }
}

/** Opens one blob, or the model among the files of a folder. */
export async function openBlobs(
  blobs: Blobs,
  request: OpenRequest & { readonly signal?: AbortSignal },
): Promise<OpenedModel> {
  using place = new BlobPlace(blobs, request.signal);
  const top = topOf(place);
  const weights = place.isFolder(top) ? place.list(top).files.filter(isWeightsName) : [];
  const shards = request.variant === undefined ? shardsWithoutIndex(place, top, weights) : undefined;
  const located = shards ? { path: shards[0], shards, notes: [] } : await runAsync(locate(place, top, request));
  const opened = await runAsync(openLocated(place, located, request));
  const unused = weights.filter((name) =>
    !opened.paths.includes(place.within(top, name)) && !located.notes.some((note) => note.includes(name))
  );
  return withNotes(
    opened,
    unused.length > 0 ? [`Did not read ${quoteSome(unused)}, which the model does not use.`] : [],
  );
}

/** The only blob, or the innermost folder that holds them all. */
function topOf(place: BlobPlace): string {
  const [only, ...others] = place.blobs.keys();
  if (others.length === 0) return only;
  let folder = "";
  for (;;) {
    const { files, folders } = place.list(folder);
    if (files.length > 0 || folders.length !== 1) return folder;
    folder = place.within(folder, folders[0]);
  }
}

/** The paths of the `weights` of a folder, if they are numbered shards with no index. People pick those and leave the index. */
function shardsWithoutIndex(place: BlobPlace, folder: string, weights: readonly string[]): string[] | undefined {
  const isShard = (name: string): boolean =>
    name.endsWith(EXTENSION) && modelOfShard(name) !== undefined && !RANK_SHARD_NAME.test(name);
  const areShards = weights.length > 0 && weights.every(isShard) && !place.list(folder).files.some(isIndexPath);
  if (!areShards) return undefined;
  try {
    checkNumbering(weights);
  } catch (error) {
    throw explain("open", error, { label: "the shards" });
  }
  return weights.map((name) => place.within(folder, name));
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
