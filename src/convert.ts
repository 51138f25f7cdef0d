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
export type { CheckpointSummary } from "./open/summary.ts";
export { type Checkpoint, type CheckpointOptions, openCheckpoint } from "./open/checkpoint.ts";
export type { Format } from "./formats/table.ts";
export { convert, type Converted, type ConvertOptions } from "./ops/convert.ts";
export type { Naming, NamingOptions } from "./formats/naming.ts";
export type { Packed } from "./formats/array.ts";
export type { GgufScalar, GgufValue } from "./formats/gguf/values.ts";
export type { LeftOut } from "./formats/container.ts";
export type { ContainerSummary } from "./formats/join.ts";
