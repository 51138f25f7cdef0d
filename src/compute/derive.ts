// Models whose tensors are computed from those of others, as they are read.

import { alignmentOf, type Dtype, isDtype, isWideFloat } from "../format/dtype.ts";
import { UsageError } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { elementCount, sumOf } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import type { Listing } from "../listing/listing.ts";
import { originOf, type Stored, storedOf, type Unresolved } from "../listing/part.ts";
import { type Catalog, catalogOf } from "../model/catalog.ts";
import { crcSteps } from "../model/checks.ts";
import type { ConfigEdit } from "../model/config_edit.ts";
import type { ModelFiles } from "../model/files.ts";
import type { HomeAmendment } from "../model/home.ts";
import { type Contents, contentsOf, ModelSource } from "../model/model_source.ts";
import { componentsOf, pipelineOf } from "../model/pipeline.ts";
import { cacheScalesOf, groupingOf, weightOf } from "../model/weights.ts";
import { isQuantizationKey, SECTION_KEY } from "../quantized/settings.ts";
import { castOf } from "../tensor/expression.ts";
import { editOf, isWholeModel } from "../write/folder/changes.ts";

/** A model that is computed as it is read or saved. It is good for as long as its inputs are open. */
export class DerivedModel extends ModelSource {
  /** Sentences on what was done, and on what was left as it was. */
  readonly notes: readonly string[];

  /** @ignore */
  constructor(catalog: Catalog, notes: readonly string[]) {
    super(catalog, catalog.tensors, { ownsFiles: false });
    this.notes = notes;
  }
}

/** One tensor of an input or of a result. */
export interface ComputedTensor {
  readonly expression: Unresolved;
  /** The file that it comes from. A save that keeps the input's shards puts it in the matching shard. */
  readonly listing: Listing;
  /** As in `Stored`. */
  readonly changedCodeBits?: number;
}

/** An input with its quantized weights decoded. */
export interface DecodedInput {
  readonly source: ModelSource;
  /** Decoded weights are F32 here, so that a result is rounded only once. */
  readonly values: Map<string, ComputedTensor>;
  /** The dtype that a tensor should have in a result, unless another is asked for. */
  dtypeOf(name: string): Dtype;
  /** The dtype that most of its floats have, apart from quantized ones. */
  readonly usualDtype: Dtype;
  /** The bits per value that a tensor had before it was dequantized, if it was quantized. */
  codeBitsOf(name: string): number | undefined;
  /** The size of its tensors before they were decoded or computed. */
  readonly storedBytes: number;
  readonly notes: readonly string[];
}

/** Decodes `model`. Its quantized weights will take the dtype that most of its other floats have. */
export function decodedInputOf(model: ModelSource): DecodedInput {
  const { parts: stored, catalog } = contentsOf(model);
  const grouping = groupingOf(catalog);
  const cacheScales = cacheScalesOf(catalog);
  const isQuantized = stored.values().some((part) => weightOf(part, grouping) || cacheScales.has(originOf(part)));
  const source = isQuantized ? model.select({ dequantize: true }) : model;
  const { parts } = contentsOf(source);
  const counts = new Map<Dtype, number>();
  const wasQuantized = (name: string): boolean => isQuantized && parts.get(name) !== stored.get(name);
  for (const [name, { dtype, byteLength }] of parts) {
    if (isWideFloat(dtype) && !wasQuantized(name)) {
      counts.set(dtype, (counts.get(dtype) ?? 0) + byteLength / alignmentOf(dtype));
    }
  }
  const usual = [...counts].sort((a, b) => b[1] - a[1]).at(0)?.[0] ?? "BF16";
  const values = new Map(Array.from(parts, ([name, part]): [string, ComputedTensor] => {
    const { listing, changedCodeBits } = originOf(part);
    return [name, { expression: part, listing, changedCodeBits }];
  }));
  const tensorBytes = stored.values().reduce((sum, { byteLength }) => sum + byteLength, 0);
  // The tensors of a computed model, or of a GGUF model that was opened with `dequantize`, can be larger than its
  // files.
  const fileBytes = sumOf(catalog.files.listings.map(({ source }) => source.byteLength));
  return {
    source,
    values,
    codeBitsOf(name) {
      const part = parts.get(name);
      if (!part) return undefined;
      const codes = originOf(part);
      return wasQuantized(name) ? 8 * codes.byteLength / elementCount(part.shape) : codes.changedCodeBits;
    },
    storedBytes: Math.min(tensorBytes, fileBytes || Infinity),
    usualDtype: usual,
    dtypeOf: (name) => wasQuantized(name) ? usual : parts.get(name)!.dtype,
    notes: isQuantized ? [`Dequantized ${catalog.label} first.`] : [],
  };
}

/** `expression` in `dtype`, if it is a float. */
export function rounded(expression: Unresolved, dtype: Dtype, name: string): Unresolved {
  return isWideFloat(expression.dtype) && dtype !== expression.dtype
    ? castOf(expression, dtype, { saturate: false, name })
    : expression;
}

/** What a computed model needs apart from its tensors. */
export interface Derivation {
  /** The input whose folder and metadata it takes. */
  readonly base: DecodedInput;
  readonly others?: readonly ModelSource[];
  readonly notes: readonly string[];
  /** The dtype that was asked for, if any. */
  readonly dtype?: Dtype;
  /** What to set in its configuration. */
  readonly config?: ConfigEdit["values"];
  /** Set if the other files of the base's folder, such as its configuration, do not apply to the result. */
  readonly isAlone?: boolean;
  /** Changes to the other files of the base's folder, in order. */
  readonly amendments?: readonly HomeAmendment[];
}

/** Makes a model whose tensors are `values`. */
export function derive(
  values: ReadonlyMap<string, ComputedTensor>,
  { base, others = [], notes, dtype, config, isAlone, amendments = [] }: Derivation,
): DerivedModel {
  const { catalog } = contentsOf(base.source);
  const shares = componentsOf(base.source);
  const inputs = [base.source, ...others].flatMap((input) => Array.from(componentsOf(input).values(), contentsOf));
  const isWhole = !isAlone && isWholeModel(catalog, shares);
  const home = isWhole && catalog.home
    ? { ...catalog.home, amendments: [...catalog.home.amendments, ...amendments] }
    : undefined;
  const components = new Map(Array.from(shares, ([folder, share]): [string, Catalog] => {
    const own = contentsOf(share).catalog;
    return [
      folder,
      catalogOf({
        label: own.label,
        // Without a path, saving into a folder does not reuse the base's file name, which the base's loader would pick
        // up.
        path: isAlone ? undefined : own.path,
        tensors: tensorsIn(folder, values),
        metadata: metadataAfter(share, config?.[SECTION_KEY]),
        files: borrowedFiles(own.files, inputs),
        home: folder === "" ? home : undefined,
        pendingEdit: editAfter(share, { dtype, config, isDecoded: base.notes.length > 0 }),
      }),
    ];
  }));
  const result = components.get("") ?? pipelineOf(catalog.path!, components, home);
  return new DerivedModel(result, [...base.notes, ...notes]);
}

/** Those of `values` that belong to the component in `folder`, under the names that they have there. */
function tensorsIn(folder: string, values: ReadonlyMap<string, ComputedTensor>): Map<string, Stored> {
  const prefix = folder && `${folder}/`;
  const tensors = new Map<string, Stored>();
  for (const [full, { expression, listing, changedCodeBits }] of values) {
    if (!full.startsWith(prefix)) continue;
    const stored = storedOf(full.slice(prefix.length), expression, listing);
    tensors.set(stored.name, changedCodeBits === undefined ? stored : { ...stored, changedCodeBits });
  }
  return tensors;
}

/** The metadata of `base`, with `section` in place of what it said of quantization. */
function metadataAfter(base: ModelSource, section: unknown): Metadata {
  const pairs = Object.entries(base.metadata).filter(([key]) => !isQuantizationKey(key));
  return toMetadata(section ? [["format", "pt"], ...pairs, [SECTION_KEY, JSON.stringify(section)]] : pairs);
}

/** The pending edits of the base's configuration, merged with those of this computation. */
function editAfter(
  base: ModelSource,
  { dtype, config, isDecoded }: Pick<Derivation, "dtype" | "config"> & { isDecoded: boolean },
): ConfigEdit {
  const edit = editOf(base, { notes: [] });
  const { [SECTION_KEY]: _, ...earlier } = edit.values ?? {};
  const values = { ...earlier, ...config };
  // Decoded weights are F32 only while they are computed with, so that dtype does not go into the configuration.
  const dtypeBefore = isDecoded ? contentsOf(base).catalog.config.pendingEdit.dtype : edit.dtype;
  return { ...edit, dtype: dtype ?? dtypeBefore, values: Object.keys(values).length > 0 ? values : undefined };
}

/** The files of a computed model: it has the shards of `base`, and reads those of all `inputs` without owning any. */
function borrowedFiles(base: ModelFiles, inputs: readonly Contents[]): ModelFiles {
  // A flat set: asking each input in turn would take twice as long for each step of a chain that uses a model twice.
  const borrowed = [
    ...new Set(inputs.flatMap((input) =>
      input.catalog.files.borrowed ?? {
        files: input.catalog.files,
        crcSteps: () => crcSteps(input),
      }
    )),
  ];
  return {
    borrowed,
    listings: base.listings,
    weightMap: undefined,
    provenance: base.provenance,
    webOptions: base.webOptions,
    isCheckpoint: inputs.some(({ catalog }) => catalog.files.isCheckpoint),
    *checkCrcs(): Generator<number> {
      for (const input of borrowed) yield* input.crcSteps();
    },
    isClosed: () => borrowed.some(({ files }) => files.isClosed()),
    close(): void {},
  };
}

/** Throws unless a computed model may be asked for in `dtype`. */
export function checkResultDtype(dtype: Dtype | undefined): void {
  if (dtype === undefined || (isDtype(dtype) && isWideFloat(dtype))) return;
  throw new UsageError(
    `The dtype must be F64, F32, F16 or BF16, not ${quote(String(dtype))}. For fewer bits, quantize the result.`,
  );
}
