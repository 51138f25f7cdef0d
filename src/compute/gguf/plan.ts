// A GGUF file before its tensors have their types, and the step that gives them those.

import { GGUF_SCHEMES, type GgufScheme, recipeTypeOf } from "../../architectures/gguf/recipes.ts";
import { counted } from "../../format/text.ts";
import { encodedAs } from "../../formats/gguf/encode.ts";
import type { GgufContents, GgufTensor } from "../../formats/gguf/layout.ts";
import { encodeValue } from "../../formats/gguf/value_writer.ts";
import type { Unresolved } from "../../listing/part.ts";
import { type KeyValues, u32 } from "./keys.ts";

/** A tensor under its name in GGUF. */
export interface PlannedTensor {
  readonly name: string;
  /** Outermost axis first. */
  readonly shape: readonly number[];
  /** Its elements in order. The expression may have another shape with the same rows. */
  readonly values: Unresolved;
  /** The same values as the input has them already in one of GGUF's quantized types. */
  readonly blocks?: { readonly type: string; readonly data: Unresolved };
}

/** A model in the terms of llama.cpp. */
export interface GgufPlan {
  readonly architecture: string;
  readonly keys: Readonly<KeyValues>;
  /** Further keys, whose values are encoded already. */
  readonly encodedKeys?: ReadonlyMap<string, Uint8Array>;
  readonly tensors: readonly PlannedTensor[];
  readonly notes: readonly string[];
}

/** What the reference calls a file of unquantized tensors and MXFP4 experts. */
const MXFP4_FILE_TYPE = 38;
const QUANTIZATION_VERSION = 2;
/** Models are trained in this type, so any other would be larger or worse. */
const KEPT_TYPE = "MXFP4";

/** The contents of the file for `scheme`, and notes on them. */
export function quantizePlan(plan: GgufPlan, scheme: GgufScheme): { contents: GgufContents; notes: string[] } {
  const { architecture, keys } = plan;
  const countOf = (key: string): number => Number(keys[`${architecture}.${key}`]?.value ?? 0);
  const model = {
    architecture,
    blocks: countOf("block_count"),
    experts: countOf("expert_count"),
    heads: countOf("attention.head_count"),
    keyHeads: countOf("attention.head_count_kv") || countOf("attention.head_count"),
    isTied: !plan.tensors.some(({ name }) => name === "output.weight"),
  };
  const tensors = plan.tensors.map(({ name, shape, values, blocks }): GgufTensor => {
    const type = recipeTypeOf({ name, shape }, scheme, model) ?? "F32";
    if (blocks?.type === type || blocks?.type === KEPT_TYPE) return { name, shape, ...blocks };
    return { name, shape, type, data: encodedAs(values, type, name) };
  });

  const kept = tensors.filter(({ type }) => type === KEPT_TYPE).length;
  const isWide = scheme === "BF16" || scheme === "F16";
  const all = {
    ...keys,
    "general.file_type": u32(isWide && kept > 0 ? MXFP4_FILE_TYPE : GGUF_SCHEMES[scheme].fileType),
    "general.quantization_version": u32(QUANTIZATION_VERSION),
  };
  const values = new Map([
    ...Object.entries(all).map(([key, value]) => [key, encodeValue(value)] as const),
    ...plan.encodedKeys ?? [],
  ]);

  const notes = [...plan.notes];
  const requantized = plan.tensors.filter(({ blocks }, i) => blocks && blocks.type !== tensors[i].type).length;
  if (requantized > 0) {
    notes.push(
      `${counted(requantized, "tensor")} had been quantized to another type, so precision is lost: ` +
        `the result is worse than ${scheme} from the original model.`,
    );
  }
  if (kept > 0) notes.push(`Kept ${counted(kept, "tensor")} in ${KEPT_TYPE}, without loss.`);
  const types = Array.from(Map.groupBy(tensors, ({ type }) => type), ([type, some]) => `${some.length} in ${type}`);
  notes.push(`As ${scheme} of the architecture ${architecture}, its tensors are ${types.join(", ")}.`);
  return { contents: { values, tensors }, notes };
}
