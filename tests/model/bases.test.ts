// ComfyUI's and ModelOpt's layouts, odd widths of bits, and scales that dequantizing must not leave behind. The weights
// are built here from the descriptions of the layouts. `tests/owners` compares with the libraries that own them.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { existsSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { deserialize, open, serialize, Tensor } from "../../mod.ts";
import { isConv1d } from "../../src/architectures/conv1d.ts";
import { MODEL_TYPES } from "../../src/architectures/model_types.ts";
import { rowIn } from "../../src/architectures/row.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { quantize } from "../../src/ops/mod.ts";
import { openRemote } from "../../src/remote.ts";
import { raw } from "../checkpoints.ts";
import { gguf } from "../distributed.ts";
import { serve } from "../server.ts";
import { wavy } from "../small_models.ts";
import { assertSameTensors, f32, valuesOf, workplace } from "../support.ts";

const refusal = (message) => ({ code: "scaled-weight", message });
const FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6];
const fp4 = (code) => code < 8 ? FP4[code] : -FP4[code - 8];
const signed = (code) => code < 8 ? code : code - 16;
const code = (row, column) => 1 + (row * 5 + column * 7 + (column >> 3)) % 15;
const scale = (row, group) => 2 ** ((row + 2 * group + (row >> 5)) % 5 - 2);
const range = (length) => [...Array(length).keys()];
const matrix = (rows, columns, valueAt, dtype = "F32") =>
  f32([rows, columns], range(rows).flatMap((row) => range(columns).map((column) => valueAt(row, column)))).to(dtype);
const relabelled = ({ shape, bytes }, dtype) => new Tensor(dtype, shape, bytes);
const marker = (value) => new Tensor("U8", [JSON.stringify(value).length], Buffer.from(JSON.stringify(value)));
const inLayer = (tensors) => Object.fromEntries(Object.entries(tensors).map(([leaf, tensor]) => [`l.${leaf}`, tensor]));
const modelOf = (layer, section) =>
  deserialize(serialize(inLayer(layer), { metadata: section && { quantization_config: JSON.stringify(section) } }));
const decoded = async (model, name = "l.weight") => (await model.read({ dequantize: true })).get(name);
const assertValues = (actual, expected) => assertSameTensors({ tensor: actual }, { tensor: expected });
const MODELOPT = { quant_method: "modelopt" };

/** Scales in ComfyUI's tiles. */
function tiled(rows, groups, valueAt, dtype) {
  const [height, width] = [Math.ceil(rows / 128) * 128, Math.ceil(groups / 4) * 4];
  const values = Array(height * width).fill(0);
  for (const r of range(rows)) {
    for (const c of range(groups)) {
      values[512 * ((r >> 7) * width / 4 + (c >> 2)) + 16 * (r % 32) + 4 * (r % 128 >> 5) + c % 4] = valueAt(r, c);
    }
  }
  return f32([height, width], values).to(dtype);
}

/** A layer of `rows` by `columns` in NVFP4, padded to 144 by 80. */
function nvfp4(rows, columns, more) {
  const padded = (row, column) => row < rows && column < columns ? code(row, column) : 0;
  return modelOf({
    weight: matrix(144, 40, (row, j) => 16 * padded(row, 2 * j) + padded(row, 2 * j + 1), "U8"),
    weight_scale: relabelled(tiled(144, 5, scale, "F8_E4M3"), "U8"),
    weight_scale_2: f32([], [3]),
    comfy_quant: marker({ format: "nvfp4" }),
    ...more,
  });
}

test("ComfyUI's tiled formats lose their padding where the file gives the shape, and are refused where not", async () => {
  const expected = (rows, columns) => matrix(rows, columns, (r, c) => 3 * fp4(code(r, c)) * scale(r, c >> 4));
  assertValues(await decoded(nvfp4(144, 80)), expected(144, 80));
  assertValues(await decoded(nvfp4(130, 80, { bias: f32([130], range(130)) })), expected(130, 80));
  const comfy_quant = marker({ format: "nvfp4", orig_shape: [131, 79] });
  assertValues(await decoded(nvfp4(131, 79, { comfy_quant })), expected(131, 79));
  await assert.rejects(decoded(nvfp4(130, 80)), refusal(/last row holds zeros/));
  await assert.rejects(decoded(nvfp4(144, 79)), refusal(/last column holds zeros/));
  await assert.rejects(decoded(nvfp4(144, 80, { bias: f32([7], range(7)) })), refusal(/its bias/));
  assert(valuesOf(await decoded(nvfp4(0, 0))).every((value) => value === 0));
  assert.throws(() => nvfp4(144, 80).select({ split: { rank: 0, worldSize: 2, axis: 0 } }), refusal(/in tiles/));

  const mxfp8 = modelOf({
    weight: matrix(160, 160, code, "F8_E4M3"),
    weight_scale: tiled(160, 5, (row, group) => 127 + Math.log2(scale(row, group)), "U8"),
    comfy_quant: marker({ format: "mxfp8" }),
  });
  assertValues(await decoded(mxfp8), matrix(160, 160, (row, column) => code(row, column) * scale(row, column >> 5)));
});

test("ComfyUI's rotated formats are multiplied by its matrix, and are cut only between rotated groups", async () => {
  const entry = (size, i, j) => size === 1 ? 1 : entry(size / 4, i >> 2, j >> 2) * (i % 4 + j % 4 === 3 ? -0.5 : 0.5);
  const value = (row, column) => signed(code(row, column));
  const int4 = relabelled(matrix(4, 256, (row, j) => code(row, 2 * j) + 16 * code(row, 2 * j + 1), "U8"), "I8");
  for (
    const [size, weight, settings] of [
      [256, matrix(4, 512, value, "I8"), { format: "int8_tensorwise", convrot: true }],
      [4, matrix(4, 512, value, "I8"), { format: "int8_tensorwise", params: { convrot: true, convrot_groupsize: 4 } }],
      [64, int4, { format: "convrot_w4a4", convrot_groupsize: 64 }],
    ]
  ) {
    const weight_scale = matrix(4, 1, scale).reshape(weight === int4 ? [4] : [4, 1]);
    const model = modelOf({ weight, weight_scale, comfy_quant: marker(settings) });
    const expected = matrix(4, 512, (row, column) => {
      const j = column % size;
      return scale(row, 0) * range(size).reduce((sum, i) => sum + value(row, column - j + i) * entry(size, i, j), 0);
    });
    assertValues(await decoded(model), expected);
    const part = deserialize(serialize(model.select({ slices: { "l.weight": [[1, 3], [256, 512]] } })));
    assertValues(await decoded(part), expected.slice([1, 3], [256, 512]));
    assert.throws(() => model.select({ slices: { "l.weight": [null, [2, 258]] } }), refusal(/coded together/));
  }
});

test("COMFY_INT8 rotates the largest groups that fit, and leaves a width that none does", async () => {
  const block = "model.diffusion_model.blocks.0";
  const layers = [512, 320, 48, 40].map((width) => [`${block}.w${width}.weight`, wavy([4, width])]);
  const result = await (await quantize(deserialize(serialize(layers)), { scheme: "COMFY_INT8" })).read();
  const markers = [...result].filter(([name]) => name.endsWith("comfy_quant"))
    .map(([name, { bytes }]) => [name.split(".").at(-2), JSON.parse(Buffer.from(bytes)).convrot_groupsize]);
  assert.deepEqual(Object.fromEntries(markers), { w512: 256, w320: 64, w48: 16 });
});

/** Rows of `count` numbers, each row a stream of `bits` bits for each. */
function streams(rows, count, bits, valueAt) {
  const words = Math.ceil(count * bits / 32);
  const data = range(rows).flatMap((row) => {
    const stream = range(count).reduce((sum, i) => sum | BigInt(valueAt(row, i)) << BigInt(i * bits), 0n);
    return range(words).map((word) => Number(BigInt.asIntN(32, stream >> BigInt(32 * word))));
  });
  return new Tensor("I32", [rows, words], Int32Array.from(data));
}
const turned = ({ shape: [rows, columns], data, dtype }) =>
  new Tensor(dtype, [columns, rows], data.map((_, i) => data[i % rows * columns + Math.floor(i / rows)]));

test("integers of every width decode, in compressed-tensors and in auto-round, and are cut where words end", async () => {
  for (const bits of range(8).map((i) => i + 1)) {
    const own = (row, column) => (row * 37 + column * 101 + (column >> 2)) % 2 ** bits;
    const zero = (row, group) => (row * 11 + group) % 2 ** bits;
    const expected = (rows, columns) =>
      matrix(rows, columns, (r, c) => (own(r, c) - zero(r, c >> 5)) * scale(r, c >> 5));
    const compressed = (rows, columns) =>
      modelOf({
        weight_packed: streams(rows, columns, bits, own),
        weight_scale: matrix(rows, Math.ceil(columns / 32), scale),
        weight_zero_point: turned(streams(Math.ceil(columns / 32), rows, bits, (group, row) => zero(row, group))),
        weight_shape: new Tensor("I32", [2], Int32Array.of(rows, columns)),
      }, { quant_method: "compressed-tensors", config_groups: { a: { weights: { num_bits: bits, group_size: 32 } } } });
    const autoRound = (packing_format, less) =>
      modelOf({
        qweight: turned(streams(64, 64, bits, own)),
        qzeros: streams(2, 64, bits, (group, row) => (zero(row, group) + 2 ** bits - less) % 2 ** bits),
        scales: turned(matrix(64, 2, scale)),
      }, { quant_method: "auto-round", packing_format, bits: 4, group_size: 128 });
    for (const [rows, columns] of [[13, 75], [3, 5]]) {
      assertValues(await decoded(compressed(rows, columns)), expected(rows, columns));
    }
    const others = bits > 1 ? [autoRound("auto_round", 0), autoRound("auto_round:auto_gptq", 1)] : [];
    for (const model of [compressed(64, 64), ...others]) {
      const name = model.has("l.qweight") ? "l.qweight" : "l.weight_packed";
      assertValues(await decoded(model), expected(64, 64));
      const part = deserialize(serialize(model.select({ slices: { [name]: [[32, 64], [32, 64]] } })));
      assertValues(await decoded(part), expected(64, 64).slice([32, 64], [32, 64]));
    }
    assert.throws(
      () => compressed(4, 64).select({ slices: { "l.weight_packed": [[2, 4]] } }),
      refusal(/coded together/),
    );
  }
});

test("GPT-2's layers are dequantized to inputs by outputs, and those of a type with linear layers are not", async () => {
  using at = workplace();
  const layer = "transformer.h.0.attn.c_proj.";
  const expected = matrix(32, 64, (row, column) => (code(row, column) - 3) * scale(row, column >> 5));
  for (const [model_type, values] of [["gpt2", turned(expected)], ["gpt_bigcode", expected]]) {
    at.put({
      "m/model.safetensors": serialize({
        [`${layer}qweight`]: turned(streams(32, 64, 4, code)),
        [`${layer}qzeros`]: streams(2, 32, 4, () => 2),
        [`${layer}scales`]: turned(matrix(32, 2, scale)),
      }),
      "m/config.json": JSON.stringify({ model_type, quantization_config: { quant_method: "gptq" } }),
    });
    assertValues(await decoded(open(at("m"), { mmap: false }), `${layer}weight`), values);
  }
  for (const type of Object.keys(MODEL_TYPES)) {
    const { transposed, linear, tower } = rowIn(MODEL_TYPES, type);
    assert.deepEqual(
      [...transposed, ...linear, ...tower].filter((name) => isConv1d(type, `${name}.`)),
      transposed,
      type,
    );
  }
});

test("ModelOpt's layouts decode, with the factors of AWQ in their columns", async () => {
  const pairs = matrix(4, 32, (row, j) => code(row, 2 * j) + 16 * code(row, 2 * j + 1), "U8");
  const down = matrix(32, 64, (i, column) => code(2 * i, column) + 16 * code(2 * i + 1, column), "U8");
  const exponents = matrix(4, 2, (row, group) => 127 + Math.log2(scale(row, group)), "U8");
  const cases = [
    [{ weight: pairs, weight_scale: exponents }, matrix(4, 64, (r, c) => fp4(code(r, c)) * scale(r, c >> 5))],
    [
      { weight: matrix(4, 64, code, "F8_E4M3"), weight_scale: exponents },
      matrix(4, 64, (r, c) => code(r, c) * scale(r, c >> 5)),
    ],
    [
      { weight: matrix(32, 48, code, "F8_E4M3"), weight_scale: matrix(2, 3, scale).reshape([2, 1, 3, 1]) },
      matrix(32, 48, (r, c) => code(r, c) * scale(r >> 4, c >> 4)),
    ],
    [
      { weight: down, weight_scale: matrix(64, 2, scale), pre_quant_scale: f32([64], range(64).map((c) => c + 1)) },
      matrix(64, 64, (r, c) => signed(code(r, c)) * scale(r, c >> 5) * (c + 1)),
    ],
  ];
  for (const [layer, expected] of cases) {
    assertValues(await decoded(modelOf(layer, MODELOPT)), expected);
    await assert.rejects(decoded(modelOf(layer)), { code: "scaled-weight" });
  }
  using at = workplace();
  at.put({
    "m/model.safetensors": serialize(inLayer(cases[0][0])),
    "m/hf_quant_config.json": '{"quant_algo": "MXFP4"}',
  });
  const share = open(at("m"), { mmap: false }).select({ split: { rank: 1, worldSize: 2, axis: 1 } });
  assertValues(await decoded(deserialize(serialize(share))), cases[0][1].slice(null, [32, 64]));

  const experts = modelOf({
    up: down.reshape([2, 16, 64]),
    up_weight_scale: matrix(4, 64, scale, "F8_E4M3").reshape([2, 2, 64]),
    up_weight_scale_2: f32([2], [1, 2]),
    up_input_scale: f32([2], [5, 5]),
  }, MODELOPT);
  const stack = matrix(64, 64, (r, c) => fp4(code(r, c)) * scale(r >> 4, c) * (1 + (r >> 5))).reshape([2, 32, 64]);
  assertSameTensors(await experts.read({ dequantize: true }), { "l.up": stack });

  const nv = { weight: pairs, weight_scale: matrix(4, 4, scale, "F8_E4M3"), weight_scale_2: f32([], [1]) };
  const reworked = serialize(inLayer(nv), { metadata: { quantization_config: '{"quant_method": "modelopt"}' } });
  await assert.rejects(decoded(deserialize(reworked)), refusal(/tiled its scales/));
  await assert.rejects(
    decoded(modelOf({ ...nv, comfy_quant: marker({ format: "nvfp4" }) }, MODELOPT)),
    refusal(/differ/),
  );

  const older = JSON.stringify({ quantization: { quant_algo: "MXFP4" } });
  await using server = await serve({
    "m/model.safetensors": serialize(inLayer(cases[0][0])),
    "m/hf_quant_config.json": Buffer.from(older),
  });
  assertValues(await decoded(await openRemote(server.url("m/model.safetensors"))), cases[0][1]);
  const integers = { quant_method: "auto-round", data_type: "mx_int" };
  await assert.rejects(
    decoded(modelOf({ weight_packed: pairs, weight_scale: exponents }, integers)),
    refusal(/MXINT4/),
  );
});

test("GGUF's NVFP4 takes in the scale of each expert, also from another file of a split model", () => {
  using at = workplace();
  const block = (row) => [
    ...matrix(1, 4, (_, run) => scale(row, run), "F8_E4M3").bytes,
    ...range(32).map((j) => code(row, j + (j & 24)) + 16 * code(row, j + (j & 24) + 8)),
  ];
  const weight = ["up.weight", [2, 1, 64], 40, raw(Uint8Array.from([0, 1].flatMap(block)))];
  const scales = ["up.scale", "up.input_scale"].map((name) => [name, [2], 0, raw(Float32Array.of(3, 5))]);
  const u32 = (value) => raw(Uint32Array.of(4, value));
  const split = (number) => ({ "split.no": u32(number), "split.count": u32(2), "split.tensors.count": u32(3) });
  at.put({
    "whole.gguf": gguf({}, [...scales, weight]),
    "apart-00001-of-00002.gguf": gguf(split(0), [weight]),
    "apart-00002-of-00002.gguf": gguf(split(1), scales),
    "together-00001-of-00002.gguf": gguf(split(0), [weight, scales[0]]),
    "together-00002-of-00002.gguf": gguf(split(1), [scales[1]]),
  });
  const expected = matrix(2, 64, (r, c) => fp4(code(r, c)) * scale(r, c >> 4) * (3 + 2 * r) + 0).reshape([2, 1, 64]);
  for (const name of ["whole", "apart-00001-of-00002", "together-00001-of-00002"]) {
    assertSameTensors(openCheckpoint(at(`${name}.gguf`), { dequantize: true }), { "up.weight": expected });
  }
  assert.equal(openCheckpoint(at("whole.gguf"), { skipUnsupported: true }).size, 2);
});

test("dequantizing leaves no scale of the KV cache, and keeps learned parameters of the same names", () => {
  const one = f32([], [2]);
  const fp8 = { weight: matrix(2, 2, code, "F8_E4M3"), weight_scale: one };
  const left = (layer, section, options) =>
    [
      ...deserialize(
        serialize({ ...inLayer(fp8), ...layer }, {
          metadata: section && { quantization_config: JSON.stringify(section) },
        }),
      )
        .select({ dequantize: true, ...options }).keys(),
    ].filter((name) => !name.startsWith("l.")).sort();
  const cache = { "a.k_scale": one, "a.v_scale": one, "a.q_scale": one, "a.prob_scale": one, "a.k_zero_point": one };
  const heads = {
    "a.k_scale": f32([2, 1, 1], [1, 2]),
    "a.k_proj.k_bias": f32([2], [1, 2]),
    "a.v_proj.output_scale": one,
  };
  const learned = { "a.k_scale": one, "a.q_scale": one, "b.k_bias": one, "b.output_scale": one };
  assert.deepEqual(left(cache), []);
  assert.deepEqual(left(heads, { quant_method: "compressed-tensors", kv_cache_scheme: { num_bits: 8 } }), []);
  assert.deepEqual(left(learned, { quant_method: "fp8", kv_cache_scheme: null }), Object.keys(learned).sort());
  assert.deepEqual(left(cache, undefined, { keep: (name) => name === "l.weight" }), Object.keys(cache).sort());

  using at = workplace();
  at.put({
    "m/model.safetensors": serialize({ "l.weight": matrix(2, 2, code), ...cache }),
    "m/config.json": JSON.stringify({ a: 1, quantization_config: { quant_method: "fp8", kv_cache_scheme: "static" } }),
    "m/hf_quant_config.json": "{}",
  });
  for (const command of ["cast m --dequantize --dtype F32 -o a/", "average m m -o b/"]) {
    at.cli(command);
    const folder = command.slice(-2);
    assert.deepEqual([...open(at(folder), { mmap: false }).keys()], ["l.weight"]);
    assert.deepEqual(JSON.parse(readFileSync(at(`${folder}config.json`))), { a: 1 });
    assert(!existsSync(at(`${folder}hf_quant_config.json`)));
  }
});
