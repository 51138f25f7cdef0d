// What the names of tensors say about quantization. A name alone is only a hint: grouping.ts also uses dtypes and the
// other tensors of the layer.

/** What a companion is to its weight. */
export type Role =
  /** The factors that the weight's values are multiplied by. */
  | "scale"
  /** A further term, such as a zero point. It covers the weight as the scale does, or has one element. */
  | "term"
  /** One number for the layer's inputs or outputs. The weight's values do not depend on it. */
  | "activation"
  /** Tells a loader that the weight is quantized, or how. */
  | "marker"
  | "unknown";

/** The usual names of a layer's main tensor. */
export const WEIGHT_LEAF: RegExp = /^(?:weight|kernel)$/;
/** Names that only packed weights have, whatever dtype they are labelled with. */
export const PACKED_LEAF: RegExp = /^(?:qweight|q_weight|weight_packed|W_q|_weight_qdata|weight(?:\._data)+)$/;
/** bitsandbytes' records, which show that the `weight` beside them is packed. */
export const PACKING_RECORD: RegExp = /^weight\.(?:absmax|quant_map|quant_state\..*)$/s;
/** Tensors that mean the same beside a quantized weight as beside any other. */
export const ORDINARY_LEAF: RegExp = /(?:^|[._])bias$|^(?:running_mean|running_var|num_batches_tracked)$/;
/** Words that quantizers use for what they store beside a weight. */
export const QUANTIZER_WORD: RegExp = /scale|zero|amax|absmax|quant|codebook|offset|(?:^|[._])(?:lut|zp|SCB)$/;
/** Integer tensors that are data or tables, and not weights. */
export const TABLE_WORD: RegExp = /mask|ind(?:ex|ices)|(?:^|_)id[sx]?$|pos|image|pixel|label|token|count|step/;
/** ComfyUI's older marker, which stands for all scaled weights under its prefix. */
export const MODEL_MARKER = "scaled_fp8";

const WEIGHT_PARAMETER =
  /(?:^|[._])(?:weight(?:_global)?_scales?(?:_inv|_2)?|q?scale_weight|weight\._scale)$|(?:^|\.)(?:(?:nested_)?(?:absmax|quant_map)|SCB|comfy_quant)$/;
const ACTIVATION_PARAMETER =
  /(?:^|[._])(?:(?:input|output|act|activation)(?:_global)?_(?:scales?(?:_inv|_2|_ub)?|zero_point)|weight_scale_ub|scale_input|qscale_act)$/;
/** What quantizes the KV cache, or attention's other inputs. ModelOpt's affine cache has `k_proj.k_bias`. */
const CACHE_PARAMETER = /(?:^|\.)(?:(?:[qkv]|kv|prob)_(?:(?:global_)?scale|zero_point)|([kv])_proj\.\1_bias)$/;
/**
 * Parts of a name that belong to a layer's own tensor, as `weight.` does in `weight.absmax`, and do not start a nested
 * layer.
 */
const INNER_STEP = /(?<=^|\.)(?:weight|(?:weight|input|output)_quantizer)\./;

/** The prefix of `name` that names its layer, with the final dot. The rest of the name is called its leaf. */
export function moduleOf(name: string): string {
  return name.slice(0, INNER_STEP.exec(name)?.index ?? name.lastIndexOf(".") + 1);
}

/** What follows the module in a tensor's name. */
export function leafOf(name: string): string {
  return name.slice(moduleOf(name).length);
}

/**
 * Whether `name` is that of a tensor which only quantized weights have, such as `weight_scale`, and unlike
 * `logit_scale`.
 */
export function isWeightParameter(name: string): boolean {
  return WEIGHT_PARAMETER.test(name);
}

/** Whether `name` is that of a scale for a layer's inputs, its outputs or its cache. */
export function isActivationParameter(name: string): boolean {
  return ACTIVATION_PARAMETER.test(name) || isCacheParameter(name);
}

/** Whether `name` is one that quantizers give to a scale of the KV cache. A learned parameter may have it too. */
export function isCacheParameter(name: string): boolean {
  return CACHE_PARAMETER.test(name);
}

/** The role of the tensor `leaf` in its layer. `stem` is what the names of the weight's own tensors start with. */
export function roleOf(leaf: string, stem: string, isSingle: boolean): Role {
  if (isActivationParameter(leaf)) return isSingle ? "activation" : "unknown";
  if (leaf === "comfy_quant" || leaf === "weight_format") return "marker";
  const ending = leaf.startsWith(stem) ? leaf.slice(stem.length) : "";
  if (/^(?:[._]scales?|_scale_inv|_weight_scale)$/.test(ending) || /^(?:q?scale_weight|scales?|SCB)$/.test(leaf)) {
    return "scale";
  }
  return /^_(?:zero_point|offset|(?:weight_)?scale_2|global_scale)$/.test(ending) || leaf === "biases"
    ? "term"
    : "unknown";
}

/** A test for the names that may belong to the same weight as one of `wanted`, for when the dtypes are not known. */
export function mayAccompany(wanted: readonly string[]): (name: string) => boolean {
  const owners = wanted.filter((name) => !ORDINARY_LEAF.test(name));
  const modules = new Set(owners.map(moduleOf));
  const hasTopWeight = owners.some((name) => WEIGHT_LEAF.test(name) || PACKED_LEAF.test(name));
  const parents = new Set(owners.map((name) => name.endsWith(".weight") ? moduleOf(name) : `${name}.`));
  return (name) => {
    const module = moduleOf(name);
    if (ORDINARY_LEAF.test(name)) return false;
    if (name.endsWith(MODEL_MARKER) || [module, ...parentsOf(module)].some((prefix) => parents.has(prefix))) {
      return true;
    }
    return modules.has(module) && (module !== "" || hasTopWeight || QUANTIZER_WORD.test(name));
  };
}

/**
 * The parent and the grandparent of `module`, if it has them. A layer's rotation matrices are nested at most that deep.
 */
export function parentsOf(module: string): string[] {
  const above = (inner: string): string => inner.slice(0, inner.slice(0, -1).lastIndexOf(".") + 1);
  return [above(module), above(above(module))].filter((parent) => parent !== "");
}

/** The name that a companion takes when its weight is renamed, if their names have enough in common to say. */
export function followRename(companion: string, weight: { from: string; to: string }): string | undefined {
  const { from, to } = weight;
  let shared = 0;
  while (shared < from.length && from[shared] === companion[shared]) shared++;
  const ending = from.slice(shared);
  return to.endsWith(ending) ? to.slice(0, to.length - ending.length) + companion.slice(shared) : undefined;
}

/** The name that the values of a packed weight have in the unquantized model. */
export function decodedNameOf(name: string): string {
  return name.replace(/(?<=^|\.)(?:qweight|weight_packed)$/, "weight").replace(/_blocks$/, "");
}
