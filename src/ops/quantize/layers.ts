// Which layers are quantized, and how the configuration names the others.

import { isWideFloat } from "../../format/dtype.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { MAX_ROW_LENGTH } from "../../model/weights/formats/table.ts";
import type { Computed } from "../derive.ts";
import type { Preset } from "./schemes.ts";

const IN_BLOCK = /(?:^|\.)\d+\./;
/** Why a layer in a numbered block is left by default. */
const EXEMPT: readonly (readonly [reason: string, name: RegExp])[] = [
  [
    "vision and audio towers",
    /(?:^|[._])(?:vision|visual|audio|image_encoder|multi_modal_projector|mm_projector)(?:[._]|$)/,
  ],
  ["routers", /(?:^|\.)(?:gate|router|shared_expert_gate|gate\.wg|router\.\w+)\.weight$/],
  ["norms", /norm\w*\.weight$/i],
];
/** Tables that are looked up. A loader never takes them for linear layers. */
const TABLE =
  /(?:^|\.)(?:\w*(?:embed(?:dings?|_tokens|_positions)|relative_attention_bias)|embed|wte|wpe|shared|embed_in)\.weight$/;
/** Layers that a server joins into one matrix. */
const FUSED = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], ["w1", "w3"], ["wq", "wk", "wv"], [
  "q_a_proj",
  "kv_a_proj_with_mqa",
]];
/** Heads that a tied model does not store, and that a loader would expect quantized. */
const UNSTORED_HEADS = ["proj_out", "embed_out", "vocab_projector", "predictions.decoder", "lm_head.decoder"];

/** The user's patterns. */
export interface Choice {
  /** Takes these weights too. */
  readonly include?: (name: string) => boolean;
  /** Leaves these as they are. */
  readonly keep?: (name: string) => boolean;
}

/** The weights to quantize, and the other matrices with the reason for leaving each. Throws a `Fault`. */
export function chooseLayers(
  values: ReadonlyMap<string, Computed>,
  scheme: Preset,
  { include, keep }: Choice,
): { chosen: string[]; left: Map<string, string> } {
  const chosen: string[] = [], left = new Map<string, string>(), { group = 1 } = scheme;
  for (const [name, { expression: { dtype, shape, byteLength } }] of values) {
    if (!isWideFloat(dtype) || shape.length < 2 || byteLength === 0) continue;
    const misfit = shape.length > 2 || !name.endsWith(".weight")
      ? "no linear layers"
      : TABLE.test(name)
      ? "embeddings"
      : shape[1] % group !== 0 || shape[1] > MAX_ROW_LENGTH
      ? "widths that do not fit the scheme"
      : undefined;
    const exempt = include?.(name)
      ? undefined
      : IN_BLOCK.test(name)
      ? EXEMPT.find(([, pattern]) => pattern.test(name))?.[0]
      : "outside the numbered blocks";
    const reason = keep?.(name) ? "kept as asked" : misfit ?? exempt;
    if (reason) left.set(name, reason);
    else chosen.push(name);
  }
  // A linear layer has a bias for each row.
  const turned = [...chosen, ...left.keys()].find((name) => {
    const { shape } = values.get(name)!.expression,
      bias = values.get(name.replace(/\.weight$/, ".bias"))?.expression.shape;
    return /\.c_(?:attn|fc|proj)\.weight$/.test(name) && shape.length === 2 && bias?.[0] === shape[1] &&
      shape[0] !== shape[1];
  });
  if (turned !== undefined) {
    throw new Fault(
      "unsupported-job",
      `it stores layers such as ${quote(turned)} transposed, as GPT-2 does, and no loader takes those quantized.`,
      turned,
    );
  }
  if (chosen.length > 0) return { chosen, left };
  const reasons = [...new Set(left.values())].join("; ") || "it has no matrix";
  throw new Fault(
    "unsupported-job",
    `no layer is left to quantize (${reasons}). Choose another scheme, or include some.`,
  );
}

/** The same key for the layers that a server fuses. */
export function fusionOf(name: string): string {
  const [, start, layer] = /^(.*\.|)([^.]*)\.weight$/s.exec(name) ?? [];
  return start + (FUSED.find((layers) => layers.includes(layer))?.[0] ?? layer);
}

/** The entries of `ignore`. Loaders change the first steps of a name, so each has the shortest ending that fits no chosen layer. */
export function ignoreListOf(chosen: readonly string[], left: Iterable<string>, lacksHead: boolean): string[] {
  const moduleOf = (name: string): string => name.slice(0, -".weight".length),
    anyNumber = (module: string): string => module.replace(/(?<=^|\.)\d+(?=\.|$)/g, "#");
  const endingsOf = (module: string): string[] => module.split(".").map((_, i, steps) => steps.slice(i).join("."));
  const taken = new Set(
    chosen.map(moduleOf).flatMap((module) => [...endingsOf(module), ...endingsOf(anyNumber(module))]),
  );
  const entryOf = (module: string): string => {
    const steps = module.split("."), block = steps.findIndex((step) => /^\d+$/.test(step));
    const longEnough = (name: string): string[] =>
      endingsOf(name).slice(0, block > 0 ? block : Math.max(1, steps.length - 1)).reverse();
    const ending = [anyNumber(module), module].flatMap(longEnough).find((ending) => !taken.has(ending));
    const isPlain = module === "lm_head" || ending === undefined || !/^[\w.-]+$/.test(module);
    return isPlain ? module : `re:(.*\\.)?${ending.replaceAll(".", "\\.").replaceAll("#", "\\d+")}$`;
  };
  const heads = lacksHead ? UNSTORED_HEADS.filter((head) => !taken.has(head)) : [];
  const modules = [
    ...taken.has("lm_head") ? [] : ["lm_head"],
    ...[...left].filter((name) => name.endsWith(".weight")).map(moduleOf),
    ...heads,
  ];
  return [...new Set(modules.map(entryOf))];
}
