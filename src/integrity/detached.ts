import type { KeyObject } from "node:crypto";
import { lstatSync } from "node:fs";
import { basename, dirname, resolve } from "node:path";
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { explain, Fault } from "../format/errors.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { compareUtf8, quote } from "../format/text.ts";
import { bundlePathOf, isFolder } from "../io/files/folder.ts";
import { headAt } from "../io/files/open_file.ts";
import { toPath, within } from "../io/files/paths.ts";
import { finishCommit } from "../io/files/recovery.ts";
import { exists } from "../io/files/system_error.ts";
import { type ListedFile, listFiles } from "../io/files/tree.ts";
import { Commit } from "../write/commit/commit.ts";
import type { FolderChanges } from "../write/commit/rename_order.ts";
import { checkNotOfModel } from "../write/commit/small_file.ts";
import { outputExists } from "../write/commit/staging.ts";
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
  const { signature = bundlePathOf(path), overwrite, signal } = options;
  finishCommit(isFolder(path) ? path : dirname(path));
  // A signature that is there already is compared with the new one, and replaced if the two say the same.
  const commit = new Commit(dirname(signature), { overwrite: overwrite !== false || exists(signature), signal });
  try {
    const signed = await addSignature(commit, path, options);
    await commit.publish();
    return signed;
  } catch (error) {
    await commit.discard();
    throw error;
  }
}

/**
 * Adds the signature of the folder or the file at `path` to a commit in the signature's folder. If the commit changes
 * that folder, the files are signed as they will be after it.
 */
export async function addSignature(commit: Commit, path: string, options: DetachedOptions): Promise<Detached> {
  const key = keyOf(options, "private")!;
  const { signature = bundlePathOf(path), overwrite = true } = options;
  const staging = commit.stagingOf(".");
  const name = basename(signature);
  hashOfKey(key);

  /** Throws unless the file that is there may be replaced. Gives what it says, if it must go on saying that. */
  function checkReplaceable(): Manifest | undefined {
    if (!staging.existing(name)) return undefined;
    if (!isBundle(signature)) {
      throw new Fault("unsupported-job", `${quote(signature)} is not a signature, so it is not replaced with one.`);
    }
    const former = overwrite ? undefined : manifestBy(key, signature);
    if (former === null) throw outputExists(signature);
    return former;
  }

  try {
    checkNotOfModel(signature);
    checkReplaceable();
    const { signed, uncovered, ignoredPaths } = chooseFiles(path, await commit.preview(), { ...options, signature });
    using files = new BundleFiles(signed.map(({ name, path }) => [name, path]));
    if (signed.length === 0) throw new Fault("file-not-found", "it is empty.");
    const digests = await files.digests(options);
    const about = { name: basename(resolve(path)), hasLinks: signed.some(({ isLink }) => isLink) };
    const bundle = new TextEncoder().encode(encodeBundle({ digests, ignoredPaths }, key, about));
    await commit.addFile(name, async () => {
      const former = checkReplaceable();
      if (former && String([...former.digests]) !== String([...digests])) throw outputExists(signature);
      return staging.nameOf(await staging.stage(bundle, name));
    });
    return { signature, files: [...digests.keys()], uncovered };
  } catch (error) {
    throw explain("sign", error, path);
  }
}

/** The files that `folder` will have after `changes`. A new one is read from its temporary path. */
export function listFilesAfter(folder: string, { added, removed }: FolderChanges): ListedFile[] {
  const temporaries = new Set(added.values());
  const staying = listFiles(folder).filter(({ name }) =>
    !added.has(name) && !temporaries.has(name) && !removed.includes(name)
  );
  const fresh = Array.from(added, ([name, temporary]) => (
    { name, path: within(folder, temporary), isLink: false, isShard: false, clutter: undefined }
  ));
  return [...staying, ...fresh].sort((a, b) => compareUtf8(a.name.replaceAll("/", "\0"), b.name.replaceAll("/", "\0")));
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
  changes: FolderChanges,
  { signature, ignore = [] }: DetachedOptions & { signature: string },
): { signed: Pick<ListedFile, "name" | "path" | "isLink">[]; uncovered: string[]; ignoredPaths: string[] } {
  if (!isFolder(path)) {
    const isLink = lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() ?? false;
    return { signed: [{ name: LONE_FILE, path, isLink }], uncovered: [], ignoredPaths: [...GIT_PATHS] };
  }
  const all = listFilesAfter(path, changes);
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
