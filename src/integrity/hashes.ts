import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { explain } from "../format/errors.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { hashRanges } from "./hash_ranges.ts";

/** The hashes by which people name a file. */
export interface FileHashes {
  /** The file. */
  readonly path: string | undefined;
  /** Of the whole file, as `sha256sum` and the Hub give it. */
  readonly sha256: string;
  /** Of everything after the header, as kohya's `sshs_model_hash`. It covers no name, dtype or shape. */
  readonly dataSha256: string;
  /** The same, as `modelspec.hash_sha256` spells it. */
  readonly modelspec: string;
  /** CivitAI's short name for `sha256`. */
  readonly autoV2: string;
  /** CivitAI's short name for `dataSha256`. */
  readonly autoV3: string;
}

/** Hashes each of a model's files as it is stored, from one read. */
export async function hashes(model: ModelSource, options: JobOptions = {}): Promise<FileHashes[]> {
  checkOptions("hashes()", options, JOB_OPTIONS);
  const { catalog } = contentsOf(model);
  const { listings } = catalog.files;
  try {
    const ranges = listings.map(({ source, dataOffset }) => ({
      source,
      starts: [0, dataOffset],
      end: source.byteLength,
    }));
    return (await hashRanges(ranges, options)).map(([sha256, dataSha256], i) => ({
      path: listings[i].path,
      sha256,
      dataSha256,
      modelspec: `0x${dataSha256}`,
      autoV2: sha256.slice(0, 10).toUpperCase(),
      autoV3: dataSha256.slice(0, 12).toUpperCase(),
    }));
  } catch (error) {
    throw explain("hash", error, catalog);
  }
}

/** The hashes of its own data that a file carries, by key, in lower case. `sshs_legacy_hash` cannot be checked. */
export function carriedHashes(metadata: Metadata): [key: string, dataSha256: string][] {
  return ["modelspec.hash_sha256", "sshs_model_hash"].filter((key) => key in metadata)
    .map((key) => [key, metadata[key].toLowerCase().replace(/^0x/, "")]);
}
