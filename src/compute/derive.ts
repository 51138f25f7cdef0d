// Models whose tensors are computed from those of others, as they are read.

import type { Resolved } from "../engine/source.ts";
import { alignmentOf, type Dtype, isDtype, isWideFloat } from "../format/dtype.ts";
import { UsageError } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { elementCount, sumOf } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { type Listing, type Stored, storedOf } from "../listing/listing.ts";
import { resolve } from "../listing/part.ts";
import type { Catalog } from "../model/catalog.ts";
import { leavesOf } from "../model/checks.ts";
import type { HomeAmendment } from "../model/home.ts";
import { contentsOf, ModelSource } from "../model/model_source.ts";
import { componentsOf, pipelineOf } from "../model/pipeline.ts";
import { groupingOf, weightOf } from "../model/weights.ts";
import { isQuantizationKey, SECTION_KEY } from "../quantized/settings.ts";
import { castOf, firstLeafOf } from "../tensor/expression.ts";
import { earlierEdits, editOf, isWholeModel } from "../write/folder/changes.ts";
import type { ConfigEdit } from "../write/folder/config_edit.ts";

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
export interface Computed {
  readonly expression: Resolved;
  /** The file that it comes from, which is its shard if shards are kept. */
  readonly listing: Listing;
  /** As in `Stored`. */
  readonly changedCodeBits?: number;
}

/** An input with its quantized weights decoded. */
export interface Plain {
  readonly source: ModelSource;
  /** Decoded weights are F32 here, so that a result is rounded only once. */
  readonly values: Map<string, Computed>;
  /** The dtype that a tensor should have in a result, unless another is asked for. */
  dtypeOf(name: string): Dtype;
  /** The width of the codes that a tensor was decoded from, if it was. */
  codeBitsOf(name: string): number | undefined;
  /** The size of its tensors before they were decoded or computed. */
  readonly storedBytes: number;
  readonly notes: readonly string[];
}

/** Decodes `model`. Its quantized weights will take the dtype that most of its other floats have. */
export function plainOf(model: ModelSource): Plain {
  const { parts: stored, catalog } = contentsOf(model);
  const grouping = groupingOf(catalog);
  const isQuantized = stored.values().some((part) => weightOf(part, grouping));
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
  const values = new Map(Array.from(parts, ([name, part]): [string, Computed] => {
    const { listing, changedCodeBits } = firstLeafOf(part);
    return [name, { expression: resolve(part), listing, changedCodeBits }];
  }));
  const tensorBytes = stored.values().reduce((sum, { byteLength }) => sum + byteLength, 0);
  // The tensors of a computed model, or of a GGUF model that is decoded as it is opened, outgrow its files.
  const fileBytes = sumOf(catalog.listings.map(({ source }) => source.byteLength));
  return {
    source,
    values,
    codeBitsOf(name) {
      const part = parts.get(name);
      if (!part) return undefined;
      const codes = firstLeafOf(part);
      return wasQuantized(name) ? 8 * codes.byteLength / elementCount(part.shape) : codes.changedCodeBits;
    },
    storedBytes: Math.min(tensorBytes, fileBytes || Infinity),
    dtypeOf: (name) => wasQuantized(name) ? usual : parts.get(name)!.dtype,
    notes: isQuantized ? [`Dequantized ${catalog.label} first.`] : [],
  };
}

/** `expression` in `dtype`, if it is a float. */
export function rounded(expression: Resolved, dtype: Dtype, name: string): Resolved {
  return isWideFloat(expression.dtype) && dtype !== expression.dtype
    ? castOf(expression, dtype, { saturate: false, name })
    : expression;
}

/** What a result is beside its tensors. */
export interface Derivation {
  /** The input whose folder and metadata it takes. */
  readonly base: Plain;
  readonly others?: readonly ModelSource[];
  readonly notes: readonly string[];
  /** The dtype that was asked for, if any. */
  readonly dtype?: Dtype;
  /** What to set in its configuration. */
  readonly config?: ConfigEdit["values"];
  /** Whether the other files of the base's folder would be wrong beside it. */
  readonly isAlone?: boolean;
  /** How those files change, in order. */
  readonly amendments?: readonly HomeAmendment[];
}

/** The model of `values`. */
export function derive(
  values: ReadonlyMap<string, Computed>,
  { base, others = [], notes, dtype, config, isAlone, amendments = [] }: Derivation,
): DerivedModel {
  const { catalog } = contentsOf(base.source);
  const inputs = [base.source, ...others];
  const catalogs = inputs.map((input) => contentsOf(input).catalog);
  const shares = componentsOf(base.source);
  const section = config?.[SECTION_KEY];
  const isWhole = !isAlone && isWholeModel(catalog, shares);
  const checked = inputs.flatMap((input) => [...componentsOf(input).values()].map(contentsOf)).filter(({ catalog }) =>
    catalog.check
  );
  function* check(): Generator<number> {
    for (const { catalog, parts } of checked) yield* catalog.check!(leavesOf(parts));
  }
  const components = new Map(Array.from(shares, ([folder, share]): [string, Catalog] => {
    const prefix = folder && `${folder}/`;
    const tensors = new Map<string, Stored>();
    const own = contentsOf(share).catalog;
    for (const [full, { expression, listing, changedCodeBits }] of values) {
      if (!full.startsWith(prefix)) continue;
      const stored = storedOf(full.slice(prefix.length), expression, listing);
      tensors.set(stored.name, changedCodeBits === undefined ? stored : { ...stored, changedCodeBits });
    }
    const edit = editOf(share, { notes: [] });
    const isDecoded = base.notes.length > 0;
    const { [SECTION_KEY]: _, ...earlier } = edit.values ?? {};
    const all = { ...earlier, ...config };
    earlierEdits.set(tensors, {
      ...edit,
      // Decoding has made F32 of the weights only on their way.
      dtype: dtype ?? (isDecoded ? earlierEdits.get(own.tensors)?.dtype : edit.dtype),
      values: Object.keys(all).length > 0 ? all : undefined,
    });
    const pairs = Object.entries(share.metadata).filter(([key]) => !isQuantizationKey(key));
    const metadata = toMetadata(section ? [["format", "pt"], ...pairs, [SECTION_KEY, JSON.stringify(section)]] : pairs);
    return [folder, {
      ...own,
      // A folder would otherwise get the name that the base's loader looks for.
      path: isAlone ? undefined : own.path,
      tensors,
      metadata,
      weightMap: undefined,
      readSettings: undefined,
      check: checked.length > 0 ? check : undefined,
    }];
  }));
  const result = components.get("") ?? pipelineOf(catalog.path!, components);
  const amendHome: HomeAmendment = async (home, context) => {
    for (const amend of [catalog.amendHome, ...amendments]) home = await amend?.(home, context) ?? home;
    return home;
  };
  const whole = { ...result, folder: isWhole ? catalog.folder : undefined, ownNames: catalog.ownNames, amendHome };
  Object.defineProperty(whole, "closed", { get: () => catalogs.some(({ closed }) => closed) });
  return new DerivedModel(whole, [...base.notes, ...notes]);
}

/** Throws unless a computed model may be asked for in `dtype`. */
export function checkResultDtype(dtype: Dtype | undefined): void {
  if (dtype === undefined || (isDtype(dtype) && isWideFloat(dtype))) return;
  throw new UsageError(
    `The dtype must be F64, F32, F16 or BF16, not ${quote(String(dtype))}. For fewer bits, quantize the result.`,
  );
}
