import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { Worker } from "node:worker_threads";
import fc from "fast-check";
import { open, save } from "../../mod.ts";
import { sliceByIndices, sliceCase } from "../slicing.ts";
import {
  assertSameTensors,
  counting,
  entry,
  f32,
  MAPPING,
  misalignedFile,
  noise,
  ON_LINUX,
  scratch,
  script,
  SEEDED,
  succeed,
} from "../support.ts";

test("read() gives aligned copies in the model's order, with progress", async () => {
  using at = scratch();
  const w = noise("F32", [9e6]);
  const header = { z: entry("F32", [9e6], 3, 36e6 + 3), a: entry("U8", [3], 0, 3), e: entry("F64", [0], 3, 3) };
  const data = new Uint8Array(36e6 + 3);
  data.set(w.bytes, 3);
  writeFileSync(at("m"), misalignedFile(header, data));
  using model = open(at("m"));
  const seen = [];
  const tensors = await model.read({ onProgress: (progress) => seen.push(progress) });
  assert.deepEqual([...tensors.keys()], ["z", "a", "e"]);
  assert.equal(tensors.get("z").bytes.byteOffset % 4, 0);
  assert(seen.length > 2 && seen.every(({ doneBytes }, i) => i === 0 || doneBytes > seen[i - 1].doneBytes));
  assert.deepEqual(seen.at(-1), { doneBytes: data.length, totalBytes: data.length });
  assertSameTensors(tensors, model);
  tensors.get("a").data[0] = 1;
  assert.equal(model.get("a").data[0], 0);
});

test("read() is right from a cold cache, aligned or not", ON_LINUX, async () => {
  using at = scratch();
  const tensors = { w: noise("F32", [9_000_001]) };
  await save(at("aligned"), tensors);
  writeFileSync(at("misaligned"), misalignedFile({ w: entry("F32", [9_000_001], 0, 36_000_004) }, tensors.w.bytes));
  for (const path of [at("aligned"), at("misaligned")]) {
    using model = open(path);
    succeed(["sh", "-c", 'sync "$0" && dd if="$0" iflag=nocache count=0', path]);
    assertSameTensors(await model.read(), tensors);
  }
});

test("an abort, or a failing callback, stops a read", async () => {
  using at = scratch();
  await save(at("m"), { w: noise("BF16", [60e6]) });
  using model = open(at("m"));
  const reason = new Error("enough");
  await assert.rejects(model.read({ signal: AbortSignal.abort(reason) }), reason);
  for (const dtype of [undefined, "F32"]) {
    const controller = new AbortController();
    let calls = 0;
    const onProgress = () => controller.abort(reason, calls++);
    await assert.rejects(model.read({ dtype, signal: controller.signal, onProgress }), reason);
    assert.equal(calls, 1);
    await assert.rejects(model.read({ dtype, onProgress: () => assert.fail("callback") }), /callback/);
  }
});

test("a slice of a model equals taking its elements one by one", async () => {
  using at = scratch();
  const shapes = [[40, 3000], [3, 70_000], [9000, 3, 2], [5, 6, 7, 300]];
  const tensors = Object.fromEntries(shapes.map((shape) => [shape, noise("I16", shape)]));
  await save(at("m"), tensors);
  using model = open(at("m"));
  await fc.assert(
    fc.asyncProperty(sliceCase(fc.constantFrom(...shapes)), async ([shape, specs]) => {
      const name = String(shape);
      const expected = sliceByIndices(tensors[name], specs);
      const part = model.select({ names: [name], slices: { [name]: specs } });
      assertSameTensors({ [name]: model.slice(name, ...specs) }, { [name]: expected });
      const again = expected.shape.map(() => [null, null, -2]);
      assertSameTensors(await part.read({ slices: () => again, dtype: () => "F32" }), {
        [name]: sliceByIndices(expected, again).to("F32"),
      });
    }),
    SEEDED,
  );
});

test("many small tensors are cast right, with and without gaps between them", async () => {
  using at = scratch();
  const tensors = Array.from({ length: 20_000 }, (_, i) => [`t${i}`, noise(i % 5 ? "BF16" : "U8", [i % 37])]);
  await save(at("m"), tensors);
  using model = open(at("m"));
  for (const some of [tensors, tensors.filter((_, i) => i % 3 === 0)]) {
    const expected = some.map(([name, tensor]) => [name, tensor.dtype === "U8" ? tensor : tensor.to("F32")]);
    assertSameTensors(await model.read({ names: some.map(([name]) => name), dtype: "F32" }), expected);
  }
});

// Without FFI, the reads that touch the result's pages would be counted too.
test("a rank reads only its own pages", MAPPING, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [512, 8192]) });
  succeed(script(
    at,
    `
    const bytesRead = () => Number(/rchar: (\\d+)/.exec(fs.readFileSync("/proc/self/io", "utf8"))[1]);
    using model = open("m");
    for (const axis of [0, 1]) {
      const costs = [];
      // The runtime reads its own caches now and then, so the lesser of two counts is taken.
      for (let round = 0; round < 2; round++) {
        const before = bytesRead(), share = (await model.read({ split: { rank: 1, worldSize: 4, axis } })).get("w");
        assert.equal(share.data[0], axis ? 2048 : 128 * 8192);
        costs.push((bytesRead() - before) / share.byteLength);
      }
      assert(Math.min(...costs) < 1.1);
    }`,
  ));
});

test("a small tensor from read() shares its buffer only with other small ones", async () => {
  using at = scratch();
  await save(at("m"), {
    a: noise("F32", [3e6]),
    bias: noise("F32", [64]),
    middle: noise("F32", [4e4]),
    z: noise("F32", [3e6]),
  });
  for (const dtype of [undefined, "F64"]) {
    const tensors = await open(at("m")).read({ dtype });
    for (const name of ["bias", "middle"]) {
      assert(tensors.get(name).bytes.buffer.byteLength < 2 * tensors.get(name).byteLength);
    }
  }
});

test("copies from get() share their edits, outlive their file, and are saved as edited", async () => {
  using at = scratch();
  await save(at("m"), { a: counting("F32", [4]), big: noise("U8", [34e6]), c: counting("F32", [4]) });
  const model = open(at("m"), { mmap: false });
  const early = model.get("a");
  const row = early.slice([1, 3]);
  const c = model.get("c");
  model.get("big");
  const late = model.get("a");
  late.data[1] = -1;
  assert.deepEqual([row.to("F64").data[0], model.get("a") === late], [-1, true]);
  row.data[1] = -2;
  await save(at("out"), model.select({ names: ["a"] }));
  model.close();
  writeFileSync(at("m"), "");
  for (const tensor of [early, late, open(at("out")).get("a")]) assert.deepEqual([...tensor.data], [0, -1, -2, 3]);
  assert.deepEqual([...c.data], [0, 1, 2, 3]);
});

test("an error has its path and its tensor as fields", async () => {
  using at = scratch();
  const path = at("m");
  await save(path, { w: f32([1], [1]) });
  writeFileSync(at("bad"), misalignedFile({ w: entry("F32", [3], 0, 8) }, 8));
  assert.throws(() => open(path).get("v"), { code: "tensor-not-found", path, tensor: "v" });
  assert.throws(() => open(path).get("w", "F16"), { code: "dtype-mismatch", path, tensor: "w" });
  assert.throws(() => open(at("bad")), { code: "invalid-layout", path: at("bad"), tensor: "w" });
  assert.throws(() => open(at("none")), { code: "file-not-found", path: at("none"), tensor: undefined });
  await assert.rejects(save(path, open(path), { overwrite: false }), { code: "output-exists", path });
});

test("read({ shared }) gives the same tensors in memory that a Worker sees and can write to", async () => {
  using at = scratch();
  await save(at("m"), { big: counting("F32", [3e6]), small: counting("F32", [3]), none: counting("I32", [0]) });
  using model = open(at("m"));
  for (const options of [{}, { dtype: "F64" }, { split: { rank: 1, worldSize: 2, axis: 0 } }]) {
    const tensors = await model.read({ ...options, shared: true });
    assertSameTensors(tensors, await model.read(options));
    assert(tensors.values().every(({ bytes }) => bytes.buffer instanceof SharedArrayBuffer));
  }
  const { data } = (await model.read({ shared: true })).get("big");
  writeFileSync(at("worker.mjs"), 'import { workerData } from "node:worker_threads"; workerData[0] = workerData[2e6];');
  await once(new Worker(at("worker.mjs"), { workerData: data }), "exit");
  assert.equal(data[0], 2e6);
});
