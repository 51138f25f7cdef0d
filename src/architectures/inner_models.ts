// A composite type, such as LLaVA, has a row for one choice of its inner models. This builds the row for another choice.

import {
  exceptionsIn,
  type InnerModel,
  LAYER_KINDS,
  type LayerKind,
  type LoadTrials,
  type ModelTypeRow,
} from "./row.ts";

const BLOCK_KINDS: readonly LayerKind[] = ["linear", "router", "tower"];

/** `outer` with the layers, the rules and the trials of `inner` in the place of `part`. */
export function withInnerModel(outer: ModelTypeRow, part: InnerModel, inner: ModelTypeRow): ModelTypeRow {
  const isOutside = (name: string): boolean => !name.startsWith(`${part.path}.`);
  const innerLayers = LAYER_KINDS.flatMap((kind) => inner[kind]);
  const dropsHead = !part.hasHead && innerLayers.some((name) => name.startsWith(`${inner.prefix}.`));
  const start = dropsHead ? `${inner.prefix}.` : "";
  const moved = (names: readonly string[]): string[] =>
    names.filter((name) => name.startsWith(start)).map((name) => `${part.path}.${name.slice(start.length)}`);

  const layers = Object.fromEntries(LAYER_KINDS.map((kind) => [kind, outer[kind].filter(isOutside)]));
  for (const kind of LAYER_KINDS) {
    layers[part.isTower && BLOCK_KINDS.includes(kind) ? "tower" : kind].push(...moved(inner[kind]));
  }

  const joinTrials = (outerTrials: LoadTrials, innerTrials: LoadTrials | null): LoadTrials =>
    Object.fromEntries(
      Object.entries(outerTrials).flatMap(([schemes, exceptions]) =>
        schemes.split(" ").map((scheme) => [
          scheme,
          [...exceptions.filter(isOutside), ...moved(exceptionsIn(innerTrials, scheme) ?? innerLayers)],
        ])
      ),
    );

  const scope = part.path === outer.prefix ? "" : part.path.replace(`${outer.prefix}.`, "");
  const isOfPart = (other: string | undefined): boolean => `${other}.`.startsWith(`${scope}.`);
  const renames = [
    ...outer.renames.filter((rename) => !isOfPart(rename.scope)),
    ...inner.renames.map((rename) => ({ ...rename, scope: rename.scope ? `${scope}.${rename.scope}` : scope })),
  ];
  const sparse = inner.experts.length > 0 ? inner : outer;
  return {
    ...outer,
    ...layers,
    renames,
    expertLayout: sparse.expertLayout,
    stacks: sparse.stacks,
    isStackTransposed: sparse.isStackTransposed,
    declaresTransposedStacks: sparse.declaresTransposedStacks,
    stackOrder: sparse.stackOrder,
    strictSchemes: [...outer.strictSchemes, ...inner.strictSchemes],
    f32: [...outer.f32, ...inner.f32],
    f32InF16: [...outer.f32InF16, ...inner.f32InF16],
    transformers: joinTrials(outer.transformers, inner.transformers),
    vllm: outer.vllm && (inner.vllm || part.isTower) ? joinTrials(outer.vllm, inner.vllm) : null,
  };
}
