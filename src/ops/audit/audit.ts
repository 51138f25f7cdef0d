import { basename } from "node:path";
import { JOB_OPTIONS, jobOf, type JobOptions } from "../../engine/job_options.ts";
import { UsageError } from "../../format/errors.ts";
import { isChecksumList } from "../../format/file_kinds.ts";
import { checkOptions, type Known } from "../../format/options.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { quote } from "../../format/text.ts";
import type { Key } from "../../integrity/keys.ts";
import type { VerifyFilesOptions } from "../../integrity/verify_files.ts";
import { toPath, within } from "../../io/files/paths.ts";
import { findFalseDeclaration, isConfiguredModel } from "../declared/check.ts";
import { adapterNotesOf, type Declaration, licencesOf } from "./declarations.ts";
import { Delivery } from "./delivery.ts";
import { examine, type Loading } from "./examine.ts";
import { type Finding, findingsOf, orphansAmong } from "./numbers.ts";
import type { Origin } from "./origin.ts";

/** The values of the option `allow`. Allowing `pickle` allows `weights-only` too. */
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
  /**
   * Files and folders to skip, as paths in the folder or as patterns. With `key`, the signature must still cover any of
   * them that a loader could use.
   */
  readonly ignore?: readonly string[];
  /**
   * Which of `weights-only`, `pickle`, `code`, `unknown` and `non-finite` to accept. By default, each fails the audit.
   */
  readonly allow?: readonly string[];
  /** Looks at the values of quantized weights, and not at their codes. One that cannot be decoded is then unusable. */
  readonly dequantize?: boolean;
  /** Fails a delivery that declares no licence. */
  readonly requireLicence?: boolean;
  /** A public key. With it, the audit fails unless `verifyFiles` passes. */
  readonly key?: Key;
}

/**
 * What an audit has found about a delivery: the file or folder that was audited. It answers four separate questions,
 * and none of the answers says that a model is safe, or that it behaves well.
 */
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
  checkPolicy(options);
  using delivery = new Delivery(path, options.ignore ?? []);
  const files: FileAudit[] = [];
  for (const file of delivery.files) {
    options.signal?.throwIfAborted();
    files.push(await auditFile(file, delivery, options));
  }
  const findings = files.flatMap((file) => file.findings);
  if (delivery.isFolder) findings.push(...orphansAmong(delivery.files, new Set(delivery.indexByShard.keys())));
  const { origin, objection } = await originOfDelivery(files, delivery, options);
  const answers = {
    loading: files.map((file) => file.loading),
    origin,
    numbers: { tensors: files.reduce((sum, file) => sum + file.tensors, 0), findings },
    licences: files.flatMap((file) => file.licences),
    ignored: delivery.ignored,
    notes: files.flatMap((file) => file.notes),
  };
  return { ...answers, objections: objectionsTo(answers, objection, options) };
}

function checkPolicy({ allow = [], key, signature, onlyWeights }: AuditOptions): void {
  const wrong = allow.find((word) => !ALLOWANCES.includes(word));
  if (wrong !== undefined) throw new UsageError(`Cannot allow ${quote(wrong)}: choose from ${ALLOWANCES.join(", ")}.`);
  if (!key && (signature || onlyWeights)) {
    throw new UsageError("The options that say what a signature must cover need a key.");
  }
}

/** What one file adds to an audit. */
interface FileAudit
  extends Pick<Audit, "origin" | "licences" | "notes">, Pick<Audit["numbers"], "tensors" | "findings"> {
  readonly loading: Audit["loading"][number];
  /** Set for a list of checksums, which is checked once the other files have been hashed. */
  readonly checksumList?: { readonly path: string; readonly text?: string };
}

async function auditFile(path: string, delivery: Delivery, options: AuditOptions): Promise<FileAudit> {
  // Every command imports this module, and most take less time than loading node:crypto does.
  const { originsOf } = await import("./origin.ts");
  const { key, dequantize, signal } = options;
  const job = jobOf(options);
  const report = examine(path, { dequantize, isData: delivery.dataFiles.has(path) });
  using model = report.model;
  const index = delivery.indexByShard.get(path);
  const weights = report.loading.detail === "safetensors" ? model : undefined;
  const origin = await originsOf({ path, weights, isShard: index !== undefined }, { key, ...job });
  const whole = index === undefined ? undefined : delivery.modelOf(index);
  const findings = await findingsOf({ path, whole, dequantize }, report, job);
  if (delivery.isFolder && isConfiguredModel(path)) {
    const configured = isIndexPath(path) ? delivery.modelOf(path) : model;
    const error = configured && await findFalseDeclaration(configured, signal);
    if (error) findings.push({ path, kind: "unusable", detail: error.message });
  }
  return {
    loading: { path, ...report.loading },
    origin,
    tensors: model?.size ?? 0,
    findings,
    licences: licencesOf(path, report),
    notes: adapterNotesOf(path, report),
    checksumList: isChecksumList(basename(path)) ? { path, text: report.text } : undefined,
  };
}

/** Adds the checks that span several files. `objection` says why the caller's key does not cover the delivery. */
async function originOfDelivery(
  files: readonly FileAudit[],
  delivery: Delivery,
  options: AuditOptions,
): Promise<{ origin: Origin[]; objection?: string }> {
  const { checkList } = await import("./checksum_lists.ts");
  const { coverageOf } = await import("./origin.ts");
  const { key, signature, onlyWeights, ignore = [] } = options;
  const job = jobOf(options);
  const origin = files.flatMap((file) => file.origin);
  const known = new Map(origin.filter(({ source }) => source === "SHA-256").map(({ path, value }) => [path, value]));
  const paths = new Set([...delivery.files, ...delivery.ignored.map((name) => within(delivery.path, name))]);
  for (const { checksumList } of files) {
    if (checksumList) origin.push(await checkList(checksumList, { files: paths, known }, job));
  }
  if (!key) return { origin };
  const coverage = { ...job, key, signature, onlyWeights, ignore: [...ignore, ...delivery.ignored] };
  const { objection, bundle } = await coverageOf(delivery.path, coverage);
  return { origin: bundle ? [...origin.filter(({ path }) => path !== bundle.path), bundle] : origin, objection };
}

/** Applies the caller's policy. */
function objectionsTo(
  { loading, origin, numbers, licences }: Omit<Audit, "objections">,
  keyObjection: string | undefined,
  { allow = [], requireLicence }: AuditOptions,
): string[] {
  const allowed = new Set([...ALWAYS_ALLOWED, ...allow]);
  if (allowed.has("pickle")) allowed.add("weights-only");
  const objections = [
    ...loading.filter(({ need }) => !allowed.has(need)).map(({ path, need }) => `${quote(path)}: ${need}`),
    ...numbers.findings.filter(({ kind }) => !allowed.has(kind)).map(({ path, kind }) => `${quote(path)}: ${kind}`),
    ...origin.filter(({ status }) => status === "failed").map(({ path, source }) => `${quote(path)}: ${source} failed`),
  ];
  if (keyObjection !== undefined) objections.push(keyObjection);
  if (numbers.tensors === 0) objections.push("no weights could be read");
  if (requireLicence && licences.length === 0) objections.push("no licence is declared");
  return objections;
}
