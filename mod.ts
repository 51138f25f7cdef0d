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
export { open, type OpenOptions } from "./src/io/files/open.ts";
export { createWriter, save, type SaveOptions, type Target, type WriterOptions } from "./src/io/files/save.ts";
export type { LayoutOptions, Omissions } from "./src/model/arrange.ts";
export type { TensorDeclaration } from "./src/model/growing.ts";
export type { Placed } from "./src/model/sink.ts";
export type { Saved } from "./src/model/write.ts";
export type { Writer, Written } from "./src/model/writer.ts";
