import { basename } from "node:path";
import { settingsBeside } from "../io/files/config_file.ts";
import { FileStore } from "../io/files/file_store.ts";
import { FILE_HOST } from "../io/files/host.ts";
import { openIndex } from "../io/files/index_file.ts";
import { type OpenOptions, openWith, pathsOfShards } from "../io/files/open.ts";
import { OpenFile } from "../io/files/open_file.ts";
import { toPath } from "../io/files/paths.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { byteLengthOf } from "../format/shape.ts";
import { EXTENSION, isIndexPath } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { Model } from "../model/model.ts";
import { contentsOf } from "../model/model_source.ts";
import { type ByteSource, type Catalog, type Stored, syncSource } from "../model/source.ts";
import type { StoredArray } from "../readers/checkpoint/array.ts";
import { type Container, type Format, isSafetensors, readContainer } from "../readers/checkpoint/container.ts";
import type { Extent } from "../readers/checkpoint/extent.ts";
import { checkGrowth } from "../readers/checkpoint/faults.ts";
import { chooseCheckpoint } from "./locate.ts";
import { nameTensors, type Naming, NAMING_OPTIONS, type NamingOptions } from "./naming.ts";
import type { Usage } from "../readers/checkpoint/pickle.ts";
import { type Box, isPlain, readerOf, startOf } from "../readers/checkpoint/view.ts";
import type { LeftOut } from "../readers/checkpoint/walk.ts";
import { checkMembers } from "../readers/checkpoint/zip.ts";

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

interface Shard {
  readonly store: FileStore;
  readonly container: Container;
  /** Its tensors that can be mapped. */
  readonly mapped: Map<string, Stored>;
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

/** All of a file. */
export function extentOfFile(file: OpenFile): Extent {
  return {
    read: (target, at) => file.readIntoSync(target, at),
    byteOffset: 0,
    byteLength: file.byteLength,
    inFile: true,
  };
}

/** `openCheckpoint` before its checks. `usage` collects what the pickles use. */
export function openUnchecked(given: string, options: CheckpointOptions, usage?: Usage): Unchecked {
  const path = chooseCheckpoint(given), { mmap = true } = options;
  if (isIndexPath(path) ? basename(path).includes(EXTENSION) : startsAsSafetensors(path)) return accept(path, options);
  const shards: Shard[] = [];
  try {
    const weightMap = isIndexPath(path) ? readWeightMap(path) : undefined,
      paths = weightMap && pathsOfShards(path, weightMap);
    for (const file of paths ? [...new Set(paths.values())].sort() : [path]) shards.push(openShard(file, mmap, usage));
    const listed = shards.flatMap((shard) => shard.container.tensors.map((tensor) => ({ ...tensor, shard })));
    if (weightMap) {
      const homes = new Map(listed.map(({ path, shard }) => [path, shard.store.path]));
      const stray = weightMap.entries().find(([name, shard]) => homes.get(name) !== paths!.get(shard));
      if (stray) {
        throw new Fault(
          "invalid-index",
          `it puts the tensor ${quote(stray[0])} in ${quote(stray[1])}, which does not hold it alone.`,
        );
      }
    }

    const { arrays, ...naming } = nameTensors(listed, options), box: Box = {}, tensors = new Map<string, Stored>();
    for (const [name, { found, shard }] of arrays) tensors.set(name, storedOf(name, found, shard, box));
    const heldBytes = shards.reduce((sum, { store }) => sum + store.source.byteLength, 0);
    checkGrowth(
      "the size of expanded and repeated views",
      tensors.values().reduce((sum, { byteLength }) => sum + byteLength, 0),
      heldBytes,
    );

    const containers = shards.map(({ container }) => container), stores = shards.map(({ store }) => store);
    const summary = {
      ...naming,
      format: containers.at(0)?.format ?? "pytorch",
      skipped: [...naming.skipped, ...containers.flatMap(({ asides }) => asides)],
      others: containers.flatMap(({ others }) => others),
    };
    const catalog = {
      label: quote(path),
      path,
      readSettings: settingsBeside(path),
      metadata: METADATA,
      tensors,
      stores,
      host: FILE_HOST,
      closed: false,
    };
    return {
      model: new Checkpoint(catalog, summary),
      containers,
      checks: checkShards(shards.map(({ store, container }) => [store, container.members])),
    };
  } catch (error) {
    for (const { store } of shards) store.close();
    throw explain(`open ${quote(path)}`, error);
  }
}

function startsAsSafetensors(path: string): boolean {
  const file = new OpenFile(path);
  try {
    return isSafetensors(extentOfFile(file));
  } finally {
    file.close();
  }
}

function accept(path: string, { mmap = true, select }: CheckpointOptions): Unchecked {
  if (select !== undefined) {
    throw new UsageError(`${quote(path)} is safetensors already. To take a part of it, use extract.`);
  }
  const summary: CheckpointSummary = { format: "safetensors", prefix: undefined, choices: [], skipped: [], others: [] };
  return { model: new Checkpoint(contentsOf(openWith(path, { mmap })).catalog, summary), containers: [], checks: [] };
}

function readWeightMap(path: string): ReadonlyMap<string, string> {
  const index = openIndex(path);
  index.close();
  return index.weightMap;
}

function openShard(path: string, mmap: boolean, usage: Usage | undefined): Shard {
  const mapped = new Map<string, Stored>();
  let container: Container;
  const store = new FileStore(path, {
    mmap,
    read(file) {
      container = readContainer(extentOfFile(file), usage);
      return { metadata: METADATA, entries: mapped, dataOffset: 0 };
    },
  });
  return { store, container: container!, mapped };
}

function* checkShards(shards: readonly (readonly [FileStore, Container["members"]])[]): Generator<number> {
  for (const [store, members] of shards) {
    try {
      yield* checkMembers(members);
    } catch (error) {
      throw explain(`open ${quote(store.path)}`, error);
    }
  }
}

function storedOf(name: string, array: StoredArray, { store, mapped }: Shard, box: Box): Stored {
  const dtype = array.finalDtype ?? array.dtype;
  // PyTorch counts F4 values in pairs.
  const shape = dtype === "F4" ? [...array.shape.slice(0, -1), 2 * (array.shape.at(-1) ?? 1)] : array.shape;
  const byteLength = byteLengthOf(dtype, shape);
  if (byteLength === 0 || isPlain(array)) {
    const stored = { name, dtype, shape, byteLength, byteOffset: byteLength && startOf(array), store };
    mapped.set(name, stored);
    return stored;
  }
  let read: ByteSource["readIntoSync"] | undefined;
  const source = syncSource(byteLength, (target, at) => (read ??= readerOf(array, box))(target, at));
  return {
    name,
    dtype,
    shape,
    byteLength,
    byteOffset: 0,
    store,
    source: { ...source, verify: () => store.source.verify() },
  };
}
