// How trainers spell an adapter for an image model, and where a checkpoint or a pipeline keeps each component.

/** The component that denoises. Pipelines call it `unet` or `transformer`. */
export const DIFFUSION_MODEL = "diffusion_model";
/** The pipeline of Wan 2.2 has another for the last steps, which takes adapters of its own under the same names. */
export const SECOND_DIFFUSION_MODEL = "transformer_2";
/** The text encoders, as a pipeline numbers them. */
export const TEXT_ENCODERS: readonly string[] = ["text_encoder", "text_encoder_2", "text_encoder_3"];
/** The other names that a user may give to a component. */
export const COMPONENT_ALIASES: ReadonlyMap<string, readonly string[]> = new Map([
  ["unet", [DIFFUSION_MODEL]],
  ["transformer", [DIFFUSION_MODEL]],
  ["text_encoders", TEXT_ENCODERS],
]);

/** The start of a name, and the component that it stands for. The first that matches applies. */
export type ComponentPrefixes = readonly (readonly [start: RegExp, component: string])[];

/** As ComfyUI names the text encoders, in a checkpoint and in an adapter. */
const COMFY_PREFIXES: ComponentPrefixes = [
  [/^text_encoders\.clip_g\.transformer\./, "text_encoder_2"],
  [/^text_encoders\.t5xxl\.transformer\./, "text_encoder_3"],
  [/^text_encoders\.(?:\w+\.)?transformer\./, "text_encoder"],
];

/** In a base. The components of a pipeline go by their folders instead. */
export const BASE_PREFIXES: ComponentPrefixes = [
  [/^(?:model\.)?diffusion_model\./, DIFFUSION_MODEL],
  [/^(?:cond_stage_model|conditioner\.embedders\.0)\.(?:transformer|model)\./, "text_encoder"],
  [/^conditioner\.embedders\.1\.(?:transformer|model)\./, "text_encoder_2"],
  ...COMFY_PREFIXES,
  [/^(?:vae|first_stage_model)\./, "vae"],
];

/** In an adapter. */
export const ADAPTER_PREFIXES: ComponentPrefixes = [
  [/^(?:(?:model\.)?diffusion_model[._]|(?:unet|transformer|pipe\.dit)\.)/, DIFFUSION_MODEL],
  [/^(?:lora_unet__?|lora_transformer_|lycoris_)/, DIFFUSION_MODEL],
  [/^(?:lora_te2_|text_encoder_2\.)/, "text_encoder_2"],
  [/^(?:lora_te3_|text_encoder_3\.)/, "text_encoder_3"],
  [/^(?:lora_te1?_|text_encoder\.)/, "text_encoder"],
  ...COMFY_PREFIXES,
];

/** What a file with only a diffusion model may put before its names. */
export const LONE_PREFIX = /^(?:model\.model|net|model)\./;
/** Every diffusion model embeds the timestep, which tells one of an unknown family from any other model. */
export const TIMESTEP_EMBEDDER = /(?:^|\.)(?:time(?:step)?_(?:text_|guidance_|caption_)?embed\w*|t_embedder|time_in)\./;

/** A pattern, and what replaces it. */
export type Respelling = readonly [pattern: RegExp, replacement: string];

/** Brings the name of a base's tensor to the usual form, `MODULE.weight`. */
export const TENSOR_RESPELLINGS: readonly Respelling[] = [
  // transformers 5 saves CLIP without it.
  [/^text_model\./, ""],
  [/(?<=(?:query|key)_norm)\.scale$/, ".weight"],
  [/(?<=\.in_proj)_(?=weight$|bias$)/, "."],
  [/^text_projection$/, "text_projection.weight"],
];
/** OpenCLIP's projection is a bare matrix of inputs by outputs. */
export const TRANSPOSED_TENSOR = /^text_projection$/;

/** Brings the name of an adapter's module, with underscores for dots, to that of the model. */
export const MODULE_RESPELLINGS: readonly Respelling[] = [
  [/^text_model_/, ""],
  [/(?<=(?:query|key)_norm)_scale$/, ""],
  // Before it used PEFT, diffusers kept the factors in the attention's processor.
  [/(?<=self_attn_)to_(q|k|v|out)$/, "$1_proj"],
  [/_processor_(?=to_|add_)/, "_"],
  [/_to_out$/, "_to_out_0"],
  // So does the trainer of XLabs, for Flux.
  [/processor_(qkv|proj)_lora1$/, "img_attn_$1"],
  [/processor_(qkv|proj)_lora2$/, "txt_attn_$1"],
];

/** What PEFT and `torch.compile` put into the names of a model that they wrap. */
export const WRAPPERS = /(?<=^|\.)(?:base_model\.model|_orig_mod|base_layer|modules_to_save)\./g;

/** The key of the metadata in which diffusers keeps PEFT's settings, each with its component before it. */
export const DIFFUSERS_SETTINGS_KEY = "lora_adapter_metadata";

/** What a tensor is to its module. LyCORIS's factors go by their own names. */
export type TensorRole =
  | "down"
  | "up"
  | "mid"
  | "upBias"
  | "embeddingDown"
  | "embeddingUp"
  | "alpha"
  | "doraScale"
  | "magnitude"
  | "weightDiff"
  | "biasDiff"
  | "newWeight"
  | `hada_${"w1_a" | "w1_b" | "w2_a" | "w2_b" | "t1" | "t2"}`
  | `lokr_${"w1" | "w1_a" | "w1_b" | "w2" | "w2_a" | "w2_b" | "t1" | "t2"}`;

/** The ends of an adapter's names. PEFT may put the adapter's own name, such as `default`, before `weight`. */
const ENDINGS: readonly (readonly [end: RegExp, role: TensorRole])[] = [
  [/(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|(?<=_lora[12])\.)down\.weight$/, "down"],
  [/(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|(?<=_lora[12])\.)up\.weight$/, "up"],
  [/\.lora_A(?:(?:\.\w+)?\.weight)?$/, "down"],
  [/\.lora_B(?:(?:\.\w+)?\.weight)?$/, "up"],
  [/\.lora_B(?:\.\w+)?\.bias$/, "upBias"],
  [/\.lora_mid\.weight$/, "mid"],
  [/\.lora_embedding_A(?:\.\w+)?$/, "embeddingDown"],
  [/\.lora_embedding_B(?:\.\w+)?$/, "embeddingUp"],
  [/\.lora_magnitude_vector(?:\.\w+){0,2}$/, "magnitude"],
  [/\.alpha$/, "alpha"],
  [/\.dora_scale$/, "doraScale"],
  [/\.(?:diff|w_norm)$/, "weightDiff"],
  [/\.(?:diff_b|b_norm)$/, "biasDiff"],
  [/\.set_weight$/, "newWeight"],
];
const LYCORIS_ENDING = /\.(hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t[12]))$/;

/** The module that the tensor `name` of an adapter is for, and its role there, if its ending is known. */
export function splitEnding(name: string): { module: string; role: TensorRole } | undefined {
  const factor = LYCORIS_ENDING.exec(name);
  if (factor) return { module: name.slice(0, factor.index), role: factor[1] as TensorRole };
  const [end, role] = ENDINGS.find(([end]) => end.test(name)) ?? [];
  return role && { module: name.replace(end!, ""), role };
}

/** Whether PEFT or mlx-lm names a factor so. They keep its scale in a configuration, which may have been lost. */
export function isPeftFactor(name: string): boolean {
  return /\.lora_(?:embedding_)?[AB](?:\.|$)/i.test(name);
}

/** Whether kohya's scripts name a tensor so. They keep each scale in the file. */
export function isKohyaTensor(name: string): boolean {
  return /^lora_(?:unet|te\d?|transformer)_|\.(?:lora_down\.weight|lora_up\.weight|diff|diff_b)$/.test(name);
}
