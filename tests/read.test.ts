import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import fc from "fast-check";
import { open, save, Tensor } from "../mod.ts";
import { sliceByIndices, sliceCase } from "./slicing.ts";
import {
  assertSameTensors,
  counting,
  entry,
  f32,
  IS_DENO,
  misalignedFile,
  noise,
  ON_LINUX,
  ROOT,
  RUNTIME,
  scratch,
  script,
  SEEDED,
  start,
  succeed,
} from "./support.ts";

test("read() gives aligned copies in the model's order, with progress", async () => {
  using at = scratch();
  const w = noise("F32", [9e6]),
    header = { z: entry("F32", [9e6], 3, 36e6 + 3), a: entry("U8", [3], 0, 3), e: entry("F64", [0], 3, 3) };
  const data = new Uint8Array(36e6 + 3);
  data.set(w.bytes, 3);
  writeFileSync(at("m"), misalignedFile(header, data));
  using model = open(at("m"));
  const seen = [], tensors = await model.read({ onProgress: (progress) => seen.push(progress) });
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
      const name = String(shape), expected = sliceByIndices(tensors[name], specs);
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

test("work on the pool equals work on one thread", async () => {
  using at = scratch();
  const tensors = {
    big: noise("BF16", [5003, 6007]),
    ids: noise("I64", [5, 3]),
    small: noise("F16", [11, 3]),
    odd: noise("U8", [3, 3]),
  };
  await save(at("m"), tensors);
  using model = open(at("m"));
  for (const specs of [[], [null, [1, null, 1]], [[null, null, -1], [null, null, 2]]]) {
    const expected = Object.entries(tensors).map((
      [name, tensor],
    ) => [name, tensor.slice(...specs).to(tensor.dtype.includes("F") ? "F64" : tensor.dtype)]);
    const part = model.select({ dtype: "F64", slices: () => specs });
    assertSameTensors(await part.read(), expected);
    await save(at("out"), part);
    using saved = open(at("out"));
    assertSameTensors(saved, expected);
  }
});

test("an overflow on the pool names its tensor and value", async () => {
  using at = scratch();
  const values = new Float32Array(60e6);
  values[59e6] = 70000;
  await save(at("m"), { culprit: new Tensor("F32", [60e6], values), fine: f32([1], [1]) });
  using model = open(at("m"));
  await assert.rejects(model.read({ dtype: "F16" }), {
    code: "out-of-range",
    message: /70000 at element 59000000 of the tensor "culprit"/,
  });
  assert.equal((await model.read({ dtype: "F16", saturate: true })).get("culprit").data[59e6], 65504);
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

test("a rank reads only its own pages", ON_LINUX, async () => {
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

test("imported over HTTP, as from JSR, a pooled cast runs and the process exits", { skip: !IS_DENO }, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [30e6]) });
  const server = createServer((request, response) =>
    response.setHeader("content-type", "application/typescript").end(readFileSync(join(ROOT, request.url)))
  );
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  writeFileSync(
    at("main.mjs"),
    `
    import { open } from "http://127.0.0.1:${server.address().port}/mod.ts";
    let jobs = 0;
    const { postMessage } = Worker.prototype;
    Worker.prototype.postMessage = function (message) { jobs++; postMessage.call(this, message); };
    const { data } = (await open(${JSON.stringify(at("m"))}).read({ dtype: "F64", onProgress() {
      // Gives the threads time to start, however busy the machine is.
      if (jobs === 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
    } })).get("w");
    if (data[16e6] !== 16e6 || (jobs === 0 && navigator.hardwareConcurrency > 1)) throw new Error(jobs + " jobs");`,
  );
  assert.equal(
    await start(["env", `DENO_DIR=${at("cache")}`, ...RUNTIME, "--quiet", "--no-config", at("main.mjs")]).ended,
    0,
  );
  await new Promise((resolve) => server.close(resolve));
});
