import { lstatSync, readdirSync } from "node:fs";
import { basename, dirname } from "node:path";
import { openUnchecked } from "../../convert/checkpoint.ts";
import { isFolder } from "../../files/folder.ts";
import { shardsNamedBy } from "../../files/index_file.ts";
import { within } from "../../files/paths.ts";
import { systemError } from "../../files/system_error.ts";
import { TensorfileError, UsageError } from "../../format/errors.ts";
import { isIndexPath, modelOfShard } from "../../format/shard_index.ts";
import { quote, quoteSome } from "../../format/text.ts";
import type { Key } from "../../integrity/keys.ts";
import type { JobOptions } from "../../model/execution.ts";
import { statistics } from "../statistics.ts";
import { type Declaration, licencesOf } from "./declarations.ts";
import { examine, type Examined, type Loading } from "./examine.ts";
import type { Origin } from "./origin.ts";

/** What a policy can let pass. Allowing `pickle` allows `weights-only` too. */
export const ALLOWANCES: readonly string[] = ["weights-only", "pickle", "code", "unknown", "non-finite"];

/** Options of {@linkcode audit}. */
export interface AuditOptions extends JobOptions {
  /** Which of `weights-only`, `pickle`, `code`, `unknown` and `non-finite` do not fail the audit. By default, all do. */
  readonly allow?: readonly string[];
  /** Fails a delivery that declares no licence. */
  readonly requireLicence?: boolean;
  /** A public key. With it, signatures are checked, and weights that it has not signed fail the audit. */
  readonly key?: Key;
}

/** Something about the numbers. */
export interface Finding {
  /** The file. */
  readonly path: string;
  /** `zeros` and `unchecked` are notes: biases and new adapters are often zero. `unusable` fails under any policy. */
  readonly kind: "non-finite" | "zeros" | "unchecked" | "unusable";
  /** What was found. */
  readonly detail: string;
  /** The tensors that it concerns. */
  readonly tensors?: readonly string[];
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
  const { allow = [], requireLicence } = options, wrong = allow.find((word) => !ALLOWANCES.includes(word));
  if (wrong !== undefined) throw new UsageError(`Cannot allow ${quote(wrong)}: choose from ${ALLOWANCES.join(", ")}.`);
  const loading: (Loading & { path: string })[] = [],
    origin: Origin[] = [],
    licences: Declaration[] = [],
    findings: Finding[] = [];
  const files = filesUnder(path),
    shards = new Set(files.flatMap(shardsOf)),
    { originsOf } = await import("./origin.ts");
  const weightFiles: string[] = [];
  let tensors = 0;
  for (const file of files) {
    options.signal?.throwIfAborted();
    const examined = examine(file);
    using model = examined.model;
    loading.push({ path: file, ...examined.loading });
    const weights = examined.loading.detail === "safetensors" ? model : undefined;
    origin.push(...await originsOf({ path: file, weights, isShard: shards.has(file) }, options));
    if (model) weightFiles.push(file);
    licences.push(...licencesOf(file, examined));
    findings.push(...await findingsOf(file, examined, options));
    tensors += model?.size ?? 0;
  }
  if (isFolder(path)) findings.push(...orphansAmong(files, shards));

  const allowed = [
    "tensor-data",
    "document",
    "zeros",
    "unchecked",
    ...allow,
    ...allow.includes("pickle") ? ["weights-only"] : [],
  ];
  const objections = [
    ...loading.filter(({ need }) => !allowed.includes(need)).map((file) => `${quote(file.path)}: ${file.need}`),
    ...findings.filter(({ kind }) => !allowed.includes(kind)).map((finding) =>
      `${quote(finding.path)}: ${finding.kind}`
    ),
    ...origin.filter(({ status }) => status === "failed").map((row) => `${quote(row.path)}: ${row.source} failed`),
    ...weightFiles.filter((file) => options.key && !isSignedBy(origin, file)).map((file) =>
      `${quote(file)}: not signed by the key`
    ),
    ...tensors === 0 ? ["no weights could be read"] : [],
    ...requireLicence && licences.length === 0 ? ["no licence is declared"] : [],
  ];
  return { loading, origin, numbers: { tensors, findings }, licences, objections };
}

function shardsOf(index: string): string[] {
  return isIndexPath(index) ? shardsNamedBy(index).map((shard) => within(dirname(index), shard)) : [];
}

/** Hidden files count, but not the records that Git and the Hub's client keep. A link to a folder is not followed. */
function filesUnder(path: string, top = true): string[] {
  try {
    const isDirectory = lstatSync(path).isDirectory() || (top && isFolder(path));
    if (!isDirectory) return top ? [path, ...shardsOf(path)] : [path];
    if (!top && /(^|[/\\])(\.git|\.cache[/\\]huggingface)$/.test(path)) return [];
    return readdirSync(path).sort().flatMap((name) => filesUnder(within(path, name), false));
  } catch (error) {
    throw systemError("audit", path, error);
  }
}

/** Whether a signature that has passed covers `path`. */
function isSignedBy(origin: readonly Origin[], path: string): boolean {
  return origin.some(({ status, source, path: signed }) =>
    status === "signed" &&
    (source === "detached signature"
      ? path.startsWith(within(dirname(signed), ""))
      : [signed, ...shardsOf(signed)].includes(path))
  );
}

function orphansAmong(files: readonly string[], indexed: ReadonlySet<string>): Finding[] {
  return files.filter((path) => modelOfShard(basename(path)) && !indexed.has(path))
    .map((path) => ({ path, kind: "unusable", detail: "it is a numbered shard that no index names" }));
}

async function findingsOf(
  path: string,
  { model, unread = [], text, damage }: Examined,
  options: JobOptions,
): Promise<Finding[]> {
  try {
    if (damage !== undefined) return [{ path, kind: "unusable", detail: damage }];
    if (isIndexPath(path) && text?.includes('"weight_map"')) {
      openUnchecked(path, { skipUnsupported: true }).model.close();
    }
    if (!model) return [];
    const results = [...await statistics(model, options)].filter(([, { count }]) => count > 0);
    const bad = results.filter(([, { nans, infinities }]) => nans + infinities > 0).map(([name]) => name);
    const zeros = results.filter(([, { count, zeros }]) => zeros === count).map(([name]) => name);
    const groups = [
      ["non-finite", "NaN or infinities in", bad],
      [zeros.length === results.length ? "unusable" : "zeros", "nothing but zeros in", zeros],
      ["unchecked", "values were not checked in", unread],
    ] as const;
    return groups.filter(([, , names]) => names.length > 0)
      .map(([kind, words, names]) => ({ path, kind, detail: `${words} ${quoteSome(names, 4)}`, tensors: names }));
  } catch (error) {
    if (error instanceof TensorfileError) return [{ path, kind: "unusable", detail: error.message }];
    throw error;
  }
}
