import type { KeyObject } from "node:crypto";
import { lstatSync } from "node:fs";
import { basename, dirname, resolve } from "node:path";
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { explain, Fault } from "../format/errors.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { bundlePathOf, isFolder } from "../io/files/folder.ts";
import { headAt } from "../io/files/open_file.ts";
import { toPath } from "../io/files/paths.ts";
import { type ListedFile, listFiles } from "../io/files/tree.ts";
import { outputExists, Staging } from "../write/files/staging.ts";
import { decodeBundle, encodeBundle, hashOfKey, type Manifest } from "./bundle.ts";
import { BundleFiles, LONE_FILE, readBundle } from "./bundle_files.ts";
import { couldBeLoaded, GIT_PATHS, namesIn, under } from "./coverage.ts";
import { type Key, keyOf } from "./keys.ts";

/** Options of {@linkcode signDetached} and {@linkcode verifyDetached}. */
export interface DetachedOptions extends JobOptions {
  /** The private key to sign, or the public one to verify. `model-signing` reads ECDSA signatures, and not Ed25519. */
  readonly key: Key;
  /** The bundle's path: by default `model.sig`, in the folder or beside the file. */
  readonly signature?: string;
  /** Files and folders to leave out, relative to the model's folder. A check still fails on any that a loader could use. */
  readonly ignore?: readonly string[];
  /** With `false`, an existing bundle is the error `output-exists`, unless it says just the same. */
  readonly overwrite?: boolean;
}

/** The names of those options. */
export const DETACHED_OPTIONS: Known<DetachedOptions> = {
  ...JOB_OPTIONS,
  key: true,
  signature: true,
  ignore: true,
  overwrite: true,
};

/** What a detached signature covers. */
export interface Detached {
  /** The bundle's path. */
  readonly signature: string;
  /** The files that it covers, by their paths in the folder. */
  readonly files: string[];
  /** The ignored files that a loader could use. While they are there and unsigned, a check of the folder fails. */
  readonly uncovered: string[];
}

/** The Hub's client adds this to a folder that it downloads to. */
const DOWNLOAD_RECORDS = ".cache/huggingface";

/** Signs every file in a folder, or one file, by OpenSSF Model Signing. */
export async function signDetached(model: string | URL, options: DetachedOptions): Promise<Detached> {
  checkOptions("signDetached()", options, DETACHED_OPTIONS);
  const path = toPath(model);
  const key = keyOf(options, "private")!;
  const { signature = bundlePathOf(path), overwrite = true } = options;
  hashOfKey(key);
  const staging = new Staging(dirname(signature));
  const name = basename(signature);
  try {
    staging.checkNotOfModel(name);
    if (staging.existing(name) && !isBundle(signature)) {
      throw new Fault("unsupported-job", `${quote(signature)} is not a signature, so it is not replaced with one.`);
    }
    const former = !overwrite && staging.existing(name) ? manifestBy(key, signature) : undefined;
    if (former === null) throw outputExists(signature);

    const { signed, uncovered, ignoredPaths } = chooseFiles(path, { ...options, signature });
    using files = new BundleFiles(signed.map(({ name, path }) => [name, path]));
    if (signed.length === 0) throw new Fault("file-not-found", "it is empty.");
    const digests = await files.digests(options);
    if (former && String([...former.digests]) !== String([...digests])) throw outputExists(signature);
    const about = { name: basename(resolve(path)), hasLinks: signed.some(({ isLink }) => isLink) };
    const bundle = new TextEncoder().encode(encodeBundle({ digests, ignoredPaths }, key, about));
    await staging.replaceFile(name, bundle, { overwrite: overwrite || former !== undefined });
    return { signature, files: [...digests.keys()], uncovered };
  } catch (error) {
    throw explain("sign", error, path);
  }
}

function isBundle(path: string): boolean {
  return /\.sig(store)?(\.json)?$/.test(path) || /^$|sigstore|dsseEnvelope/.test(headAt(path));
}

/** What the bundle at `path` says, or `null` unless `key` has signed it. */
function manifestBy(key: KeyObject, path: string): Manifest | null {
  try {
    return decodeBundle(readBundle(path), keyOf({ key }, "public")!);
  } catch (error) {
    if (error instanceof Fault) return null;
    throw error;
  }
}

function chooseFiles(
  path: string,
  { signature, ignore = [] }: DetachedOptions & { signature: string },
): { signed: Pick<ListedFile, "name" | "path" | "isLink">[]; uncovered: string[]; ignoredPaths: string[] } {
  if (!isFolder(path)) {
    const isLink = lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() ?? false;
    return { signed: [{ name: LONE_FILE, path, isLink }], uncovered: [], ignoredPaths: [...GIT_PATHS] };
  }
  const all = listFiles(path);
  const clutter = all.flatMap(({ clutter }) => clutter ?? []);
  const ignoredPaths = [
    ...new Set([...GIT_PATHS, DOWNLOAD_RECORDS, ...clutter, ...namesIn(path, [resolve(signature), ...ignore])]),
  ];
  const isIgnored = under(ignoredPaths);
  const ignored = all.filter(isIgnored);
  const signed = all.filter((file) => !isIgnored(file));
  return {
    signed,
    uncovered: ignored.filter((file) => couldBeLoaded(file, true)).map(({ name }) => name),
    ignoredPaths,
  };
}
