import { basename } from "node:path";
import { collectAfter } from "../../ffi/garbage.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { EXTENSION, isIndexPath } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { settingsBeside } from "../io/files/config_file.ts";
import { openCatalog, type OpenOptions } from "../io/files/open.ts";
import { withFile } from "../io/files/open_file.ts";
import { toPath } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import { type Catalog, catalogOf, type Listing, type Reader, type Stored } from "../model/listing.ts";
import { Model } from "../model/model.ts";
import { runSync } from "../model/place.ts";
import { openFiles } from "../model/shards.ts";
import { expressionOf } from "../readers/checkpoint/array.ts";
import { type Container, type Format, isSafetensors, readContainer } from "../readers/checkpoint/container.ts";
import { extentOf } from "../readers/checkpoint/extent.ts";
import { checkGrowth } from "../readers/checkpoint/faults.ts";
import type { Usage } from "../readers/checkpoint/pickle.ts";
import type { LeftOut } from "../readers/checkpoint/walk.ts";
import { checkMembers } from "../readers/checkpoint/zip.ts";
import { firstLeafOf, isPlain } from "../tensor/expression.ts";
import { chooseCheckpoint } from "./locate.ts";
import { nameTensors, type Naming, NAMING_OPTIONS, type NamingOptions } from "./naming.ts";

/** Options of {@linkcode openCheckpoint}. */
export interface CheckpointOptions extends OpenOptions, NamingOptions {
  /** With `false`, the tensors' CRCs are not checked, so that opening reads no tensor data. */
  readonly checkCrcs?: boolean;
}

/** What a checkpoint was, and what of it is not in the model. */
export interface CheckpointSummary extends Naming {
  /** The kind of file. */
  readonly format: Format;
  /** The values that are not tensors, such as settings and step counts. */
  readonly others: readonly LeftOut[];
}

/** A checkpoint, opened as a model. */
export class Checkpoint extends Model {
  /** What it was, and what was left out. */
  readonly summary: CheckpointSummary;

  /** @ignore */
  constructor(catalog: Catalog, summary: CheckpointSummary) {
    super(catalog);
    this.summary = summary;
  }
}

/** An open checkpoint whose checksums are still to be checked. */
export interface Unchecked {
  readonly model: Checkpoint;
  readonly containers: readonly Container[];
  /** Does the checking, a little at each step. Throws a `TensorfileError`. */
  readonly checks: Iterable<number>;
}

/** What the reader of checkpoints adds to a listing. Its entries are filled in once the tensors have their names. */
interface Shard {
  readonly container: Container;
  /** The paths of its tensors, once an index has asked. */
  paths?: ReadonlySet<string>;
  readonly entries: Map<string, Stored>;
}

const METADATA = toMetadata([["format", "pt"]]);

/**
 * Opens a PyTorch, TorchScript, pickle or NumPy file, or a sharded `pytorch_model.bin`, without running any of it. A
 * safetensors model is accepted too. Contiguous tensors are views of the mapped file.
 */
export function openCheckpoint(path: string | URL, options: CheckpointOptions = {}): Checkpoint {
  checkOptions("openCheckpoint()", options, { ...NAMING_OPTIONS, mmap: true, checkCrcs: true });
  const { model, checks } = openUnchecked(toPath(path), options);
  try {
    if (options.checkCrcs ?? true) { for (const _ of checks); }
    return model;
  } catch (error) {
    model.close();
    throw error;
  }
}

/** `openCheckpoint` before its checks. `usage` collects what the pickles use. */
export function openUnchecked(given: string, options: CheckpointOptions, usage?: Usage): Unchecked {
  const path = chooseCheckpoint(given);
  if (
    isIndexPath(path) ? basename(path).includes(EXTENSION) : withFile(path, (file) => isSafetensors(extentOf(file)))
  ) return accept(path, options);
  const reader: Reader<Shard> = (_, { source }) => (
    { container: readContainer(extentOf(source), usage), entries: new Map(), metadata: METADATA, dataOffset: 0 }
  );
  return runSync(openFiles(diskPlace(options), path, {
    reader,
    holds: (shard, name) => (shard.paths ??= new Set(shard.container.tensors.map(({ path }) => path))).has(name),
    finish: ({ listings }) => join(path, listings, options),
  }));
}

/** Names the tensors of all shards together. Throws a `Fault`. */
function join(path: string, listings: readonly (Listing & Shard)[], options: NamingOptions): Unchecked {
  collectAfter(listings.reduce((sum, { container }) => sum + container.tensors.length, 0));
  // The containers stay with the model, and need not hold each tensor a second time.
  const listed = listings.flatMap((listing) =>
    listing.container.tensors.splice(0).map(({ path, group, found }) => ({ path, group, found, listing }))
  );
  let totalBytes = 0;
  const naming = nameTensors(listed, options, (name, found, { listing }) => {
    const expression = expressionOf(found), { dtype, shape, byteLength } = expression, { source } = listing;
    const leaf = firstLeafOf(expression), byteOffset = leaf.source === source ? leaf.byteOffset : 0;
    const stored = { name, dtype, shape, byteOffset, byteLength, source, listing };
    const isAsStored = byteLength === 0 || (leaf.source === source && isPlain(expression));
    if (listing.entries.has(name)) {
      throw new Fault(
        "duplicate-name",
        `two paths in it give the name ${quote(name)}. Choose one part with --select.`,
        name,
      );
    }
    listing.entries.set(name, isAsStored ? stored : { ...stored, expression });
    totalBytes += byteLength;
  });
  const heldBytes = listings.reduce((sum, { source }) => sum + source.byteLength, 0);
  checkGrowth("the size of expanded and repeated views", totalBytes, heldBytes);

  const containers = listings.map(({ container }) => container);
  const summary = {
    ...naming,
    format: containers.at(0)?.format ?? "pytorch",
    skipped: [...naming.skipped, ...containers.flatMap(({ asides }) => asides)],
    others: containers.flatMap(({ others }) => others),
  };
  const about = { label: quote(path), path, readSettings: settingsBeside(path) };
  const model = new Checkpoint({ ...catalogOf(about, listings), metadata: METADATA }, summary);
  return { model, containers, checks: checkShards(listings) };
}

function accept(path: string, { mmap, select }: CheckpointOptions): Unchecked {
  if (select !== undefined) {
    throw new UsageError(`${quote(path)} is safetensors already. To take a part of it, use extract.`);
  }
  const summary: CheckpointSummary = { format: "safetensors", prefix: undefined, choices: [], skipped: [], others: [] };
  return {
    model: new Checkpoint(openCatalog(path, { mmap }, { reader: readHeader }), summary),
    containers: [],
    checks: [],
  };
}

function* checkShards(listings: readonly (Listing & Shard)[]): Generator<number> {
  for (const { path, container } of listings) {
    try {
      yield* checkMembers(container.members);
    } catch (error) {
      throw explain("open", error, path);
    }
  }
}
