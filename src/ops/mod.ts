/**
 * Whole jobs on models, each in constant memory. The command line is a thin layer over these.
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
export { diff, type Difference, type DiffOptions, type TensorDifference, type ValueDifference } from "./diff.ts";
export type { Download, DownloadOptions } from "./download.ts";
export { download, isUrl, labelOf, openInput } from "./input.ts";
export { staleNotesOf } from "./stale_notes.ts";
export { formatValues } from "./numpy_text.ts";
export { type Preview, preview, type Value, type Values } from "./preview.ts";
export { type Location, locationOf } from "./locate.ts";
export { type LoadTiming, timeLoad, type TimeLoadOptions } from "./load.ts";
export { merge, type Merged } from "./merge.ts";
export { editMetadata, type MetadataEdit, readMetadata } from "./metadata.ts";
export { matching, renaming } from "./patterns.ts";
export { type Mended, openMended } from "./repair.ts";
export { scalesOf } from "./scales.ts";
export { formatSchema, readSchema, schemaOf, writeSchema } from "./schema.ts";
export { describeMetadata, type MetadataSection } from "./describe.ts";
export { statistics } from "./statistics.ts";
export { compareNames, type Fold, foldLayers, summarize, type Summary, type Totals } from "./summary.ts";
export { validate, type ValidateOptions, type Verdict } from "./validate.ts";
export { ALLOWANCES, type Audit, audit, type AuditOptions } from "./audit/audit.ts";
export type { Finding } from "./audit/numbers.ts";
export type { Declaration } from "./audit/declarations.ts";
export type { Origin } from "./audit/origin.ts";
export type { Loading, Need } from "./audit/examine.ts";
