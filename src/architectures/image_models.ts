// The components of an image or video model, and whether ComfyUI applies their scales. Where it does not, it takes the
// codes for the weights, and logs nothing.

/** A component that is known by the start of its names. */
interface ComponentPattern {
  readonly start: RegExp;
  /** What to call it, if ComfyUI does not apply its scales. */
  readonly unscaled?: string;
}

/** The first that matches applies. Any other tensor may be of a diffusion model that has the file to itself. */
const COMPONENTS: readonly ComponentPattern[] = [
  { start: /^text_encoders\.(?:um)?t5xxl\./ },
  { start: /^(?:cond_stage_model|conditioner|text_encoders|text_model)\./, unscaled: "this text encoder" },
  { start: /^(?:vae|first_stage_model|audio_vae|vocoder)\./, unscaled: "a VAE" },
  { start: /^control_model\./, unscaled: "a ControlNet" },
];

/** What a checkpoint puts before the names of its diffusion model. */
const CHECKPOINT_PREFIX = "model.diffusion_model.";
/** What else ComfyUI drops from the names of a diffusion model in a file of its own. */
const OTHER_PREFIX = /^(?:model\.model|net|model)\./;

const CONTROLNET = /^(?:zero_convs|input_hint_block|controlnet_\w+|control_(?:img|x|all_x)_\w+)\./;

/** A family of diffusion models under its native names, by the starts of names that it must all have. */
const FAMILIES: Readonly<Record<string, readonly RegExp[]>> = {
  "Stable Diffusion 1, 2 and XL": [/^(?:input|output)_blocks\.\d/],
  "Stable Diffusion 3": [/^joint_blocks\.\d/],
  "Flux, Chroma and HunyuanVideo": [/^double_blocks\.\d+\.img_/],
  "Wan": [/^head\.modulation$/],
  "Qwen-Image": [/^txt_norm\.weight$/, /^transformer_blocks\.\d/],
  "LTX-Video": [/^patchify_proj\./, /^adaln_single\./],
  "Lumina 2 and Z-Image": [/^cap_embedder\.1\./, /^noise_refiner\.\d+\.attention\.k_norm\./],
  "HiDream": [/^caption_projection\.0\.linear\./],
  "AuraFlow": [/^double_layers\.\d+\.attn\.w1q\./],
  "PixArt": [/^t_block\.1\./],
  "Mochi": [/^t5_yproj\./],
  "Cosmos": [/^blocks\.(?:block0\.blocks\.|0\.mlp\.layer1\.)/],
  "OmniGen 2": [/^time_caption_embed\.timestep_embedder\./],
  "Kandinsky 5": [/^visual_transformer_blocks\.\d+\.cross_attention\./],
};

/** Names that only diffusers gives. ComfyUI renames such a model's weights, and leaves their scales behind. */
const DIFFUSERS_NAMES =
  /^(?:(?:single|joint)_transformer_blocks\.|down_blocks\.\d+\.(?:resnets|attentions)\.|pos_embed\.proj\.)/;

/** T5 in a file of its own. Only T5-XXL and UMT5-XXL have 24 blocks with a gated layer of this many rows. */
const LONE_T5 = { name: "encoder.block.23.layer.1.DenseReluDense.wi_1.weight", rows: 10240 };

/** For a file with these tensors: why ComfyUI would not apply the scales of one of them, or `undefined` if it would. */
export function comfyObstacles(
  tensors: ReadonlyMap<string, { readonly shape: readonly number[] }>,
): (name: string) => string | undefined {
  const componentOf = (name: string): ComponentPattern | undefined => COMPONENTS.find(({ start }) => start.test(name));
  const others = [...tensors.keys()].filter((name) => !componentOf(name));
  const prefixed = others.filter((name) => name.startsWith(CHECKPOINT_PREFIX));
  const isCheckpoint = prefixed.length > 0;
  const own = isCheckpoint
    ? prefixed.map((name) => name.slice(CHECKPOINT_PREFIX.length))
    : others.map((name) => name.replace(OTHER_PREFIX, ""));
  const isKnown = isCheckpoint || tensors.get(LONE_T5.name)?.shape[0] === LONE_T5.rows;
  const model = unscaledModel(own, isKnown);
  return (name) => {
    const component = componentOf(name);
    const isStray = isCheckpoint && !name.startsWith(CHECKPOINT_PREFIX);
    const rest = isStray ? "what lies outside the diffusion model" : model;
    const unscaled = component ? component.unscaled : rest;
    return unscaled && `ComfyUI is not known to apply the scales of ${unscaled}`;
  };
}

function unscaledModel(names: readonly string[], isKnown: boolean): string | undefined {
  const has = (pattern: RegExp): boolean => names.some((name) => pattern.test(name));
  if (has(CONTROLNET)) return "a ControlNet";
  if (has(DIFFUSERS_NAMES)) return "a model under diffusers' names";
  if (isKnown || Object.values(FAMILIES).some((signs) => signs.every(has))) return undefined;
  return "a file that is no diffusion model of a known family under its native names";
}
