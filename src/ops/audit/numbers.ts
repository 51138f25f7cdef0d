// Whether the numbers of a delivery are usable.
import { basename } from "node:path";
import type { JobOptions } from "../../engine/job_options.ts";
import { TensorfileError } from "../../format/errors.ts";
import { RANK_SHARD_NAME } from "../../format/file_kinds.ts";
import { isIndexPath, modelOfShard } from "../../format/shard_index.ts";
import { quoteSome } from "../../format/text.ts";
import { ggufPartsOf } from "../../formats/gguf/split.ts";
import { type ModelSource, tensorsOf } from "../../model/model_source.ts";
import { openOnDisk } from "../../open/disk.ts";
import { decodedNameOf } from "../../quantized/names.ts";
import { statistics } from "../statistics.ts";
import { AUDIT_OPEN_OPTIONS, type FileReport } from "./examine.ts";

/** A problem with the values in one file, or a remark on them. */
export interface Finding {
  /** The file. */
  readonly path: string;
  /**
   * `zeros`, `empty` and `unchecked` are notes: biases and new adapters are often zero. `unusable` fails under any
   * policy.
   */
  readonly kind: "non-finite" | "zeros" | "empty" | "unchecked" | "unusable";
  /** What was found. */
  readonly detail: string;
  /** The tensors that it concerns. */
  readonly tensors?: readonly string[];
}

/**
 * Names of parameters. ZeRO stage 3 saves these empty if the model was not gathered first, which makes it unusable.
 * Other tensors, such as placeholder buffers, may be empty.
 */
const PARAMETER_NAME = /(?:^|[._])(?:weight|kernel|embeddings?)(?:_[a-z]|_ih_l\d+|_hh_l\d+)?$|lora_|_proj$|^w\d*$/;

/** Findings for the numbered shards among `files` that no index names. */
export function orphansAmong(files: readonly string[], indexed: ReadonlySet<string>): Finding[] {
  return files.filter((path) =>
    modelOfShard(basename(path)) && !indexed.has(path) && ggufPartsOf(basename(path)).length === 0 &&
    !RANK_SHARD_NAME.test(basename(path))
  )
    .map((path) => ({ path, kind: "unusable", detail: "it is a numbered shard that no index names" }));
}

/**
 * Looks at the values of one file. `whole` is its model if it is a shard, since a weight's companions may be in
 * another.
 */
export async function findingsOf(
  { path, whole, dequantize }: { path: string; whole: ModelSource | undefined; dequantize?: boolean },
  { model, loading, unread = [], text, damage }: FileReport,
  options: JobOptions,
): Promise<Finding[]> {
  try {
    if (damage !== undefined) return [{ path, kind: "unusable", detail: damage }];
    if (isIndexPath(path) && text?.includes('"weight_map"')) {
      openOnDisk(path, AUDIT_OPEN_OPTIONS).catalog.files.close();
    }
    if (!model) return [];
    if (model.size === 0 && loading.detail === "safetensors") {
      return [{ path, kind: "unusable", detail: "it holds no tensor" }];
    }
    const isPart = whole && model.keys().every((name) => whole.has(name));
    const own = new Set(model.keys().flatMap((name) => [name, decodedNameOf(name)]));
    const source = (isPart ? whole : model).select({ dequantize });
    const all = [...await statistics(isPart ? tensorsOf(source, { names: (name) => own.has(name) }) : source, options)];
    const results = all.filter(([, { count }]) => count > 0);
    const empty = all.filter(([, { count }]) => count === 0).map(([name]) => name);
    const bad = results.filter(([, { nans, infinities }]) => nans + infinities > 0).map(([name]) => name);
    const zeros = results.filter(([, { count, zeros }]) => zeros === count).map(([name]) => name);
    const lacksParameters = empty.length > results.length || empty.some((name) => PARAMETER_NAME.test(name));
    const groups = [
      ["non-finite", "NaN or infinities in", bad],
      [zeros.length === results.length ? "unusable" : "zeros", "nothing but zeros in", zeros],
      [lacksParameters ? "unusable" : "empty", "no elements in", empty],
      ["unchecked", "values were not checked in", unread],
    ] as const;
    return groups.filter(([, , names]) => names.length > 0)
      .map(([kind, words, names]) => ({ path, kind, detail: `${words} ${quoteSome(names, 4)}`, tensors: names }));
  } catch (error) {
    if (error instanceof TensorfileError) return [{ path, kind: "unusable", detail: error.message }];
    throw error;
  }
}
