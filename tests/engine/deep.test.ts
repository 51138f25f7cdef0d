// Expressions that are far deeper and wider than usual, through the public jobs, here and on workers.
import assert from "node:assert/strict";
import { existsSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { pool } from "../../src/engine/pool.ts";
import { average, diff, mergeAdapters, quantize, statistics } from "../../src/ops/mod.ts";
import { assertSameTensors, scratch } from "../support.ts";
import { eagerPool, onWorkers } from "./jobs.ts";

const modelOf = (tensors) => deserialize(serialize(tensors));

/** Small whole numbers, whose sums are exact in any order. */
function integers(shape, seed, dtype = "F32") {
  const values = new Float32Array(shape.reduce((a, b) => a * b));
  for (let i = 0; i < values.length; i++) values[i] = (i * 7 + (i >> 9) + seed) % 5 - 2;
  return new Tensor("F32", shape, values).to(dtype);
}

const WEIGHT = "blocks.0.down.weight";
const LAYER = "lora_unet_blocks_0_down";

/** An adapter whose row `r` of `up` picks the row `r + seed` of `down`, so that its product is quick to work out. */
function adapterOf(down, rows, seed) {
  const [rank] = down.shape;
  const up = new Float32Array(rows * rank);
  for (let row = 0; row < rows; row++) up[row * rank + (row + seed) % rank] = 1;
  const model = modelOf({
    [`${LAYER}.lora_up.weight`]: new Tensor("F32", [rows, rank], up),
    [`${LAYER}.lora_down.weight`]: down,
  });
  return { model };
}

test("adapters of rank 256 on a layer 28,672 wide are merged, though their factors outgrow the heap", async () => {
  const [rows, columns, rank] = [20, 28_672, 256];
  const base = integers([rows, columns], 0);
  const downs = [1, 2, 3].map((seed) => integers([rank, columns], seed, "BF16"));
  const three = downs.map((down, i) => adapterOf(down, rows, i));
  const merged = await mergeAdapters(modelOf({ [WEIGHT]: base }), [...three, ...three]);
  const expected = base.to("F32");
  downs.forEach((down, i) => {
    const picked = down.slice([i, i + rows]).to("F32").data;
    const sums = expected.data;
    for (let at = 0; at < sums.length; at++) sums[at] += 2 * picked[at];
  });
  assertSameTensors({ w: merged.get(WEIGHT) }, { w: expected });
});

test("four dozen adapters are merged and quantized in one pass, on workers", async () => {
  using at = scratch();
  const [rows, columns] = [40, 28_672];
  const base = modelOf({ [WEIGHT]: integers([rows, columns], 0) });
  const adapters = Array.from({ length: 48 }, (_, i) => {
    writeFileSync(at(`adapter${i}`), serialize(adapterOf(integers([2, columns], i), rows, i).model));
    return { model: open(at(`adapter${i}`)) };
  });
  let stepwise = base;
  for (let i = 0; i < 48; i += 4) stepwise = modelOf(await mergeAdapters(stepwise, adapters.slice(i, i + 4)));

  using _ = await eagerPool();
  const merged = await mergeAdapters(base, adapters);
  await onWorkers("a merge", () => save(at("merged"), merged));
  assertSameTensors(open(at("merged")), stepwise);
  const options = { scheme: "FP8_DYNAMIC" };
  assertSameTensors(await (await quantize(merged, options)).read(), await (await quantize(stepwise, options)).read());
});

test("a chain of 100 averages gives what its steps give one by one, in every job", async () => {
  using at = scratch();
  const other = modelOf({ w: integers([300, 1000], 1, "BF16") });
  let chained = modelOf({ w: integers([300, 1000], 2, "BF16") });
  let stepwise = chained;
  for (let i = 0; i < 100; i++) {
    const weights = [0.99, i / 7];
    chained = await average([chained, other], { weights });
    stepwise = modelOf(await average([stepwise, other], { weights }));
  }
  assertSameTensors(modelOf(chained), stepwise);
  using _ = await eagerPool();
  assertSameTensors(await onWorkers("a read", () => chained.read()), stepwise);
  await onWorkers("a save", () => save(at("out"), chained));
  assertSameTensors(open(at("out")), stepwise);
  assert.deepEqual(await statistics(chained), await statistics(stepwise));
  assert((await diff(chained, stepwise, { ignoreMetadata: true })).equal);
  const slices = { w: [[7, 290, 3], [5, 800]] };
  assertSameTensors(await chained.read({ slices }), await stepwise.read({ slices }));
});

test("a chain in which each step uses the last one twice does not double its work at each step", async () => {
  const w = integers([300, 1000], 1);
  let twice = modelOf({ w });
  let alone = twice;
  for (let i = 0; i < 60; i++) {
    twice = await average([twice, twice], { weights: [3, i % 2 ? -2.5 : -1] });
    alone = await average([alone]);
  }
  using _ = await eagerPool();
  assert.deepEqual((await onWorkers("a read", () => twice.read())).get("w").data.map((x) => x + 0), w.data);
  assertSameTensors(await alone.read(), { w });
});

function castChain(model, length) {
  for (let i = 0; i < length; i++) model = model.select({ dtype: ["BF16", "F64", "F16", "F32"][i % 4] });
  return model;
}

test("1,000 casts in a row run on a worker, and more are refused before anything is done", async () => {
  using at = scratch();
  const w = integers([20, 1000], 1);
  using _ = await eagerPool();
  assertSameTensors(await onWorkers("the casts", () => castChain(modelOf({ w }), 1000).read()), { w });

  const before = { ...pool.counts };
  const refusal = { code: "unsupported-job", message: /more than 1000 operations in a row/ };
  await assert.rejects(async () => await save(at("out"), castChain(modelOf({ w }), 1004)), refusal);
  assert.deepEqual([pool.counts, existsSync(at("out"))], [before, false]);
});

test("a tensor that needs more than 2 GiB of working memory is refused before anything is done", async () => {
  using at = scratch();
  const columns = 2 * 2 ** 20;
  const adapter = adapterOf(integers([1, columns], 1, "BF16"), 1, 0);
  const base = modelOf({ first: integers([1000], 1), [WEIGHT]: integers([1, columns], 0) });
  const merged = await mergeAdapters(base, Array(300).fill(adapter));
  const refusal = { code: "unsupported-job", message: /bytes of working memory, and the limit is 2147483648/ };
  const onProgress = () => assert.fail("the job has started");
  await assert.rejects(merged.read({ onProgress }), refusal);
  await assert.rejects(save(at("out"), merged, { onProgress }), refusal);
  assert.throws(() => merged.get(WEIGHT), refusal);
  assert(!existsSync(at("out")));
});
