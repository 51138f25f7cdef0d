// Adapters as mlx-lm saves them. Their factors are the transposes of PEFT's, except for embeddings and experts, and
// their configuration has the scale itself.

import { EMBEDDINGS_NAME, findTransposed, hasTransposedName } from "../../architectures/conventions.ts";
import { stacksOfMlx } from "../../architectures/mlx.ts";
import { Fault } from "../../format/errors.ts";
import { membersOf } from "../../format/json.ts";
import type { Unresolved } from "../../listing/part.ts";
import { sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs } from "../../tensor/region.ts";
import { transposed } from "../../tensor/view.ts";
import { adapterFault } from "./change.ts";
import { type BaseLayers, LayerFinder } from "./layer_finder.ts";
import type { ContextualChange } from "./merge_step.ts";
import type { FactorPair } from "./peft_parameters.ts";
import type { UnmatchedTensors } from "./unmatched.ts";

const KEY = /^(.*)\.(lora_a|lora_b|m)$/s;

/** Whether an `adapter_config.json` is that of mlx-lm. */
export function isMlx(settings: ReadonlyMap<string, unknown>): boolean {
  return !settings.has("peft_type") && (settings.has("lora_parameters") || settings.has("fine_tune_type"));
}

/** The changes that an adapter with these `settings` makes to `base`. Throws a `Fault`. */
export function readMlx(
  tensors: ReadonlyMap<string, Unresolved>,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
  unmatched: UnmatchedTensors,
): ContextualChange[] {
  const scale = scaleOf(settings);
  const finder = new LayerFinder(base);
  // A base that mlx-lm has converted has GPT-2's layers the usual way round, although its type is the same.
  const isLikeGpt2 = findTransposed(base.tensors) !== undefined;
  const isDora = settings.get("fine_tune_type") === "dora";

  function ofLayer(module: string, { from, up, down }: FactorPair): ContextualChange[] | undefined {
    const found = finder.layer(`${module}.weight`);
    if (!found) return undefined;
    const [{ target }] = found;
    const values = tensors.get(`${module}.m`);
    if (Boolean(values) !== isDora) throw adapterFault(from, "disagrees with fine_tune_type on having a magnitude");
    const isEmbedding = base.architecture?.find(target).kind === "embedding" || EMBEDDINGS_NAME.test(target);
    const factors = isEmbedding ? { up: down, down: up } : { up: transposed(up), down: transposed(down) };
    return [{
      from,
      pieces: found.map((piece) => ({ ...piece, isTransposed: isLikeGpt2 && hasTransposedName(target) })),
      delta: { kind: "lowRank", ...factors },
      scale,
      magnitude: values && { values, axis: "outputs" },
      // mlx-lm computes the logits of a tied model with the adapted embeddings.
      isShared: isEmbedding,
    }];
  }

  function ofExperts(module: string, { from, up, down }: FactorPair): ContextualChange[] | undefined {
    const experts = finder.experts(`${module}.weight`) ??
      stacksOfMlx(module).map(({ name, position }) => finder.projections(name, position)).find(Boolean);
    if (experts && (up.shape[0] !== experts.length || down.shape[0] !== experts.length)) {
      throw adapterFault(from, `is for ${down.shape[0]} experts, and the base has ${experts.length}`);
    }
    return experts?.map((pieces, expert) => {
      const own = (factor: Unresolved): Unresolved => sliceOf(factor, regionOfSpecs(factor.shape, [expert]));
      return { from, pieces, delta: { kind: "lowRank", up: own(up), down: own(down) }, scale };
    });
  }

  return [...tensors.keys()].flatMap((from) => {
    const [, module, role] = KEY.exec(from) ?? [];
    if (module === undefined) {
      unmatched.add(from);
      return [];
    }
    const down = tensors.get(`${module}.lora_a`);
    const up = tensors.get(`${module}.lora_b`);
    const axes = down?.shape.length;
    if (!down || !up || axes !== up.shape.length || (axes !== 2 && axes !== 3)) {
      throw adapterFault(from, "is not one of two matrices, or of two stacks of them");
    }
    if (role !== "lora_a") return [];
    const changes = (axes === 3 ? ofExperts : ofLayer)(module, { from, up, down });
    if (!changes) unmatched.add(from, { wanted: `${module}.weight` });
    return changes ?? [];
  });
}

function scaleOf(settings: ReadonlyMap<string, unknown>): number {
  if (settings.get("fine_tune_type") === "full") {
    throw new Fault(
      "unsupported-job",
      "it has the whole tensors of a full fine-tune by mlx-lm, and no LoRA. " +
        "Join it to the base that mlx-lm loaded, with { replace: true }.",
    );
  }
  const scale = membersOf(settings.get("lora_parameters")).get("scale");
  if (typeof scale === "number" && Number.isFinite(scale)) return scale;
  throw new Fault("unsupported-job", "its configuration gives no scale in lora_parameters.");
}
