import { basename, dirname } from "node:path";
import { isUncached } from "../../ffi/file_io.ts";
import { visibleNames } from "../io/files/folder.ts";
import { OpenFile } from "../io/files/open_file.ts";
import { explain, TensorfileError, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { Execution, JOB_OPTIONS, type JobOptions } from "../model/execution.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { plainSupply } from "../model/plan.ts";
import { PAGE_BYTES } from "../model/read.ts";
import type { Catalog, Store } from "../model/source.ts";
import { isSealed } from "../model/stale.ts";
import { CheckedSource, ChunkCache } from "./checked_source.ts";
import { hashRanges } from "./hash_ranges.ts";
import { HashThreads } from "./hash_threads.ts";
import { carriedHashes } from "./hashes.ts";
import { fingerprintOf, keyOf, type Trust, TRUST_OPTIONS } from "./keys.ts";
import { refusal, type Seal } from "./seal.ts";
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

const TASK_BYTES = 2 ** 23, MAX_HELD_BYTES = 2 ** 26;

/**
 * Reads all of a model's files as they are stored, on all cores, and throws `integrity` unless they pass every check
 * that they carry. A file with nothing to check fails.
 */
export async function verify(model: ModelSource, options: VerifyOptions): Promise<Verification> {
  checkOptions("verify()", options ?? {}, { ...TRUST_OPTIONS, ...JOB_OPTIONS, sha256: true });
  const { catalog } = contentsOf(model), { stores, label } = catalog, { sha256, checksums } = options ?? {};
  if (sha256 !== undefined && (!/^[0-9a-f]{64}$/i.test(sha256) || stores.length !== 1)) {
    throw new UsageError("sha256 must be 64 hexadecimal digits, and is for one file.");
  }
  const key = sha256 !== undefined && options.key === undefined ? undefined : keyOf(options ?? {}, "public");
  try {
    const useSeals = key !== undefined || stores.length === 0 ||
      (checksums && stores.some(({ header }) => isSealed(header.metadata)));
    const bare = stores.find(({ header }) => carriedHashes(header.metadata).length === 0);
    if (checksums && !useSeals && bare && sha256 === undefined) {
      throw refusal(`${stores.length > 1 ? quote(bare.path ?? "") : "it"} has no checksum or hash to check`);
    }
    if (useSeals) {
      const seals = checkSeals(catalog, key);
      checkNoStrayShards(stores);
      if (key) checkAllIndexed(catalog);
      await checkChunks(catalog, seals, options);
    }
    return {
      signedBy: key && fingerprintOf(key),
      checks: [...useSeals ? [key ? "signature" : "checksums"] : [], ...await checkHashes(stores, options)],
      files: stores.length,
      byteLength: stores.reduce((sum, { source }) => sum + source.byteLength, 0),
    };
  } catch (error) {
    throw explain(`trust ${label}`, error);
  }
}

/** Some loaders take every shard in a folder, whatever the index says. */
function checkNoStrayShards(stores: readonly Store[]): void {
  const { source } = stores[0], model = source instanceof OpenFile && modelOfShard(basename(source.path));
  if (!model) return;
  const known = new Set(stores.map(({ path }) => basename(path!)));
  const strays = visibleNames(dirname(source.path)).filter((name) => modelOfShard(name) === model && !known.has(name));
  if (strays.length > 0) {
    throw refusal(`its folder has extra shards, which its seal does not cover: ${quoteSome(strays)}`);
  }
}

/** No seal covers the index, and some loaders take only the tensors that it lists. */
function checkAllIndexed({ tensors, weightMap }: Catalog): void {
  const omitted = weightMap ? [...tensors.keys()].filter((name) => !weightMap.has(name)) : [];
  if (omitted.length > 0) throw refusal(`it has an index that leaves out signed tensors: ${quoteSome(omitted)}`);
}

/** Checks all data against `seals`, and names every damaged tensor. */
export async function checkChunks(
  { stores, host }: Catalog,
  seals: readonly Seal[],
  options: JobOptions,
): Promise<void> {
  const files = stores.map((store, i) => {
    const { source, header: { dataOffset } } = store, { chunkBytes } = seals[i];
    return {
      checked: new CheckedSource(store, seals[i], new ChunkCache()),
      supply: plainSupply("U8", source, dataOffset, source.byteLength - dataOffset),
      chunkBytes,
      taskBytes: chunkBytes * Math.ceil(TASK_BYTES / chunkBytes),
      damaged: [] as number[],
    };
  });
  const supplies = files.map(({ supply }) => supply), slabs: Uint8Array[] = [];
  const slabBytes = files.reduce((most, { taskBytes }) => Math.max(most, taskBytes), 0);
  const totalBytes = supplies.reduce((sum, { byteLength }) => sum + byteLength, 0);
  using execution = new Execution(host, { supplies, totalBytes }, options), threads = new HashThreads(totalBytes);

  function* tasks(): Generator<[typeof files[number], number]> {
    for (const file of files) {
      for (let start = 0; start < file.supply.byteLength; start += file.taskBytes) yield [file, start];
    }
  }
  const cores = Math.max(1, threads.size);
  const lanes = Math.max(execution.busyLanes, cores, Math.min(3 * cores, Math.floor(MAX_HELD_BYTES / slabBytes)));
  await execution.forEach(
    tasks(),
    lanes,
    async ([{ checked, supply, chunkBytes, taskBytes, damaged }, start], lane) => {
      const { source } = supply,
        byteOffset = supply.byteOffset + start,
        byteLength = Math.min(taskBytes, supply.byteLength - start);
      // Cold bytes are better fetched from here, where several reads can be under way for each thread that hashes.
      const isWarm = source instanceof OpenFile &&
        !source.withDescriptor((fd) => isUncached(fd, byteOffset + Math.floor(byteLength / 2)));
      let digests = isWarm ? await threads.chunksOfFile(source, { byteOffset, byteLength }, chunkBytes) : undefined;
      if (!digests) {
        const phase = byteOffset % PAGE_BYTES;
        const slab = (slabs[lane] ??= host.allocate(slabBytes + PAGE_BYTES)).subarray(phase, phase + byteLength);
        await execution.fill([{ supply, start, byteLength, at: 0 }], slab);
        digests = await threads.chunks(slab, chunkBytes);
      }
      damaged.push(...checked.damagedAmong(digests, start / chunkBytes));
      return byteLength;
    },
  );
  const errors = files.filter(({ damaged }) => damaged.length > 0).map(({ checked, damaged }) =>
    checked.damage(damaged)
  );
  if (errors.length > 0) {
    throw new TensorfileError(
      "integrity",
      errors.slice(0, 8).map(({ message }) => message).join(" "),
    );
  }
}

/** Checks the published hash and those in the metadata, and returns their names. */
async function checkHashes(stores: readonly Store[], { sha256, ...job }: VerifyOptions): Promise<string[]> {
  const files = stores.map(({ path, source, header }) => {
    const claims = [
      ...sha256 === undefined ? [] : [{ name: "sha256", start: 0, digest: sha256.toLowerCase() }],
      ...carriedHashes(header.metadata).map(([name, digest]) => ({ name, start: header.dataOffset, digest })),
    ];
    return { path, claims, source, starts: [...new Set(claims.map(({ start }) => start))], end: source.byteLength };
  }).filter(({ claims }) => claims.length > 0);
  const digests = await hashRanges(files, job);
  for (const [i, { path, claims, starts }] of files.entries()) {
    for (const { name, start, digest } of claims) {
      const actual = digests[i][starts.indexOf(start)], what = start === 0 ? "the file" : "the data";
      if (actual === digest) continue;
      throw refusal(
        `the SHA-256 of ${what}${stores.length > 1 ? ` of ${quote(path ?? "")}` : ""} is ${actual}, ` +
          `but ${start === 0 ? "you expect" : `its ${name} says`} ${quote(digest)}. Download it again`,
      );
    }
  }
  return [...new Set(files.flatMap(({ claims }) => claims.map(({ name }) => name)))];
}
