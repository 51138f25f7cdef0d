// Values of several kinds, and their way into GGUF's blocks and back.
import { encodedAs } from "../src/formats/gguf/encode.ts";
import { GGML_TYPES } from "../src/formats/gguf/types.ts";
import { applied } from "../src/tensor/apply.ts";
import { evaluateInto } from "../src/tensor/evaluate.ts";
import { bytesAt, rawBytesAt } from "../src/tensor/expression.ts";
import { f32 } from "./support.ts";

export const BLOCK_TYPES = ["Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q5_1", "Q5_0", "Q4_0"];

export function typeNamed(name) {
  const [id, type] = [...GGML_TYPES].find(([, type]) => type.name === name);
  return { id, ...type };
}

export const leafOf = ({ dtype, shape, bytes }) => bytesAt(bytes, 0, { dtype, shape, byteLength: bytes.length });

export function bytesOf(expression) {
  const bytes = new Uint8Array(expression.byteLength);
  evaluateInto(bytes, expression, 0, (source) => source);
  return bytes;
}

export const encode = (tensor, type) => bytesOf(encodedAs(leafOf(tensor), type, "w"));

export function decode(bytes, type) {
  const { decoder: [kernel, ...numbers], blockValues, blockBytes } = typeNamed(type);
  const shape = [bytes.length / blockBytes * blockValues];
  const input = rawBytesAt(bytes, 0, bytes.length);
  const values = applied(kernel, [[input, blockBytes]], { shape, numbers, unitBytes: 4 * blockValues });
  return new Float32Array(bytesOf(values).buffer);
}

export function distance(values, others) {
  return Math.sqrt(values.reduce((sum, value, i) => sum + (value - others[i]) ** 2, 0));
}

/** For each kind, its value at the index `i`. They use only exact operations, so they are the same on every runtime. */
const KINDS = {
  "normal": ({ normal }) => 0.02 * normal(),
  "uniform": ({ uniform }) => uniform() - 0.5,
  "heavy tails": ({ normal, uniform }) => 0.01 * normal() / Math.sqrt(uniform() + 1e-4),
  "outliers": ({ normal, uniform }) => normal() * (uniform() < 0.004 ? 2 : 0.02),
  "huge outliers": ({ normal }, i) => normal() * (i % 256 === 77 ? 300 : 0.02),
  "uneven groups": ({ normal }, i) => normal() / (1 + (i >> 5) % 11 * 9),
  "zero blocks": ({ normal }, i) => (i >> 5) % 3 && (i >> 8) % 4 ? 0.02 * normal() : 0,
  "sparse": ({ normal, uniform }) => uniform() < 0.1 ? normal() : 0,
  "small": ({ normal }) => 1e-4 * normal(),
  "tiny": ({ normal }) => 2e-6 * normal(),
  "vanishing": ({ normal }) => 1e-39 * normal(),
  "large": ({ normal }) => 5000 * normal(),
  "positive": ({ normal }) => 0.02 * Math.abs(normal()),
  "negative": ({ normal }) => -0.02 * Math.abs(normal()),
  "near 1": ({ normal }) => 1 + 0.02 * normal(),
  "near -1": ({ normal }) => -1 + 0.02 * normal(),
  "few levels": ({ normal }) => Math.max(-8, Math.min(7, Math.round(3 * normal()))) * 0.013,
  "three levels": ({ uniform }) => Math.round(2 * uniform() - 1) * 0.37,
  "constant groups": (_, i) => ((i >> 5) * 37 % 101 - 50) * 0.013,
};

/** A tensor of each kind, as `[kind, tensor]`. */
export function samples(shape) {
  let state = 1;
  function uniform() {
    state = state * 48271 % 0x7fffffff;
    return state / 0x7fffffff;
  }
  function normal() {
    let sum = -6;
    for (let i = 0; i < 12; i++) sum += uniform();
    return sum;
  }
  const length = shape.reduce((a, b) => a * b);
  return Object.entries(KINDS).map(([kind, valueAt]) => [
    kind,
    f32(shape, Array.from({ length }, (_, i) => valueAt({ uniform, normal }, i))),
  ]);
}
