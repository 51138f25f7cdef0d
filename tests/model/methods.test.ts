// What models, selections, computed and remote models have in common, and what a wrong call is told.
import assert from "node:assert/strict";
import { createWriteStream } from "node:fs";
import { PassThrough, Writable } from "node:stream";
import { finished } from "node:stream/promises";
import { test } from "node:test";
import { bind, bindCopies, checkSchema, createWriter, deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import {
  audit,
  average,
  diff,
  merge,
  mergeAdapters,
  openModel,
  saveModel,
  schemaOf,
  statistics,
} from "../../src/ops/mod.ts";
import { openBlob, openRemote, readStream } from "../../src/remote.ts";
import { serve } from "../server.ts";
import {
  assertSameBytes,
  assertSameTensors,
  counting,
  scratch,
  script,
  sparseFile,
  succeed,
  workplace,
} from "../support.ts";

const TENSORS = { n: counting("I64", [2]), w: counting("F32", [2, 3]) };
const FILE = serialize(TENSORS);
const SCHEMA = { n: { shape: [2] }, w: { dtype: "F32", shape: ["rows", 3] } };

test("every model that is at hand can get, slice, iterate, bind and close", async () => {
  using at = scratch();
  await save(at("m"), TENSORS);
  const sources = [
    open(at("m")),
    open(at("m")).select({ dtype: "F64" }).select({ dtype: "F32" }),
    open(at("m"), { mmap: false }).select({ names: ["n", "w"] }),
    await openModel(at("m")),
    average([open(at("m")), open(at("m"))]),
  ];
  for (const source of sources) {
    {
      using model = source;
      assertSameTensors(model, TENSORS);
      assertSameTensors(model.entries(), TENSORS);
      assert.deepEqual([...model.values()].map(({ dtype }) => dtype), ["I64", "F32"]);
      assertSameTensors(await Array.fromAsync(model), TENSORS);
      assert.deepEqual([...model.slice("w", 1).data, model.get("w", "F32").data[1]], [3, 4, 5, 1]);
      assert.equal(bind(model, SCHEMA).weights.w.data.buffer, model.get("w").data.buffer);
    }
    for (
      const use of [() => source.get("w"), () => [...source], () => source.select().slice("w"), () => serialize(source)]
    ) {
      assert.throws(use, /it is closed/);
    }
    await assert.rejects(source.read(), /it is closed/);
    await assert.rejects(Array.fromAsync(source), /it is closed/);
  }
});

test("a remote model iterates with for await, closes, and names the call that it has for get", async () => {
  await using server = await serve({ "m.safetensors": FILE });
  for (const source of [await openRemote(server.url("m.safetensors")), await openBlob(new Blob([FILE]))]) {
    {
      using model = source;
      assertSameTensors(await Array.fromAsync(model), TENSORS);
      assertSameTensors(await Array.fromAsync(model.select({ names: ["w"], dtype: "F16" })), {
        w: TENSORS.w.to("F16"),
      });
      for (
        const use of [
          () => model.get("w"),
          () => model.slice("w", 0),
          () => [...model],
          () => bind(model, SCHEMA),
        ]
      ) {
        assert.throws(use, { name: "TypeError", message: /synchronously.*read\(/ });
      }
    }
    await assert.rejects(source.read(), /it is closed/);
  }
});

test("for await reads a large model in parts, in its order", async () => {
  using at = scratch();
  sparseFile(at("m"), { c: 2 ** 25, a: 2 ** 25, b: 2 ** 25 });
  const model = open(at("m"));
  const names = [];
  await assert.rejects(async () => {
    for await (const [name] of model) {
      names.push(name);
      model.close();
    }
  }, /it is closed/);
  assert.deepEqual(names, ["c", "a"]);
});

test("closing a selection or a computed model leaves its source open, but not the other way round", () => {
  const model = deserialize(FILE);
  const other = model.select({ dtype: "F16" });
  for (const made of [model.select(), model.select({ names: ["w"] }), average([model, model])]) made.close();
  assertSameTensors(model, TENSORS);
  assert.equal(other.get("w").dtype, "F16");
  model.close();
  assert.throws(() => other.get("w"), /it is closed/);
});

test("no edit is lost, whichever model or selection has handed the tensor out", async () => {
  using at = workplace();
  await save(at("pipeline/unet/diffusion_pytorch_model.safetensors"), TENSORS);
  for (const mmap of [true, false]) {
    const model = open(at("pipeline/unet"), { mmap });
    const wide = model.select({ dtype: "F64" });
    const row = wide.select({ slices: { w: [0] } });
    assert.equal(wide.get("w").shape.length, 2);
    model.select({ rename: { w: "v" } }).get("v").data[0] = 7;
    wide.get("w").data[1] = 8;
    assert.deepEqual([...model.slice("w", 0).data], [7, 1, 2]);
    assert.deepEqual([...deserialize(serialize(row)).get("w").data], [7, 8, 2]);
  }
  at.put({ "pipeline/model_index.json": '{"unet": ["diffusers", "UNet"]}', "pipeline/unet/config.json": "{}" });
  const pipeline = await openModel(at("pipeline"));
  const wide = pipeline.select({ dtype: "F64" });
  pipeline.get("unet/n").data[0] = 9n;
  wide.get("unet/w").data[0] = 9;
  await saveModel(at("copy/"), wide);
  assert.deepEqual([...open(at("copy/unet"))].map(([name, { data }]) => [name, data[0]]), [["n", 9n], ["w", 9]]);
});

test("bind, bindCopies and checkSchema take the result of read", async () => {
  const tensors = await deserialize(FILE).read();
  const { weights, dimensions } = bind(tensors, SCHEMA);
  assert.deepEqual([weights.w === tensors.get("w"), dimensions], [true, { rows: 2 }]);
  assertSameTensors((await bindCopies(tensors, SCHEMA)).weights, TENSORS);
  assert.deepEqual(checkSchema(tensors, { w: SCHEMA.w }).map(({ kind, name }) => [kind, name]), [["unexpected", "n"]]);
  assert.throws(() => bind(tensors, { w: SCHEMA.w }), { code: "schema-mismatch" });
});

test("console.log shows a tensor's first values, and a model's first tensors with their names escaped", () => {
  using at = scratch();
  sparseFile(at("huge"), Object.fromEntries(Array.from({ length: 22 }, (_, i) => [`t\x1b[2J\u202e${i}`, 2 ** 31])));
  const lines = succeed(script(
    at,
    `
    const t = new Tensor("F32", [2, 2], Float32Array.of(0.1, -0, NaN, 1e9));
    console.log(t);
    console.log(t.slice(0).to("BF16"));
    console.log(new Tensor("C64", [2], t.data));
    console.log(new Tensor("F6_E2M3", [3, 4], new Uint8Array(9)));
    console.log(new Tensor("I64", [], BigInt64Array.of(2n ** 60n + 1n)));
    console.log(new Tensor("BOOL", [2], Uint8Array.of(0, 1)));
    await save("m", { t }, { metadata: { note: "a\\nb" } });
    console.log(open("m"));
    t.bytes.buffer.transfer();
    console.log(t);
    const huge = open("huge");
    console.log(huge.slice([...huge.keys()][0], [0, 9]));
    huge.close();
    console.log(huge);`,
  )).trim().split("\n");
  assert.deepEqual(lines.toSpliced(14, 19), [
    "Tensor F32 [2, 2] { 0.1, -0, NaN, 1000000000 }",
    "Tensor BF16 [2] { 0.1000977, -0 }",
    "Tensor C64 [2] { 0.1-0i, NaN+1000000000i }",
    "Tensor F6_E2M3 [3, 4] { 0, 0, 0, 0, 0, 0, 0, 0, ... }",
    "Tensor I64 [] { 1152921504606846977 }",
    "Tensor BOOL [2] { false, true }",
    'Model of "m" (1 tensor, 16 bytes) {',
    '  metadata: { "note": "a\\nb" },',
    '  "t": F32 [2, 2]',
    "}",
    "Tensor F32 [2, 2] (detached)",
    "Tensor U8 [9] { 0, 0, 0, 0, 0, 0, 0, 0, ... }",
    'Model of "huge" (22 tensors, 47,244,640,256 bytes, closed) {',
    '  "t\\u001b[2J\\u202e0": U8 [2147483648],',
    "  ... 2 more",
    "}",
  ]);
});

test("a wrong argument is a TypeError that names the right call", async () => {
  using at = scratch();
  await using server = await serve({ "m.safetensors": FILE });
  const model = deserialize(FILE);
  const { w, n } = TENSORS;
  const path = at("m");
  const cases = [
    [() => model.read("a"), 'Write { names: ["a"] }, or use get("a").'],
    [() => model.read(["a"]), "Write { names: list }."],
    [() => model.read(new Set(["a"])), "Write { names: list }."],
    [() => model.read("F16"), 'Write { dtype: "F16" }.'],
    [() => model.read(AbortSignal.abort()), "Write { signal }."],
    [() => model.read({ signal: new AbortController() }), "must be an AbortSignal"],
    [() => model.read({ dtype: "float16" }), "use F16."],
    [() => model.read({ names: /x/ }), "Write names: (name) => /x/.test(name)."],
    [() => model.read({ names: "w" }), 'Write names: ["w"].'],
    [() => model.read({ names: null }), "a list or a function, not null"],
    [() => openRemote(server.url("m.safetensors"), { names: /x/ }), "/x/.test(name)"],
    [() => model.select(/x/), "Write { names: (name) => /x/.test(name) }."],
    [() => model.select({ keep: ["w"] }), "Write keep: (name) => list.includes(name)."],
    [() => model.select({ slices: [[0, 1]] }), "Write slices: { [name]: value }"],
    [() => model.select({ rename: /x/ }), "rename: (name) => value"],
    [() => model.get(0), "keys() lists the names"],
    [() => model.get("w", { dtype: "F16" }), "To cast, use to()."],
    [() => w.take(["1"]), "Write take(rows.map(Number))."],
    [() => w.take([[0, 1]]), "slice([start, end])"],
    [() => w.take(1), "take([0])"],
    [() => w.take("1"), "an array of indices"],
    [() => w.take(n), "take(indices.data)"],
    [() => w.take([0], new Float32Array(3)), "Write { out }."],
    [() => w.take([0], { out: [0, 0, 0] }), "Float32Array"],
    [() => w.reshape(3, 2), "reshape([rows, columns])"],
    [() => w.reshape(["6"]), "must be a number, not a string"],
    [() => model.read({ slices: { w: 0 } }), "an array with one member per axis"],
    [() => model.read({ dtype: Float32Array }), 'such as "F32"'],
    [() => model.read({ split: { rank: "0", worldSize: 2, axis: 0 } }), "must be a number"],
    [() => model.get("w", "f32"), "use F32."],
    [() => new Tensor(w.data, [6]), 'new Tensor("F32", shape, data)'],
    [() => average(model, model), "average([a, b])"],
    [() => merge(path, model), "merge(target, [a, b])"],
    [() => merge(path, [path]), "open(path)"],
    [() => mergeAdapters(model, model), "[{ model, strength }]"],
    [() => schemaOf(path), "open(path)"],
    [() => audit(model), "path must be"],
    [() => w.to(Float32Array), 'such as "F32"'],
    [() => new Tensor("F32", [1], [1]), "Float32Array.from(values)"],
    [() => deserialize("model.safetensors"), "open(path)"],
    [() => deserialize(new Response(FILE)), "arrayBuffer()"],
    [() => save(new PassThrough(), TENSORS), "Writable.toWeb(stream)"],
    [() => createWriter(new PassThrough(), TENSORS), "Writable.toWeb(stream)"],
    [() => save(TENSORS, path), "save(path, tensors)"],
    [() => save(path, w), "{ name: tensor }"],
    [() => save(path, [w]), "{ name: value }"],
    [() => save(path, model.read()), "Is an await missing?"],
    [() => save(path, TENSORS, { overwrite: "false" }), "true or false"],
    [() => save(path, TENSORS, { metadata: "pt" }), "The metadata must be a record"],
    [() => createWriter(path, TENSORS).write(w), "write(name, data)"],
    [() => bind(model.read(), SCHEMA), "Is an await missing?"],
    [() => open(FILE), "deserialize(bytes)"],
    [() => open(new Blob([FILE])), "openBlob(blob)"],
    [() => open(server.url("m.safetensors")), "openRemote(url)"],
    [() => open(new URL(server.url("m.safetensors"))), "openRemote(url)"],
    [() => openRemote(FILE), "deserialize()"],
    [() => readStream(new PassThrough()), "Readable.toWeb(stream)"],
    [() => saveModel(new PassThrough(), model), "Writable.toWeb(stream)"],
    [() => statistics(path), "open(path)"],
    [() => diff(model, TENSORS), "deserialize(serialize(tensors))"],
  ];
  for (const [call, advice] of cases) {
    await assert.rejects(async () => await call(), (error) => {
      assert(error instanceof TypeError && error.message.includes(advice), `${call}: ${error}`);
      return true;
    });
  }
});

test("mapped bytes go into a Response, a Blob and a digest, and a save into a Node stream that is wrapped", async () => {
  using at = scratch();
  const w = counting("F32", [2 ** 20]);
  const digestOf = async (view) => new Uint8Array(await crypto.subtle.digest("SHA-256", view));
  const stream = createWriteStream(at("m"));
  await save(Writable.toWeb(stream), { w });
  await finished(stream);
  const mapped = open(at("m")).get("w");
  for (const view of [mapped.bytes, mapped.data]) {
    for (const body of [new Response(view), new Blob([view])]) assertSameBytes(await body.bytes(), w.bytes);
    assertSameBytes(await digestOf(view), await digestOf(w.bytes));
  }
});
