// Multiplies a row of ones by a matrix in ONNX Runtime, and saves the result. The weights are an input of the graph, so
// one session serves any version of them.
//
//   deno run -A examples/onnx.ts gpt2 h.0.mlp.c_fc.weight sums.safetensors
import process from "node:process";
import * as ort from "onnxruntime-web";
import { open, save, type Tensor } from "../mod.ts";

/** ONNX Runtime takes typed arrays. BF16 and FP8 have none, and this graph computes in F32. */
function toOnnx(tensor: Tensor): ort.Tensor {
  return new ort.Tensor("float32", tensor.dtype === "F32" ? tensor.data : tensor.to("F32").data, tensor.shape);
}

/** The bytes of an ONNX file for `y = x @ w`. A real program would load an exported one. */
function matMulGraph(): Uint8Array {
  // Protocol buffers, for fields that are shorter than 128 bytes.
  const number = (field: number, value: number): number[] => [field << 3, value];
  const message = (
    field: number,
    ...parts: number[][]
  ): number[] => [field << 3 | 2, parts.flat().length, ...parts.flat()];
  const text = (field: number, value: string): number[] => message(field, [...new TextEncoder().encode(value)]);
  const floats = (field: number, name: string): number[] =>
    message(field, text(1, name), message(2, message(1, number(1, 1))));
  const node = message(1, text(1, "x"), text(1, "w"), text(2, "y"), text(4, "MatMul"));
  const graph = message(7, node, text(2, "linear"), floats(11, "x"), floats(11, "w"), floats(12, "y"));
  return Uint8Array.from([...number(1, 8), ...graph, ...message(8, number(2, 17))]);
}

const [path, name, output] = process.argv.slice(2);
using model = open(path);
const w = toOnnx(model.get(name));
const x = new ort.Tensor(new Float32Array(w.dims[0]).fill(1), [1, w.dims[0]]);

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(matMulGraph());
const { y } = await session.run({ x, w });
await session.release();

await save(output, { sums: y });
console.log(open(output).get("sums"));
