import { UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { SAFETENSORS } from "../formats/safetensors/format.ts";
import { toPath } from "../io/files/paths.ts";
import { Model } from "../model/model.ts";
import { openOnDisk } from "./disk.ts";

/** Options of {@linkcode open}. */
export interface OpenOptions {
  /** With `false`, `get` reads each tensor instead of mapping the file: for NFS, FUSE, or files that may shrink. */
  readonly mmap?: boolean;
  /** In a folder, takes the weights of this variant, such as `fp16` for `model.fp16.safetensors`. */
  readonly variant?: string;
}

/**
 * Opens a safetensors file, a shard index, or a folder that holds one model. Only headers are read. `hf://owner/repo`
 * opens that model in the Hub's cache.
 *
 * ```ts
 * using model = open("gpt2");
 * const embeddings = model.get("wte.weight", "F32").data;
 * ```
 */
export function open(path: string | URL, options?: OpenOptions): Model {
  if (options !== undefined) checkOptions("open()", options, { mmap: true, variant: true });
  const given = toPath(path);
  if (/^https?:\/\//i.test(given)) {
    throw new UsageError("open() takes a path. For a model on the web, use await openRemote(url).");
  }
  return new Model(openOnDisk(given, { ...options, formats: [SAFETENSORS] }).catalog);
}
