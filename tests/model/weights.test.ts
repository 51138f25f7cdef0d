// A quantized weight is a unit: its companions follow it, and what cannot be explained is neither cut nor decoded.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { readFileSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import fc from "fast-check";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { generateKeys, sign, verified } from "../../src/integrity/mod.ts";
import { audit, statistics } from "../../src/ops/mod.ts";
import { openBlob, openRemote } from "../../src/remote.ts";
import { serve } from "../server.ts";
import { assertSameTensors, counting, f32, noise, SEEDED, valuesOf, workplace } from "../support.ts";

const REFUSED = { code: "scaled-weight" };
const ONE = f32([], [2]);
const count = (shape) => shape.reduce((a, b) => a * b, 1);
const cycling = (shape, period, first = 0) =>
  f32(shape, Array.from({ length: count(shape) }, (_, i) => first + i * 7 % period));
const codes = (shape, dtype = "F8_E4M3") => cycling(shape, 15, dtype[0] === "U" ? 0 : -7).to(dtype);
const scales = (shape, dtype = "F32") => cycling(shape, 101, 1).to(dtype);
const json = (value) => new Tensor("U8", [JSON.stringify(value).length], Buffer.from(JSON.stringify(value)));
const modelOf = (tensors, metadata) => deserialize(serialize(tensors, { metadata }));
const inLayer = (tensors) => Object.fromEntries(Object.entries(tensors).map(([leaf, tensor]) => [`l.${leaf}`, tensor]));
const shapesOf = (model) => Object.fromEntries(model.keys().map((name) => [name, model.info(name).shape]));
const half = (axis, rank = 1) => ({ split: { rank, worldSize: 2, axis } });

function withConfig(at, tensors, section) {
  at.put({
    "m/model.safetensors": serialize(tensors),
    "m/config.json": JSON.stringify({ quantization_config: section }),
  });
  return open(at("m"), { mmap: false });
}

const OPAQUE = {
  gptq: {
    qweight: codes([2, 8], "I32"),
    qzeros: codes([2, 1], "I32"),
    scales: scales([2, 8], "F16"),
    g_idx: codes([16], "I32"),
  },
  bitsandbytes: { weight: noise("BF16", [32, 1]), "weight.absmax": scales([2]), "weight.quant_map": scales([16]) },
  packedIntegers: {
    weight_packed: codes([8, 2], "I32"),
    weight_scale: scales([8, 2]),
    weight_shape: counting("I64", [2]),
  },
  quanto: { "weight._data": codes([8, 8]), "weight._scale": scales([8, 1]), input_scale: ONE },
  hqq: { W_q: noise("F16", [8, 8]), scale: scales([8, 1]), zero: scales([8, 1]) },
  groupIndex: { weight: codes([8, 8], "I8"), weight_scale: scales([8, 2]), weight_g_idx: codes([8], "I32") },
  smoothed: { weight: codes([8, 8]), weight_scale: ONE, "input_quantizer._pre_quant_scale": scales([8]) },
  channelInputs: { weight: codes([8, 8]), weight_scale: ONE, input_scale: scales([8]) },
  rotated: {
    weight: codes([8, 8], "I8"),
    weight_scale: scales([8, 1]),
    comfy_quant: json({ format: "int8_tensorwise", convrot: true }),
  },
  rotationLayer: { weight: codes([8, 8]), weight_scale: scales([8, 1]), "v_input.weight": scales([8, 8]) },
  tiled: { weight: codes([8, 64]), weight_scale: noise("F8_E8M0", [8, 2]), comfy_quant: json({ format: "mxfp8" }) },
  undeclaredFp4: { weight: codes([8, 16], "U8"), weight_scale: codes([8, 2]), weight_scale_2: ONE },
  maybeFp4: { weight: codes([8, 32], "I8"), scale: scales([8, 2]) },
  twoScales: { weight: codes([8, 8]), weight_scale: scales([8, 1]), scale_weight: ONE },
  unheardOf: { weight: codes([8, 8]), gain: scales([8]) },
  neverNamed: { lattice: codes([8, 8], "U16"), basis: scales([8, 4]) },
};
const PACKED = {
  mlx: { weight: codes([8, 12], "U32"), scales: scales([8, 2]), biases: scales([8, 2]) },
  nvfp4: { weight_packed: codes([8, 16], "U8"), weight_scale: codes([8, 2]), weight_global_scale: scales([1]) },
  deepSeekFp4: { weight: codes([8, 32], "I8"), scale: noise("F8_E8M0", [8, 2]) },
};
const WITH_TERMS = {
  offset: { weight: codes([8, 8], "I8"), weight_scale: scales([8, 1]), weight_offset: scales([8, 1]) },
  zeroPoint: { weight: codes([8, 8], "I8"), weight_scale: scales([8, 2]), weight_zero_point: codes([8, 2], "I8") },
  llmInt8: { weight: codes([8, 8], "I8"), SCB: scales([8]), weight_format: counting("U8", []) },
};

/** The formats that can be decoded from their tensors alone, with no configuration. */
const SETTLED = ["nvfp4", "deepSeekFp4", "llmInt8"];

test("no cast touches a part of a quantized weight, and none is dequantized by a guess", () => {
  for (const [kind, layer] of Object.entries({ ...OPAQUE, ...PACKED, ...WITH_TERMS })) {
    const tensors = inLayer(layer);
    const model = modelOf({ ...tensors, "l.bias": scales([8]), "norm.weight": scales([8]) });
    const cast = { "l.bias": scales([8], "F64"), "norm.weight": scales([8], "F64") };
    assertSameTensors(deserialize(serialize(model.select({ dtype: "F64" }))), { ...tensors, ...cast });
    if (SETTLED.includes(kind)) assert.equal(model.select({ dequantize: true }).size, 3);
    else assert.throws(() => model.select({ dequantize: true }), REFUSED, kind);
    assert.throws(() => model.select({ dtype: () => "F8_E5M2" }), REFUSED, kind);
    const [name] = Object.keys(tensors);
    assert.deepEqual([...model.select({ names: [name] }).keys()].sort(), Object.keys(tensors).sort(), kind);
    assert.equal(model.select({ dequantize: true, keep: (other) => other === name }).size, model.size, kind);
  }
});

test("a weight whose layout is not known is not cut, though its tensors can be looked at", () => {
  for (const [kind, layer] of Object.entries(OPAQUE)) {
    const model = modelOf(inLayer(layer));
    const name = `l.${Object.keys(layer)[0]}`;
    assert.throws(() => model.select(half(0)), REFUSED, kind);
    assert.throws(() => model.select({ slices: { [name]: [[0, 1]] } }), REFUSED, kind);
    assert.equal(model.slice(name, [0, 1]).shape[0], 1);
    assert.equal(model.select({ split: { rank: 0, worldSize: 1, axis: 0 } }).size, model.size);
  }
});

test("zero points follow a cut as scales do, and packed weights split into equal shares only", async () => {
  for (const [kind, layer] of Object.entries({ ...PACKED, ...WITH_TERMS })) {
    for (const axis of [0, 1]) {
      const expected = Object.entries(inLayer(layer)).map(([name, tensor]) => {
        const length = tensor.shape[axis] ?? 1;
        return [name, length === 1 ? tensor : tensor.slice(...Array(axis).fill(null), [length / 2])];
      });
      // The rule does not match `weight_packed`, but is meant for it.
      const share = await modelOf(inLayer(layer)).read(half((name) => name.endsWith(".weight") ? axis : null));
      assert.doesNotThrow(() => assertSameTensors(share, expected), kind);
    }
  }
  const mlx = modelOf(inLayer(PACKED.mlx));
  assert.throws(() => mlx.select({ slices: { "l.weight": [null, [0, 6]] } }), {
    ...REFUSED,
    message: /packed along axis 1/,
  });
  assert.throws(() => mlx.select({ split: { rank: 0, worldSize: 4, axis: 1 } }), { ...REFUSED, message: /inside one/ });
  const experts = modelOf(
    inLayer({ up_blocks: codes([4, 6, 2, 16], "U8"), up_scales: codes([4, 6, 2], "U8"), up_bias: scales([4, 6]) }),
  );
  assert.deepEqual(shapesOf(experts.select(half(0))), {
    "l.up_bias": [2, 6],
    "l.up_blocks": [2, 6, 2, 16],
    "l.up_scales": [2, 6, 2],
  });
  assert.throws(() => experts.select(half(1)), REFUSED);
});

test("a scale follows its weight's cut between blocks, and a scale of the whole stays whole", async () => {
  const scale = scales([3, 2]);
  const model = modelOf(inLayer({ weight: codes([320, 256]), weight_scale_inv: scale, input_scale: scales([1]) }));
  const part = await model.read({ slices: { "l.weight": [[128], [128]] } });
  assert.deepEqual(valuesOf(part.get("l.weight_scale_inv")), valuesOf(scale.slice([1], [1])));
  assert.deepEqual(shapesOf(model.select(half(1))), {
    "l.input_scale": [1],
    "l.weight_scale_inv": [3, 1],
    "l.weight": [320, 128],
  });
  assert.throws(() => model.select(half(0)), { ...REFUSED, message: /blocks of 128.*inside one/ });
  assert.equal(model.select({ ...half(0), dequantize: true }).info("l.weight").shape[0], 160);
  assert.throws(() => model.select({ slices: { "l.weight_scale_inv": [[1]] } }), REFUSED);
  assert.equal(model.select({ slices: { "l.weight": [[128]], "l.weight_scale_inv": [[1]] } }).size, 3);
  assert.deepEqual(shapesOf(modelOf({ "attn.k_scale": scales([1]) }).select(half(0))), { "attn.k_scale": [1] });
});

test("companions follow a new name, and a save refuses names that would part them", async () => {
  const model = modelOf(inLayer({ weight: codes([2, 2]), scale_weight: ONE, bias: scales([2]) }));
  const renamed = model.select({ rename: { "l.weight": "a.b.weight" } });
  assert.deepEqual([...deserialize(serialize(renamed)).keys()].sort(), ["a.b.scale_weight", "a.b.weight", "l.bias"]);
  assert(
    deserialize(serialize(model.select({ rename: { "l.scale_weight": "l.weight_scale" } }))).has("l.weight_scale"),
  );
  for (
    const rename of [{ "l.weight": "w" }, { "l.scale_weight": "other.scale_weight" }, {
      "l.scale_weight": "l.input_scale",
    }]
  ) {
    assert.equal((await model.read({ rename })).size, 3);
    assert.throws(() => serialize(model.select({ rename })), { ...REFUSED, message: /no longer be found/ });
  }
});

test("dequantizing leaves no companion or marker, and widens FP8 that stands alone", async () => {
  const weight = codes([2, 2]);
  const twice = f32([2, 2], valuesOf(weight).map((value) => 2 * value));
  const layers = JSON.stringify({ format_version: "1.0", layers: { l: { format: "float8_e4m3fn" } } });
  for (
    const [tensors, metadata] of [
      [{ ...inLayer({ weight, scale_weight: ONE, scale_input: ONE }), scaled_fp8: codes([2]) }],
      [inLayer({ weight, weight_scale: ONE, comfy_quant: json({ format: "float8_e4m3fn" }) })],
      [inLayer({ weight, weight_scale: ONE, input_scale: ONE }), { format: "pt", _quantization_metadata: layers }],
      [inLayer({ weight, qscale_weight: ONE, qscale_act: ONE })],
    ]
  ) {
    const plain = deserialize(serialize(modelOf(tensors, metadata).select({ dequantize: true })));
    assertSameTensors(plain, { "l.weight": twice });
    assert(!("_quantization_metadata" in plain.metadata));
  }
  const bare = {
    "a.weight": weight,
    "a.bias": codes([2]),
    "a.norm.scale": codes([2]),
    "b.table": weight,
    "b.scale_shift_table": weight,
  };
  const ids = {
    "b.position_ids": counting("I32", [2, 2]),
    "attn.bias": counting("U8", [2, 2]),
    "attn.masked_bias": ONE,
  };
  const widened = Object.entries(bare).map(([name, tensor]) => [name, tensor.to("F32")]);
  assertSameTensors(await modelOf({ ...bare, ...ids }).read({ dequantize: true }), [
    ...widened,
    ...Object.entries(ids),
  ]);
  for (
    const lone of [{ "l.weight": codes([2, 2], "I8") }, { "l.weight_scale": ONE }, {
      "l.qweight": codes([2, 2], "I32"),
    }]
  ) {
    assert.throws(() => modelOf(lone).select({ dequantize: true }), REFUSED);
  }
});

test("ComfyUI's list of layers is obeyed, and follows a selection", () => {
  const layer = { weight: codes([2, 2], "I8"), weight_scale: ONE };
  const layers = { l: { format: "int8_tensorwise" }, r: { format: "int8_tensorwise", convrot: true } };
  const model = modelOf({ ...inLayer(layer), "r.weight": layer.weight, "r.weight_scale": ONE }, {
    _quantization_metadata: JSON.stringify({ layers }),
  });
  assert.throws(() => model.select({ dequantize: true }), { ...REFUSED, message: /convrot/ });
  const part = deserialize(serialize(model.select({ names: ["r.weight"], rename: () => "x.weight" })));
  assert.deepEqual(JSON.parse(part.metadata._quantization_metadata), { layers: { x: layers.r } });
  assert.throws(() => part.select({ dequantize: true }), { ...REFUSED, message: /convrot/ });

  using at = workplace();
  at.put({ a: serialize(model, { metadata: { format: "pt" } }), b: serialize(part) });
  assert.match(at.cli("meta a --clear --in-place"), /Kept "_quantization_metadata"/);
  assert.throws(() => open(at("a")).select({ dequantize: true }), { ...REFUSED, message: /convrot/ });
  assert.equal(at.json("meta a --delete _quantization_metadata -o out", 1).error.code, "scaled-weight");
  at.cli("merge a b -o out");
  assert.deepEqual(JSON.parse(open(at("out")).metadata._quantization_metadata), { layers: { ...layers, x: layers.r } });
});

test("config.json settles blocks, and what it rules out stays ruled out in a copy without it", async () => {
  using at = workplace();
  const short = inLayer({ weight: codes([192, 192]), weight_scale_inv: scales([2, 2]) });
  const fp8 = { quant_method: "fp8", weight_block_size: [128, 128] };
  const expected = await modelOf(short).read({ dequantize: { blockShape: [128, 128] } });
  assertSameTensors(await withConfig(at, short, fp8).read({ dequantize: true }), expected);
  await using server = await serve({
    "model.safetensors": serialize(short),
    "config.json": readFileSync(at("m/config.json")),
  });
  assertSameTensors(await (await openRemote(server.url("model.safetensors"))).read({ dequantize: true }), expected);
  const { privateKey, publicKey } = generateKeys();
  await sign(at("m"), open(at("m")), { key: privateKey });
  assert.throws(() => verified(open(at("m")), { key: publicKey }).select({ dequantize: true }), {
    ...REFUSED,
    message: /seal does not cover/,
  });

  const rows = inLayer({ weight: codes([8, 8], "I8"), weight_scale: scales([8, 1]) });
  for (
    const section of [
      { quant_method: "compressed-tensors", transform_config: { config_groups: { u: { type: "hadamard" } } } },
      { quant_method: "compressed-tensors", config_groups: { all: { weights: { symmetric: false } } } },
      { quant_method: "brand-new" },
      fp8,
    ]
  ) {
    const model = withConfig(at, rows, section);
    assert.throws(() => model.select({ dequantize: true }), REFUSED);
    assert.throws(() => deserialize(serialize(model)).select({ dequantize: true }), REFUSED);
  }
  assert.throws(() => withConfig(at, { "l.weight": codes([8, 8]) }, fp8).select({ dequantize: true }), {
    message: /has a scale, which is missing/,
  });
  at.put({ "m/config.json": "{", "m/model.safetensors": serialize(rows) });
  assert.throws(() => open(at("m")).select({ dequantize: true }), { message: /config.json cannot be read/ });
});

test("a weight and its companions are one across shards, on a server and in a blob", async () => {
  using at = workplace();
  const marked = (format) =>
    serialize(inLayer({ weight: codes([2, 2]), weight_scale: ONE, comfy_quant: json({ format }) }));
  await using server = await serve({ plain: marked("float8_e4m3fn"), tiled: marked("mxfp8") });
  for (const opener of [(name) => openRemote(server.url(name)), (name) => openBlob(new Blob([server.files[name]]))]) {
    assert.equal((await (await opener("plain")).read({ dequantize: true })).size, 1);
    await assert.rejects((await opener("tiled")).read({ dequantize: true }), { ...REFUSED, message: /mxfp8/ });
  }
  const { files } = await save(at("set"), inLayer({ weight: codes([2, 2]), weight_scale: ONE }), { maxShardSize: 1 });
  for (const shard of files.slice(0, 2)) {
    assert.throws(() => open(shard).select({ dequantize: true }), { message: /Open the whole model/ });
  }

  const nans = new Tensor("BF16", [4, 1], new Uint16Array(4).fill(0x7fc1));
  await save(at("bnb"), inLayer({ ...OPAQUE.bitsandbytes, weight: nans }), { maxShardSize: 1 });
  assert.equal((await statistics(open(at("bnb")))).get("l.weight").nans, 0);
  assert.deepEqual((await audit(at("bnb"))).objections, []);
  at.cli("validate bnb --values");
});

const anyLayer = fc.record({
  dtype: fc.constantFrom("F8_E4M3", "F8_E5M2", "I8"),
  experts: fc.option(fc.integer({ min: 1, max: 3 })),
  shape: fc.array(fc.oneof(fc.constantFrom(8, 16, 24, 32), fc.integer({ min: 1, max: 30 })), {
    minLength: 2,
    maxLength: 2,
  }),
  cover: fc.constantFrom("tensor", "row", "flat row", "column", "block", "block", "group"),
  scale: fc.constantFrom("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight", "scale"),
  hasInputScale: fc.boolean(),
});
const bound = fc.option(fc.oneof(fc.constantFrom(0, 4, 8, 12, 16, 24), fc.integer({ min: -12, max: 32 })));
const anySpec = fc.oneof(
  fc.constant(null),
  fc.constantFrom(0, -1),
  fc.tuple(bound, bound, fc.constantFrom(1, 1, 1, 2, -1)),
);
const anySelection = fc.record({
  taken: fc.subarray([0, 1], { minLength: 1 }),
  specs: fc.array(anySpec, { maxLength: 2 }),
  split: fc.record({ rank: fc.nat(11), worldSize: fc.integer({ min: 1, max: 4 }), axis: fc.constantFrom(0, 1, -1) }),
  prefix: fc.constantFrom("new.", "a.b."),
  renamesWeightsOnly: fc.boolean(),
  dtype: fc.constantFrom("F64", "BF16"),
}, { requiredKeys: [] });

/** A layer's tensors, and its weight's values as plain arithmetic gives them. */
function build({ dtype, experts, shape: [rows, columns], cover, scale, hasInputScale }, module, block) {
  const lead = experts === null ? [] : [experts];
  const shape = [...lead, rows, columns];
  const [height, width] = {
    tensor: [rows, columns],
    row: [1, columns],
    "flat row": [1, columns],
    column: [rows, 1],
    block,
    group: [1, block[1]],
  }[cover];
  const grid = [Math.ceil(rows / height), Math.ceil(columns / width)];
  const weight = codes(shape, dtype);
  const factors = scales([...lead, ...cover === "flat row" ? [rows] : grid]);
  const values = valuesOf(weight).map((code, i) => {
    const row = Math.floor(i / columns);
    const expert = Math.floor(row / rows);
    return code *
      factors.data[(expert * grid[0] + Math.floor(row % rows / height)) * grid[1] + Math.floor(i % columns / width)];
  });
  const stored = {
    [`${module}.weight`]: weight,
    [`${module}.${scale}`]: factors,
    ...hasInputScale && { [`${module}.input_scale`]: ONE },
  };
  return { stored, decoded: { [`${module}.weight`]: f32(shape, values) } };
}

function optionsOf({ taken, specs, split, prefix, renamesWeightsOnly, dtype }) {
  return {
    names: taken?.map((layer) => `l${layer}.weight`),
    slices: specs && ((name) => name.endsWith(".weight") ? specs : null),
    split: split && { ...split, rank: split.rank % split.worldSize },
    rename: prefix && ((name) => renamesWeightsOnly && !name.endsWith(".weight") ? null : prefix + name),
    dtype,
  };
}

test("any selection of a quantized model, saved and dequantized, is that selection of the dequantized model, or is refused", async () => {
  using at = workplace();
  const outcomes = { equal: 0, equalAfterCut: 0, refused: 0 };
  const anyBlock = fc.constantFrom([4, 4], [8, 8], [4, 8], [6, 6], [3, 8]);
  await fc.assert(
    fc.asyncProperty(
      fc.tuple(anyLayer, anyLayer),
      anyBlock,
      fc.array(anySelection, { minLength: 1, maxLength: 2 }),
      async (layers, block, steps) => {
        const built = layers.map((layer, i) => build(layer, `l${i}`, block));
        const all = (side) => Object.assign({}, ...built.map((layer) => layer[side]));
        const section = { quant_method: "compressed-tensors", weight_block_size: block };
        using quantized = withConfig(at, all("stored"), section);
        // A later step leaves the names alone, since an earlier one may have changed them.
        const options = steps.map((step, i) => optionsOf(i === 0 ? step : { ...step, taken: undefined }));
        const select = (model) => options.reduce((part, step) => part.select(step), model);
        let expected;
        let actual;
        try {
          expected = await select(modelOf(all("decoded"))).read();
        } catch (error) {
          // The slice is out of bounds whatever the weights are.
          return void assert(error instanceof RangeError);
        }
        try {
          const dtype = options.findLast((step) => step.dtype)?.dtype ?? "F32";
          const narrowest = options.some((step) => step.dtype === "BF16") ? "BF16" : dtype;
          actual = await deserialize(serialize(select(quantized))).select({ dequantize: true, dtype: narrowest }).read({
            dtype,
          });
        } catch (error) {
          assert.equal(error.code, "scaled-weight", error.message);
          return void outcomes.refused++;
        }
        assertSameTensors(actual, expected);
        outcomes[steps.some(({ specs, split }) => specs?.length || split?.worldSize > 1) ? "equalAfterCut" : "equal"]++;
      },
    ),
    { ...SEEDED, numRuns: Number(process.env.RUNS ?? 2000) },
  );
  assert(outcomes.equal > 50 && outcomes.equalAfterCut > 300 && outcomes.refused > 100, JSON.stringify(outcomes));
});
