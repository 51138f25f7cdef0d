import { lstatSync, readdirSync } from "node:fs";
import { basename, dirname, relative, resolve, sep } from "node:path";
import { bundlePathOf, isFolder } from "../files/folder.ts";
import { OpenFile } from "../files/open_file.ts";
import { toPath, within } from "../files/paths.ts";
import { outputExists, Staging } from "../files/staging.ts";
import { exists, systemError } from "../files/system_error.ts";
import { explain, TensorfileError } from "../format/errors.ts";
import { compareUtf8, quote, quoteSome } from "../format/text.ts";
import type { JobOptions } from "../model/execution.ts";
import { decodeBundle, encodeBundle, hashOfKey } from "./bundle.ts";
import { type Hashed, hashRanges } from "./hash_ranges.ts";
import { fingerprintOf, type Key, keyOf } from "./keys.ts";
import { refusal } from "./seal.ts";
import type { Verification } from "./verify.ts";

/** Options of {@linkcode signDetached} and {@linkcode verifyDetached}. */
export interface DetachedOptions extends JobOptions {
  /** An ECDSA key: the private one to sign, the public one to verify. */
  readonly key: Key;
  /** The bundle's path: by default `model.sig`, in the folder or beside the file. */
  readonly signature?: string;
  /** Files and folders to leave out, relative to the model's folder. Git's own are always left out. */
  readonly ignore?: readonly string[];
  /** With `false`, an existing bundle is the error `output-exists` instead of being replaced. */
  readonly overwrite?: boolean;
}

const GIT_PATHS = [".git", ".gitattributes", ".github", ".gitignore"];
/** As `model-signing` names a model that is one file. */
const LONE_FILE = ".";
const MAX_BUNDLE_BYTES = 2 ** 28;

/** Signs every file in a folder, or one file, by OpenSSF Model Signing. Returns the bundle's path and what it covers. */
export async function signDetached(
  model: string | URL,
  options: DetachedOptions,
): Promise<{ signature: string; files: string[] }> {
  const path = toPath(model), key = keyOf(options, "private")!, { signature = bundlePathOf(path) } = options;
  hashOfKey(key);
  const { overwrite = true } = options;
  if (!overwrite && exists(signature)) throw outputExists(signature);
  const ignoredPaths = ignoredBy(path, { ...options, signature });
  try {
    using files = new Files(path, ignoredPaths);
    if (files.byName.size === 0) {
      throw new TensorfileError("file-not-found", `Cannot sign ${quote(path)}: it is empty.`);
    }
    const digests = await digestsOf(files.ranges(), options),
      about = { name: basename(resolve(path)), hasLinks: files.hasLinks };
    const bundle = encodeBundle({ digests, ignoredPaths }, key, about);
    await new Staging(dirname(signature)).replaceFile(basename(signature), new TextEncoder().encode(bundle), {
      overwrite,
    });
    return { signature, files: [...digests.keys()] };
  } catch (error) {
    throw explain(`sign ${quote(path)}`, error);
  }
}

/** Throws `integrity` unless a folder has just the files that its bundle lists, unchanged, and `key` signed that. */
export async function verifyDetached(model: string | URL, options: DetachedOptions): Promise<Verification> {
  const path = toPath(model), key = keyOf(options, "public")!, { signature = bundlePathOf(path) } = options;
  try {
    const manifest = decodeBundle(readBundle(signature), key);
    using files = new Files(path, [...manifest.ignoredPaths, ...ignoredBy(path, { ...options, signature })]);
    if (!isFolder(path)) {
      const names = new Set(
        manifest.digests.keys().map((name) => manifest.shardBytes ? name.replace(/:\d+:\d+$/, "") : name),
      );
      if (names.size > 1) throw refusal(`${quote(signature)} is for a whole folder. Verify that`);
      // The specification calls a lone file by its name.
      if (!names.has(LONE_FILE)) files.nameLoneFile();
    }
    const { digests: signed, shardBytes } = manifest, ranges = files.ranges(shardBytes, signed.size);
    refuseAny("lacks what was signed", [...signed.keys()].filter((name) => !ranges.has(name)));
    refuseAny("has what was not signed", [...ranges.keys()].filter((name) => !signed.has(name)));
    const digests = await digestsOf(ranges, options);
    refuseAny("has changes in", [...signed.keys()].filter((name) => digests.get(name) !== signed.get(name)));
    const byteLength = files.byName.values().reduce((sum, file) => sum + file.byteLength, 0);
    return { signedBy: fingerprintOf(key), checks: ["detached signature"], files: files.byName.size, byteLength };
  } catch (error) {
    throw explain(`trust ${quote(path)}`, error);
  }
}

function refuseAny(problem: string, names: readonly string[]): void {
  if (names.length > 0) throw refusal(`it ${problem}: ${quoteSome(names)}`);
}

function readBundle(path: string): Uint8Array {
  if (!exists(path)) throw refusal(`it is not signed: there is no ${quote(path)}`);
  const file = new OpenFile(path);
  try {
    if (file.byteLength > MAX_BUNDLE_BYTES) throw refusal(`${quote(path)} is too large to be a signature`);
    return file.start(file.byteLength);
  } finally {
    file.close();
  }
}

function ignoredBy(path: string, { signature, ignore = [] }: DetachedOptions & { signature: string }): string[] {
  const names = [relative(path, signature), ...ignore.map((name) => relative(path, resolve(path, name)))];
  return [
    ...GIT_PATHS,
    ...names.map((name) => name.replaceAll(sep, "/")).filter((name) => !/^(\.\.(\/|$)|$)/.test(name)),
  ];
}

async function digestsOf(ranges: ReadonlyMap<string, Hashed>, options: JobOptions): Promise<Map<string, string>> {
  const digests = await hashRanges([...ranges.values()], options);
  return new Map(Array.from(ranges.keys(), (name, i) => [name, digests[i][0]]));
}

/** The files of a model, from its folder and never from a bundle, so that no signed name becomes a path. */
class Files implements Disposable {
  readonly byName = new Map<string, OpenFile>();
  hasLinks = false;

  constructor(path: string, ignored: readonly string[]) {
    try {
      if (isFolder(path)) this.#addFolder(path, "", new Set(ignored));
      else this.#addFile(path, LONE_FILE);
    } catch (error) {
      this[Symbol.dispose]();
      throw systemError("read", path, error);
    }
  }

  nameLoneFile(): void {
    const file = this.byName.get(LONE_FILE)!;
    this.byName.clear();
    this.byName.set(basename(file.path), file);
  }

  /** What to hash, by the name that a bundle gives it. A file has no more than `most` shards and one too many. */
  ranges(shardBytes?: number, most = Infinity): Map<string, Hashed> {
    const ranges = new Map<string, Hashed>();
    for (const [name, source] of this.byName) {
      const { byteLength } = source, step = shardBytes ?? Infinity;
      if (shardBytes === undefined) ranges.set(name, { source, starts: [0], end: byteLength });
      for (let start = 0; shardBytes && start < byteLength && start / step <= most; start += step) {
        const end = Math.min(byteLength, start + step);
        ranges.set(`${name}:${start}:${end}`, { source, starts: [start], end });
      }
    }
    return ranges;
  }

  [Symbol.dispose](): void {
    for (const file of this.byName.values()) file.close();
  }

  #addFolder(folder: string, prefix: string, ignored: ReadonlySet<string>): void {
    for (const name of readdirSync(folder).sort(compareUtf8).filter((name) => !ignored.has(prefix + name))) {
      const path = within(folder, name);
      if (lstatSync(path).isDirectory()) this.#addFolder(path, `${prefix}${name}/`, ignored);
      else this.#addFile(path, prefix + name);
    }
  }

  /** A link to a file is followed, since the Hub's cache is made of them. Any other link is an error. */
  #addFile(path: string, name: string): void {
    this.byName.set(name, new OpenFile(path));
    this.hasLinks ||= lstatSync(path).isSymbolicLink();
  }
}
