import { basename } from "node:path";
import { explain, UsageError } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { EXTENSION, isIndexPath } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { settingsBeside } from "../io/files/config_file.ts";
import { openCatalog, type OpenOptions } from "../io/files/open.ts";
import { OpenFile } from "../io/files/open_file.ts";
import { toPath } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import type { Catalog, Listing, Reader, Stored } from "../model/listing.ts";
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

  /** Used by the library. Get one from `openCheckpoint`. */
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
  readonly paths: ReadonlySet<string>;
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
  if (isIndexPath(path) ? basename(path).includes(EXTENSION) : startsAsSafetensors(path)) return accept(path, options);
  const reader: Reader<Shard> = (_, { source }) => {
    const container = readContainer(extentOf(source), usage),
      paths = new Set(container.tensors.map(({ path }) => path));
    return { container, paths, entries: new Map(), metadata: METADATA, dataOffset: 0 };
  };
  return runSync(openFiles(diskPlace(options), path, {
    reader,
    holds: ({ paths }, name) => paths.has(name),
    finish: ({ listings }) => join(path, listings, options),
  }));
}

/** Names the tensors of all shards together. Throws a `Fault`. */
function join(path: string, listings: readonly (Listing & Shard)[], options: NamingOptions): Unchecked {
  const listed = listings.flatMap((listing) => listing.container.tensors.map((tensor) => ({ ...tensor, listing })));
  const { arrays, ...naming } = nameTensors(listed, options), tensors = new Map<string, Stored>();
  for (const [name, { found, listing }] of arrays) {
    const expression = expressionOf(found), { dtype, shape, byteLength } = expression;
    const { source, byteOffset } = firstLeafOf(expression), isInFile = source === listing.source;
    const isMappable = byteLength === 0 || (isInFile && isPlain(expression));
    const stored = {
      name,
      dtype,
      shape,
      byteOffset: isInFile ? byteOffset : 0,
      byteLength,
      source: listing.source,
      listing,
    };
    tensors.set(name, isMappable ? stored : { ...stored, expression });
    if (isMappable) listing.entries.set(name, stored);
  }
  checkGrowth(
    "the size of expanded and repeated views",
    tensors.values().reduce((sum, { byteLength }) => sum + byteLength, 0),
    listings.reduce((sum, { source }) => sum + source.byteLength, 0),
  );

  const containers = listings.map(({ container }) => container);
  const summary = {
    ...naming,
    format: containers.at(0)?.format ?? "pytorch",
    skipped: [...naming.skipped, ...containers.flatMap(({ asides }) => asides)],
    others: containers.flatMap(({ others }) => others),
  };
  const about = { label: quote(path), path, readSettings: settingsBeside(path) };
  const model = new Checkpoint({ ...about, metadata: METADATA, tensors, listings, closed: false }, summary);
  return { model, containers, checks: checkShards(listings) };
}

function startsAsSafetensors(path: string): boolean {
  const file = new OpenFile(path);
  try {
    return isSafetensors(extentOf(file));
  } finally {
    file.close();
  }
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
