// The jobs around whole models: joining ranks, replacing tensors, measuring a difference, and mending an index.
import assert from "node:assert/strict";
import { existsSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { deserialize, open, serialize, Tensor } from "../../mod.ts";
import { parseDtype } from "../../src/format/dtype.ts";
import { audit, diff, merge } from "../../src/ops/mod.ts";
import { raw } from "../checkpoints.ts";
import { COLUMNS, dcpFiles, gguf, GGUF_PACKED, GGUF_PLAIN, u64 } from "../distributed.ts";
import { assertSameTensors, counting, f32, SEEDED, workplace } from "../support.ts";

const modelOf = (tensors) => deserialize(serialize(tensors));

test("merging ranks along an axis undoes any split", async () => {
  using at = workplace();
  const shapes = fc.array(fc.array(fc.nat(5), { maxLength: 3 }), { minLength: 1, maxLength: 4 });
  await fc.assert(
    fc.asyncProperty(
      shapes,
      fc.integer({ min: 1, max: 4 }),
      fc.integer({ min: -2, max: 2 }),
      async (all, worldSize, axis) => {
        const whole = modelOf(all.map((shape, i) => [`t${i}`, counting("I16", shape)]));
        const ranks = Array.from(
          { length: worldSize },
          (_, rank) => modelOf(whole.select({ split: { rank, worldSize, axis } })),
        );
        await merge(at("out"), ranks, { axis });
        assertSameTensors(deserialize(readFileSync(at("out"))), whole);
      },
    ),
    { ...SEEDED, numRuns: 60 },
  );
});

test("ranks that do not fit together are refused", () => {
  using at = workplace();
  const rank = (norm, more = {}) => serialize({ w: f32([1, 2], [1, 2]), norm: f32([1], [norm]), ...more });
  const scaled = { "q.weight": f32([2, 2], [1, 2, 3, 4]).to("F8_E4M3"), "q.weight_scale": f32([], [2]) };
  at.put({
    rank0: rank(1),
    rank1: rank(1),
    rank2: rank(2),
    rank10: rank(1),
    extra: rank(1, { x: f32([], [0]) }),
    q: rank(1, scaled),
  });
  at.cli("merge rank0 rank1 --axis w=1 -o ok");
  assert.deepEqual(open(at("ok")).info("w").shape, [1, 4]);
  assert.match(at.cli("merge rank1 rank2 --axis 1 -o out", 1), /"norm" differs/);
  assert.match(at.cli("merge rank0 extra --axis 1 -o out", 1), /"x" is in only one/);
  assert.match(at.cli("merge rank0 ok --axis 0 -o out", 1), /do not join along axis 0/);
  assert.match(at.cli("merge q q --axis 1 -o out", 1), /scaled-weight/);
  assert.match(at.cli("merge rank1 rank10 rank2 --axis 0 -o out", 2), /order of the alphabet/);
  assert.match(at.cli("merge rank0 rank2 --axis 0 -o out", 2), /lack rank 1/);
  assert(!existsSync(at("out")));
});

test("later inputs replace tensors if asked to, but never half of a quantized weight", () => {
  using at = workplace();
  const codes = f32([2, 2], [1, 2, 3, 4]).to("F8_E4M3");
  at.put({
    "base/model.safetensors": serialize({
      a: f32([1], [1]),
      b: f32([1], [2]),
      "q.weight": codes,
      "q.weight_scale": f32([], [2]),
    }),
    "base/config.json": "{}",
    patch: serialize({ b: f32([1], [9]) }),
    half: serialize({ "q.weight": codes.to("F32") }),
  });
  assert.equal(at.json("merge base patch -o out/", 1).error.code, "duplicate-name");
  assert.equal(at.json("merge base half --replace -o out/", 1).error.code, "scaled-weight");
  assert.deepEqual(at.json("merge base patch --replace -o out/").carried, ["config.json"]);
  assert.deepEqual(["a", "b"].map((name) => open(at("out")).get(name).data[0]), [1, 9]);
});

test("the relative error and the cosine cover all of a tensor that differs in a part", async () => {
  const ones = new Float32Array(10 ** 6).fill(1);
  const tensorOf = (data) => modelOf({ w: new Tensor("F32", [data.length], data) });
  const [{ values }] = (await diff(tensorOf(ones), tensorOf(ones.with(500_000, 101)))).tensors;
  assert.equal(values.relativeError, 0.1);
  assert(Math.abs(values.cosine - (10 ** 6 + 100) / 1000 / Math.sqrt(10 ** 6 + 10200)) < 1e-12);
});

test("diff opens with a summary, and lists the worst tensors first", () => {
  using at = workplace();
  const model = (...values) => serialize(values.map((value, i) => ["abcd"[i], f32([1], [value])]));
  at.put({ left: model(1, 1, 1, 1), right: model(1.5, -1, NaN) });
  const lines = at.cli("diff left right", 1).trim().split("\n");
  assert.match(
    lines.slice(0, 3).join("\n"),
    /^The models differ in 4 tensors[^]*1 only on the left[^]*error is 2, in "b"/,
  );
  assert.deepEqual(lines.slice(3).map((line) => line[3]), ["d", "c", "b", "a"]);
  assert.match(lines[5], /relative error 2, cosine -1.000000/);
});

test("a dtype may be spelled as PyTorch or a variant does", () => {
  const spellings = {
    fp16: "F16",
    half: "F16",
    bfloat16: "BF16",
    "torch.float32": "F32",
    float8_e4m3fn: "F8_E4M3",
    float8_e4m3fnuz: "F8_E4M3FNUZ",
    uint8: "U8",
    f4: "F4",
  };
  for (const [text, dtype] of Object.entries(spellings)) assert.equal(parseDtype(text), dtype, text);
  for (const text of ["fp8", "", "safetensors"]) assert.equal(parseDtype(text), undefined);
});

test("repair rebuilds an index from its shards, unless one is missing", () => {
  using at = workplace();
  at.put({ in: serialize({ a: f32([1], [1]), b: f32([1], [2]), c: f32([1], [3]) }) });
  at.cli("shard in --max-shard-size 4 -o m/");
  const index = at("m/model.safetensors.index.json");
  const right = readFileSync(index, "utf8");
  const shard = at("m/model-00002-of-00003.safetensors");
  const { ino } = statSync(shard);
  const mapOf = (weight_map) => JSON.stringify({ weight_map });
  for (
    const wrong of [
      undefined,
      right.slice(0, 40),
      right.replace("00002-of", "00001-of"),
      mapOf({ a: "model-00001-of-00003.safetensors" }),
      mapOf({ a: "gone.safetensors" }),
    ]
  ) {
    wrong === undefined ? rmSync(index) : writeFileSync(index, wrong);
    at.cli("repair m -o copy/ --force");
    at.cli("diff in copy --ignore-metadata");
    assert.notEqual(at.json("repair m --in-place").changes.length, 0);
    assert.deepEqual([readFileSync(index, "utf8"), statSync(shard).ino], [right, ino]);
  }
  assert.match(at.cli("repair m --in-place"), /^Nothing was wrong/);
  rmSync(shard);
  assert.equal(at.json("repair m --in-place", 1).error.code, "missing-shard");
  rmSync(index);
  assert.match(at.cli("repair m --in-place", 1), /shard 2 of 3/);
});

test("meta --delete takes patterns, and spares the format", () => {
  using at = workplace();
  at.put({
    m: serialize({ w: f32([1], [1]) }, { metadata: { format: "pt", ss_a: "1", ss_b: "2", "x*": "3", xy: "4" } }),
  });
  at.cli("meta m --delete ss_* --delete x* --in-place");
  assert.deepEqual(at.json("meta m"), { format: "pt", xy: "4" });
  assert.equal(at.json("meta m --delete ss_* --in-place", 1).error.code, "metadata-not-found");
  at.cli("meta m --delete * --in-place");
  assert.deepEqual(at.json("meta m"), { format: "pt" });
});

test("an audit knows the ordinary files of a folder, names what it does not read, and can pass over it", async () => {
  using at = workplace();
  const event = `\t${raw(new Float64Array([1.7e9]))}\x1a\x0dbrain.Event:2`;
  at.put({
    "m/adapter_model.safetensors": serialize({ "base_model.model.l.lora_A.weight": f32([1, 1], [1]) }),
    "m/adapter_config.json": JSON.stringify({ base_model_name_or_path: "owner/base" }),
    "m/tokenizer.model": "\n\x07\n\x05<unk>\x12\x02\x18\xff",
    "m/runs/events.out.tfevents.1.host": `${u64(event.length)}\xff\xff\xff\xff${event}\0\0\0\0`,
    "m/m.gguf": gguf({}, [GGUF_PLAIN, GGUF_PACKED]),
  });
  const plain = await audit(at("m"));
  assert.deepEqual(plain.objections, []);
  assert.match(plain.notes.join(), /adapter, not a whole model.*"owner\/base"/);
  at.put({ "m/lite/model.tflite": "\x1c\0\0\0TFL3", "m/spiece.model": "\n\x7f\xff" });
  const { loading, objections } = await audit(at("m"));
  assert.equal(objections.length, 2);
  assert.match(loading.find(({ path }) => path.endsWith(".tflite")).detail, /a TensorFlow Lite model/);
  assert.deepEqual(at.json("audit m --ignore lite/ --ignore spiece.*").ignored, ["lite/model.tflite", "spiece.model"]);
});

test("an audit reads the numbers of a distributed checkpoint", async () => {
  using at = workplace();
  at.put(dcpFiles({ w: { ...COLUMNS, chunks: COLUMNS.chunks.with(1, [1, [0, 2], [2, 1], [NaN, 5]]) } }));
  const { loading, numbers } = await audit(at());
  assert.deepEqual([loading.map(({ need }) => need), numbers.findings.map(({ kind }) => kind)], [[
    "pickle",
    "pickle",
    "pickle",
  ], ["non-finite"]]);
});
