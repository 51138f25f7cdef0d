// What `save` and `serialize` take, and writers whose rows are not counted beforehand.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { existsSync, readdirSync, readFileSync, statSync } from "node:fs";
import { test } from "node:test";
import { bind, createWriter, deserialize, deserializeRaw, open, save, serialize, Tensor } from "../../mod.ts";
import { assertSameBytes, assertSameTensors, counting, f32, noise, scratch } from "../support.ts";

test("a typed array is a tensor of one axis, and { dtype, shape, data } is one of any", () => {
  const dtypes = ["U8", "I8", "I16", "U16", "F16", "I32", "U32", "F32", "F64", "I64", "U64"];
  const tensors = Object.fromEntries(dtypes.map((dtype) => [dtype, counting(dtype, [5]).slice([1, 4])]));
  assertSameBytes(serialize(dtypes.map((dtype) => [dtype, tensors[dtype].data])), serialize(tensors));
  const half = counting("BF16", [2, 2]);
  const bytes = counting("U8", [2]);
  assertSameTensors(
    deserialize(serialize({
      a: { dtype: "BF16", shape: [2, 2], data: half.bytes },
      b: { dtype: "F32", shape: [], data: Float32Array.of(3).buffer },
      c: Buffer.of(0, 1),
      d: Uint8ClampedArray.of(0, 1),
    })),
    { a: half, b: f32([], [3]), c: bytes, d: bytes },
  );
});

test("deserializeRaw gives views that serialize takes back, and refuses what deserialize refuses", () => {
  const w = counting("BF16", [2, 2]);
  const file = serialize({ w, n: counting("I64", [1]) }, { metadata: { format: "pt" } });
  const { tensors, metadata } = deserializeRaw(new DataView(Uint8Array.of(0, ...file).buffer, 1));
  assert.deepEqual(tensors.get("w"), { dtype: "BF16", shape: [2, 2], data: w.bytes });
  assert.equal(deserializeRaw(file.buffer).tensors.get("n").data.buffer, file.buffer);
  assertSameBytes(serialize(tensors, { metadata }), file);
  assert.throws(() => deserializeRaw(file.subarray(0, -1)), { name: "TensorfileError", code: "truncated" });
});

test("nested records, maps, arrays and instances join their keys with dots", async () => {
  using at = scratch();
  const w = f32([1], [1]);
  const lazy = { dtype: "F32", shape: [1], load: () => w };
  const layer = new (class {
    weight = w.data;
  })();
  await save(at("m"), { h: [layer, new Map([["mlp", { lazy }]])], odd: { dtype: w, shape: w, data: w, load: w } });
  const names = ["h.0.weight", "h.1.mlp.lazy", "odd.dtype", "odd.shape", "odd.data", "odd.load"];
  assertSameTensors(open(at("m")), names.map((name) => [name, w]));
});

test("an object that can be iterated over gives pairs, and is not taken for an empty record", () => {
  const tensors = { w: f32([1], [1]) };
  const pairs = () => Object.entries(tensors).values();
  assertSameBytes(serialize({ [Symbol.iterator]: pairs }), serialize(tensors));
  assert.throws(() => serialize({ [Symbol.asyncIterator]: pairs }), /must be a record/);
});

test("what bind gives is saved under the names that it came with", () => {
  const names = ["m.wte.weight", "m.h.0.in.bias", "m.h.1.in.bias", "m.$odd", "m.flat"];
  const file = serialize(names.map((name, i) => [name, f32([1], [i])]));
  const one = { shape: [1] };
  const bound = bind(deserialize(file), {
    $name: "m",
    embeddings: { ...one, $name: "wte.weight" },
    layers: { $name: "h", $repeat: "n", $each: { $name: "in", bias: one, gate: { ...one, $optional: true } } },
    none: { $repeat: 0, $each: one },
    $$odd: one,
    group: { $name: null, flat: one },
  });
  assertSameBytes(serialize(bound), file);
  assertSameBytes(serialize(bound.weights), file);
  assert.deepEqual([...deserialize(serialize({ a: bound.weights.layers })).keys()], ["a.0.in.bias", "a.1.in.bias"]);
  const list = serialize({ 0: f32([1], [1]) });
  assertSameBytes(serialize(bind(deserialize(list), { $repeat: 1, $each: one }).weights), list);
  assertSameBytes(serialize(bind(deserialize(list), { ...one, $name: "0" })), list);
});

test("a value that is no tensor is refused by its name, and never passed over", () => {
  const w = f32([1], [1]);
  const circle = { w };
  circle.again = circle;
  for (const value of [undefined, null, 1, "a", [], {}, [1, 2], new Date(), new Set([w]), new ArrayBuffer(4)]) {
    assert.throws(() => serialize({ w, a: { b: value } }), { name: "TypeError", message: /"a\.b" must be a tensor/ });
  }
  assert.throws(() => serialize({ a: { b: w }, "a.b": w }), { code: "duplicate-name" });
  assert.throws(() => serialize(circle), /"again" holds itself/);
  assert.throws(() => serialize({ a: deserialize(serialize({ w })) }), /merge\(\)/);
  assert.throws(() => serialize({ a: { dtype: "F16", shape: [1], data: w.data } }), /"a": F16 data.*\.to\("F16"\)/);
  assert.throws(() => serialize({ a: { dtype: "F32", shape: [2], data: w.data } }), /"a": F32 \[2\] takes 8 bytes/);
});

test("missing folders are made, and taken back by a save that fails", async () => {
  using at = scratch();
  const w = f32([1], [1]);
  const bad = { dtype: "F32", shape: [1], load: () => Promise.reject(new Error("no")) };
  for (const path of ["a/b/m.safetensors", "a/b/", "a/b/c/"]) {
    await assert.rejects(save(at(path), { a: w, bad }), /no/);
    assert.deepEqual(readdirSync(at()), []);
  }
  assert.deepEqual((await save(at("a/b/m.safetensors"), { w })).files, [at("a/b/m.safetensors")]);
  assertSameTensors(open(at("a/b")), { w });
});

test("rows whose number is known at the end go straight to their place, with every tensor aligned", async () => {
  for (const count of [0, 1, 1001]) {
    using at = scratch();
    const rows = noise("F64", [count, 300]);
    const fixed = { a: noise("U8", [3]), b: noise("F16", [1]), c: noise("F32", [1]) };
    const writer = createWriter(at("new/m"), { rows: { dtype: "F64", shape: [null, 300] }, ...fixed }, {
      metadata: { format: "pt" },
    });
    for (let row = 0; row < count; row += 100) await writer.write("rows", rows.slice([row, row + 100]));
    for (const name in fixed) await writer.write(name, fixed[name]);
    const [hidden, ...others] = readdirSync(at("new"));
    const { ino } = statSync(at("new", hidden));
    const written = await writer.close();
    const stats = statSync(at("new/m"));
    assert.deepEqual([others, stats.ino, stats.size, written.tensors], [[], ino, written.byteLength, 4]);
    using model = open(at("new/m"));
    assertSameTensors(model, { rows, ...fixed });
    assert.equal(model.metadata.format, "pt");
    for (const [name, width] of [["b", 2], ["c", 4], ["rows", 8]]) assert.equal(model.info(name).byteOffset % width, 0);
  }
});

test("several such tensors can grow side by side, in one file or in shards", async () => {
  const tensors = { ids: noise("I64", [300_000]), rows: noise("F32", [300_000, 3]), none: noise("U8", [0]) };
  const declared = Object.entries(tensors).map((
    [name, { dtype, shape }],
  ) => [name, { dtype, shape: shape.with(0, null) }]);
  for (const [options, files] of [[{}, 1], [{ maxShardSize: "1GB" }, 4]]) {
    using at = scratch();
    await using writer = createWriter(at("model.safetensors"), declared, options);
    for (let row = 0; row < 300_000; row += 7000) {
      for (const name of ["ids", "rows"]) await writer.write(name, tensors[name].slice([row, row + 7000]).data);
    }
    await writer.close();
    assertSameTensors(open(at()), tensors);
    assert.equal(readdirSync(at()).length, files);
  }
});

test("a writer of uncounted rows refuses what would give a wrong file, and leaves the old one", async () => {
  using at = scratch();
  await save(at("m"), { old: f32([1], [1]) });
  const old = readFileSync(at("m"));
  const declared = { w: { dtype: "F32", shape: [null, 4] }, n: { dtype: "U8", shape: [null] } };
  const mistakes = [
    [(writer) => writer.write("w", new Float32Array(2)), /whole rows of \[4\]/],
    [(writer) => writer.write("w", counting("F32", [4, 2])), /but got \[4, 2\]/],
    [(writer) => writer.write("w", new Uint8Array(20)).then(() => writer.close()), /rows of 16 bytes but got 20/],
    [(writer) => writer[Symbol.asyncDispose](), /was not closed/],
  ];
  for (const [mistake, message] of mistakes) {
    const writer = createWriter(at("m"), declared);
    await writer.write("n", new Tensor("U8", [1e5], new Uint8Array(1e5)));
    await assert.rejects(mistake(writer), message);
    assert.deepEqual(readdirSync(at()), ["m"]);
    assertSameBytes(readFileSync(at("m")), old);
  }
  assert.throws(() => createWriter(new WritableStream(), declared), /A stream gets its header first/);
  for (const shape of [[4, null], [-1, 4], [null, 0]]) {
    assert.throws(() => createWriter(at("n"), { w: { dtype: "F32", shape } }), RangeError);
  }
  assert(!existsSync(at("n")));
});
