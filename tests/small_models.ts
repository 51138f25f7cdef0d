// Small models under the names that transformers saves, and what their configurations declare.
import { readFileSync } from "node:fs";
import { deserialize, serialize } from "../mod.ts";
import { f32 } from "./support.ts";

export const modelOf = (tensors, metadata) => deserialize(serialize(tensors, { metadata }));
export const wavy = (shape, size = 1) =>
  f32(shape, Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => size * Math.sin(i * i)));
export const configIn = (folder) => JSON.parse(readFileSync(`${folder}/config.json`, "utf8"));

/** A matrix for each of `layers` under `start`. */
export const layersUnder = (start, layers, shape = [128, 128]) =>
  Object.fromEntries(layers.split(" ").map((layer) => [`${start}${layer}.weight`, wavy(shape)]));

export const attention = (block, shape) => layersUnder(`${block}self_attn.`, "q_proj k_proj v_proj o_proj", shape);

export function llama(width = 128) {
  const block = (start) => ({
    ...attention(start, [128, width]),
    ...layersUnder(`${start}mlp.`, "gate_proj up_proj", [128, width]),
    ...layersUnder(`${start}mlp.`, "down_proj"),
  });
  return { "model.embed_tokens.weight": wavy([8, width]), ...block("model.layers.0."), ...block("model.layers.1.") };
}

export const MIXTRAL = {
  ...attention("model.layers.0."),
  "model.layers.0.block_sparse_moe.gate.weight": wavy([2, 128]),
  ...layersUnder("model.layers.0.block_sparse_moe.experts.", "0.w1 0.w2 0.w3 1.w1 1.w2 1.w3"),
};

export const folderOf = (name, tensors, config) => ({
  [`${name}/model.safetensors`]: serialize(tensors),
  [`${name}/config.json`]: JSON.stringify(config),
});

export const adapterFiles = (folder, tensors, settings = {}) => ({
  [`${folder}/adapter_model.safetensors`]: serialize(
    Object.entries(tensors).map(([name, tensor]) => [`base_model.model.${name}`, tensor]),
  ),
  [`${folder}/adapter_config.json`]: JSON.stringify({ peft_type: "LORA", r: 1, lora_alpha: 2, ...settings }),
});

/** The test that compressed-tensors makes of a folder's `ignore`. */
export function ignoredIn(folder) {
  const { ignore } = configIn(folder).quantization_config;
  return (layer) =>
    ignore.some((entry) => entry.startsWith("re:") ? new RegExp(`^${entry.slice(3)}`).test(layer) : entry === layer);
}
