import { basename, dirname } from "node:path";
import { PAGE_BYTES, withBuffer } from "../engine/buffers.ts";
import { damagedAmong } from "../engine/digests.ts";
import { Job } from "../engine/job.ts";
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import type { ByteSource } from "../engine/source.ts";
import type { Piece } from "../engine/task.ts";
import { explain, TensorfileError, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { roundUp } from "../format/shape.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { visibleNames } from "../io/files/folder.ts";
import { OpenFile } from "../io/files/open_file.ts";
import type { Listing } from "../listing/listing.ts";
import type { Catalog } from "../model/catalog.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { rawBytesAt } from "../tensor/expression.ts";
import { isSealed } from "../write/stale.ts";
import { checksumsOf, damageOf, digestOnPool } from "./checked_source.ts";
import { hashRanges } from "./hash_ranges.ts";
import { carriedHashes } from "./hashes.ts";
import { fingerprintOf, keyOf, type Trust } from "./keys.ts";
import type { Seal } from "./seal.ts";
import { refusal, TRUST_OPTIONS } from "./trust.ts";
import { checkSeals } from "./verified.ts";

/** Options of {@linkcode verify}. With `sha256`, neither `key` nor `checksums` is needed. */
export interface VerifyOptions extends Trust, JobOptions {
  /** A published SHA-256 of the whole file, in hexadecimal. */
  readonly sha256?: string;
}

/** What was found to be true. */
export interface Verification {
  /** The fingerprint of the key that signed it. Absent if origin was not checked. */
  readonly signedBy?: string;
  /** What passed: `signature`, `checksums`, `detached signature`, `sha256`, or the metadata key of a hash. */
  readonly checks: readonly string[];
  /** The number of files that they cover. */
  readonly files: number;
  /** The size of those files. */
  readonly byteLength: number;
}

const TASK_BYTES = 2 ** 23;

/**
 * Reads all of a model's files as they are stored, on all cores, and throws `integrity` unless they pass every check
 * that they carry. A file with nothing to check fails.
 */
export async function verify(model: ModelSource, options: VerifyOptions): Promise<Verification> {
  checkOptions("verify()", options ?? {}, { ...TRUST_OPTIONS, ...JOB_OPTIONS, sha256: true });
  const { catalog } = contentsOf(model);
  const { listings } = catalog.files;
  const { sha256, checksums } = options ?? {};
  if (sha256 !== undefined && (!/^[0-9a-f]{64}$/i.test(sha256) || listings.length !== 1)) {
    throw new UsageError("sha256 must be 64 hexadecimal digits, and is for one file.");
  }
  const key = sha256 !== undefined && options.key === undefined ? undefined : keyOf(options ?? {}, "public");
  try {
    const useSeals = key !== undefined || listings.length === 0 ||
      (checksums && listings.some(({ metadata }) => isSealed(metadata)));
    const bare = listings.find(({ metadata }) => carriedHashes(metadata).length === 0);
    if (checksums && !useSeals && bare && sha256 === undefined) {
      throw refusal(`${listings.length > 1 ? quote(bare.path ?? "") : "it"} has no checksum or hash to check`);
    }
    if (useSeals) {
      const seals = checkSeals(catalog, key);
      checkNoStrayShards(listings);
      if (key) checkAllIndexed(catalog);
      await checkChunks(catalog, seals, options);
    }
    return {
      signedBy: key && fingerprintOf(key),
      checks: [...useSeals ? [key ? "signature" : "checksums"] : [], ...await checkHashes(listings, options)],
      files: listings.length,
      byteLength: listings.reduce((sum, { source }) => sum + source.byteLength, 0),
    };
  } catch (error) {
    throw explain("trust", error, catalog);
  }
}

/** Some loaders take every shard in a folder, whatever the index says. */
function checkNoStrayShards(listings: readonly Listing[]): void {
  const { source } = listings[0];
  const model = source instanceof OpenFile && modelOfShard(basename(source.path));
  if (!model) return;
  const known = new Set(listings.map(({ path }) => basename(path!)));
  const strays = visibleNames(dirname(source.path)).filter((name) => modelOfShard(name) === model && !known.has(name));
  if (strays.length > 0) {
    throw refusal(`its folder has extra shards, which its seal does not cover: ${quoteSome(strays)}`);
  }
}

/** No seal covers the index, and some loaders take only the tensors that it lists. */
function checkAllIndexed({ tensors, files: { weightMap } }: Catalog): void {
  const omitted = weightMap ? [...tensors.keys()].filter((name) => !weightMap.has(name)) : [];
  if (omitted.length > 0) throw refusal(`it has an index that leaves out signed tensors: ${quoteSome(omitted)}`);
}

/** Checks all data against `seals`, and names every damaged tensor. */
export async function checkChunks(
  { files: { listings } }: Catalog,
  seals: readonly Seal[],
  options: JobOptions,
): Promise<void> {
  const files = listings.map((listing, i) => {
    const sums = checksumsOf(listing, seals[i]);
    const expression = rawBytesAt(listing.source, sums.start, sums.end - sums.start);
    return { listing, sums, expression, damaged: [] as number[] };
  });
  function* chunks(): Generator<[typeof files[number], Piece]> {
    for (const file of files) {
      const { expression } = file;
      const step = roundUp(TASK_BYTES, file.sums.chunkBytes);
      for (let start = 0; start < expression.byteLength; start += step) {
        yield [file, { expression, start, end: Math.min(expression.byteLength, start + step), at: 0 }];
      }
    }
  }
  using job = new Job({ expressions: files.map(({ expression }) => expression), scans: true }, options);
  await job.forEach(chunks(), job.lanes, async ([{ listing, sums, damaged }, piece]) => {
    const { chunkBytes } = sums;
    const byteLength = piece.end - piece.start;
    const byteOffset = sums.start + piece.start;
    // Bytes that are not in the page cache are read by this thread, which keeps several reads in flight for each
    // hashing thread.
    const digests = (listing.source as ByteSource).isCold?.(byteOffset, byteLength)
      ? await withBuffer(byteLength + PAGE_BYTES, async (buffer) => {
        const bytes = buffer.subarray(byteOffset % PAGE_BYTES).subarray(0, byteLength);
        await job.fill([{ pieces: [piece], bytes }]);
        return await digestOnPool(bytes, chunkBytes);
      })
      : await job.run({ kind: "digest", pieces: [piece], chunkBytes });
    damaged.push(...damagedAmong(sums, digests, piece.start / chunkBytes));
    return byteLength;
  });
  const errors = files.filter(({ damaged }) => damaged.length > 0).slice(0, 8)
    .map(({ listing, sums, damaged }) => damageOf(listing, sums, damaged));
  if (errors.length > 1) {
    throw new TensorfileError(
      "integrity",
      errors.map(({ message }) => message).join(" "),
      errors[0],
    );
  }
  if (errors.length > 0) throw errors[0];
}

/** Checks the published hash and those in the metadata, and returns their names. */
async function checkHashes(listings: readonly Listing[], { sha256, ...job }: VerifyOptions): Promise<string[]> {
  const files = listings.map(({ path, source, metadata, dataOffset }) => {
    const claims = [
      ...sha256 === undefined ? [] : [{ name: "sha256", start: 0, digest: sha256.toLowerCase() }],
      ...carriedHashes(metadata).map(([name, digest]) => ({ name, start: dataOffset, digest })),
    ];
    return { path, claims, source, starts: [...new Set(claims.map(({ start }) => start))], end: source.byteLength };
  }).filter(({ claims }) => claims.length > 0);
  const digests = await hashRanges(files, job);
  for (const [i, { path, claims, starts }] of files.entries()) {
    for (const { name, start, digest } of claims) {
      const actual = digests[i][starts.indexOf(start)];
      const what = start === 0 ? "the file" : "the data";
      if (actual === digest) continue;
      throw refusal(
        `the SHA-256 of ${what}${listings.length > 1 ? ` of ${quote(path ?? "")}` : ""} is ${actual}, ` +
          `but ${start === 0 ? "you expect" : `its ${name} says`} ${quote(digest)}. Download it again`,
      );
    }
  }
  return [...new Set(files.flatMap(({ claims }) => claims.map(({ name }) => name)))];
}
