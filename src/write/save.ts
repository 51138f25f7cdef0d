import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { explain, UsageError } from "../format/errors.ts";
import { checkOptions, type Known, mustBe } from "../format/options.ts";
import { toPath } from "../io/files/paths.ts";
import type { Catalog } from "../model/catalog.ts";
import type { LayoutOptions } from "./arrange.ts";
import { fileDestination } from "./files/destination.ts";
import type { TensorDeclaration } from "./growing.ts";
import { type Inputs, inputsOf } from "./inputs.ts";
import type { Named, Savable } from "./nested.ts";
import { type Destination, streamDestination } from "./sink.ts";
import { type Coordinated, JOINED_COMMIT, type Saved, startWriter, writeInputs } from "./write.ts";
import type { Writer } from "./writer.ts";

/**
 * Where a model goes: a file; a folder, in which it has the `fileName`; or a stream. With
 * `maxShardSize`, a path that does not end in `.safetensors` is a folder. Missing folders are created.
 */
export type Target = string | URL | WritableStream<Uint8Array>;

/** Options of {@linkcode createWriter}. */
export interface WriterOptions extends LayoutOptions {
  /** With `false`, an existing output is the error `output-exists` instead of being replaced. */
  readonly overwrite?: boolean;
  /**
   * What the model is called if the target is a folder. By default it is `model.safetensors`, but a model keeps its
   * variant, and a name that diffusers or PEFT looks for.
   */
  readonly fileName?: string;
}

/** Options of {@linkcode save}. */
export interface SaveOptions extends WriterOptions, JobOptions {
  /** Copies the tensors that are in memory before it returns, so that they may change while they are being written. */
  readonly snapshot?: boolean;
}

const WRITER_OPTIONS: Known<WriterOptions> = {
  metadata: true,
  maxShardSize: true,
  keepShards: true,
  overwrite: true,
  fileName: true,
};
/** The names of the options of `save`. */
export const SAVE_OPTIONS: Known<SaveOptions> = { ...WRITER_OPTIONS, ...JOB_OPTIONS, snapshot: true };

/**
 * Writes tensors or a model in constant memory. The files appear once they are complete and on the disk, so a failure
 * or a kill leaves the old ones whole, and a model can be saved over its own source.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * await save("out.safetensors", { bias: new Float32Array(2) }, { metadata: { format: "pt" } });
 * await save("half", open("gpt2").select({ dtype: "F16" }), { maxShardSize: "5GB" });
 * ```
 */
export async function save<Given = never>(
  target: Target,
  tensors: Savable<Given>,
  options: SaveOptions = {},
): Promise<Saved> {
  checkTarget(target);
  checkOptions("save()", options, SAVE_OPTIONS);
  try {
    return await saveInputs(target, inputsOf(tensors as Savable), options);
  } catch (error) {
    throw explain("save the tensors", error);
  }
}

/** `save` for inputs that are resolved already. */
export function saveInputs(target: Target, inputs: Inputs, options: SaveOptions): Promise<Saved> {
  return writeInputs(destinationOf(target, options, inputs.catalogs), inputs, options);
}

/**
 * Declares tensors whose bytes are then supplied chunk by chunk, with the same guarantees as `save`. A first
 * length of `null` takes as many rows as are written.
 *
 * ```ts
 * await using writer = createWriter("big.safetensors", { table: { dtype: "F32", shape: [null, 1024] } });
 * for (let row = 0; row < 100; row++) await writer.write("table", new Float32Array(1024).fill(row));
 * await writer.close();
 * ```
 */
export function createWriter(target: Target, tensors: Named<TensorDeclaration>, options: WriterOptions = {}): Writer {
  checkOptions("createWriter()", options, WRITER_OPTIONS);
  return startWriter(destinationOf(target, options), tensors, options);
}

/** Throws unless a caller's `target` is one. */
export function checkTarget(target: Target): void {
  if (typeof target === "string" || target instanceof URL || target instanceof WritableStream) return;
  const advice = typeof (target as { pipe?: unknown } | undefined)?.pipe === "function"
    ? "For a Node stream, pass Writable.toWeb(stream)."
    : "It comes first, as in save(path, tensors). For bytes in memory, use serialize(tensors).";
  throw mustBe("The target", "a path, a file URL or a web WritableStream", target, advice);
}

/** The files or the stream that `target` means, for tensors that come from `sources`. */
export function destinationOf(
  target: Target,
  options: SaveOptions & Coordinated,
  sources: readonly Catalog[] = [],
): Destination {
  checkTarget(target);
  const { maxShardSize, keepShards = false, overwrite = true, fileName, signal } = options;
  const sharded = maxShardSize !== undefined || keepShards;
  if (target instanceof WritableStream) {
    if (sharded) throw new UsageError("A stream takes one file, so it cannot be sharded.");
    return streamDestination(target);
  }
  const path = toPath(target);
  try {
    return fileDestination(path, { sharded, overwrite, fileName, sources, signal, joined: options[JOINED_COMMIT] });
  } catch (error) {
    throw explain("write", error, path);
  }
}
