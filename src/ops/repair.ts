import { dirname, relative, sep } from "node:path";
import type { Source } from "../engine/source.ts";
import { runSync } from "../engine/steps.ts";
import { alignmentOf } from "../format/dtype.ts";
import type { Entry } from "../format/entries.ts";
import { explain, Fault } from "../format/errors.ts";
import { type Candidate, diagnosed, type Header, LENGTH_BYTES, locateHeader } from "../format/header_reader.ts";
import { scanHeader } from "../format/header_scanner.ts";
import { checkSizes, dataOrder } from "../format/layout_check.ts";
import { checkOptions } from "../format/options.ts";
import { encodeIndex } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import type { FileFormat } from "../formats/format.ts";
import { SAFETENSORS } from "../formats/safetensors/format.ts";
import { isFolder } from "../io/files/folder.ts";
import { toPath, within } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import type { Listing } from "../listing/listing.ts";
import { Model } from "../model/model.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { openOnDisk } from "../open/disk.ts";
import { openLocated } from "../open/open_located.ts";
import { writeSmallFile } from "../write/commit/small_file.ts";
import { indexChanges, shardSetAt } from "./lost_index.ts";

/** Tensors that share a range each get a copy. This limits how many times larger a hostile file can become that way. */
const MAX_GROWTH = 1024;

/** A damaged model that was opened with its faults corrected. Saving it writes a valid one. */
export interface Mended {
  /** The model, for the caller to save and close. */
  readonly model: Model;
  /** What saving it changes. Empty if nothing was wrong. */
  readonly changes: readonly { readonly path: string; readonly change: string }[];
  /** The tensors that are left out: those that were cut off, and those that only the index had. */
  readonly lost: readonly string[];
}

/**
 * Opens a model despite trailing bytes, NUL padding, metadata that is not text, gaps, shared ranges, and an index that
 * is missing or wrong. No data is ever made up: a file that is cut off stays `truncated`, unless `salvage` asks for its
 * complete tensors.
 */
export function openMended(
  path: string | URL,
  options: { readonly salvage?: boolean; readonly variant?: string } = {},
): Mended {
  checkOptions("openMended()", options, { salvage: true, variant: true });
  const { salvage = false, variant } = options;
  const given = toPath(path);
  const changes: { path: string; change: string }[] = [];
  const lost = new Set<string>();
  const reader = (file: Candidate, listing: Listing): Header<Listing> => {
    const note = (change: string): void => void changes.push({ path: listing.path!, change });
    try {
      return readLeniently(file, listing, { salvage, lost, note });
    } catch (error) {
      throw diagnosed(error, file);
    }
  };
  const lenient: FileFormat = {
    ...SAFETENSORS,
    list: (file, { listing }) => reader(file.source as Source & Candidate, listing),
  };
  const request = { formats: [lenient], variant, mmap: false };
  try {
    const set = shardSetAt(given, variant);
    if (!set) return { model: new Model(openOnDisk(given, request).catalog), changes, lost: [...lost] };
    const place = diskPlace(request);
    const names = set.shards.toSorted();
    const shards = names.map((shard) => within(dirname(set.index), shard));
    const located = { path: set.index, shards, folder: isFolder(given) ? given : undefined, notes: [] };
    const { catalog } = runSync(openLocated(place, located, request));
    const rows = set.rows && new Map(set.rows.entries().filter(([name]) => !lost.has(name)));
    const mended = indexChanges(
      rows,
      catalog.files.listings.map(({ entries }, i) => [names[i], [...entries.values()]] as const),
    );
    return {
      model: new Model(catalog),
      changes: [...mended.changes.map((change) => ({ path: set.index, change })), ...changes],
      lost: [...lost, ...mended.absent],
    };
  } catch (error) {
    throw explain("open", error, given);
  }
}

/** Writes the index of a sharded model again, beside its shards, which stay as they are. */
export async function rewriteIndex(model: ModelSource): Promise<void> {
  const { path = "", files: { listings } } = contentsOf(model).catalog;
  const shards = listings.map((shard) =>
    [relative(dirname(path), shard.path!).replaceAll(sep, "/"), [...shard.entries.values()]] as const
  );
  await writeSmallFile(path, encodeIndex(shards));
}

interface RepairContext {
  readonly salvage: boolean;
  readonly lost: Set<string>;
  note(change: string): void;
}

function readLeniently(file: Candidate, listing: Listing, { salvage, lost, note }: RepairContext): Header<Listing> {
  const json = locateHeader(file);
  const dataOffset = LENGTH_BYTES + json.length;
  const end = json.findLastIndex((byte) => byte !== 0 && byte !== 0x20) + 1;
  if (json.includes(0, end)) note("replaced NUL padding in the header");
  const loose: string[] = [];
  const { entries, metadata } = scanHeader(json.subarray(0, end), {
    listing,
    dataOffset,
    onLooseMetadata: (key) => loose.push(key),
  });
  if (loose.length > 0) note(`turned the metadata of ${quoteSome(loose)} into text`);

  checkSizes(entries.columns);
  const all = dataOrder(entries.columns).map((row) => entries.at(row));
  const described = noteRanges(all, dataOffset, note);
  if (described < file.byteLength) note(`dropped ${file.byteLength - described} trailing bytes`);
  const cut = all.filter(({ byteOffset, byteLength }) => byteLength > 0 && byteOffset + byteLength > file.byteLength);
  if (cut.length > 0 && !salvage) {
    const missingBytes = described - file.byteLength;
    throw new Fault(
      "truncated",
      `its header describes ${described} bytes but the file has ${file.byteLength}, so ${missingBytes} are missing. ` +
        `Download it again, or ask to salvage the ${all.length - cut.length} of ${all.length} tensors that are whole.`,
    );
  }
  for (const { name } of cut) {
    note(`left out ${quote(name)}, which is cut off`);
    lost.add(name);
  }

  const ordered = all.filter(({ name }) => !lost.has(name));
  if (ordered.reduce((sum, { byteLength }) => sum + byteLength, 0) > MAX_GROWTH * file.byteLength) {
    throw new Fault("invalid-layout", `copying its shared ranges would make it over ${MAX_GROWTH} times as large.`);
  }
  const misaligned = ordered.filter(({ dtype, byteOffset, byteLength }) =>
    byteLength > 0 && byteOffset % alignmentOf(dtype) !== 0
  );
  if (misaligned.length > 0) note(`aligned ${quoteSome(misaligned.map(({ name }) => name), 3)}`);
  return { entries: new Map(ordered.map((entry) => [entry.name, entry])), metadata, dataOffset };
}

/** Reports gaps and overlaps, and returns where the last tensor ends. */
function noteRanges(ordered: readonly Entry<Listing>[], dataOffset: number, note: RepairContext["note"]): number {
  let end = dataOffset;
  let holder = "";
  for (const { name, byteOffset, byteLength } of ordered) {
    if (byteOffset > end) note(`dropped a gap of ${byteOffset - end} bytes before ${quote(name)}`);
    if (byteOffset < end) note(`gave ${quote(name)} its own copy of the bytes that it shared with ${quote(holder)}`);
    if (byteOffset + byteLength > end) {
      end = byteOffset + byteLength;
      holder = name;
    }
  }
  return end;
}
