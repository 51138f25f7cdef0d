import { checkOptions, mustBe } from "../../format/options.ts";
import { elementCount } from "../../format/shape.ts";
import { NOT_SELECTED } from "../../formats/advice.ts";
import type { AnyModel } from "../../open/summary.ts";
import { describeMetadata, type MetadataSection } from "./metadata.ts";
import { type ListedTensor, summarize, type Summary } from "./summary.ts";
import { describeWeights, type QuantizedWeights } from "./weights.ts";

/** Options of {@linkcode inspectModel}. */
export interface InspectOptions {
  /** Lists and counts only the tensors whose names pass this test. */
  readonly names?: (name: string) => boolean;
}

/** What the headers and the configuration say of a model. */
export interface Inspection extends Summary, QuantizedWeights {
  /** The metadata that follows a known convention, in words. It is about the whole model. */
  readonly described: readonly MetadataSection[];
  /** The tensors of the file that cannot be read, each with what it is. They are not in the totals. */
  readonly unread: readonly { readonly path: string; readonly what: string }[];
}

/**
 * Lists and counts a model's tensors as the `inspect` command does, and reads no weight. A quantized weight counts the
 * values that it stands for. The tensors that `skipUnsupported` has left out are listed too.
 *
 * ```ts
 * import { openModel } from "@tensorfile/tensorfile/browser";
 *
 * const { totals, weights } = inspectModel(await openModel("hf://openai-community/gpt2"));
 * console.log(totals.parameters, weights.size > 0 ? "quantized" : "not quantized");
 * ```
 */
export function inspectModel(model: AnyModel, options: InspectOptions = {}): Inspection {
  checkOptions("inspectModel()", options, { names: true });
  const { names: isListed = () => true } = options;
  if (typeof isListed !== "function") throw mustBe("The option names of inspectModel()", "a function", isListed);
  const { weights, companions } = describeWeights(model);
  const described = describeMetadata(model, { weights, companions });
  const listed: ListedTensor[] = Array.from(model.keys().filter(isListed), (name) => model.info(name));
  const unread = [];
  for (const { path: name, what, packed } of model.summary.skipped) {
    if (what === NOT_SELECTED || !isListed(name)) continue;
    if (!packed) {
      unread.push({ path: name, what });
      continue;
    }
    const { type, shape, byteLength } = packed;
    listed.push({ name, dtype: type, shape, byteLength });
    weights.set(name, { scheme: type, shape, parameters: elementCount(shape), decodedName: name, companions: [] });
  }
  return { ...summarize(listed, { weights, companions }), weights, companions, described, unread };
}
