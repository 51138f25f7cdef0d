/**
 * All that a web page can use: `./core`, `./remote`, and calls for any format and for signatures that need no disk. It
 * imports nothing of Node's, so it needs no polyfill.
 *
 * ```ts
 * import { openModel, statistics } from "@tensorfile/tensorfile/browser";
 *
 * const model = await openModel("hf://openai-community/gpt2"); // or dropped files
 * console.log(await statistics(model.select({ names: ["ln_f.bias"] })));
 * ```
 *
 * @module
 */
export type { ModelInput, OpenModelOptions } from "./open/open_model.ts";
export { openModel } from "./open/page.ts";
export type { AnyModel, CheckpointSummary } from "./open/summary.ts";
export * from "./core.ts";
export { type PageTrust, verified } from "./integrity/web_crypto.ts";
export type { Blobs } from "./io/web/blob_place.ts";
export { readPieces } from "./ops/pieces.ts";
export { combineStatistics, statistics } from "./ops/statistics.ts";
export { type Inspection, inspectModel, type InspectOptions } from "./ops/inspect/inspect.ts";
export type { MetadataSection } from "./ops/inspect/metadata.ts";
export type { ListedTensor, Summary, Totals } from "./ops/inspect/summary.ts";
export type { QuantizedWeights, WeightDescription } from "./ops/inspect/weights.ts";
export { withoutOptionAdvice } from "./format/option_mentions.ts";
export { escapeText, size as formatSize } from "./format/text.ts";
export * from "./remote.ts";
