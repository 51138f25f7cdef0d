// Plans a GGUF file from another, with its keys and its names.

import { GGUF_FAMILIES } from "../../architectures/gguf/families.ts";
import { isWideFloat } from "../../format/dtype.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import type { CheckpointSummary } from "../../open/summary.ts";
import type { GgufPlan } from "./plan.ts";
import { ggufBlocksBehind } from "./stored_blocks.ts";

/** The keys that describe how the old file was laid out. */
const LAYOUT_KEY = /^(?:general\.alignment$|split\.)/;

/** Throws a `Fault`. */
export function planFromGguf(model: ModelSource, { gguf = {}, skipped }: CheckpointSummary): GgufPlan {
  const architecture = String(gguf["general.architecture"]?.value);
  const kind = gguf["general.type"]?.value ?? "model";
  const known = new Set(GGUF_FAMILIES.values().map((family) => family.architecture));
  if (kind !== "model") {
    throw new Fault("unsupported-job", `it is a GGUF file of the type ${quote(String(kind))}, and no model.`);
  }
  if (!known.has(architecture)) {
    throw new Fault(
      "unsupported-job",
      `it is not known which tensors of its architecture ${quote(architecture)} may be quantized. That is known for ${
        [...known].join(", ")
      }.`,
    );
  }
  const unread = skipped.find(({ packed }) => packed) ?? skipped.at(0);
  if (unread) {
    throw new Fault("unsupported-job", `its tensor ${quote(unread.path)} was left out: ${unread.what}.`, unread.path);
  }
  const tensors = Array.from(contentsOf(model).parts, ([name, values]) => {
    if (isWideFloat(values.dtype)) return { name, shape: values.shape, values, blocks: ggufBlocksBehind(values) };
    throw new Fault(
      "unsupported-job",
      `its tensor ${quote(name)} is ${values.dtype}, which ${architecture} has no use for.`,
      name,
    );
  });
  const keys = Object.fromEntries(Object.entries(gguf).filter(([key]) => !LAYOUT_KEY.test(key)));
  return { architecture, keys, tensors, notes: [] };
}
