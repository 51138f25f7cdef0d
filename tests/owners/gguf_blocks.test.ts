// Our encoders against ggml's, by ggml's own decoders.
import assert from "node:assert/strict";
import { test } from "node:test";
import { open } from "../../mod.ts";
import { ggmlLibrary } from "../../tools/llama_cpp.ts";
import { BLOCK_TYPES, distance, encode, samples, typeNamed } from "../gguf_blocks.ts";
import { f32 } from "../support.ts";
import { smol } from "./real_model.ts";

const SHAPE = [128, 512];

const DECODER = { parameters: ["buffer", "buffer", "i64"], result: "void" };
// The library aborts if it is loaded a second time.
const { symbols: ggml } = Deno.dlopen(ggmlLibrary(), {
  ggml_quantize_chunk: { parameters: ["i32", "buffer", "buffer", "i64", "i64", "i64", "pointer"], result: "usize" },
  ...Object.fromEntries(BLOCK_TYPES.map((type) => [type, { ...DECODER, name: `dequantize_row_q${type.slice(1)}` }])),
});

function realWeights() {
  using model = open(smol(), { mmap: false });
  return [...model.keys()].filter((name) => /embed|layers\.(0|11|29)\..*_proj/.test(name))
    .map((name) => [name, f32(SHAPE, model.get(name).to("F32").data.subarray(0, SHAPE[0] * SHAPE[1]))]);
}

const TENSORS = [...samples(SHAPE), ...realWeights()];

for (const type of BLOCK_TYPES) {
  const isSearched = type.endsWith("K");
  test(`${type} has ${isSearched ? "at most 1.01 times the error" : "the values"} of ggml_quantize_chunk`, () => {
    const { id, blockValues, blockBytes } = typeNamed(type);
    const count = SHAPE[0] * SHAPE[1];

    function theirsOf({ data }) {
      const bytes = new Uint8Array(count / blockValues * blockBytes);
      ggml.ggml_quantize_chunk(id, data, bytes, 0n, ...SHAPE.map(BigInt), null);
      return bytes;
    }

    function decoded(bytes) {
      const values = new Float32Array(count);
      ggml[type](bytes, values, BigInt(count));
      return values;
    }

    const again = ["decoded before", f32(SHAPE, decoded(theirsOf(TENSORS[0][1])))];
    for (const [name, tensor] of [...TENSORS, again]) {
      const [ours, theirs] = [encode(tensor, type), theirsOf(tensor)].map(decoded);
      const errors = [ours, theirs].map((values) => distance(tensor.data, values));
      assert(isSearched ? errors[0] <= 1.01 * errors[1] : distance(ours, theirs) === 0, `${name}: ${errors}`);
    }
  });
}
