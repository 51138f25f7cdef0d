// The files that an audit covers, and how they belong together.
import { lstatSync } from "node:fs";
import { dirname, isAbsolute, posix, relative, sep } from "node:path";
import { runSync } from "../../engine/steps.ts";
import { TensorfileError } from "../../format/errors.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { FORMATS } from "../../formats/table.ts";
import { isFolder } from "../../io/files/folder.ts";
import { shardsNamedBy } from "../../io/files/index_file.ts";
import { within } from "../../io/files/paths.ts";
import { diskPlace } from "../../io/files/place.ts";
import { exists, systemError } from "../../io/files/system_error.ts";
import { listFiles } from "../../io/files/tree.ts";
import { Model } from "../../model/model.ts";
import { openOnDisk } from "../../open/disk.ts";
import { dataFilesOf } from "../../open/files_of.ts";
import { patternOf } from "../patterns.ts";
import { AUDIT_OPEN_OPTIONS } from "./examine.ts";

/** The files at the path that is audited. Disposing of it closes the sharded models that it has opened. */
export class Delivery implements Disposable {
  readonly path: string;
  readonly isFolder: boolean;
  /** The paths of the files to examine. */
  readonly files: readonly string[];
  /** The files that `ignore` leaves out, by their paths in the folder. */
  readonly ignored: readonly string[];
  /** The index that names each shard. */
  readonly indexByShard: ReadonlyMap<string, string>;
  /** The files that a model names as its external data. */
  readonly dataFiles: ReadonlySet<string>;
  readonly #modelsByIndex = new Map<string, Model | undefined>();

  constructor(path: string, ignore: readonly string[]) {
    this.path = path;
    this.isFolder = isFolder(path);
    const { files, ignored } = this.isFolder ? filesInFolder(path, ignore) : { files: filesOfModel(path), ignored: [] };
    this.files = files;
    this.ignored = ignored;
    this.indexByShard = new Map(files.flatMap((index) => shardsOf(index).map((shard) => [shard, index] as const)));
    this.dataFiles = new Set(files.flatMap(dataFilesBeside));
  }

  /** The sharded model of `index`, which is opened once. Absent if it cannot be opened. */
  modelOf(index: string): Model | undefined {
    if (!this.#modelsByIndex.has(index)) {
      this.#modelsByIndex.set(index, unlessDamaged(() => new Model(openOnDisk(index, AUDIT_OPEN_OPTIONS).catalog)));
    }
    return this.#modelsByIndex.get(index);
  }

  [Symbol.dispose](): void {
    for (const model of this.#modelsByIndex.values()) model?.close();
  }
}

/** Gives `undefined` if `open` fails on a bad file. That file is reported when its own turn to be examined comes. */
export function unlessDamaged<T>(open: () => T): T | undefined {
  try {
    return open();
  } catch (error) {
    if (!(error instanceof TensorfileError)) throw error;
  }
}

function shardsOf(index: string): string[] {
  return isIndexPath(index) ? shardsNamedBy(index).map((shard) => within(dirname(index), shard)) : [];
}

/** The files in which the model at `path` keeps the data of its tensors, as an ONNX model may. */
function dataFilesBeside(path: string): string[] {
  return unlessDamaged(() => runSync(dataFilesOf(diskPlace(), path, FORMATS))) ?? [];
}

function filesInFolder(folder: string, ignore: readonly string[]): { files: string[]; ignored: string[] } {
  const patterns = ignore.map((text) => {
    const inside = isAbsolute(text) ? relative(folder, text) : text;
    return patternOf(posix.normalize(inside.replaceAll(sep, "/")).replace(/\/$/, ""));
  });
  const isIgnored = (name: string): boolean =>
    name !== "." && (patterns.some((pattern) => pattern.test(name)) || isIgnored(posix.dirname(name)));
  const { files = [], ignored = [] } = Object.groupBy(
    listFiles(folder).filter(({ clutter }) => clutter === undefined),
    ({ name }) => isIgnored(name) ? "ignored" : "files",
  );
  return { files: files.map(({ path }) => path), ignored: ignored.map(({ name }) => name) };
}

/** The file at `path`, with the shards and the data files that it names. */
function filesOfModel(path: string): string[] {
  try {
    lstatSync(path);
  } catch (error) {
    throw systemError("audit", path, error);
  }
  return [path, ...shardsOf(path), ...dataFilesBeside(path).filter(exists)];
}
