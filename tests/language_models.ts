// The folders of tiny language models that can be written as GGUF.
import { serialize } from "../mod.ts";
import { wavy } from "./small_models.ts";

/** The characters that stand for the 256 bytes in a byte-level vocabulary. */
const BYTES = Array.from({ length: 324 }, (_, code) => code)
  .filter((code) => code > 32 && (code < 127 || code > 160) && code !== 173)
  .map((code) => String.fromCodePoint(code));
const TOKENS = [...BYTES, "ab", "<|endoftext|>"];
const TOKENIZER = {
  added_tokens: [{ id: 257, content: TOKENS[257], special: true }],
  pre_tokenizer: { type: "ByteLevel", add_prefix_space: false, use_regex: true },
  model: { type: "BPE", vocab: Object.fromEntries(TOKENS.map((token, id) => [token, id])), merges: ["a b"] },
};

/** A Llama with two heads, of which one has keys. */
export function llamaTensors({ width = 32, blocks = 1 } = {}) {
  const shapes = {
    "input_layernorm": [width],
    "post_attention_layernorm": [width],
    "self_attn.q_proj": [width, width],
    "self_attn.k_proj": [width / 2, width],
    "self_attn.v_proj": [width / 2, width],
    "self_attn.o_proj": [width, width],
    "mlp.gate_proj": [width, width],
    "mlp.up_proj": [width, width],
    "mlp.down_proj": [width, width],
  };
  const tensors = { "model.embed_tokens.weight": wavy([TOKENS.length, width]), "model.norm.weight": wavy([width]) };
  for (let block = 0; block < blocks; block++) {
    for (const [layer, shape] of Object.entries(shapes)) tensors[`model.layers.${block}.${layer}.weight`] = wavy(shape);
  }
  return tensors;
}

export const llamaConfig = ({ width = 32, blocks = 1 } = {}) => ({
  model_type: "llama",
  hidden_size: width,
  intermediate_size: width,
  num_hidden_layers: blocks,
  num_attention_heads: 2,
  num_key_value_heads: 1,
  tie_word_embeddings: true,
});

export const languageFolder = (name, tensors = llamaTensors(), config = llamaConfig()) => ({
  [`${name}/model.safetensors`]: serialize(tensors),
  [`${name}/config.json`]: JSON.stringify(config),
  [`${name}/tokenizer.json`]: new TextEncoder().encode(JSON.stringify(TOKENIZER)),
  [`${name}/tokenizer_config.json`]: JSON.stringify({ eos_token: TOKENS[257] }),
});
