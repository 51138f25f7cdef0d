// Where a checkpoint keeps its VAE, and the names of a VAE's tensors natively and in diffusers.

/** What a checkpoint puts before the names of its VAE. */
const PREFIXES: readonly string[] = ["first_stage_model.", "vae."];
/** The families that have the first of those. */
const STABLE_DIFFUSION = /^model\.diffusion_model\.(?:input|joint)_blocks\./;
/** The folder of a pipeline's VAE. */
export const VAE_FOLDER = "vae";
/** The halves of a VAE. Some files have only one. */
export const VAE_HALVES: readonly string[] = ["encoder.", "decoder."];

/** The first layer of a decoder: for images, and for Wan's videos. */
const LONE_SIGN = /^decoder\.(?:conv_in(?:\.conv)?|conv1)\.weight$/;
/** What training leaves in a VAE's file: the discriminator, the perceptual loss and the moving average. */
const LEFTOVER = /^(?:loss|model_ema)\./;
const DIFFUSERS_SIGN = /^(?:en|de)coder\.(?:(?:down|up)_blocks|mid_block)\./;
const UP_BLOCK = /^decoder\.up_blocks\.(\d+)\./;

/** The layers of attention in diffusers, under their present and their older names. */
const ATTENTION_LAYERS: Readonly<Record<string, string>> = {
  "group_norm": "norm",
  "to_q": "q",
  "to_k": "k",
  "to_v": "v",
  "to_out.0": "proj_out",
  "query": "q",
  "key": "k",
  "value": "v",
  "proj_attn": "proj_out",
};
const ATTENTION = new RegExp(
  `\\.mid_block\\.attentions\\.0\\.(${Object.keys(ATTENTION_LAYERS).join("|").replace(".", "\\.")})\\.`,
);

/** What comes before the names of the VAE in a model: nothing if it is a VAE itself, and `undefined` if it has none. */
export function vaePrefixOf(names: readonly string[]): string | undefined {
  const prefix = PREFIXES.find((prefix) => names.some((name) => name.startsWith(prefix)));
  return prefix ?? (names.some((name) => LONE_SIGN.test(name)) ? "" : undefined);
}

/** For a checkpoint with no VAE: what loaders would expect before the names of one. `undefined` for any other model. */
export function missingVaePrefixOf(names: readonly string[]): string | undefined {
  if (!names.some((name) => name.startsWith("model.diffusion_model."))) return undefined;
  return names.some((name) => STABLE_DIFFUSION.test(name)) ? PREFIXES[0] : PREFIXES[1];
}

/** Whether a tensor of a VAE's file is of use only in training. */
export function isTrainingLeftover(name: string): boolean {
  return LEFTOVER.test(name);
}

/** Whether a VAE's `names` are those of diffusers. */
export function hasDiffusersNames(names: readonly string[]): boolean {
  return names.some((name) => DIFFUSERS_SIGN.test(name));
}

/**
 * For a VAE with these `names`: the native name of a tensor. diffusers counts the decoder's levels from the other end,
 * and has linear layers where attention natively has convolutions of 1 by 1.
 */
export function nativeVaeNames(names: readonly string[]): (name: string) => string {
  const lastLevel = names.reduce((last, name) => Math.max(last, Number(UP_BLOCK.exec(name)?.[1] ?? 0)), 0);
  if (!hasDiffusersNames(names)) return (name) => name;
  return (name) =>
    name
      .replace(UP_BLOCK, (_, level) => `decoder.up.${lastLevel - Number(level)}.`)
      .replace(".down_blocks.", ".down.")
      .replace(ATTENTION, (_, layer) => `.mid.attn_1.${ATTENTION_LAYERS[layer]}.`)
      .replace(/\.mid_block\.resnets\.(\d+)\./, (_, index) => `.mid.block_${Number(index) + 1}.`)
      .replace(".resnets.", ".block.")
      .replace(/\.(down|up)samplers\.0\./, ".$1sample.")
      .replace(".conv_shortcut.", ".nin_shortcut.")
      .replace(".conv_norm_out.", ".norm_out.");
}
