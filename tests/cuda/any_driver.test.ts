// These pass on any libcuda.so.1: tests/interop/cuda.test.ts runs them on the stand-in, and `deno task gpu` on hardware.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { deserialize, DTYPES, open, save, serialize } from "../../mod.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { DeviceLoader, devices, loadToDevice } from "../../src/cuda/mod.ts";
import { generateKeys, sign, verified } from "../../src/integrity/mod.ts";
import { openRemote } from "../../src/remote.ts";
import { serve } from "../server.ts";
import {
  assertSameBytes,
  assertSameTensors,
  CLI,
  counting,
  flipped,
  IS_DENO,
  noise,
  ROOT,
  RUNTIME,
  scratch,
  succeed,
} from "../support.ts";

const onHost = (tensors) => Array.from(tensors, ([name, tensor]) => [name, tensor.toHost()]);

async function assertLoads(source, options = {}) {
  using tensors = await loadToDevice(source, options);
  assert.deepEqual([...tensors.keys()], [...source.keys()]);
  for (const { pointer } of tensors.values()) assert.equal(pointer % 256n, 0n);
  assertSameTensors(onHost(tensors), await source.read());
}

test("devices() lists names and memory", () => {
  const [{ index, name, freeBytes, totalBytes }] = devices();
  assert(index === 0 && /^[ -~]+$/.test(name) && freeBytes > 0 && freeBytes <= totalBytes);
});

test("every dtype, odd sizes, empty tensors and an empty model arrive whole", async () => {
  const tensors = Object.fromEntries(DTYPES.map((dtype, i) => [dtype, noise(dtype, [i + 1, 4])]));
  await assertLoads(deserialize(serialize({ ...tensors, none: noise("F32", [0, 3]), scalar: noise("U8", []) })));
  await assertLoads(deserialize(serialize({})));
});

test("a model many times the ring arrives whole, with progress that ends at its size", async () => {
  using at = scratch();
  const sizes = [150e6 + 1, 3, 2 ** 24, 140e6, 70e3, 130e6 + 7];
  const steps = [];
  await save(at("m"), sizes.map((size, i) => [`t${i}`, noise("U8", [size])]));
  await assertLoads(open(at("m")), { onProgress: ({ doneBytes }) => steps.push(doneBytes) });
  assert(steps.length > 20);
  assert.equal(steps.at(-1), sizes.reduce((a, b) => a + b));
});

test("shards, casts, slices, ranks and edits arrive as read() gives them", async () => {
  using at = scratch();
  await save(at("set"), { a: counting("F32", [4099, 4096]), b: counting("BF16", [10, 6]) }, { maxShardSize: "1MB" });
  using model = open(at("set"));
  await assertLoads(model.select({ dtype: "BF16" }));
  await assertLoads(model.select({ split: { rank: 2, worldSize: 3, axis: 1 }, dtype: "F64", rename: { a: "z" } }));
  await assertLoads(model.select({ slices: { a: [[null, null, -7], [5, 9]] } }));
  model.get("b").bytes.fill(1);
  await assertLoads(model);
});

test("a checkpoint, a remote model and a verified one arrive, and a damaged one does not", async () => {
  using at = scratch();
  const npy = "\x93NUMPY\x01\0\x36\0" + "{'descr': '|u1', 'fortran_order': True, 'shape':(2,3)}" +
    "\0\x03\x01\x04\x02\x05";
  writeFileSync(at("w.npy"), npy, "latin1");
  using transposed = await loadToDevice(openCheckpoint(at("w.npy")));
  assertSameBytes(onHost(transposed)[0][1].bytes, counting("U8", [2, 3]).bytes);

  const { privateKey, publicKey: key } = generateKeys();
  await sign(at("m"), { w: noise("I32", [5e6]) }, { key: privateKey });
  await using server = await serve({ good: readFileSync(at("m")), bad: flipped(readFileSync(at("m")), 19e6) });
  await assertLoads(await openRemote(server.url("good")));
  await assertLoads(verified(await openRemote(server.url("good")), { key }));
  await assert.rejects(loadToDevice(verified(await openRemote(server.url("bad")), { key })), { code: "integrity" });
});

test("a later model takes over the memory of an earlier one, whose tensors then throw", async () => {
  const [small, large] = [1000, 5000].map((size) => deserialize(serialize({ w: noise("U8", [size]) })));
  using loader = new DeviceLoader();
  using first = await loader.load(small, { minByteLength: 5120 });
  const old = first.get("w");
  const { pointer } = old;
  using second = await loader.load(large, { into: first });
  assert.equal(second.get("w").pointer, pointer);
  assert.throws(() => old.toHost(), /overwritten by a later load/);
  await assert.rejects(loader.load(small, { into: first }), TypeError);
  first.dispose();
  assertSameTensors(onHost(second), large);

  const huge = deserialize(serialize({ w: noise("U8", [9000]) }));
  await assert.rejects(loader.load(huge, { into: second }), { code: "out-of-memory", message: /9216 bytes.* 5120/ });
  assertSameTensors(onHost(second), large);
});

test("memory that something else owns is filled, and left to its owner", async () => {
  using owner = await loadToDevice(deserialize(serialize({ a: noise("U8", [256]), b: noise("U8", [512]) })));
  const w = noise("U8", [512]);
  const model = deserialize(serialize({ w }));
  const into = owner.get("b");
  (await loadToDevice(model, { into })).dispose();
  assertSameBytes(into.toHost().bytes, w.bytes);
  await assert.rejects(loadToDevice(model, { into: { pointer: into.pointer + 1n, byteLength: 512 } }), RangeError);
});

test("each GPU takes its own part at the same time, and can be saved from", async () => {
  using at = scratch();
  await save(at("m"), { w: noise("I16", [6001, 4096]) });
  const worldSize = devices().length;
  await Promise.all(Array.from({ length: worldSize }, async (_, rank) => {
    const share = open(at("m")).select({ split: { rank, worldSize, axis: 0 } });
    using tensors = await loadToDevice(share, { device: rank });
    assert.equal(tensors.device, rank);
    await save(at(`${rank}`), tensors.asModel());
    assertSameBytes(readFileSync(at(`${rank}`)), serialize(share));
  }));
  await assert.rejects(loadToDevice(open(at("m")), { device: worldSize }), { code: "cuda-unavailable" });
});

test("use after dispose throws", async () => {
  const model = deserialize(serialize({ w: noise("U8", [8]) }));
  const loader = new DeviceLoader();
  const loading = loader.load(model);
  loader.dispose();
  const tensors = await loading;
  const w = tensors.get("w");
  const view = tensors.asModel();
  assertSameTensors(onHost(tensors), model);
  tensors.dispose();
  tensors.dispose();
  assert.throws(() => w.pointer, /"w".* disposed of/);
  assert.throws(() => w.toHost(), TypeError);
  await assert.rejects(view.read(), TypeError);
  await assert.rejects(loader.load(model), TypeError);
});

test("the load command reports and checks", async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [1000, 1000]), b: noise("U8", [3]) });
  const report = JSON.parse(
    succeed([...CLI, "load", at("m"), "--device", "cuda:0", "-t", "BF16", "--check", "--json"]),
  );
  assert.deepEqual([report.tensors, report.byteLength, report.deviceBytes, report.checked], [
    2,
    2000003,
    2000384,
    true,
  ]);
  assert(report.seconds > 0 && report.peakHostBytes > 1e7);
});

test("the example's kernel works on loaded weights", { skip: !IS_DENO }, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F16", [300, 3]) });
  assert.match(succeed([...RUNTIME, join(ROOT, "examples/gpu_kernel.ts"), at("m"), "w"]), /add up to 3, 12, 21, 30\n/);
});
