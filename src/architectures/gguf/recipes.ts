// Which type llama.cpp gives each tensor under a scheme, when it quantizes with no calibration.

/** A choice of types for the tensors of a GGUF file. */
export type GgufScheme = "BF16" | "F16" | "Q8_0" | "Q6_K" | "Q5_K_M" | "Q4_K_M" | "Q4_0";

/** The types that a scheme can choose. */
export type RecipeType = "BF16" | "F16" | "Q8_0" | "Q6_K" | "Q5_K" | "Q4_K" | "Q5_1" | "Q5_0" | "Q4_0";

/** For each scheme: the type of most tensors, and its `general.file_type`. */
export const GGUF_SCHEMES: Readonly<Record<GgufScheme, { readonly type: RecipeType; readonly fileType: number }>> = {
  BF16: { type: "BF16", fileType: 32 },
  F16: { type: "F16", fileType: 1 },
  Q8_0: { type: "Q8_0", fileType: 7 },
  Q6_K: { type: "Q6_K", fileType: 18 },
  Q5_K_M: { type: "Q5_K", fileType: 17 },
  Q4_K_M: { type: "Q4_K", fileType: 15 },
  Q4_0: { type: "Q4_0", fileType: 2 },
};

/** What the choice depends on, apart from the tensor. */
export interface RecipeModel {
  readonly architecture: string;
  readonly blocks: number;
  readonly experts: number;
  readonly heads: number;
  readonly keyHeads: number;
  /** Whether the embeddings serve as the output layer too. */
  readonly isTied: boolean;
}

/** The type of a K-quant whose blocks of 256 do not divide a row. */
const FALLBACKS: Partial<Record<RecipeType, RecipeType>> = { Q4_K: "Q5_0", Q5_K: "Q5_1", Q6_K: "Q8_0" };

/** The type for the tensor `name`, or `undefined` for one that is never quantized: a vector, a bias or a router. */
export function recipeTypeOf(
  { name, shape }: { name: string; shape: readonly number[] },
  scheme: GgufScheme,
  model: RecipeModel,
): RecipeType | undefined {
  if (shape.length < 2 || !name.endsWith(".weight") || /(?:_norm|ffn_gate_inp)\.weight$/.test(name)) return undefined;
  if (scheme === "BF16" || scheme === "F16") return scheme;
  const columns = shape.at(-1)!;
  if (columns % 32 !== 0) return "F16";
  const type = preferredType(name, scheme, model);
  return columns % 256 === 0 ? type : FALLBACKS[type] ?? type;
}

function preferredType(name: string, scheme: GgufScheme, model: RecipeModel): RecipeType {
  const { type } = GGUF_SCHEMES[scheme];
  const isOutput = name === "output.weight" || (model.isTied && name === "token_embd.weight");
  if (isOutput) return type === "Q8_0" ? type : "Q6_K";

  const [, block, layer] = /^blk\.(\d+)\.(\w+)\./.exec(name) ?? [];
  const hasMoreBits = scheme.endsWith("_M") && isSensitive(Number(block), model.blocks);
  // With eight experts, as in Mixtral, attention is a small part of the model.
  const isLikeMixtral = model.experts === 8;
  if (layer === "attn_v" || layer === "attn_qkv") {
    if (isLikeMixtral) return "Q8_0";
    if (hasMoreBits) return "Q6_K";
    return type === "Q4_K" && is70B(model) ? "Q5_K" : type;
  }
  if (layer === "attn_k" && isLikeMixtral) return "Q8_0";
  if (layer === "attn_output" && isLikeMixtral && type === "Q4_K") return "Q5_K";
  return layer?.startsWith("ffn_down") && hasMoreBits ? "Q6_K" : type;
}

/** The first and the last eighth of the blocks, and every third one between them. */
function isSensitive(block: number, blocks: number): boolean {
  const eighth = Math.floor(blocks / 8);
  return block < eighth || block >= Math.floor(7 * blocks / 8) || (block - eighth) % 3 === 2;
}

/** llama.cpp knows the size by the number of blocks. Llama 65B has as many, and no shared keys. */
function is70B({ architecture, blocks, heads, keyHeads }: RecipeModel): boolean {
  return blocks === 80 && (architecture === "qwen2" || (architecture === "llama" && heads !== keyHeads));
}
