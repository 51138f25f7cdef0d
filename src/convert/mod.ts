/**
 * PyTorch, pickle and NumPy checkpoints, read as data: nothing in a file is imported, run or used as a path.
 *
 * ```ts
 * import { convert, openCheckpoint } from "@tensorfile/tensorfile/convert";
 *
 * using checkpoint = openCheckpoint("last.ckpt", { select: "state_dict" });
 * console.log([...checkpoint.keys()], checkpoint.summary.others);
 * await convert("pytorch_model.bin", "model.safetensors", { dtype: "BF16" });
 * ```
 *
 * @module
 */
export type { CheckpointSummary } from "./summary.ts";
export { type Checkpoint, type CheckpointOptions, openCheckpoint } from "./checkpoint.ts";
export type { Format } from "../readers/checkpoint/container.ts";
export { convert, type Converted, type ConvertOptions } from "./convert.ts";
export type { Naming, NamingOptions } from "./naming.ts";
export type { Packed } from "../readers/checkpoint/array.ts";
export type { GgufScalar, GgufValue } from "../readers/gguf/values.ts";
export type { LeftOut } from "../readers/checkpoint/walk.ts";
