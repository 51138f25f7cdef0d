/**
 * Whole jobs on models, each in constant memory.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { diff, statistics } from "@tensorfile/tensorfile/ops";
 *
 * using before = open("step-1000"), after = open("step-2000");
 * for (const [name, { nans }] of await statistics(after)) if (nans > 0) console.log(name);
 * console.log((await diff(before, after)).tensors);
 * ```
 *
 * @module
 */
export { type Audit, audit, type AuditOptions } from "./audit/audit.ts";
export type { Declaration } from "./audit/declarations.ts";
export type { LoaderNeed, Need } from "../formats/format.ts";
export type { Loading } from "./audit/examine.ts";
export type { Finding } from "./audit/numbers.ts";
export type { Origin } from "./audit/origin.ts";
export { diff, type Difference, type DiffOptions, type TensorDifference, type ValueDifference } from "./diff.ts";
export { average, type AverageOptions } from "../compute/average.ts";
export type { DerivedModel } from "../compute/derive.ts";
export type { Adapter } from "../compute/adapters/read_adapter.ts";
export type { AdapterStrength } from "../compute/adapters/strengths.ts";
export { mergeAdapters, type MergeAdaptersOptions } from "../compute/adapters/merge_adapters.ts";
export type { LayerFilters } from "../compute/quantize/layers.ts";
export type { Loader } from "../compute/quantize/plan.ts";
export { quantize, type QuantizeOptions } from "../compute/quantize/quantize.ts";
export type { SchemeName } from "../compute/quantize/schemes.ts";
export { download, type Downloaded, type DownloadOptions } from "./download/download.ts";
export { openModel } from "../open/input.ts";
export type { ModelInput, OpenModelOptions } from "../open/open_model.ts";
export type { AnyModel } from "../open/summary.ts";
export type { Carried } from "../write/folder/carry.ts";
export type { LeftBehind } from "../model/home.ts";
export { type SavedModel, saveModel, type SaveModelOptions } from "../write/folder/save_model.ts";
export { type JoinOptions, merge, type Merged, type MergeOptions } from "./merge.ts";
export { type Mended, openMended } from "./repair.ts";
export { schemaOf } from "./schema_of.ts";
export { readSchema } from "./schema_file.ts";
export { statistics } from "./statistics.ts";
export { validate, type ValidateOptions, type Verdict } from "./validate.ts";
export { type SavedGguf, saveGguf, type SaveGgufOptions } from "./save_gguf.ts";
export type { GgufScheme } from "../architectures/gguf/recipes.ts";
