// GPT-2 in plain TypeScript, straight from the mapped file: no weight is copied.
//
//   deno run -A examples/gpt2.ts FOLDER "Once upon a time" [TOKENS]
//
// FOLDER has model.safetensors, config.json, tokenizer.json and tokenizer_config.json of openai-community/gpt2.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { Tokenizer } from "@huggingface/tokenizers";
import { bind, defineSchema, open, type Tensor } from "../mod.ts";

const norm = { weight: { dtype: "F32", shape: ["width"] }, bias: { dtype: "F32", shape: ["width"] } } as const;
const dense = <const In extends string, const Out extends string>(inputs: In, outputs: Out) =>
  ({ weight: { dtype: "F32", shape: [inputs, outputs] }, bias: { dtype: "F32", shape: [outputs] } }) as const;

const GPT2 = defineSchema({
  tokens: { $name: "wte.weight", dtype: "F32", shape: ["vocabulary", "width"] },
  places: { $name: "wpe.weight", dtype: "F32", shape: ["context", "width"] },
  h: {
    $repeat: "layers",
    $each: {
      ln_1: norm,
      attn: {
        c_attn: dense("width", "3*width"),
        c_proj: dense("width", "width"),
        mask: { $name: "bias", $optional: true, shape: [1, 1, "context", "context"] },
      },
      ln_2: norm,
      mlp: { c_fc: dense("width", "inner"), c_proj: dense("inner", "width") },
    },
  },
  ln_f: norm,
  head: { $name: "lm_head.weight", tiedTo: "wte.weight", dtype: "F32", shape: ["vocabulary", "width"] },
});

type Layer = { readonly weight: Tensor<"F32">; readonly bias: Tensor<"F32"> };

const [folder, prompt = "Once upon a time", count = "20"] = process.argv.slice(2);
const readJson = (name: string) => JSON.parse(readFileSync(join(folder, name), "utf8"));
const { n_head: heads, layer_norm_epsilon: epsilon, eos_token_id: endOfText } = readJson("config.json");
const tokenizer = new Tokenizer(readJson("tokenizer.json"), readJson("tokenizer_config.json"));

using model = open(folder);
const { weights, dimensions: { width, vocabulary, context } } = bind(model, GPT2);
/** For each layer and each earlier token: its query, key and value. */
const past = weights.h.map((): Float32Array[] => []);

/** GPT-2's file is misaligned, so `data` would make a copy. A `DataView` reads at any address. */
function floats({ bytes }: Tensor<"F32">): DataView {
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
}

function row(tensor: Tensor<"F32">, index = 0): Float32Array {
  const values = floats(tensor);
  const length = tensor.shape.at(-1)!;
  return new Float32Array(length).map((_, i) => values.getFloat32(4 * (index * length + i), true));
}

function add(left: Float32Array, right: Float32Array): Float32Array {
  return left.map((value, i) => value + right[i]);
}

function normalize(x: Float32Array, { weight, bias }: Layer): Float32Array {
  const mean = x.reduce((sum, value) => sum + value) / width;
  const gains = row(weight);
  const deviation = Math.sqrt(x.reduce((sum, value) => sum + (value - mean) ** 2, 0) / width + epsilon);
  return add(x.map((value, i) => (value - mean) / deviation * gains[i]), row(bias));
}

function project(x: Float32Array, { weight, bias }: Layer): Float32Array {
  const matrix = floats(weight);
  const y = row(bias);
  for (let i = 0; i < x.length; i++) {
    const start = 4 * i * y.length;
    for (let j = 0; j < y.length; j++) y[j] += x[i] * matrix.getFloat32(start + 4 * j, true);
  }
  return y;
}

function attend(tokens: readonly Float32Array[]): Float32Array {
  const size = width / heads;
  const y = new Float32Array(width);
  for (let start = 0; start < width; start += size) {
    const query = tokens.at(-1)!.subarray(start, start + size);
    const scores = tokens.map((other) =>
      query.reduce((sum, q, i) => sum + q * other[width + start + i], 0) / Math.sqrt(size)
    );
    const most = Math.max(...scores);
    const shares = scores.map((score) => Math.exp(score - most));
    const total = shares.reduce((a, b) => a + b);
    for (const [t, other] of tokens.entries()) {
      for (let i = start; i < start + size; i++) y[i] += shares[t] / total * other[2 * width + i];
    }
  }
  return y;
}

function gelu(x: number): number {
  return x / 2 * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3)));
}

function feed(token: number): Float32Array {
  let x = add(row(weights.tokens, token), row(weights.places, past[0].length));
  for (const [i, { ln_1, attn, ln_2, mlp }] of weights.h.entries()) {
    past[i].push(project(normalize(x, ln_1), attn.c_attn));
    x = add(x, project(attend(past[i]), attn.c_proj));
    x = add(x, project(project(normalize(x, ln_2), mlp.c_fc).map(gelu), mlp.c_proj));
  }
  return normalize(x, weights.ln_f);
}

function likeliest(x: Float32Array): number {
  const matrix = floats(weights.head);
  let best = 0;
  let bestScore = -Infinity;
  for (let token = 0; token < vocabulary; token++) {
    const start = 4 * token * width;
    let score = 0;
    for (let i = 0; i < width; i++) score += x[i] * matrix.getFloat32(start + 4 * i, true);
    if (score > bestScore) {
      best = token;
      bestScore = score;
    }
  }
  return best;
}

const ids: number[] = prompt === "" ? [endOfText] : tokenizer.encode(prompt).ids;
if (ids.length + Number(count) > context) throw new RangeError(`The model takes ${context} tokens in all.`);
ids.slice(0, -1).forEach(feed);
for (let left = Number(count); left > 0; left--) ids.push(likeliest(feed(ids.at(-1)!)));
console.log(`${tokenizer.decode(ids)}\n\nTokens: ${ids.join(" ")}`);
