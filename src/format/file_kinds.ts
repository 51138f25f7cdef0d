// What loaders take a file for, by its name.

/** Endings that promise weights in a format other than safetensors. */
export const OTHER_WEIGHTS_NAME: RegExp =
  /\.(gguf|ggml|bin|pt2?|pth|ckpt|pkl|pickle|joblib|np[yz]|onnx|onnx_data|ort|h5|hdf5|keras|msgpack|pb|tflite|mlmodel|pdparams|nemo|ot|distcp|engine)$/i;
/** Endings of programs and their source. */
export const CODE_NAME: RegExp =
  /\.(py[cdow]?|ipynb|sh|bash|ps1|bat|js|mjs|ts|so(\.\d+)*|dll|dylib|exe|whl|egg|c|cc|cpp|cu)$/i;

/** What transformers, diffusers and PEFT call their pickles. */
export const USUAL_PICKLES: readonly string[] = [
  "pytorch_model.bin",
  "diffusion_pytorch_model.bin",
  "adapter_model.bin",
  "pytorch_model_fsdp.bin",
];

/** The name at the end of a path, of any platform, or of a URL. */
export function lastStepOf(path: string): string {
  return path.split(/[/\\]/).at(-1)!;
}

/** Whether `name` promises weights, in any format. */
export function isWeightsName(name: string): boolean {
  return /\.(safetensors|sft)$/i.test(name) || OTHER_WEIGHTS_NAME.test(name);
}

/** Whether a file starts as safetensors does, damaged or not. `head` has one character per byte. */
export function startsAsSafetensors(head: string): boolean {
  return /^[^]{4}\0{4}\s*\{/.test(head);
}

/** Whether a file starts as weights in some format do. */
export function startsAsWeights(head: string): boolean {
  // deno-lint-ignore no-control-regex
  return startsAsSafetensors(head) || /^(?:PK\x03\x04|\x93NUMPY|\x80[\x02-\x05]|GGUF|\x89HDF)/.test(head);
}

/** Names that promise a list of SHA-256 digests. */
export const CHECKSUMS_NAME: RegExp = /\.sha256(sum)?$|^sha256sums?(\.txt)?$/i;

/** Whether `name` may be such a list. Some of its names are also used for other hashes. */
export function isChecksumList(name: string): boolean {
  return CHECKSUMS_NAME.test(name) || /^(checksums?|hashes|sha256)(\.txt)?$/i.test(name);
}

/** One rank's file of a distributed checkpoint in safetensors: the rank, counted from 1, and then the usual name of a shard. */
export const RANK_SHARD_NAME: RegExp = /^shard-(\d+)-model-\d+-of-\d+\.safetensors$/;

const TRAINING_STATE =
  /^(?:optimizer|optim|scheduler|scaler|sampler|rng_state|random_states|training_args|training_state|trainer_state|extra_state)(?:[._-].*)?\.(?:pt|pth|bin|pkl|safetensors)$|_optim_states\.pt$|^(?:trainer_state\.json|fsdp_config\.json|zero_to_\w+\.py|latest)$|^events\.out\.tfevents\.|\.(?:distcp|metadata)$/;

/** Whether `name` is that of a file which only serves to resume or to follow a training run. */
export function isTrainingState(name: string): boolean {
  return TRAINING_STATE.test(name);
}
