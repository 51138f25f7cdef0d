// Adapters as kohya's scripts save them. Their keys have underscores in place of dots, which is ambiguous, so each key
// is matched against the base's names with the same replacement.

import { quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { type AdapterChange, adapterFault } from "./change.ts";

const KEY = /^(.*)\.(lora_down\.weight|lora_up\.weight|alpha|diff|diff_b)$/s;
/**
 * For each prefix of a key, the prefixes that the base's names may have: in a single-file checkpoint, in a diffusers
 * pipeline, or in a file with only that component.
 */
const BASE_PREFIXES: readonly (readonly [start: string, prefixes: readonly string[]])[] = [
  ["lora_unet_", ["model.diffusion_model.", "diffusion_model.", "unet/", "transformer/", ""]],
  ["lora_transformer_", ["transformer/", ""]],
  ["lora_te_", ["cond_stage_model.transformer.", "text_encoder/", ""]],
  ["lora_te1_", ["conditioner.embedders.0.transformer.", "text_encoders.clip_l.transformer.", "text_encoder/"]],
  ["lora_te2_", ["text_encoders.clip_g.transformer.", "text_encoder_2/"]],
  ["diffusion_model_", ["model.diffusion_model.", "diffusion_model.", ""]],
];

/** Whether an adapter has tensors of this format. */
export function isKohya(names: Iterable<string>): boolean {
  return [...names].some((name) => /\.(?:lora_down\.weight|lora_up\.weight|diff|diff_b)$/.test(name));
}

/**
 * The changes that a kohya adapter makes to a base with `baseNames`. `alphas` has the value of each `.alpha` tensor.
 * Throws a `Fault`.
 */
export function kohyaChanges(
  tensors: ReadonlyMap<string, Unresolved>,
  alphas: ReadonlyMap<string, number>,
  baseNames: Iterable<string>,
): AdapterChange[] {
  const flatten = (name: string): string => name.replaceAll(".", "_");
  const flattened = Map.groupBy(baseNames, flatten);
  const changes: AdapterChange[] = [];
  function find(module: string, leaf: string, from: string): string {
    const flat = flatten(`${module}.${leaf}`);
    const [start, prefixes] = BASE_PREFIXES.find(([start]) => flat.startsWith(start)) ?? ["", [""]];
    // transformers 5 saves CLIP's text model without the prefix `text_model.`.
    const rests = [flat.slice(start.length), flat.slice(start.length).replace(/^text_model_/, "")];
    const found = [
      ...new Set(prefixes.flatMap((prefix) => rests.flatMap((rest) => flattened.get(flatten(prefix) + rest) ?? []))),
    ];
    if (found.length === 1) return found[0];
    const advice = /_(?:down|up)_blocks_|_mid_block_/.test(flat)
      ? ". It has diffusers' names, so give the base as a diffusers folder"
      : "";
    throw adapterFault(
      from,
      found.length > 0 ? `could be for any of ${quoteSome(found)}` : `finds no place in the base${advice}`,
    );
  }
  for (const [from, tensor] of tensors) {
    const [, module, role] = KEY.exec(from) ?? [];
    if (module === undefined) throw adapterFault(from, "is of a kind that is not implemented");
    const [down, up] = ["down", "up"].map((side) => tensors.get(`${module}.lora_${side}.weight`));
    if (role.startsWith("diff")) {
      const pieces = [{ target: find(module, role === "diff" ? "weight" : "bias", from) }];
      changes.push({ from, pieces, delta: { kind: "dense", values: tensor }, scale: 1 });
    } else if (!down || !up) throw adapterFault(from, "lacks a factor");
    else if (tensor === down) {
      const alpha = alphas.get(`${module}.alpha`) ?? down.shape[0];
      const pieces = [{ target: find(module, "weight", from) }];
      changes.push({ from, pieces, delta: { kind: "lowRank", up, down }, scale: alpha / down.shape[0] });
    }
  }
  return changes;
}
