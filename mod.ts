/**
 * safetensors files on Deno, Bun and Node: mapped, read on all cores, and saved atomically. Without FFI (no permission,
 * Windows, Node 24) the same calls give the same results by plain reads.
 *
 * ```ts
 * import { open, save } from "@tensorfile/tensorfile";
 *
 * using model = open("gpt2");
 * const embeddings = model.get("wte.weight", "F32"); // a view of the mapping
 * const halves = await model.read({ dtype: "F16" }); // copies, cast on the way
 * await save("small", model.select({ dtype: "BF16" }), { maxShardSize: "100MB" });
 * ```
 *
 * @module
 */
export * from "./src/core.ts";
export { open, type OpenOptions } from "./src/open/open.ts";
export { createWriter, save, type SaveOptions, type Target, type WriterOptions } from "./src/write/save.ts";
export type { LayoutOptions, Omissions } from "./src/write/arrange.ts";
export type { TensorDeclaration } from "./src/write/growing.ts";
export type { Placed } from "./src/write/sink.ts";
export type { Saved } from "./src/write/write.ts";
export type { Writer, Written } from "./src/write/writer.ts";
