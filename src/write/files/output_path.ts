// What a path to save to means, and which results may not go there.
import { lstatSync } from "node:fs";
import { basename, dirname, resolve, sep } from "node:path";
import { Fault, UsageError } from "../../format/errors.ts";
import { OTHER_WEIGHTS_NAME } from "../../format/file_kinds.ts";
import type { Layout } from "../../format/header_writer.ts";
import {
  EXTENSION,
  indexOfModel,
  isIndexPath,
  modelOfIndex,
  modelOfShard,
  staysInside,
  usualNameOf,
} from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { isSameName } from "../../io/files/file_names.ts";
import { isFolder } from "../../io/files/folder.ts";
import { within } from "../../io/files/paths.ts";
import type { Catalog } from "../../model/catalog.ts";
import type { Provenance } from "../../model/files.ts";

/** How to treat a path. */
export interface PathOptions {
  /** Whether the result may be several files. */
  readonly sharded: boolean;
  /** The model's name if the path is a folder. By default it follows from that of the first source. */
  readonly fileName: string | undefined;
  /** The models that the tensors come from. */
  readonly sources: readonly Catalog[];
}

/** One file, or the whole set of files of one model. */
export interface OutputPath {
  readonly folder: string;
  /** The model's name as one file. */
  readonly name: string;
  readonly isSet: boolean;
  /** The name of its index, if the path or the source has settled that. */
  readonly index?: string;
  /** Whether the path itself is that index, which must then go on existing. */
  readonly isNamedByIndex?: boolean;
  /** The source, if that is the model that is being replaced. */
  readonly replaced?: Provenance;
}

const OTHER_NAME = /\.(json|zip|tar|gz|txt|md|py|sig|key|pub)$/i;

/** Whether a path names a GGUF file. */
export function isGgufPath(path: string): boolean {
  return path.endsWith(".gguf");
}

/** Whether a model that is saved to `path` goes into a folder of that name. */
export function isFolderTarget(path: string, sharded: boolean): boolean {
  return path.endsWith("/") || path.endsWith(sep) || isFolder(path) ||
    (sharded && !isIndexPath(path) && !path.endsWith(EXTENSION) && !isGgufPath(path));
}

/** Reads a path. Throws a `Fault` for a name that promises another format. */
export function interpret(path: string, { sharded, fileName, sources }: PathOptions): OutputPath {
  if (fileName !== undefined && (basename(fileName) !== fileName || !fileName.endsWith(EXTENSION))) {
    throw new UsageError(`The fileName ${quote(fileName)} must be a plain name that ends in ${EXTENSION}.`);
  }
  const isSpelledAsFolder = isFolderTarget(path, false);
  const last = basename(path);
  const isIndex = !isSpelledAsFolder && isIndexPath(last);
  const meansFolder = isFolderTarget(path, sharded);
  const folder = meansFolder ? path : dirname(path);
  const neighbours = sources.flatMap(({ files: { provenance: origin } }) =>
    origin && liesIn(folder, origin.path) ? origin : []
  );
  const at = (name: string): Provenance | undefined =>
    neighbours.find((origin) => isSameName(folder, basename(origin.path), name));
  if (!isSpelledAsFolder && !isIndex && !at(last) && (OTHER_WEIGHTS_NAME.test(last) || OTHER_NAME.test(last))) {
    const advice = isGgufPath(last) ? " For GGUF, use convert with a scheme, or saveGguf in the library." : "";
    throw new Fault(
      "unsupported-job",
      `only safetensors is written, and that name promises another format. End it in ${EXTENSION}.${advice}`,
    );
  }
  if (isIndex) {
    return { folder, name: modelOf(last), isSet: true, index: last, isNamedByIndex: true, replaced: at(last) };
  }
  if (!meansFolder && !sharded) return { folder, name: last, isSet: false, replaced: at(last) };

  // A sharded model that is saved into its own folder keeps any name. A single file of another name is left as it is.
  const [first] = sources;
  const own = basename(first?.path ?? "");
  const isOwnSet = sources.length === 1 && at(own) && isIndexPath(own);
  const name = meansFolder ? fileName ?? (isOwnSet ? modelOf(own) : usualNameOf(own)) : last;
  const replaced = neighbours.find((origin) => modelOf(basename(origin.path)) === name) ?? at(name) ??
    at(indexOfModel(name));
  const entry = basename(replaced?.path ?? "");
  // An index keeps its name, unless loaders would look for that variant's index under another.
  const keepsIndex = isIndexPath(entry) && (usualNameOf(entry) !== name || !entry.startsWith(name));
  return { folder, name, isSet: true, index: keepsIndex ? entry : undefined, replaced };
}

/** The name as one file of the model whose file or index is `entry`. */
function modelOf(entry: string): string {
  if (!isIndexPath(entry)) return entry;
  return modelOfIndex(entry) ?? (entry.replace(/[._-]?index|\.json$/g, "") || "model") + EXTENSION;
}

/** Whether `path` is an entry of `folder`. It looks at the entries, since Deno may have no permission for the folders. */
export function liesIn(folder: string, path: string): boolean {
  try {
    // NTFS numbers its files beyond 2^53, and some network drives do not number them at all.
    const [here, there] = [within(folder, basename(path)), path].map((entry) => lstatSync(entry, { bigint: true }));
    if (here.ino !== 0n) return here.ino === there.ino && here.dev === there.dev;
  } catch {
    // One of them is gone.
  }
  return resolve(folder) === resolve(dirname(path));
}

/** Throws a `Fault` unless loaders, ours included, could open `layouts` as a set called `name`. */
export function checkLoadable(name: string, layouts: readonly Layout[]): void {
  const refuse = (reason: string): Fault => new Fault("unsupported-job", reason);
  if (layouts.every(({ tensors }) => tensors.length === 0)) throw refuse("there is no tensor to write.");
  if (layouts.length === 1) return;
  const isPeft =
    layouts.some(({ tensors }) => tensors.some(({ name }) => /^base_model\.model\..*\.lora_/.test(name))) &&
    !layouts.some(({ tensors }) => tensors.some(({ name }) => name.includes(".base_layer.")));
  if (name.startsWith("adapter_model.") || isPeft) {
    throw refuse("PEFT cannot load an adapter that is sharded. Write it as one file.");
  }
  if (!staysInside(name) || name.includes("\\") || modelOfShard(name)) {
    throw refuse(`no index can name shards of ${quote(name)}. Choose a name with no colon, backslash or shard number.`);
  }
}
