// Packed weights, built here from their layouts. `tests/owners` compares with the libraries that own the formats.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import fc from "fast-check";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { openRemote } from "../../src/remote.ts";
import { raw } from "../checkpoints.ts";
import { gguf } from "../distributed.ts";
import { serve } from "../server.ts";
import { assertSameTensors, f32, noise, SEEDED, workplace } from "../support.ts";

const ROWS = 32;
const COLUMNS = 128;
const GROUP = 32;
const GROUPS = COLUMNS / GROUP;
const FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6];
const code = (row, column) => (row * 5 + column * 7 + (column >> 3)) % 16;
const zero = (row, group) => 1 + (row + 3 * group) % 14;
const scale = (row, group) => 2 ** ((row + group) % 5 - 2);
const fp4 = (code) => code < 8 ? FP4[code] : -FP4[code - 8];
const grid = (rows, columns, valueAt) =>
  Array.from({ length: rows * columns }, (_, i) => valueAt(Math.floor(i / columns), i % columns));
const matrix = (rows, columns, valueAt, dtype = "F32") => f32([rows, columns], grid(rows, columns, valueAt)).to(dtype);
/** Each element has `count` nibbles, the first in the lowest bits. */
const packed = (dtype, [rows, columns], nibbleAt) => {
  const count = dtype.endsWith("32") ? 8 : 2;
  const word = (i, j) => [...Array(count).keys()].reduce((sum, k) => sum | nibbleAt(i, j, k) << 4 * k, 0);
  return new Tensor(
    dtype,
    [rows, columns],
    new Uint8Array((count === 8 ? Int32Array : Uint8Array).from(grid(rows, columns, word)).buffer),
  );
};
const json = (value) => new Tensor("U8", [JSON.stringify(value).length], Buffer.from(JSON.stringify(value)));
const flat = (tensor) => tensor.reshape([-1]);
const groupOf = (column) => Math.floor(column / GROUP);
const shuffled = (column) => column * 3 % GROUPS;

const BYTES = packed("U8", [ROWS, COLUMNS / 2], (row, j, k) => code(row, 2 * j + k));
const WORDS = (dtype) => packed(dtype, [ROWS, COLUMNS / 8], (row, j, k) => code(row, 8 * j + k));
const SCALES = matrix(ROWS, GROUPS, scale);
const EXPONENTS = matrix(ROWS, GROUPS, (row, group) => 127 + Math.log2(scale(row, group)), "U8");
const TURNED_SCALES = matrix(GROUPS, ROWS, (group, row) => scale(row, group), "F16");
const AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7];
const gptq = (less, indexOf) => ({
  qweight: packed("I32", [COLUMNS / 8, ROWS], (i, row, k) => code(row, 8 * i + k)),
  qzeros: packed("I32", [GROUPS, ROWS / 8], (group, j, k) => zero(8 * j + k, group) - less),
  scales: TURNED_SCALES,
  g_idx: flat(matrix(1, COLUMNS, (_, column) => indexOf(column), "I32")),
});
const integer = (row, column, group = groupOf(column)) => (code(row, column) - zero(row, group)) * scale(row, group);
const float = (row, column) => fp4(code(row, column)) * scale(row, groupOf(column));
const NV_SCALES = matrix(ROWS, 2 * GROUPS, (row, half) => 4 * scale(row, half >> 1), "F8_E4M3");

/** The tensors of a layer, its configuration, and its values. */
const FORMATS = {
  "compressed-tensors INT4": [
    {
      weight_packed: WORDS("I32"),
      weight_scale: SCALES,
      weight_zero_point: packed("I32", [ROWS / 8, GROUPS], (i, group, k) => zero(8 * i + k, group)),
      weight_shape: f32([2], [ROWS, COLUMNS]).to("I64"),
    },
    { quant_method: "compressed-tensors" },
    integer,
  ],
  "GPTQ INT4": [gptq(1, groupOf), { quant_method: "gptq", desc_act: false }, integer],
  "GPTQ INT4, second version, reordered": [gptq(0, shuffled), {
    quant_method: "gptq",
    checkpoint_format: "gptq_v2",
    desc_act: true,
  }, (row, column) => integer(row, column, shuffled(column))],
  "AWQ INT4": [
    {
      qweight: packed("I32", [COLUMNS, ROWS / 8], (column, j, k) => code(8 * j + AWQ_ORDER[k], column)),
      qzeros: packed("I32", [GROUPS, ROWS / 8], (group, j, k) => zero(8 * j + AWQ_ORDER[k], group)),
      scales: TURNED_SCALES,
    },
    { quant_method: "awq", version: "GEMM" },
    integer,
  ],
  "MLX INT4": [
    {
      weight: WORDS("U32"),
      scales: SCALES,
      biases: matrix(ROWS, GROUPS, (row, group) => -zero(row, group) * scale(row, group)),
    },
    { bits: 4, group_size: GROUP },
    integer,
  ],
  "bitsandbytes FP4": [
    {
      weight: packed("U8", [ROWS, COLUMNS / 2], (row, j, k) => code(row, 2 * j + 1 - k)).reshape([-1, 1]),
      "weight.absmax": flat(SCALES),
      "weight.quant_map": f32([16], [...Array(16).keys()].map(fp4)),
      "weight.quant_state.bitsandbytes__fp4": json({ blocksize: GROUP, shape: [ROWS, COLUMNS] }),
    },
    { quant_method: "bitsandbytes" },
    float,
  ],
  "compressed-tensors MXFP4": [{ weight_packed: BYTES, weight_scale: EXPONENTS }, {
    quant_method: "compressed-tensors",
  }, float],
  "compressed-tensors NVFP4": [{ weight_packed: BYTES, weight_scale: NV_SCALES, weight_global_scale: f32([1], [4]) }, {
    quant_method: "compressed-tensors",
  }, float],
  "ModelOpt NVFP4": [
    { weight: BYTES, weight_scale: NV_SCALES, weight_scale_2: f32([], [0.25]), input_scale: f32([], [3]) },
    { quant_method: "modelopt" },
    float,
  ],
  "DeepSeek MXFP4": [
    {
      weight: new Tensor("I8", BYTES.shape, BYTES.bytes),
      scale: new Tensor("F8_E8M0", EXPONENTS.shape, EXPONENTS.bytes),
    },
    { quant_method: "fp8" },
    float,
  ],
};

function filesOf(layer, section) {
  const tensors = Object.entries(layer).map(([leaf, tensor]) => [`l.${leaf}`, tensor]);
  return {
    "m/model.safetensors": serialize(tensors),
    "m/config.json": Buffer.from(JSON.stringify({ quantization_config: section })),
  };
}

for (const [title, [layer, section, valueAt]] of Object.entries(FORMATS)) {
  test(`${title} is decoded whole, in slices, by rank and from a server`, async () => {
    using at = workplace();
    const files = filesOf(layer, section);
    const expected = matrix(ROWS, COLUMNS, valueAt);
    at.put(files);
    using model = open(at("m"), { mmap: false });
    assertSameTensors(await model.read({ dequantize: true }), { "l.weight": expected });
    const specs = [[30, 2, -3], [5, 100, 7]];
    assertSameTensors(await model.read({ dequantize: true, slices: { "l.weight": specs }, dtype: "F16" }), {
      "l.weight": expected.slice(...specs).to("F16"),
    });
    await using server = await serve(files);
    assertSameTensors(await (await openRemote(server.url("m/model.safetensors"))).read({ dequantize: true }), {
      "l.weight": expected,
    });

    for (const axis of [0, 1]) {
      const cut = (worldSize) => model.select({ split: { rank: 1, worldSize, axis } });
      const share = axis === 0 ? [[16]] : [null, [64]];
      if (axis === 1 && title.endsWith("reordered")) {
        assert.throws(() => cut(2), { code: "scaled-weight", message: /any order/ });
      } else {
        await save(at("rank"), cut(2));
        for (const rank of [cut(2), open(at("rank"), { mmap: false })]) {
          assertSameTensors(await rank.read({ dequantize: true }), { "l.weight": expected.slice(...share) });
        }
      }
    }
    assert.throws(() => model.select({ split: { rank: 1, worldSize: 16, axis: 1 } }), { code: "scaled-weight" });
    const { totals, described } = at.json("inspect m");
    assert.deepEqual([totals.parameters, described[0].rows[0]], [ROWS * COLUMNS, [
      "Scheme",
      `${title.split(",")[0]} (1)`,
    ]]);
  });
}

test("GPTQ's zero point of 0 wraps around, in its own field or, from GPTQModel, through the word", async () => {
  using at = workplace();
  const zeroOf = (row) => [0, 5, 0, 0, 1, 15, 8, 0][row % 8];
  const byField = packed("I32", [GROUPS, ROWS / 8], (_, j, k) => (zeroOf(8 * j + k) + 15) % 16);
  const byWord = packed("I32", [GROUPS, ROWS / 8], (_, j, k) => zeroOf(8 * j + k));
  byWord.data.set(byWord.data.map((word) => word - 0x11111111));
  const expected = matrix(
    ROWS,
    COLUMNS,
    (row, column) => (code(row, column) - zeroOf(row)) * scale(row, groupOf(column)),
  );
  for (const [qzeros, meta] of [[byField], [byWord, { quantizer: ["gptqmodel:5.0.0"] }]]) {
    at.put(filesOf({ ...gptq(1, groupOf), qzeros }, { quant_method: "gptq", meta }));
    const decoded = await open(at("m"), { mmap: false }).read({ dequantize: true });
    assert.deepEqual(decoded.get("l.weight").data, expected.data);
  }
});

test("a layout that the file and its configuration do not settle is refused with the cause", async () => {
  using at = workplace();
  const [gptq] = FORMATS["GPTQ INT4"];
  const [integers] = FORMATS["compressed-tensors INT4"];
  const { weight_zero_point: _, ...symmetric } = integers;
  for (
    const [layer, section, message] of [
      [gptq, undefined, /only its config.json says how/],
      [gptq, { quant_method: "gptq", checkpoint_format: "marlin" }, /"marlin"/],
      [gptq, { quant_method: "auto-round", packing_format: "auto_round:itrex" }, /"auto_round:itrex"/],
      [gptq, { quant_method: "marlin" }, /"marlin"/],
      [{ ...gptq, g_idx: flat(matrix(1, COLUMNS, () => GROUPS, "I32")) }, { quant_method: "gptq" }, /no scale for/],
      [{ ...gptq, extra: SCALES }, { quant_method: "gptq" }, /"l.extra"/],
      [FORMATS["AWQ INT4"][0], { quant_method: "awq", version: "gemv" }, /"gemv"/],
      [FORMATS["AWQ INT4"][0], { quant_method: "gptq" }, /qweight is I32/],
      [FORMATS["MLX INT4"][0], undefined, /gives its bits/],
      [FORMATS["MLX INT4"][0], { bits: 8, group_size: GROUP }, /scales is F32/],
      [FORMATS["ModelOpt NVFP4"][0], undefined, /ComfyUI/],
      [symmetric, { config_groups: { a: { weights: { symmetric: false } } } }, /zero point, which is missing/],
      [integers, { transform_config: { hadamard: 1 } }, /rotated/],
    ]
  ) {
    at.put(filesOf(layer, section));
    await assert.rejects(open(at("m"), { mmap: false }).read({ dequantize: true }), { code: "scaled-weight", message });
  }
});

test("a packed weight with a tensor of any other dtype or shape is decoded or refused, and nothing else", async () => {
  const lengths = fc.array(fc.constantFrom(0, 1, 2, 3, GROUPS, 16, ROWS, 64, COLUMNS), { maxLength: 3 });
  const dtypes = fc.option(fc.constantFrom("U8", "I8", "I32", "U32", "I64", "F16", "F32", "F8_E4M3", "F8_E8M0"));
  await fc.assert(
    fc.asyncProperty(
      fc.constantFrom(...Object.values(FORMATS)),
      fc.nat(),
      dtypes,
      fc.option(lengths),
      async ([layer, section], pick, dtype, shape) => {
        const leaves = Object.keys(layer);
        const leaf = leaves[pick % leaves.length];
        const tensors = Object.entries({
          ...layer,
          [leaf]: noise(dtype ?? layer[leaf].dtype, shape ?? layer[leaf].shape),
        });
        const metadata = { quantization_config: JSON.stringify(section) };
        const model = deserialize(serialize(tensors.map(([leaf, tensor]) => [`l.${leaf}`, tensor]), { metadata }));
        await model.read({ dequantize: true }).catch((error) =>
          assert.match(`${error.code}`, /scaled-weight|out-of-range/, error.stack)
        );
      },
    ),
    { ...SEEDED, numRuns: 3000 },
  );
});

test("gpt-oss's experts are decoded to their transposes", async () => {
  using at = workplace();
  at.put(
    filesOf({ up_blocks: BYTES.reshape([2, 16, GROUPS, 16]), up_scales: EXPONENTS.reshape([2, 16, GROUPS]) }, {
      quant_method: "mxfp4",
    }),
  );
  const expected = matrix(2 * COLUMNS, 16, (i, output) => float(16 * Math.floor(i / COLUMNS) + output, i % COLUMNS));
  assertSameTensors(await open(at("m")).read({ dequantize: true }), { "l.up": expected.reshape([2, COLUMNS, 16]) });
});

test("GGUF's blocks are decoded on request, and the commands look at the values", () => {
  using at = workplace();
  const half = raw(new Float16Array([0.5]));
  const nibbles = raw(Uint8Array.from({ length: 16 }, (_, i) => i + 16 * (15 - i)));
  const expected = f32([1, 32], [...Array(32).keys()].map((i) => 0.5 * ((i < 16 ? i : 31 - i) - 8)));
  at.put({
    "m.gguf": gguf({}, [["q", [1, 32], 2, half + nibbles]]),
    "iq.gguf": gguf({}, [["q", [1, 256], 16, "\0".repeat(66)]]),
    plain: serialize({ q: expected }),
  });
  assertSameTensors(openCheckpoint(at("m.gguf"), { dequantize: true }), { q: expected });
  assert.equal(at.json("stats m.gguf --dequantize").tensors[0].max, 3.5);
  assert.equal(at.json("show m.gguf q[0,0] --dequantize").values, -4);
  assert.equal(at.json("audit m.gguf --dequantize").numbers.tensors, 1);
  at.cli("diff m.gguf plain --dequantize --ignore-metadata");
  assert.match(at.cli("cast m.gguf --dtype F16 -o out", 1), /Q4_0.*--dequantize/);
  assert.match(at.cli("cast iq.gguf --dequantize --dtype F16 -o out", 1), /IQ2_XXS, which we do not decode/);
});
