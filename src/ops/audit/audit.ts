import { lstatSync } from "node:fs";
import { basename, dirname } from "node:path";
import { openUnchecked } from "../../convert/checkpoint.ts";
import { JOB_OPTIONS, jobOf, type JobOptions } from "../../engine/job_options.ts";
import { TensorfileError, UsageError } from "../../format/errors.ts";
import { isChecksumList } from "../../format/file_kinds.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import type { Key } from "../../integrity/keys.ts";
import type { VerifyFilesOptions } from "../../integrity/verify_files.ts";
import { isFolder } from "../../io/files/folder.ts";
import { shardsNamedBy } from "../../io/files/index_file.ts";
import { within } from "../../io/files/paths.ts";
import { systemError } from "../../io/files/system_error.ts";
import { listFiles } from "../../io/files/tree.ts";
import type { Model } from "../../model/model.ts";
import { type Declaration, licencesOf } from "./declarations.ts";
import { examine, type Loading } from "./examine.ts";
import { type Finding, findingsOf, orphansAmong } from "./numbers.ts";
import type { Origin } from "./origin.ts";

/** What a policy can let pass. Allowing `pickle` allows `weights-only` too. */
export const ALLOWANCES: readonly string[] = ["weights-only", "pickle", "code", "unknown", "non-finite"];

const ALWAYS_ALLOWED = ["tensor-data", "document", "zeros", "empty", "unchecked"];
const AUDIT_OPTIONS: Known<AuditOptions> = {
  ...JOB_OPTIONS,
  allow: true,
  requireLicence: true,
  key: true,
  signature: true,
  ignore: true,
  onlyWeights: true,
};

/** Options of {@linkcode audit}. */
export interface AuditOptions extends JobOptions, Pick<VerifyFilesOptions, "signature" | "ignore" | "onlyWeights"> {
  /** Which of `weights-only`, `pickle`, `code`, `unknown` and `non-finite` do not fail the audit. By default, all do. */
  readonly allow?: readonly string[];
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
  /** Why the policy refuses the delivery. Empty if it does not. */
  readonly objections: readonly string[];
}

/** Examines a file, an index with its shards, or everything in and below a folder, without running any of it. */
export async function audit(path: string, options: AuditOptions = {}): Promise<Audit> {
  checkOptions("audit()", options, AUDIT_OPTIONS);
  const { allow = [], requireLicence, key, ...coverage } = options,
    wrong = allow.find((word) => !ALLOWANCES.includes(word));
  if (wrong !== undefined) throw new UsageError(`Cannot allow ${quote(wrong)}: choose from ${ALLOWANCES.join(", ")}.`);
  if (!key && (coverage.signature || coverage.ignore?.length || coverage.onlyWeights)) {
    throw new UsageError("The options that say what a signature must cover need a key.");
  }
  // Loading node:crypto takes longer than most commands, all of which import this module.
  const { coverageOf, originsOf } = await import("./origin.ts"), { checkList } = await import("./checksum_lists.ts");
  const loading: (Loading & { path: string })[] = [], licences: Declaration[] = [], findings: Finding[] = [];
  const files = filesAt(path), job = jobOf(options), lists: { path: string; text?: string }[] = [];
  const indexOf = new Map(files.flatMap((index) => shardsOf(index).map((shard) => [shard, index] as const)));
  using wholes = new WholeModels();
  let origin: Origin[] = [], tensors = 0;
  for (const file of files) {
    options.signal?.throwIfAborted();
    const examined = examine(file), index = indexOf.get(file);
    using model = examined.model;
    loading.push({ path: file, ...examined.loading });
    const weights = examined.loading.detail === "safetensors" ? model : undefined;
    origin.push(...await originsOf({ path: file, weights, isShard: index !== undefined }, { key, ...job }));
    if (isChecksumList(basename(file))) lists.push({ path: file, text: examined.text });
    licences.push(...licencesOf(file, examined));
    findings.push(
      ...await findingsOf({ path: file, whole: index === undefined ? undefined : wholes.of(index) }, examined, job),
    );
    tensors += model?.size ?? 0;
  }
  if (isFolder(path)) findings.push(...orphansAmong(files, new Set(indexOf.keys())));
  const known = new Map(origin.filter(({ source }) => source === "SHA-256").map(({ path, value }) => [path, value]));
  for (const list of lists) origin.push(await checkList(list, { files: new Set(files), known }, job));
  const { objection, bundle } = (key && await coverageOf(path, { ...coverage, key })) || {};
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
  return { loading, origin, numbers: { tensors, findings }, licences, objections };
}

/** The model of each index, opened when it is first asked for. */
class WholeModels implements Disposable {
  readonly #byIndex = new Map<string, Model | undefined>();

  of(index: string): Model | undefined {
    if (this.#byIndex.has(index)) return this.#byIndex.get(index);
    this.#byIndex.set(index, undefined);
    try {
      return this.#byIndex.set(index, openUnchecked(index, { mmap: false, skipUnsupported: true }).model).get(index);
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

function filesAt(path: string): string[] {
  if (isFolder(path)) return listFiles(path).filter(({ clutter }) => clutter === undefined).map((file) => file.path);
  try {
    lstatSync(path);
  } catch (error) {
    throw systemError("audit", path, error);
  }
  return [path, ...shardsOf(path)];
}
