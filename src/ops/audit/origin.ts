// Where a delivery is from: the hashes and signatures that it carries, each checked if that can be done.
import { jobOf, type JobOptions } from "../../engine/job_options.ts";
import { explain, TensorfileError } from "../../format/errors.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { carriedHashes, hashes } from "../../integrity/hashes.ts";
import { type Key, keyOf, namesKey } from "../../integrity/keys.ts";
import { checkSeals } from "../../integrity/verified.ts";
import { checkChunks } from "../../integrity/verify.ts";
import { verifyFiles, type VerifyFilesOptions } from "../../integrity/verify_files.ts";
import { bundlePathOf } from "../../io/files/folder.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { open } from "../../open/open.ts";
import { DATA_HASH_KEYS, isSealed, isSealKey, isSigned } from "../../write/stale.ts";
import type { Declaration } from "./declarations.ts";
import { unlessDamaged } from "./delivery.ts";

/** A hash or a signature. */
export interface Origin extends Declaration {
  /**
   * `signed`: by the caller's key. `intact`: it matches the bytes, which says nothing of who made them. `failed`: it
   * does not. `unchecked`: it is only present. `computed`: the audit has worked it out, to compare with a published
   * one.
   */
  readonly status: "signed" | "intact" | "failed" | "unchecked" | "computed";
}

type OriginOptions = JobOptions & { readonly key?: Key };

/** The hashes and signatures of the file at `path`. `weights` is its model if it is safetensors. */
export async function originsOf(
  { path, weights, isShard }: { path: string; weights: ModelSource | undefined; isShard: boolean },
  options: OriginOptions,
): Promise<Origin[]> {
  if (/\.(sig|asc)$/i.test(path)) return [{ path, source: "file", status: "unchecked", value: "a detached signature" }];
  if (weights) {
    return [...await hashesOf(path, weights, options), ...isShard ? [] : await sealOf(path, weights, options)];
  }
  using set = isIndexPath(path) ? unlessDamaged(() => open(path)) : undefined;
  return set ? await sealOf(path, set, options) : [];
}

/**
 * Runs `verifyFiles` with the caller's key. Gives its error as an objection, or else the detached signature if one was
 * used.
 */
export async function coverageOf(
  path: string,
  options: VerifyFilesOptions,
): Promise<{ objection?: string; bundle?: Origin }> {
  try {
    const { checks } = await verifyFiles(path, options);
    const signature = options.signature ?? bundlePathOf(path);
    const bundle: Origin = {
      path: signature,
      source: "detached signature",
      status: "signed",
      value: "it matches the files",
    };
    return checks.includes("detached signature") ? { bundle } : {};
  } catch (error) {
    if (!(error instanceof TensorfileError)) throw error;
    return { objection: error.message.replace(/\.$/, "") };
  }
}

async function hashesOf(path: string, model: ModelSource, options: OriginOptions): Promise<Origin[]> {
  const [{ sha256, dataSha256, autoV2, autoV3 }] = await hashes(model, jobOf(options));
  const { metadata } = model;
  const carried = new Map(carriedHashes(metadata));
  const keys = Object.keys(metadata).filter((key) =>
    DATA_HASH_KEYS.includes(key) || (/signature/i.test(key) && !isSealKey(key))
  );
  const statusOf = (key: string): Origin["status"] => {
    if (!carried.has(key)) return "unchecked";
    return carried.get(key) === dataSha256 ? "intact" : "failed";
  };
  return [
    ...Object.entries({ "SHA-256": sha256, "SHA-256 of the data": dataSha256, AutoV2: autoV2, AutoV3: autoV3 })
      .map(([source, value]): Origin => ({ path, source, status: "computed", value })),
    ...keys.map((source): Origin => ({ path, source, status: statusOf(source), value: metadata[source] })),
  ];
}

async function sealOf(path: string, model: ModelSource, options: OriginOptions): Promise<Origin[]> {
  const { catalog } = contentsOf(model);
  const records = catalog.files.listings.map(({ metadata }) => metadata);
  if (!records.some(isSealed)) return [];
  // A signature by another key is not a failure, since a detached signature by the caller's key may cover the file.
  const given = options.key === undefined ? undefined : keyOf(options, "public");
  const hasSignature = records.some(isSigned);
  const key = given && records.some((record) => namesKey(record, given)) ? given : undefined;
  const check = Promise.try(() => checkChunks(catalog, checkSeals(catalog, key), options));
  const passed: Origin = key
    ? { path, source: "signature", status: "signed", value: "it covers the header and the data" }
    : { path, source: "checksums", status: "intact", value: "they cover the header and the data" };
  return [
    await attempt(passed, check),
    ...hasSignature && !key
      ? [{ path, source: "signature", status: "unchecked", value: "checking it takes its key" } as const]
      : [],
  ];
}

async function attempt(passed: Origin, check: Promise<unknown>): Promise<Origin> {
  try {
    await check;
    return passed;
  } catch (thrown) {
    const error = explain("trust it", thrown);
    if (!(error instanceof TensorfileError)) throw error;
    return { ...passed, status: "failed", value: error.message };
  }
}
