import assert from "node:assert/strict";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import fc from "fast-check";
import { createWriter, DTYPES, open, save, serialize, Tensor } from "../../mod.ts";
import { FACTS } from "../../src/format/dtype.ts";
import { statistics } from "../../src/ops/mod.ts";
import { formatValues } from "../../src/ops/numpy_text.ts";
import { preview } from "../../src/ops/preview.ts";
import { peer, realModel } from "../../tools/peers.ts";
import { sliceCase } from "../slicing.ts";
import {
  assertSameBytes,
  assertSameTensors,
  CLI,
  counting,
  IS_DENO,
  MOD,
  noise,
  ROOT,
  RUNTIME,
  scratch,
  SEEDED,
  succeed,
  valuesOf,
} from "../support.ts";
import { digestsOf, MINI, pythonIn } from "./support.ts";

const python = pythonIn("peer.py");

test("we read what PyTorch and NumPy write, and write the same bytes", async () => {
  using at = scratch();
  python("write_samples", at());
  for (const path of [at("torch"), at("numpy")]) {
    using model = open(path);
    assert.deepEqual(digestsOf(model), python("digests", path));
    await save(at("ours"), [...model].reverse(), { metadata: model.metadata });
    assertSameBytes(readFileSync(at("ours")), readFileSync(path));
  }
});

test("the reference reads all 22 dtypes as we write them", async () => {
  using at = scratch();
  const tensors = DTYPES.map((dtype) => [dtype, noise(dtype, [3, 4])]);
  await save(at("m"), tensors);
  assert.deepEqual(python("digests", at("m")), digestsOf(tensors));
});

test("the reference reads rows that were not counted beforehand", async () => {
  using at = scratch();
  const tensors = { odd: noise("U8", [3]), rows: noise("F32", [5, 3]), ids: noise("I64", [5]) };
  const growing = { rows: { dtype: "F32", shape: [null, 3] }, ids: { dtype: "I64", shape: [null] } };
  const writer = createWriter(at("m"), { ...tensors, ...growing });
  for (const name in tensors) await writer.write(name, tensors[name]);
  await writer.close();
  assert.deepEqual(python("digests", at("m")), digestsOf(Object.entries(tensors)));
});

for (const name of ["openai-community/gpt2", MINI, "google/flan-t5-base"]) {
  test(`every tensor of ${name} equals the reference's: mapped, unmapped, read and saved`, async () => {
    using at = scratch();
    const folder = realModel(name);
    const expected = python("digests", join(folder, "model.safetensors"));
    using mapped = open(folder);
    using unmapped = open(folder, { mmap: false });
    await save(at("copy"), mapped);
    for (const tensors of [await mapped.read(), mapped, unmapped]) assert.deepEqual(digestsOf(tensors), expected);
    assert.deepEqual(python("digests", at("copy")), expected);
  });
}

test("casts equal PyTorch's bit for bit, over every pattern of the small types", () => {
  using at = scratch();
  python("write_casts", at("m"));
  using model = open(at("m"));
  const names = [...model.keys()].filter((name) => !name.endsWith("="));
  assert(names.length > 200);
  for (const name of names) {
    const expected = model.get(`${name}=`);
    const actual = model.get(name).to(expected.dtype);
    // Equal values have equal bits, except that any NaN stands for a NaN.
    const [got, wanted] = [actual, expected].map((t) => FACTS[t.dtype].kind === "float" ? t.to("F64").data : t.data);
    assert.equal(got.length, wanted.length);
    assert.equal(got.findIndex((value, i) => !Object.is(value, wanted[i])), -1, name);
    assert.equal(expected.stats().nans, model.get(name).stats().nans * (FACTS[expected.dtype].kind === "float"), name);
  }
});

test("F4 and F6 decode as in ml_dtypes", () => {
  for (const [dtype, values] of Object.entries(python("small_floats"))) {
    const first = (code) => valuesOf(new Tensor(dtype, [4], new Uint8Array(FACTS[dtype].bits / 2).fill(code, 0, 1)))[0];
    assert.deepEqual(values.map((_, code) => first(code)), values);
  }
});

test("slices equal NumPy's", () => {
  using at = scratch();
  const cases = fc.sample(sliceCase(), { ...SEEDED, numRuns: 3000 });
  writeFileSync(at("cases"), JSON.stringify(cases));
  const results = cases.map(([shape, specs]) => counting("I32", shape).slice(...specs));
  assert.deepEqual(results.map((result) => [result.shape, valuesOf(result)]), python("sliced", at("cases")));
});

test("values print as NumPy prints them", async () => {
  using at = scratch();
  const expected = python("write_printed", at("m"));
  using model = open(at("m"));
  for (const name of model.keys()) assert.equal(formatValues(await preview(model, name)), expected[name], name);
});

test("statistics of a real model equal NumPy's", async () => {
  const path = join(realModel(MINI), "model.safetensors");
  const expected = python("statistics", path);
  using model = open(path);
  for (const [name, { min, max, mean, std, zeros }] of await statistics(model)) {
    [min, max, mean, std, zeros].forEach((value, i) => assert(Math.abs(value - expected[name][i]) < 1e-10, name));
  }
});

test("block scales give PyTorch's product", async () => {
  using at = scratch();
  python("write_dequantized", at("fp8"), at("expected"));
  using model = open(at("fp8"));
  using expected = open(at("expected"));
  assertSameTensors(await model.read({ dequantize: true, dtype: "BF16" }), expected);
});

test("transformers loads a real model that we cast and sharded", () => {
  using at = scratch();
  const original = realModel("openai-community/gpt2");
  const { files } = JSON.parse(
    succeed([...CLI, "cast", original, "-t", "BF16", "--max-shard-size", "80MB", "-o", at(), "--json"]),
  );
  assert(files.length > 3);
  copyFileSync(join(original, "config.json"), at("config.json"));
  assert.equal(python("loads_as_cast", original, at()), true);
});

test("the rank example runs under torchrun", async () => {
  using at = scratch();
  await save(at("m"), { "q_proj.weight": counting("U8", [3, 2]) });
  const launcher = [peer("torchrun"), "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--no-python"];
  const output = succeed([...launcher, ...RUNTIME, join(ROOT, "examples/rank.ts"), at("m")]);
  assert.deepEqual(output.match(/rank \d of 2: 1 tensors, \d bytes/g).sort(), [
    "rank 0 of 2: 1 tensors, 4 bytes",
    "rank 1 of 2: 1 tensors, 2 bytes",
  ]);
});

test("Node gives the same results by plain reads", { skip: !IS_DENO }, async () => {
  using at = scratch();
  const w = noise("F16", [3000, 7000]);
  await save(at("m"), { w });
  succeed([
    peer("node"),
    "--input-type=module",
    "-e",
    `
    import { open, save } from "${MOD}";
    using model = open("m");
    await save("read", await model.read({ dtype: "F32" }));
    await save("got", { w: model.get("w").to("F32") }, { maxShardSize: 9 });`,
  ], { cwd: at() });
  for (const path of [at("read"), at("got/model.safetensors")]) {
    assertSameBytes(readFileSync(path), serialize({ w: w.to("F32") }));
  }
});
