import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { Tensor } from "../../mod.ts";
import { Job } from "../../src/engine/job.ts";
import { wholePiece } from "../../src/engine/task.ts";
import { TUNING } from "../../src/engine/tuning.ts";
import { summarize } from "../../src/engine/workload.ts";
import { encodedAs, repackedMxfp4 } from "../../src/formats/gguf/encode.ts";
import { evaluateInto } from "../../src/tensor/evaluate.ts";
import { bytesAt } from "../../src/tensor/expression.ts";
import { strided } from "../../src/tensor/view.ts";
import { eagerPool, onWorkers } from "../engine/jobs.ts";
import { BLOCK_TYPES, bytesOf, decode, distance, encode, leafOf, samples, typeNamed } from "../gguf_blocks.ts";
import { assertSameBytes, f32, noise } from "../support.ts";

const FLOAT_TYPES = ["F32", "F16", "BF16"];
const SAMPLES = new Map(samples([8, 512]));
const NORMAL = SAMPLES.get("normal");
const rowOf = (length, values) => f32([1, length], Array.from({ length }, (_, i) => values[i] ?? 0));

test("each type's error on normal values is what its bits allow", () => {
  const bounds = { Q8_0: 0.0056, Q6_K: 0.0172, Q5_K: 0.036, Q4_K: 0.0715, Q5_1: 0.039, Q5_0: 0.044, Q4_0: 0.088 };
  const size = distance(NORMAL.data, new Float32Array(NORMAL.data.length));
  for (const type of BLOCK_TYPES) {
    const error = distance(NORMAL.data, decode(encode(NORMAL, type), type)) / size;
    assert(error < bounds[type], `${type}: ${error}`);
  }
});

test("Q8_0 rounds a half away from zero", () => {
  const bytes = encode(rowOf(32, [127, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, -126.5]), "Q8_0");
  assert.deepEqual([...new Int8Array(bytes.buffer, 0, 11)], [0, 0x3c, 127, 1, -1, 2, 3, -3, 0, -127, 0]);
});

test("Q4_0 gives the code 0 to the first of the largest magnitudes, and packs the halves of a block together", () => {
  const bytes = encode(rowOf(32, { 0: 8, 1: -8, 2: 2.5, 16: -1, 17: 3 }), "Q4_0");
  assert.deepEqual([...bytes.subarray(0, 6)], [0, 0xbc, 0x90, 0x5f, 0x86, 0x88]);
});

test("values that lie on a type's grid are kept, and zeros too", () => {
  const grids = { Q6_K: [-32, 64], Q5_K: [0, 32], Q4_K: [0, 16], Q5_1: [-7, 32], Q5_0: [-16, 32], Q4_0: [-8, 16] };
  for (const [type, [first, count]] of Object.entries(grids)) {
    const step = type.endsWith("K") ? 63 / 64 : 1;
    const codeAt = (i) => [0, count - 1][i % 16] ?? i * 7 % count;
    const values = Array.from({ length: 512 }, (_, i) => i < 256 ? step * (first + codeAt(i)) : 0);
    assert.equal(distance(values, decode(encode(f32([1, 512], values), type), type)), 0, type);
  }
});

test("the bytes do not depend on the dtype of equal values, nor on the range that is asked for", () => {
  const narrow = NORMAL.to("BF16");
  for (const type of [...BLOCK_TYPES, ...FLOAT_TYPES]) {
    const whole = encode(narrow, type);
    for (const dtype of ["F32", "F64"]) assertSameBytes(encode(narrow.to(dtype), type), whole, `${dtype} as ${type}`);
    const part = new Uint8Array(777);
    evaluateInto(part, encodedAs(leafOf(narrow), type, "w"), 301, (source) => source);
    assertSameBytes(part, whole.subarray(301, 1078), type);
  }
});

test("a tensor may be any whole number of blocks", () => {
  for (const type of BLOCK_TYPES) {
    const { blockValues, blockBytes } = typeNamed(type);
    const three = f32([3, blockValues], NORMAL.data.subarray(0, 3 * blockValues));
    assert.deepEqual(encodedAs(leafOf(three), type, "w").shape, [3, blockBytes]);
    assertSameBytes(encode(three, type), encode(NORMAL, type).subarray(0, 3 * blockBytes), type);
    assert.equal(encode(f32([0, blockValues], []), type).length, 0);
    assert.throws(() => encode(rowOf(blockValues + 16, []), type), /a row must be a multiple of/);
  }
});

test("a float is rounded once", () => {
  const wide = new Tensor(
    "F64",
    [3],
    Float64Array.of(1 + 2 ** -11 + 2 ** -40, 1 + 2 ** -8 + 2 ** -40, -65519.99999999),
  );
  assert.deepEqual([...new Uint16Array(encode(wide, "F16").buffer)], [0x3c01, 0x3c04, 0xfbff]);
  assert.deepEqual([...new Uint16Array(encode(wide, "BF16").buffer)], [0x3f80, 0x3f81, 0xc780]);
  for (const from of FLOAT_TYPES) {
    for (const to of FLOAT_TYPES) assertSameBytes(encode(NORMAL.to(from), to), NORMAL.to(from).to(to).bytes);
  }
});

test("a NaN or an infinity is refused, wherever it is", () => {
  for (const type of [...BLOCK_TYPES, ...FLOAT_TYPES]) {
    for (const dtype of [...FLOAT_TYPES, "F64"]) {
      for (const [at, value] of [[0, NaN], [45, Infinity], [254, -Infinity], [511, NaN]]) {
        const tensor = rowOf(512, { [at]: value }).to(dtype);
        assert.throws(() => encode(tensor, type), { code: "non-finite", tensor: "w" }, `${dtype} as ${type}`);
      }
    }
  }
});

test("a value or a scale that overflows F16 is refused, and a smaller one is not", () => {
  const steps = { F16: 1, Q8_0: 127, Q6_K: 4096, Q5_K: 63, Q4_K: 63, Q5_1: 1, Q5_0: 16, Q4_0: 8 };
  for (const [type, count] of Object.entries(steps)) {
    for (const value of [-80000 * count, 1e11, -3e38]) {
      assert.throws(() => encode(rowOf(256, { 200: value }), type), { code: "non-finite", tensor: "w" }, type);
    }
    assert.doesNotThrow(() => encode(rowOf(256, { 200: -60000 * count }), type), type);
  }
});

test("MXFP4 is repacked without loss, also from every other row", () => {
  const blocks = noise("U8", [4, 3, 16]);
  const scales = new Tensor("U8", [4, 3], Uint8Array.from({ length: 12 }, (_, i) => 120 + i));
  const magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6];
  const expected = Array.from({ length: 384 }, (_, i) => {
    const code = blocks.bytes[i >> 1] >> 4 * (i % 2) & 15;
    return (code > 7 ? -1 : 1) * magnitudes[code % 8] * 2 ** (scales.bytes[i >> 5] - 127);
  });
  const whole = repackedMxfp4(leafOf(blocks), leafOf(scales), "w");
  assert.deepEqual(whole.shape, [4, 51]);
  assert.equal(distance(expected, decode(bytesOf(whole), "MXFP4")), 0);

  const even = repackedMxfp4(
    strided(leafOf(blocks), [2, 3, 16], [96, 16, 1]),
    strided(leafOf(scales), [2, 3], [6, 1]),
    "w",
  );
  assertSameBytes(bytesOf(even), bytesOf(whole).filter((_, i) => i % 102 < 51));

  scales.bytes[11] = 255;
  assert.throws(() => bytesOf(whole), { code: "non-finite", tensor: "w" });
});

test("the bytes are the same on every runtime and processor", () => {
  const hash = createHash("sha256");
  for (const type of BLOCK_TYPES) for (const tensor of SAMPLES.values()) hash.update(encode(tensor, type));
  assert.equal(hash.digest("hex"), "1446892b94731be4681b9f085b1fe8a706620fba924c7bb97b9115b292b9606d");
});

test("a search counts as enough work to start a worker for a small model, and workers give the same bytes", async () => {
  const small = bytesAt(new Uint8Array(), 0, { dtype: "BF16", shape: [2048, 2048], byteLength: 2 ** 23 });
  const workOf = (type) => summarize({ expressions: [encodedAs(small, type, "w")] }).workBytes;
  assert(workOf("Q4_K") >= TUNING.threadBytes && workOf("Q8_0") < TUNING.threadBytes);

  using _ = await eagerPool();
  const expression = encodedAs(leafOf(NORMAL), "Q4_K", "w");
  const targets = Array.from({ length: 64 }, () => new Uint8Array(expression.byteLength));
  using job = new Job({ expressions: [expression] }, {});
  await onWorkers("encoding", () => job.fill(targets.map((bytes) => ({ bytes, pieces: [wholePiece(expression)] }))));
  for (const bytes of targets) assertSameBytes(bytes, encode(NORMAL, "Q4_K"));
});
