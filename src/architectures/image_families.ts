// The two names that a layer of an image model goes by: the native one, of its makers' code, ComfyUI and single-file
// checkpoints, and that of diffusers. `deno task comfy` compares them with the converters of diffusers.

/** How a layer differs between the two, apart from its name. */
export type PairDifference = "swapped halves";

/**
 * A module, or all that lies under it, by both names. Several names of diffusers are the parts of one fused layer. Each
 * part but the last has as many outputs as inputs.
 */
export type NamePair = readonly [native: string, diffusers: string | readonly string[], difference?: PairDifference];

/** A family of models. Its signs are the starts of names, with underscores for dots, that no other family has. */
export interface ImageFamily {
  readonly label: string;
  readonly nativeSign: RegExp;
  readonly diffusersSign: RegExp;
  /** Matches a name that is one layer's natively, and another's in diffusers. */
  readonly contested?: RegExp;
  /** The pairs for a model whose tensors have these `names`, of either kind. */
  pairs(names: readonly string[]): NamePair[];
}

/** `pairs` inside the modules `native` and `diffusers`. */
function inside(native: string, diffusers: string, pairs: readonly NamePair[]): NamePair[] {
  return pairs.map(([own, theirs, difference]) => [
    `${native}.${own}`,
    [theirs].flat().map((name) => `${diffusers}.${name}`),
    difference,
  ]);
}

/** The numbers that follow any of `lists` at the start of `names`, in ascending order. */
function numbersIn(names: readonly string[], lists: readonly string[]): number[] {
  const numbers = lists.flatMap((list) =>
    names.filter((name) => name.startsWith(`${list}.`)).map((name) => parseInt(name.slice(list.length + 1)))
  );
  return [...new Set(numbers)].filter(Number.isInteger).sort((a, b) => a - b);
}

/** `pairs` in each block of a list, which is called `native` or `diffusers`. */
function inBlocks(names: readonly string[], [native, diffusers]: readonly string[], pairs: NamePair[]): NamePair[] {
  return numbersIn(names, [native, diffusers]).flatMap((i) => inside(`${native}.${i}`, `${diffusers}.${i}`, pairs));
}

/** The two layers of an embedder. */
function embedder(native: string, [first, second]: readonly string[], diffusers: string): NamePair[] {
  return inside(native, diffusers, [[first, "linear_1"], [second, "linear_2"]]);
}

const QKV = ["attn.to_q", "attn.to_k", "attn.to_v"];
const CONTEXT_QKV = ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"];
const FINAL_LAYER: readonly NamePair[] = [
  ["final_layer.linear", "proj_out"],
  ["final_layer.adaLN_modulation.1", "norm_out.linear", "swapped halves"],
];

const RESNET: readonly NamePair[] = [
  ["in_layers.0", "norm1"],
  ["in_layers.2", "conv1"],
  ["emb_layers.1", "time_emb_proj"],
  ["out_layers.0", "norm2"],
  ["out_layers.3", "conv2"],
  ["skip_connection", "conv_shortcut"],
];
/** More levels than any UNet has, and more resnets on one. */
const UNET_INDICES = [0, 1, 2, 3, 4, 5, 6, 7];

/** How many resnets a level of the way down has. The native blocks are numbered through, so their names depend on it. */
function resnetsPerLevel(names: readonly string[]): number {
  const downsampler = UNET_INDICES.find((i) => names.includes(`input_blocks.${i}.0.op.weight`));
  if (downsampler !== undefined) return downsampler - 1;
  const resnets = numbersIn(names, UNET_INDICES.map((level) => `down_blocks.${level}.resnets`));
  return resnets.length > 0 ? resnets.at(-1)! + 1 : numbersIn(names, ["input_blocks"]).at(-1) ?? 0;
}

function unetPairs(names: readonly string[]): NamePair[] {
  const stride = resnetsPerLevel(names) + 1;
  const stage = (native: string, level: string, i: number): NamePair[] => [
    ...inside(`${native}.0`, `${level}.resnets.${i}`, RESNET),
    [`${native}.1`, `${level}.attentions.${i}`],
  ];
  const levels = UNET_INDICES.flatMap((x): NamePair[] => {
    const down = `down_blocks.${x}`;
    const up = `up_blocks.${x}`;
    const last = `output_blocks.${stride * (x + 1) - 1}`;
    const hasAttention = names.some((name) => name.startsWith(`${up}.attentions.`) || name.startsWith(`${last}.2.`));
    return [
      ...UNET_INDICES.slice(0, stride - 1).flatMap((i) => stage(`input_blocks.${stride * x + i + 1}`, down, i)),
      [`input_blocks.${stride * (x + 1)}.0.op`, `${down}.downsamplers.0.conv`],
      ...UNET_INDICES.slice(0, stride).flatMap((i) => stage(`output_blocks.${stride * x + i}`, up, i)),
      [`${last}.${hasAttention ? 2 : 1}.conv`, `${up}.upsamplers.0.conv`],
    ];
  });
  return [
    ...levels,
    ...stage("middle_block", "mid_block", 0),
    ...inside("middle_block.2", "mid_block.resnets.1", RESNET),
    ...embedder("time_embed", ["0", "2"], "time_embedding"),
    ...embedder("label_emb.0", ["0", "2"], "add_embedding"),
    ["input_blocks.0.0", "conv_in"],
    ["out.0", "conv_norm_out"],
    ["out.2", "conv_out"],
  ];
}

const FLUX_DOUBLE_BLOCKS = ["double_blocks", "transformer_blocks"];
const FLUX_SINGLE_BLOCKS = ["single_blocks", "single_transformer_blocks"];
const FLUX_EMBEDDER = ["in_layer", "out_layer"];

function fluxPairs(names: readonly string[]): NamePair[] {
  const isSecond = names.some((name) => name.startsWith("double_stream_modulation_img."));
  return [
    ...inBlocks(names, FLUX_DOUBLE_BLOCKS, [
      ["img_attn.qkv", QKV],
      ["txt_attn.qkv", CONTEXT_QKV],
      ["img_attn.proj", "attn.to_out.0"],
      ["txt_attn.proj", "attn.to_add_out"],
      ["img_attn.norm.query_norm", "attn.norm_q"],
      ["img_attn.norm.key_norm", "attn.norm_k"],
      ["txt_attn.norm.query_norm", "attn.norm_added_q"],
      ["txt_attn.norm.key_norm", "attn.norm_added_k"],
    ]),
    ...inBlocks(names, FLUX_SINGLE_BLOCKS, [["norm.query_norm", "attn.norm_q"], ["norm.key_norm", "attn.norm_k"]]),
    ["img_in", "x_embedder"],
    ["txt_in", "context_embedder"],
    ...FINAL_LAYER,
    ...isSecond ? flux2Pairs(names) : flux1Pairs(names),
  ];
}

function flux1Pairs(names: readonly string[]): NamePair[] {
  return [
    ...inBlocks(names, FLUX_DOUBLE_BLOCKS, [
      ["img_mod.lin", "norm1.linear"],
      ["txt_mod.lin", "norm1_context.linear"],
      ["img_mlp.0", "ff.net.0.proj"],
      ["img_mlp.2", "ff.net.2"],
      ["txt_mlp.0", "ff_context.net.0.proj"],
      ["txt_mlp.2", "ff_context.net.2"],
    ]),
    ...inBlocks(names, FLUX_SINGLE_BLOCKS, [
      ["linear1", [...QKV, "proj_mlp"]],
      ["linear2", "proj_out"],
      ["modulation.lin", "norm.linear"],
    ]),
    ...embedder("time_in", FLUX_EMBEDDER, "time_text_embed.timestep_embedder"),
    ...embedder("vector_in", FLUX_EMBEDDER, "time_text_embed.text_embedder"),
    ...embedder("guidance_in", FLUX_EMBEDDER, "time_text_embed.guidance_embedder"),
  ];
}

function flux2Pairs(names: readonly string[]): NamePair[] {
  const modulations = ["double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"];
  return [
    ...inBlocks(names, FLUX_DOUBLE_BLOCKS, [
      ["img_mlp.0", "ff.linear_in"],
      ["img_mlp.2", "ff.linear_out"],
      ["txt_mlp.0", "ff_context.linear_in"],
      ["txt_mlp.2", "ff_context.linear_out"],
    ]),
    ...inBlocks(names, FLUX_SINGLE_BLOCKS, [["linear1", "attn.to_qkv_mlp_proj"], ["linear2", "attn.to_out"]]),
    ...modulations.flatMap((module) => inside(module, module, [["lin", "linear"]])),
    ...embedder("time_in", FLUX_EMBEDDER, "time_guidance_embed.timestep_embedder"),
    ...embedder("guidance_in", FLUX_EMBEDDER, "time_guidance_embed.guidance_embedder"),
  ];
}

function sd3Pairs(names: readonly string[]): NamePair[] {
  const lists = ["joint_blocks", "transformer_blocks"];
  const blocks = numbersIn(names, lists);
  return [
    ...inBlocks(names, lists, [
      ["x_block.attn.qkv", QKV],
      ["x_block.attn2.qkv", ["attn2.to_q", "attn2.to_k", "attn2.to_v"]],
      ["context_block.attn.qkv", CONTEXT_QKV],
      ["x_block.attn.proj", "attn.to_out.0"],
      ["x_block.attn2.proj", "attn2.to_out.0"],
      ["context_block.attn.proj", "attn.to_add_out"],
      ["x_block.attn.ln_q", "attn.norm_q"],
      ["x_block.attn.ln_k", "attn.norm_k"],
      ["x_block.attn2.ln_q", "attn2.norm_q"],
      ["x_block.attn2.ln_k", "attn2.norm_k"],
      ["context_block.attn.ln_q", "attn.norm_added_q"],
      ["context_block.attn.ln_k", "attn.norm_added_k"],
      ["x_block.adaLN_modulation.1", "norm1.linear"],
      ["x_block.mlp.fc1", "ff.net.0.proj"],
      ["x_block.mlp.fc2", "ff.net.2"],
      ["context_block.mlp.fc1", "ff_context.net.0.proj"],
      ["context_block.mlp.fc2", "ff_context.net.2"],
    ]),
    // The last block has only a shift and a scale for the context, as the final layer has.
    ...blocks.map((i): NamePair => [
      `joint_blocks.${i}.context_block.adaLN_modulation.1`,
      `transformer_blocks.${i}.norm1_context.linear`,
      i === blocks.at(-1) ? "swapped halves" : undefined,
    ]),
    ...embedder("t_embedder.mlp", ["0", "2"], "time_text_embed.timestep_embedder"),
    ...embedder("y_embedder.mlp", ["0", "2"], "time_text_embed.text_embedder"),
    ["x_embedder.proj", "pos_embed.proj"],
    ...FINAL_LAYER,
  ];
}

function wanPairs(names: readonly string[]): NamePair[] {
  const attention: NamePair[] = [
    ["q", "to_q"],
    ["k", "to_k"],
    ["v", "to_v"],
    ["o", "to_out.0"],
    ["norm_q", "norm_q"],
    ["norm_k", "norm_k"],
    ["k_img", "add_k_proj"],
    ["v_img", "add_v_proj"],
    ["norm_k_img", "norm_added_k"],
  ];
  const block: NamePair[] = [
    ...inside("self_attn", "attn1", attention),
    ...inside("cross_attn", "attn2", attention),
    ["ffn.0", "ffn.net.0.proj"],
    ["ffn.2", "ffn.net.2"],
    ["norm3", "norm2"],
    ["modulation", "scale_shift_table"],
    ["before_proj", "proj_in"],
    ["after_proj", "proj_out"],
  ];
  return [
    ...["blocks", "vace_blocks"].flatMap((list) => inBlocks(names, [list, list], block)),
    ...embedder("time_embedding", ["0", "2"], "condition_embedder.time_embedder"),
    ...embedder("text_embedding", ["0", "2"], "condition_embedder.text_embedder"),
    ...inside("img_emb.proj", "condition_embedder.image_embedder", [
      ["0", "norm1"],
      ["1", "ff.net.0.proj"],
      ["3", "ff.net.2"],
      ["4", "norm2"],
    ]),
    ["time_projection.1", "condition_embedder.time_proj"],
    ["head.head", "proj_out"],
    ["head.modulation", "scale_shift_table"],
  ];
}

function zImagePairs(names: readonly string[]): NamePair[] {
  const block = inside("attention", "attention", [
    ["qkv", ["to_q", "to_k", "to_v"]],
    ["out", "to_out.0"],
    ["q_norm", "norm_q"],
    ["k_norm", "norm_k"],
  ]);
  return [
    ...["layers", "noise_refiner", "context_refiner"].flatMap((list) => inBlocks(names, [list, list], block)),
    ["x_embedder", "all_x_embedder.2-1"],
    ["final_layer", "all_final_layer.2-1"],
  ];
}

/** The native names are OpenCLIP's, and diffusers has those of transformers. */
function clipPairs(names: readonly string[]): NamePair[] {
  return [
    ...inBlocks(names, ["transformer.resblocks", "encoder.layers"], [
      ["attn.in_proj", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]],
      ["attn.out_proj", "self_attn.out_proj"],
      ["mlp.c_fc", "mlp.fc1"],
      ["mlp.c_proj", "mlp.fc2"],
      ["ln_1", "layer_norm1"],
      ["ln_2", "layer_norm2"],
    ]),
    ["token_embedding", "embeddings.token_embedding"],
    ["positional_embedding", "embeddings.position_embedding.weight"],
    ["ln_final", "final_layer_norm"],
  ];
}

/** A family that has one set of names. */
function withOneSpelling(label: string, sign: RegExp): ImageFamily {
  return { label, nativeSign: sign, diffusersSign: sign, pairs: () => [] };
}

/** The families of diffusion models. */
export const DIFFUSION_FAMILIES: readonly ImageFamily[] = [
  {
    label: "a UNet of Stable Diffusion",
    nativeSign: /^(?:input_blocks|middle_block|output_blocks)_\d/,
    diffusersSign: /^(?:(?:down|up)_blocks_\d+|mid_block)_(?:resnets|attentions)_/,
    pairs: unetPairs,
  },
  {
    label: "Flux",
    nativeSign: /^(?:double|single)_blocks_\d/,
    diffusersSign: /^single_transformer_blocks_\d+_(?:proj_mlp|attn_to_q|attn_to_qkv_mlp_proj)(?:_weight)?$/,
    pairs: fluxPairs,
  },
  {
    label: "Stable Diffusion 3",
    nativeSign: /^joint_blocks_\d/,
    diffusersSign: /^pos_embed_proj(?:_weight)?$/,
    pairs: sd3Pairs,
  },
  {
    label: "Wan",
    nativeSign: /^blocks_\d+_(?:self|cross)_attn_[qkvo](?:_weight)?$/,
    diffusersSign: /^blocks_\d+_(?:attn[12]_to_|ffn_net_)/,
    contested: /blocks_\d+_norm[23](?:_|$)/,
    pairs: wanPairs,
  },
  {
    label: "Z-Image",
    nativeSign: /^noise_refiner_\d+_attention_qkv/,
    diffusersSign: /^noise_refiner_\d+_attention_to_q/,
    pairs: zImagePairs,
  },
  withOneSpelling("Qwen-Image", /^transformer_blocks_\d+_(?:img|txt)_(?:mlp|mod)_/),
];

export const T5: ImageFamily = withOneSpelling("T5", /^encoder_block_\d/);

/** The families of text encoders. */
export const TEXT_FAMILIES: readonly ImageFamily[] = [
  {
    label: "CLIP",
    nativeSign: /^transformer_resblocks_\d/,
    diffusersSign: /^encoder_layers_\d+_(?:mlp_fc|self_attn_[qkv]_proj)/,
    pairs: clipPairs,
  },
  T5,
];
