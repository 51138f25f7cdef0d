import { basename } from "node:path";
import { GGUF_SCHEMES, type GgufScheme } from "../architectures/gguf/recipes.ts";
import { withOwnAdapterMerged } from "../compute/adapters/own_adapter.ts";
import { type GgufPlan, quantizePlan } from "../compute/gguf/plan.ts";
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { explain, UsageError } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import type { Layout } from "../format/header_writer.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { sumOf } from "../format/shape.ts";
import { parseSize } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { type GgufFileLayout, layOutGguf } from "../formats/gguf/layout.ts";
import { toPath } from "../io/files/paths.ts";
import { resolve } from "../listing/part.ts";
import { contentsOf, ModelSource } from "../model/model_source.ts";
import type { CheckpointSummary } from "../open/summary.ts";
import { ggufDestination } from "../write/files/gguf_destination.ts";
import { whileCheckingCrcs } from "../write/folder/write_components.ts";
import type { OutputTensor } from "../write/inputs.ts";
import { checkTarget, type Target } from "../write/save.ts";
import { streamDestination } from "../write/sink.ts";
import { writeFiles } from "../write/write.ts";
import type { Written } from "../write/writer.ts";

/** Options of {@linkcode saveGguf}. */
export interface SaveGgufOptions extends JobOptions {
  /** Which types the tensors get. llama.cpp chooses the same ones. */
  readonly scheme: GgufScheme;
  /** Splits the model into parts with at most this size of tensors: a number of bytes, or a size such as `"5GB"`. */
  readonly maxShardSize?: number | string;
  /** With `false`, an existing output is the error `output-exists` instead of being replaced. */
  readonly overwrite?: boolean;
}

/** What `saveGguf` wrote. */
export interface SavedGguf extends Written {
  /** Sentences on the types that were chosen, on what was left out, and on where llama.cpp differs. */
  readonly notes: readonly string[];
}

const SAVE_GGUF_OPTIONS: Known<SaveGgufOptions> = { ...JOB_OPTIONS, scheme: true, maxShardSize: true, overwrite: true };

/**
 * Writes a language model as GGUF, for llama.cpp, in one pass and constant memory. `model` is a whole one that was opened
 * by its folder, which has its configuration and its tokenizer, or one that was computed from such. A GGUF model that
 * was opened with `dequantize` is requantized, and keeps its keys. A model that llama.cpp would run differently is
 * `unsupported-job`.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * await saveGguf("llama.gguf", open("llama"), { scheme: "Q4_K_M" });
 * ```
 */
export async function saveGguf(target: Target, model: ModelSource, options: SaveGgufOptions): Promise<SavedGguf> {
  checkTarget(target);
  checkOptions("saveGguf()", options, SAVE_GGUF_OPTIONS);
  if (!(model instanceof ModelSource)) throw new UsageError("saveGguf takes a model that is open.");
  const { scheme, maxShardSize, overwrite = true, signal } = options;
  checkGgufScheme(scheme);
  const maxBytes = maxShardSize === undefined ? undefined : parseSize(maxShardSize);
  const split = maxBytes !== undefined;
  if (target instanceof WritableStream && split) {
    throw new UsageError("A stream takes one file, so it cannot be split.");
  }
  const destination = target instanceof WritableStream
    ? streamDestination(target)
    : ggufDestination(toPath(target), { split, overwrite, signal });

  try {
    const plan = await planOf(model, { name: destination.path && basename(destination.path, ".gguf"), signal });
    const { contents, notes } = quantizePlan(plan, scheme);
    const layouts = layOutGguf(contents, maxBytes).map(asLayout);
    const { files, removed, byteLength } = await whileCheckingCrcs(
      model,
      signal,
      (checked) =>
        writeFiles(destination, () => ({ layouts, staleKeys: [], unsharedKeys: [] }), { ...options, ...checked }),
    );
    return { files, removed, byteLength, tensors: contents.tensors.length, notes };
  } catch (error) {
    const failure = explain("make GGUF of", error, contentsOf(model).catalog);
    await destination.discard(failure);
    throw failure;
  }
}

/** Throws unless a caller's `scheme` is one for GGUF. */
export function checkGgufScheme(scheme: string | undefined): asserts scheme is GgufScheme {
  if (scheme !== undefined && Object.hasOwn(GGUF_SCHEMES, scheme)) return;
  const problem = scheme === undefined
    ? "GGUF needs the option scheme."
    : `GGUF has no scheme ${quote(String(scheme))}.`;
  throw new UsageError(`${problem} Its schemes are ${Object.keys(GGUF_SCHEMES).join(", ")}.`);
}

/** The tables and the tokenizers are loaded only for this job. */
async function planOf(
  model: ModelSource,
  context: { name: string | undefined; signal: AbortSignal | undefined },
): Promise<GgufPlan> {
  const summary = "summary" in model ? model.summary as CheckpointSummary : undefined;
  if (summary?.gguf) return (await import("../compute/gguf/from_gguf.ts")).planFromGguf(model, summary);
  const merged = await withOwnAdapterMerged(model, context.signal);
  const plan = await (await import("../compute/gguf/from_transformers.ts")).planFromTransformers(
    merged ?? model,
    context,
  );
  return { ...plan, notes: [...merged?.notes ?? [], ...plan.notes] };
}

/** The writer takes the data and the padding alike for tensors of bytes. */
function asLayout({ header, data }: GgufFileLayout): Layout<OutputTensor> {
  const tensors = data.map(({ name, content }): OutputTensor => {
    const { byteLength } = content;
    return { name, dtype: "U8", shape: [byteLength], byteLength, content: resolve(content) };
  });
  const byteLength = header.length + sumOf(tensors.map((tensor) => tensor.byteLength));
  return { header, tensors, metadata: toMetadata([]), byteLength };
}
