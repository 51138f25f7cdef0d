// The model types that are written as GGUF, as build 9222 of llama.cpp loads them. family.ts says what the fields mean.

import type { GgufFamily, SizeName, TensorRules, TensorTransform } from "./family.ts";

/** The tensors outside the blocks. */
export const OUTER_TENSORS = {
  "token_embd.weight": { from: "embed_tokens.weight", shape: ["vocabulary", "hidden"] },
  "output_norm.weight": { from: "norm.weight", shape: ["hidden"] },
  "output.weight": { from: "lm_head.weight", shape: ["vocabulary", "hidden"], isOptional: true },
} as const satisfies TensorRules;
/** What the names of a block start with, before its number. */
export const BLOCKS = "layers";
/** What old checkpoints store, and every loader computes anew. */
export const RECOMPUTED = /\.rotary_emb\.inv_freq$/;

/** The rules for a layer's weight, and for its bias if it `must` or `may` have one. */
function layer(
  name: string,
  from: string,
  shape: readonly SizeName[],
  { bias, transform }: { bias?: "must" | "may"; transform?: TensorTransform } = {},
): TensorRules {
  const biasRule = { from: `${from}.bias`, shape: [shape[0]], transform, isOptional: bias === "may" };
  return {
    [`${name}.weight`]: { from: `${from}.weight`, shape, transform },
    ...bias && { [`${name}.bias`]: biasRule },
  };
}

function attention(options: { bias?: "must" | "may"; transform?: TensorTransform } = {}): TensorRules {
  return {
    ...layer("attn_q", "self_attn.q_proj", ["queries", "hidden"], options),
    ...layer("attn_k", "self_attn.k_proj", ["keys", "hidden"], options),
    ...layer("attn_v", "self_attn.v_proj", ["keys", "hidden"], { bias: options.bias }),
    ...layer("attn_output", "self_attn.o_proj", ["hidden", "queries"], { bias: options.bias }),
  };
}

function feedForward(bias?: "may"): TensorRules {
  return {
    ...layer("ffn_gate", "mlp.gate_proj", ["inner", "hidden"], { bias }),
    ...layer("ffn_up", "mlp.up_proj", ["inner", "hidden"], { bias }),
    ...layer("ffn_down", "mlp.down_proj", ["hidden", "inner"], { bias }),
  };
}

const NORMS: TensorRules = {
  ...layer("attn_norm", "input_layernorm", ["hidden"]),
  ...layer("ffn_norm", "post_attention_layernorm", ["hidden"]),
};
const HEAD_NORMS: TensorRules = {
  ...layer("attn_q_norm", "self_attn.q_norm", ["head"]),
  ...layer("attn_k_norm", "self_attn.k_norm", ["head"]),
};
const EXPANDING: readonly SizeName[] = ["experts", "expertInner", "hidden"];
const EXPERTS: TensorRules = {
  ...layer("ffn_gate_inp", "mlp.gate", ["experts", "hidden"]),
  "ffn_gate_exps.weight": { from: "mlp.experts.gate_up_proj", shape: EXPANDING, projection: 0 },
  "ffn_up_exps.weight": { from: "mlp.experts.gate_up_proj", shape: EXPANDING, projection: 1 },
  "ffn_down_exps.weight": { from: "mlp.experts.down_proj", shape: ["experts", "hidden", "expertInner"], projection: 0 },
};

const LLAMA: GgufFamily = {
  architecture: "llama",
  block: { ...NORMS, ...attention({ bias: "may", transform: "pairRows" }), ...feedForward("may") },
  defaults: {
    hidden_size: 4096,
    intermediate_size: 11008,
    num_hidden_layers: 32,
    num_attention_heads: 32,
    max_position_embeddings: 2048,
    rms_norm_eps: 1e-6,
    rope_theta: 1e4,
  },
  assumes: { hidden_act: "silu", is_causal: true, partial_rotary_factor: 1 },
  ropeTypes: ["default", "dynamic", "linear", "yarn", "llama3"],
  keys: ["vocab_size", "rope.dimension_count"],
  statesHeadSize: "always",
};

const MISTRAL: GgufFamily = {
  ...LLAMA,
  defaults: {
    ...LLAMA.defaults,
    intermediate_size: 14336,
    num_key_value_heads: 8,
    max_position_embeddings: 131072,
    sliding_window: 4096,
  },
};

const QWEN2: GgufFamily = {
  ...LLAMA,
  architecture: "qwen2",
  block: {
    ...NORMS,
    ...attention(),
    ...layer("attn_q", "self_attn.q_proj", ["hidden", "hidden"], { bias: "must" }),
    ...layer("attn_k", "self_attn.k_proj", ["keys", "hidden"], { bias: "must" }),
    ...layer("attn_v", "self_attn.v_proj", ["keys", "hidden"], { bias: "must" }),
    ...feedForward(),
  },
  defaults: {
    ...LLAMA.defaults,
    intermediate_size: 22016,
    num_key_value_heads: 32,
    max_position_embeddings: 32768,
    use_sliding_window: false,
  },
  ropeTypes: ["default", "dynamic", "linear", "yarn"],
  keys: [],
  statesHeadSize: "ifGiven",
};

const QWEN3: GgufFamily = {
  ...QWEN2,
  architecture: "qwen3",
  block: { ...NORMS, ...attention(), ...HEAD_NORMS, ...feedForward() },
  defaults: { ...QWEN2.defaults, head_dim: 128 },
};

const QWEN3_MOE: GgufFamily = {
  ...QWEN2,
  architecture: "qwen3moe",
  block: { ...NORMS, ...attention(), ...HEAD_NORMS, ...EXPERTS },
  defaults: {
    ...QWEN2.defaults,
    hidden_size: 2048,
    intermediate_size: 6144,
    num_hidden_layers: 24,
    num_key_value_heads: 4,
    moe_intermediate_size: 768,
    num_experts: 128,
    num_experts_per_tok: 8,
    norm_topk_prob: false,
  },
  assumes: { ...QWEN2.assumes, norm_topk_prob: true, decoder_sparse_step: 1, mlp_only_layers: [] },
  keys: ["expert_feed_forward_length"],
};

const QWEN2_VL: GgufFamily = {
  ...QWEN2,
  architecture: "qwen2vl",
  defaults: { max_position_embeddings: 32768, rms_norm_eps: 1e-5, rope_theta: 1e6, use_sliding_window: false },
  keys: ["rope.dimension_sections"],
};

const QWEN3_VL: GgufFamily = {
  ...QWEN3,
  architecture: "qwen3vl",
  defaults: { head_dim: 128, max_position_embeddings: 128000, rms_norm_eps: 1e-6, rope_theta: 5e5 },
  keys: ["rope.dimension_sections", "n_deepstack_layers"],
};

const GEMMA_NORM = { transform: "addOne" } as const;

/**
 * By the `model_type` of the language model. A key with a slash is for such a model inside the type before the slash,
 * where llama.cpp has another name for it.
 */
export const GGUF_FAMILIES: ReadonlyMap<string, GgufFamily> = new Map<string, GgufFamily>([
  ["llama", LLAMA],
  ["mistral", MISTRAL],
  ["mistral3/mistral", { ...MISTRAL, architecture: "mistral3" }],
  ["mixtral", {
    ...LLAMA,
    block: { ...NORMS, ...attention({ transform: "pairRows" }), ...EXPERTS },
    defaults: {
      ...MISTRAL.defaults,
      rms_norm_eps: 1e-5,
      rope_theta: 1e6,
      sliding_window: null,
      num_local_experts: 8,
      num_experts_per_tok: 2,
    },
    statesHeadSize: "ifGiven",
  }],
  ["smollm3", {
    ...LLAMA,
    architecture: "smollm3",
    block: { ...NORMS, ...attention({ transform: "pairRows" }), ...feedForward() },
    defaults: {
      ...LLAMA.defaults,
      hidden_size: 2048,
      num_hidden_layers: 36,
      num_attention_heads: 16,
      num_key_value_heads: 4,
      max_position_embeddings: 32768,
      rope_theta: 2e6,
      use_sliding_window: false,
    },
    assumes: { ...LLAMA.assumes, no_rope_layer_interval: 4 },
    ropeTypes: QWEN2.ropeTypes,
    keys: [...LLAMA.keys, "attention.rope_pattern"],
    statesHeadSize: "ifGiven",
    noRopePeriod: 4,
  }],
  ["qwen2", QWEN2],
  ["qwen2_vl", QWEN2_VL],
  ["qwen2_vl_text", QWEN2_VL],
  ["qwen2_5_vl", QWEN2_VL],
  ["qwen2_5_vl_text", QWEN2_VL],
  ["qwen3", QWEN3],
  ["qwen3_vl_text", QWEN3_VL],
  ["qwen3_moe", QWEN3_MOE],
  ["qwen3_vl_moe_text", {
    ...QWEN3_MOE,
    architecture: "qwen3vlmoe",
    defaults: { max_position_embeddings: 128000, rms_norm_eps: 1e-6, rope_theta: 5e5 },
    keys: [...QWEN3_MOE.keys, ...QWEN3_VL.keys],
  }],
  ["gemma3_text", {
    architecture: "gemma3",
    block: {
      ...attention(),
      ...feedForward(),
      ...layer("attn_norm", "input_layernorm", ["hidden"], GEMMA_NORM),
      ...layer("post_attention_norm", "post_attention_layernorm", ["hidden"], GEMMA_NORM),
      ...layer("ffn_norm", "pre_feedforward_layernorm", ["hidden"], GEMMA_NORM),
      ...layer("post_ffw_norm", "post_feedforward_layernorm", ["hidden"], GEMMA_NORM),
      ...layer("attn_q_norm", "self_attn.q_norm", ["head"], { transform: "addOneToQueries" }),
      ...layer("attn_k_norm", "self_attn.k_norm", ["head"], GEMMA_NORM),
    },
    outer: layer("output_norm", "norm", ["hidden"], GEMMA_NORM),
    defaults: {
      hidden_size: 2304,
      intermediate_size: 9216,
      num_hidden_layers: 26,
      num_attention_heads: 8,
      num_key_value_heads: 4,
      head_dim: 256,
      max_position_embeddings: 131072,
      rms_norm_eps: 1e-6,
      rope_theta: 1e6,
      rope_local_base_freq: 1e4,
      query_pre_attn_scalar: 256,
      sliding_window: 4096,
    },
    assumes: {
      hidden_activation: "gelu_pytorch_tanh",
      attn_logit_softcapping: null,
      use_bidirectional_attention: false,
      is_causal: true,
      partial_rotary_factor: 1,
    },
    ropeTypes: QWEN2.ropeTypes,
    keys: ["attention.sliding_window", "final_logit_softcapping"],
    statesHeadSize: "always",
    windowPeriod: 6,
    blocksScaledByWidth: 62,
  }],
  ["phi3", {
    architecture: "phi3",
    block: {
      ...NORMS,
      ...layer("attn_qkv", "self_attn.qkv_proj", ["queriesKeysValues", "hidden"]),
      ...layer("attn_output", "self_attn.o_proj", ["hidden", "hidden"]),
      ...layer("ffn_up", "mlp.gate_up_proj", ["doubleInner", "hidden"]),
      ...layer("ffn_down", "mlp.down_proj", ["hidden", "inner"]),
    },
    defaults: {
      ...LLAMA.defaults,
      hidden_size: 3072,
      intermediate_size: 8192,
      max_position_embeddings: 4096,
      original_max_position_embeddings: 4096,
      rms_norm_eps: 1e-5,
    },
    assumes: { hidden_act: "silu", is_causal: true },
    ropeTypes: ["default", "longrope"],
    keys: ["rope.dimension_count", "rope.scaling.original_context_length", "attention.sliding_window"],
    statesHeadSize: "never",
  }],
  ["gpt_oss", {
    architecture: "gpt-oss",
    block: {
      ...layer("attn_norm", "input_layernorm", ["hidden"]),
      ...layer("post_attention_norm", "post_attention_layernorm", ["hidden"]),
      ...attention({ bias: "must" }),
      "attn_sinks.weight": { from: "self_attn.sinks", shape: ["heads"] },
      ...layer("ffn_gate_inp", "mlp.router", ["experts", "hidden"], { bias: "must" }),
      "ffn_gate_exps.weight": { from: "mlp.experts.gate_up_proj", shape: EXPANDING, transform: "evenOutputs" },
      "ffn_up_exps.weight": { from: "mlp.experts.gate_up_proj", shape: EXPANDING, transform: "oddOutputs" },
      "ffn_down_exps.weight": { from: "mlp.experts.down_proj", shape: ["experts", "hidden", "expertInner"] },
      "ffn_gate_exps.bias": {
        from: "mlp.experts.gate_up_proj_bias",
        shape: ["experts", "expertInner"],
        transform: "evenOutputs",
      },
      "ffn_up_exps.bias": {
        from: "mlp.experts.gate_up_proj_bias",
        shape: ["experts", "expertInner"],
        transform: "oddOutputs",
      },
      "ffn_down_exps.bias": { from: "mlp.experts.down_proj_bias", shape: ["experts", "hidden"] },
    },
    defaults: {
      hidden_size: 2880,
      intermediate_size: 2880,
      num_hidden_layers: 36,
      num_attention_heads: 64,
      num_key_value_heads: 8,
      head_dim: 64,
      num_local_experts: 128,
      num_experts_per_tok: 4,
      max_position_embeddings: 131072,
      rms_norm_eps: 1e-5,
      rope_theta: 1.5e5,
      rope_parameters: { rope_type: "yarn", factor: 32, truncate: false, original_max_position_embeddings: 4096 },
      sliding_window: 128,
    },
    assumes: { swiglu_limit: 7, swiglu_alpha: 1.702, is_causal: true, partial_rotary_factor: 1 },
    ropeTypes: QWEN2.ropeTypes,
    keys: ["attention.sliding_window", "expert_feed_forward_length"],
    statesHeadSize: "always",
    windowPeriod: 2,
    needsOutput: true,
  }],
]);
