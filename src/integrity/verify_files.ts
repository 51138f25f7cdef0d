// Whether a key covers a file or a whole folder, by seals, by a detached signature, or by both.
import type { KeyObject } from "node:crypto";
import { basename, dirname, posix, resolve } from "node:path";
import { jobOf } from "../engine/job_options.ts";
import { explain, TensorfileError } from "../format/errors.ts";
import { isWeightsName, startsAsSafetensors } from "../format/file_kinds.ts";
import { checkOptions } from "../format/options.ts";
import { isIndexPath } from "../format/shard_index.ts";
import { quoteSome } from "../format/text.ts";
import { bundlePathOf, isFolder } from "../io/files/folder.ts";
import { shardsNamedBy } from "../io/files/index_file.ts";
import { headAt } from "../io/files/open_file.ts";
import { toPath, within } from "../io/files/paths.ts";
import { finishCommit } from "../io/files/recovery.ts";
import { exists } from "../io/files/system_error.ts";
import { type ListedFile, listFiles } from "../io/files/tree.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { open } from "../open/open.ts";
import { isSigned } from "../write/stale.ts";
import { decodeBundle, type Manifest } from "./bundle.ts";
import { BundleFiles, LONE_FILE, readBundle } from "./bundle_files.ts";
import { couldBeLoaded, GIT_PATHS, holdsWeights, namesIn, under } from "./coverage.ts";
import { DETACHED_OPTIONS, type DetachedOptions } from "./detached.ts";
import { fingerprintOf, keyOf, namesKey } from "./keys.ts";
import { refusal } from "./trust.ts";
import { type Verification, verify } from "./verify.ts";

/** Options of {@linkcode verifyFiles}. */
export interface VerifyFilesOptions extends Omit<DetachedOptions, "overwrite"> {
  /** Fails without a detached signature, even if seals cover everything. */
  readonly detached?: boolean;
  /** In a folder, checks all weights and nothing else. */
  readonly onlyWeights?: boolean;
}

/** One check, with its key read and the path of its bundle settled. */
interface Check extends VerifyFilesOptions {
  readonly key: KeyObject;
  readonly signature: string;
  readonly needsBundle: boolean;
}

type NamedFile = Pick<ListedFile, "name" | "path">;

/**
 * Throws `integrity` unless `key` has signed a file, an index with its shards, or every file in a folder that a loader
 * could use: weights, configuration, tokenizer and code.
 */
export async function verifyFiles(model: string | URL, options: VerifyFilesOptions): Promise<Verification> {
  checkOptions("verifyFiles()", options, { ...DETACHED_OPTIONS, detached: true, onlyWeights: true });
  const path = toPath(model);
  const key = keyOf(options, "public")!;
  const { signature = bundlePathOf(path) } = options;
  // The signature may be one of the files of an interrupted commit.
  finishCommit(isFolder(path) ? path : dirname(path));
  const check = {
    ...options,
    key,
    signature,
    needsBundle: options.detached === true || options.signature !== undefined,
  };
  try {
    const results = await (isFolder(path) ? checkFolder(path, check) : checkFile(path, check));
    return {
      signedBy: fingerprintOf(key),
      checks: [...new Set(results.flatMap(({ checks }) => checks))],
      files: results.reduce((sum, { files }) => sum + files, 0),
      byteLength: results.reduce((sum, { byteLength }) => sum + byteLength, 0),
    };
  } catch (error) {
    throw explain("trust", error, path);
  }
}

/** {@linkcode verifyFiles} with `detached`: a folder must have just the files that its bundle lists, unchanged. */
export async function verifyDetached(model: string | URL, options: DetachedOptions): Promise<Verification> {
  checkOptions("verifyDetached()", options, DETACHED_OPTIONS);
  return await verifyFiles(model, { ...options, detached: true });
}

async function checkFile(path: string, check: Check): Promise<Verification[]> {
  if (!check.needsBundle && (!exists(check.signature) || isSealedBy(check.key, path))) {
    return [await checkSeals(path, check)];
  }
  const manifest = decodeBundle(readBundle(check.signature), check.key);
  const signed = filesOf(manifest);
  const shards = isIndexPath(path) ? shardsNamedBy(path) : [];
  // The specification calls a lone file by its name.
  const files = [
    { name: signed.has(LONE_FILE) ? LONE_FILE : basename(path), path },
    ...shards.map((name) => ({ name, path: within(dirname(path), name) })),
  ];
  return [
    await checkBundle(manifest, files, { ...check, isExpected: (name) => files.some((file) => file.name === name) }),
  ];
}

async function checkFolder(folder: string, check: Check): Promise<Verification[]> {
  const { key, signature, ignore = [], onlyWeights } = check;
  const manifest = check.needsBundle || exists(signature) ? decodeBundle(readBundle(signature), key) : undefined;
  const signed = manifest ? filesOf(manifest) : new Set<string>();
  const isLone = signed.has(LONE_FILE);
  const isIgnored = under([
    ...GIT_PATHS,
    ...manifest?.ignoredPaths ?? [],
    ...namesIn(folder, [resolve(signature), ...ignore]),
  ]);
  const nameOf = ({ name }: ListedFile): string => isLone && name === manifest!.subject ? LONE_FILE : name;
  const all = listFiles(folder).filter((file) => !onlyWeights || holdsWeights(file));

  // A bundle of the whole folder must list every file that is not ignored, so that nothing can be added to it.
  const isStrict = manifest !== undefined && !isLone && !onlyWeights;
  const bundled = new Set(
    all.filter((file) => signed.has(nameOf(file)) || (isStrict && file.clutter === undefined && !isIgnored(file))),
  );
  const rest = all.filter((file) => !bundled.has(file) && couldBeLoaded(file, isIgnored(file)));
  const models = sealedAmong(rest, manifest !== undefined);
  const results: Verification[] = [];
  if (models.length + bundled.size === 0) throw refusal("it holds nothing that is signed");
  if (manifest) {
    const files = Array.from(bundled, (file) => ({ name: nameOf(file), path: file.path }));
    const names = new Set(files.map(({ name }) => name));
    results.push(
      await checkBundle(manifest, files, {
        ...check,
        isExpected: (name) => !onlyWeights || names.has(name) || isWeightsName(name),
      }),
    );
  }
  for (const { path } of models) results.push(await checkSeals(path, check));
  return results;
}

/** The files and indexes whose seals would cover all of `files`. Throws a `Fault` if some cannot be covered that way. */
function sealedAmong(files: readonly ListedFile[], hasBundle: boolean): ListedFile[] {
  const covered = new Set<string>();
  const models: ListedFile[] = [];
  for (
    const file of [
      ...files.filter(({ name }) => isIndexPath(name)),
      ...files.filter(({ name }) => !isIndexPath(name)),
    ]
  ) {
    using model = covered.has(file.name) ? undefined : tryOpen(file.path);
    if (!model || !contentsOf(model).catalog.files.listings.some(({ metadata }) => isSigned(metadata))) continue;
    models.push(file);
    covered.add(file.name);
    if (!isIndexPath(file.name)) continue;
    for (const shard of shardsNamedBy(file.path)) {
      covered.add(posix.join(posix.dirname(file.name), shard));
    }
  }
  const bare = files.filter(({ name }) => !covered.has(name));
  if (bare.length === 0) return models;
  const advice = bare.some(holdsWeights)
    ? ""
    : ". To check the weights alone, name their file or pass { onlyWeights: true }";
  throw refusal(
    `it has what is not signed${
      hasBundle ? "" : ", and there is no model.sig to cover it"
    }, and a loader could use that: ` +
      quoteSome(bare.map(({ name }) => name)) + advice,
  );
}

function isSealedBy(key: KeyObject, path: string): boolean {
  using model = tryOpen(path);
  return model !== undefined &&
    contentsOf(model).catalog.files.listings.some(({ metadata }) => namesKey(metadata, key));
}

function tryOpen(path: string): ModelSource & Disposable | undefined {
  try {
    return isIndexPath(path) || startsAsSafetensors(headAt(path)) ? open(path) : undefined;
  } catch (error) {
    if (!(error instanceof TensorfileError)) throw error;
  }
}

async function checkSeals(path: string, check: Check): Promise<Verification> {
  using model = open(path);
  return await verify(model, { key: check.key, ...jobOf(check) });
}

/** The files that a bundle lists. */
function filesOf(manifest: Manifest): Set<string> {
  return new Set(manifest.digests.keys().map((name) => fileOf(name, manifest)));
}

function fileOf(name: string, { shardBytes }: Manifest): string {
  return shardBytes ? name.replace(/:\d+:\d+$/, "") : name;
}

/** Checks that `files` are just those of the bundle's that are expected, and unchanged. */
async function checkBundle(
  manifest: Manifest,
  files: readonly NamedFile[],
  check: Check & { isExpected(name: string): boolean },
): Promise<Verification> {
  const { digests: signed, shardBytes } = manifest;
  const expected = [...signed.keys()].filter((name) => check.isExpected(fileOf(name, manifest)));
  using opened = new BundleFiles(files.map(({ name, path }) => [name, path]), { shardBytes, most: signed.size });
  refuseAny(
    "lacks what was signed",
    expected.filter((name) => !opened.ranges.has(name)).map((name) =>
      name === LONE_FILE ? manifest.subject ?? name : name
    ),
  );
  refuseAny("has what was not signed", [...opened.ranges.keys()].filter((name) => !signed.has(name)));
  if (expected.length === 0 && files.length > 0) refuseAny("has what was not signed", files.map(({ name }) => name));
  const digests = await opened.digests(check);
  refuseAny("has changes in", expected.filter((name) => digests.get(name) !== signed.get(name)));
  return { checks: files.length > 0 ? ["detached signature"] : [], files: files.length, byteLength: opened.byteLength };
}

function refuseAny(problem: string, names: readonly string[]): void {
  if (names.length > 0) throw refusal(`it ${problem}: ${quoteSome(names)}`);
}
