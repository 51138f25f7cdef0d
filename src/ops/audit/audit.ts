import { lstatSync } from "node:fs";
import { basename, dirname, isAbsolute, posix, relative, sep } from "node:path";
import { JOB_OPTIONS, jobOf, type JobOptions } from "../../engine/job_options.ts";
import { runSync } from "../../engine/steps.ts";
import { TensorfileError, UsageError } from "../../format/errors.ts";
import { isChecksumList } from "../../format/file_kinds.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import { FORMATS } from "../../formats/table.ts";
import type { Key } from "../../integrity/keys.ts";
import type { VerifyFilesOptions } from "../../integrity/verify_files.ts";
import { isFolder } from "../../io/files/folder.ts";
import { shardsNamedBy } from "../../io/files/index_file.ts";
import { toPath, within } from "../../io/files/paths.ts";
import { diskPlace } from "../../io/files/place.ts";
import { exists, systemError } from "../../io/files/system_error.ts";
import { listFiles } from "../../io/files/tree.ts";
import { Model } from "../../model/model.ts";
import { openOnDisk } from "../../open/disk.ts";
import { dataFilesOf } from "../../open/files_of.ts";
import { findFalseDeclaration, isConfiguredModel } from "../declared/check.ts";
import { patternOf } from "../patterns.ts";
import { adapterNotesOf, type Declaration, licencesOf } from "./declarations.ts";
import { AUDIT_OPEN_OPTIONS, examine, type Loading } from "./examine.ts";
import { type Finding, findingsOf, orphansAmong } from "./numbers.ts";
import type { Origin } from "./origin.ts";

/** What a policy can let pass. Allowing `pickle` allows `weights-only` too. */
export const ALLOWANCES: readonly string[] = ["weights-only", "pickle", "code", "unknown", "non-finite"];

const ALWAYS_ALLOWED = ["tensor-data", "document", "zeros", "empty", "unchecked"];
const AUDIT_OPTIONS: Known<AuditOptions> = {
  ...JOB_OPTIONS,
  allow: true,
  requireLicence: true,
  dequantize: true,
  key: true,
  signature: true,
  ignore: true,
  onlyWeights: true,
};

/** Options of {@linkcode audit}. */
export interface AuditOptions extends JobOptions, Pick<VerifyFilesOptions, "signature" | "onlyWeights"> {
  /** Files and folders not to examine, by their paths in the folder or by patterns. A key must still cover what a loader could use. */
  readonly ignore?: readonly string[];
  /** Which of `weights-only`, `pickle`, `code`, `unknown` and `non-finite` do not fail the audit. By default, all do. */
  readonly allow?: readonly string[];
  /** Looks at the values of quantized weights, and not at their codes. One that cannot be decoded is then unusable. */
  readonly dequantize?: boolean;
  /** Fails a delivery that declares no licence. */
  readonly requireLicence?: boolean;
  /** A public key. With it, the audit fails unless `verifyFiles` passes. */
  readonly key?: Key;
}

/** Four separate answers about a delivery. None of them says that a model is safe, or that it behaves well. */
export interface Audit {
  /** What a loader must do, for each file. */
  readonly loading: readonly (Loading & { readonly path: string })[];
  /** Its hashes and signatures. One that fails its check fails the audit under any policy. */
  readonly origin: readonly Origin[];
  /** Whether the numbers are usable. */
  readonly numbers: { readonly tensors: number; readonly findings: readonly Finding[] };
  /** The licences that are declared. */
  readonly licences: readonly Declaration[];
  /** The files that were not examined, because of `ignore`. */
  readonly ignored: readonly string[];
  /** Sentences on what else a user should know, such as that it is an adapter. */
  readonly notes: readonly string[];
  /** Why the policy refuses the delivery. Empty if it does not. */
  readonly objections: readonly string[];
}

/** Examines a file, an index with its shards, or everything in and below a folder, without running any of it. */
export async function audit(path: string, options: AuditOptions = {}): Promise<Audit> {
  checkOptions("audit()", options, AUDIT_OPTIONS);
  path = toPath(path);
  const { allow = [], requireLicence, key, dequantize, ...coverage } = options;
  const wrong = allow.find((word) => !ALLOWANCES.includes(word));
  if (wrong !== undefined) throw new UsageError(`Cannot allow ${quote(wrong)}: choose from ${ALLOWANCES.join(", ")}.`);
  if (!key && (coverage.signature || coverage.onlyWeights)) {
    throw new UsageError("The options that say what a signature must cover need a key.");
  }
  // Loading node:crypto takes longer than most commands, all of which import this module.
  const { coverageOf, originsOf } = await import("./origin.ts");
  const { checkList } = await import("./checksum_lists.ts");
  const loading: (Loading & { path: string })[] = [];
  const licences: Declaration[] = [];
  const findings: Finding[] = [];
  const { files, ignored } = filesAt(path, options.ignore ?? []);
  const notes: string[] = [];
  const job = jobOf(options);
  const lists: { path: string; text?: string }[] = [];
  const indexOf = new Map(files.flatMap((index) => shardsOf(index).map((shard) => [shard, index] as const)));
  const dataFiles = new Set(files.flatMap(dataFilesBeside));
  using wholes = new WholeModels();
  let origin: Origin[] = [];
  let tensors = 0;
  for (const file of files) {
    options.signal?.throwIfAborted();
    const examined = examine(file, { dequantize, isData: dataFiles.has(file) });
    const index = indexOf.get(file);
    using model = examined.model;
    loading.push({ path: file, ...examined.loading });
    const weights = examined.loading.detail === "safetensors" ? model : undefined;
    origin.push(...await originsOf({ path: file, weights, isShard: index !== undefined }, { key, ...job }));
    if (isChecksumList(basename(file))) lists.push({ path: file, text: examined.text });
    licences.push(...licencesOf(file, examined));
    notes.push(...adapterNotesOf(file, examined));
    findings.push(
      ...await findingsOf(
        { path: file, whole: index === undefined ? undefined : wholes.of(index), dequantize },
        examined,
        job,
      ),
    );
    if (isConfiguredModel(file) && isFolder(path)) {
      const whole = isIndexPath(file) ? wholes.of(file) : model;
      const error = whole && await findFalseDeclaration(whole, options.signal);
      if (error) findings.push({ path: file, kind: "unusable", detail: error.message });
    }
    tensors += model?.size ?? 0;
  }
  if (isFolder(path)) findings.push(...orphansAmong(files, new Set(indexOf.keys())));
  const known = new Map(origin.filter(({ source }) => source === "SHA-256").map(({ path, value }) => [path, value]));
  for (const list of lists) {
    origin.push(
      await checkList(list, { files: new Set([...files, ...ignored.map((name) => within(path, name))]), known }, job),
    );
  }
  const { objection, bundle } =
    (key && await coverageOf(path, { ...coverage, ignore: [...coverage.ignore ?? [], ...ignored], key })) || {};
  if (bundle) origin = [...origin.filter((row) => row.path !== bundle.path), bundle];

  const allowed = [...ALWAYS_ALLOWED, ...allow, ...allow.includes("pickle") ? ["weights-only"] : []];
  const objections = [
    ...loading.filter(({ need }) => !allowed.includes(need)).map((file) => `${quote(file.path)}: ${file.need}`),
    ...findings.filter(({ kind }) => !allowed.includes(kind)).map((finding) =>
      `${quote(finding.path)}: ${finding.kind}`
    ),
    ...origin.filter(({ status }) => status === "failed").map((row) => `${quote(row.path)}: ${row.source} failed`),
    ...objection === undefined ? [] : [objection],
    ...tensors === 0 ? ["no weights could be read"] : [],
    ...requireLicence && licences.length === 0 ? ["no licence is declared"] : [],
  ];
  return { loading, origin, numbers: { tensors, findings }, licences, ignored, notes, objections };
}

/** The model of each index, opened when it is first asked for. */
class WholeModels implements Disposable {
  readonly #byIndex = new Map<string, Model | undefined>();

  of(index: string): Model | undefined {
    if (this.#byIndex.has(index)) return this.#byIndex.get(index);
    this.#byIndex.set(index, undefined);
    try {
      return this.#byIndex.set(index, new Model(openOnDisk(index, AUDIT_OPEN_OPTIONS).catalog)).get(index);
    } catch (error) {
      // An index that does not open is a finding of its own.
      if (!(error instanceof TensorfileError)) throw error;
    }
  }

  [Symbol.dispose](): void {
    for (const model of this.#byIndex.values()) model?.close();
  }
}

function shardsOf(index: string): string[] {
  return isIndexPath(index) ? shardsNamedBy(index).map((shard) => within(dirname(index), shard)) : [];
}

/** The files in which a model file has its tensors' data. One that does not open is a finding of its own. */
function dataFilesBeside(path: string): string[] {
  try {
    return runSync(dataFilesOf(diskPlace(), path, FORMATS));
  } catch (error) {
    if (error instanceof TensorfileError) return [];
    throw error;
  }
}

function filesAt(path: string, ignore: readonly string[]): { files: string[]; ignored: string[] } {
  if (isFolder(path)) {
    const patterns = ignore.map((text) =>
      patternOf(
        posix.normalize((isAbsolute(text) ? relative(path, text) : text).replaceAll(sep, "/")).replace(/\/$/, ""),
      )
    );
    const isIgnored = (name: string): boolean =>
      name !== "." && (patterns.some((pattern) => pattern.test(name)) || isIgnored(posix.dirname(name)));
    const { files = [], ignored = [] } = Object.groupBy(
      listFiles(path).filter(({ clutter }) => clutter === undefined),
      ({ name }) => isIgnored(name) ? "ignored" : "files",
    );
    return { files: files.map((file) => file.path), ignored: ignored.map(({ name }) => name) };
  }
  try {
    lstatSync(path);
  } catch (error) {
    throw systemError("audit", path, error);
  }
  return { files: [path, ...shardsOf(path), ...dataFilesBeside(path).filter(exists)], ignored: [] };
}
