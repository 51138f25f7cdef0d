// These need the stand-in driver, which tests/interop/cuda.test.ts builds.
import assert from "node:assert/strict";
import { truncateSync } from "node:fs";
import process from "node:process";
import { afterEach, test } from "node:test";
import { native } from "../../ffi/libc.ts";
import { deserialize, open, save, serialize } from "../../mod.ts";
import { DeviceLoader, loadToDevice } from "../../src/cuda/mod.ts";
import { assertSameBytes, CLI, counting, noise, run, scratch, script, sparseFile, succeed } from "../support.ts";

const OUT_OF_MEMORY = 2;
const ILLEGAL_ADDRESS = 700;
const COUNT = { parameters: [], result: "i32" };
const standIn = native().runtime.load("libcuda.so.1", {
  standInFail: { parameters: ["i32", "i32"], result: "i32" },
  standInCountdown: COUNT,
  standInLive: COUNT,
  standInMostPinnedMiB: COUNT,
  standInCopies: COUNT,
  standInAllocations: COUNT,
  standInRegistrations: COUNT,
});
const CUDA = new URL("../../src/cuda/mod.ts", import.meta.url).href;
const LIBC = new URL("../../ffi/libc.ts", import.meta.url).href;

afterEach(() => assert.equal(standIn.standInLive(), 0, "something was leaked"));

test("whichever call fails, the error has its CUDA name and nothing is left behind", async () => {
  using at = scratch();
  sparseFile(at("m"), { w: 13 * 2 ** 24 });
  using model = open(at("m"));
  let nth = 1;
  for (;; nth++) {
    standIn.standInFail(nth, ILLEGAL_ADDRESS);
    const outcome = await loadToDevice(model).catch((error) => error);
    const wasReached = standIn.standInCountdown() === 0;
    standIn.standInFail(0, 0);
    if (!wasReached) {
      outcome.dispose();
      break;
    }
    assert.match(`${outcome.code} ${outcome.message}`, /^cuda-error .* cu\w+ gave CUDA_ERROR_ILLEGAL_ADDRESS/);
    assert.equal(standIn.standInLive(), 0, `after call ${nth}`);
  }
  assert(nth > 60);
});

test("an abort, a file that shrinks and a value out of range leave nothing behind", async () => {
  using at = scratch();
  sparseFile(at("m"), { w: 4e8 });
  const stop = new AbortController();
  await assert.rejects(
    loadToDevice(open(at("m")), { signal: stop.signal, onProgress: () => stop.abort("no") }),
    /^no$/,
  );
  await assert.rejects(loadToDevice(open(at("m")), { signal: stop.signal }), /^no$/);
  await assert.rejects(loadToDevice(open(at("m")), { onProgress: () => truncateSync(at("m"), 1e3) }), {
    code: "file-changed",
  });
  await save(at("wide"), { w: counting("F32", [2e7]) });
  await assert.rejects(loadToDevice(open(at("wide")).select({ dtype: "F16" })), { code: "out-of-range" });
});

test("a swap that fails hands the memory back, or frees it if its owner is gone", async () => {
  const w = noise("U8", [4e7]);
  const model = deserialize(serialize({ w }));
  const fail = () => assert.fail("stop");
  using first = await loadToDevice(model);
  await assert.rejects(loadToDevice(model, { into: first, onProgress: fail }), /stop/);
  assert.throws(() => first.get("w").pointer, /overwritten/);
  const allocations = standIn.standInAllocations();
  using second = await loadToDevice(model, { into: first });
  assert.equal(standIn.standInAllocations(), allocations);
  assertSameBytes(second.get("w").toHost().bytes, w.bytes);
  await assert.rejects(loadToDevice(model, { into: second, device: 1 }), /memory of device 0/);
  const disposeAndFail = () => {
    second.dispose();
    fail();
  };
  await assert.rejects(loadToDevice(model, { into: second, onProgress: disposeAndFail }), /stop/);
});

test("a model that does not fit says so before any copy", async () => {
  using at = scratch();
  sparseFile(at("m"), { w: 2 ** 30 + 1 });
  const copies = standIn.standInCopies();
  await assert.rejects(loadToDevice(open(at("m"))), {
    code: "out-of-memory",
    message: /needs 1073742080 bytes, and device 0 \(Stand-in 0\) has 1073741824 of/,
  });
  assert.equal(standIn.standInCopies(), copies);

  using loader = new DeviceLoader();
  const model = deserialize(serialize({ w: noise("U8", [1]) }));
  (await loader.load(model)).dispose();
  // The count, the handle, the context, the free memory and the name come before the allocation.
  standIn.standInFail(6, OUT_OF_MEMORY);
  await assert.rejects(loader.load(model), { code: "out-of-memory", message: /CUDA_ERROR_OUT_OF_MEMORY/ });
});

test("small tensors travel together in one allocation, and a loader keeps its ring", async () => {
  using at = scratch();
  await save(at("many"), Array.from({ length: 10_000 }, (_, i) => [`t${i}`, noise("U8", [100])]));
  sparseFile(at("large"), { w: 5e8 });
  using loader = new DeviceLoader();
  const [copies, allocations] = [standIn.standInCopies(), standIn.standInAllocations()];
  (await loader.load(open(at("many")))).dispose();
  assert(standIn.standInCopies() - copies <= 5);
  assert.equal(standIn.standInAllocations() - allocations, 1);

  (await loader.load(open(at("large")))).dispose();
  const registrations = standIn.standInRegistrations();
  (await loader.load(open(at("large")))).dispose();
  assert.equal(standIn.standInRegistrations(), registrations);
  assert(standIn.standInMostPinnedMiB() <= 28 * 16);
});

test("sizes and offsets past 4 GiB are passed whole", () => {
  using at = scratch();
  const dataOffset = sparseFile(at("m"), { big: 2 ** 32 + 256, last: 4 });
  const code = `const { loadToDevice } = await import("${CUDA}");
    fs.writeSync(fs.openSync("m", "r+"), new TextEncoder().encode("tail"), 0, 4, ${dataOffset + 2 ** 32 + 256});
    using tensors = await loadToDevice(open("m"));
    assert.equal(tensors.get("last").pointer - tensors.get("big").pointer, 2n ** 32n + 256n);
    assert.equal(new TextDecoder().decode(tensors.get("last").toHost().bytes), "tail");`;
  succeed(script(at, code), { env: { ...process.env, STAND_IN_BYTES: String(2 ** 33) } });
});

test("the command names a missing device, and --check finds a wrong bit", async () => {
  using at = scratch();
  await save(at("m"), { w: noise("F32", [100]) });
  const errorWith = (env) =>
    JSON.parse(
      run([...CLI, "load", at("m"), "-d", "cuda", "--check", "--json"], { env: { ...process.env, ...env } }).stdout,
    ).error;
  assert.match(JSON.stringify(errorWith({ STAND_IN_DEVICES: "0" })), /cuda-unavailable.*CUDA_ERROR_NO_DEVICE/);
  assert.match(JSON.stringify(errorWith({ STAND_IN_CORRUPT: "1" })), /load-mismatch.*w/);
});

test("a loader that is dropped is unpinned before its memory goes", () => {
  using at = scratch();
  sparseFile(at("m"), { w: 4e7 });
  const code = `const { DeviceLoader } = await import("${CUDA}"), { native } = await import("${LIBC}");
    const { standInLive } = native().runtime.load("libcuda.so.1", { standInLive: { parameters: [], result: "i32" } });
    await (async () => (await new DeviceLoader().load(open("m"))).dispose())();
    assert(standInLive() > 0);
    for (let tries = 0; tries < 50 && standInLive() > 0; tries++) await collect();
    assert.equal(standInLive(), 0);`;
  succeed(script(at, code));
});

test("a GPU that gives no context is listed beside the others, and a load works without pinned memory", async () => {
  using at = scratch();
  await save(at("m"), { w: noise("U8", [5e7]) });
  const env = { ...process.env, STAND_IN_BUSY: "0", STAND_IN_NO_PINS: "1" };
  const [busy, free] = JSON.parse(
    succeed(script(at, `console.log(JSON.stringify((await import("${CUDA}")).devices()));`), { env }),
  );
  assert.deepEqual([busy.name, busy.totalBytes, busy.freeBytes, free.freeBytes, free.unavailable], [
    "Stand-in 0",
    2 ** 30,
    0,
    2 ** 30,
    undefined,
  ]);
  assert.match(busy.unavailable, /CUDA_ERROR_OUT_OF_MEMORY/);
  assert.match(succeed([...CLI, "load", at("m"), "-d", "cuda:1", "--check"], { env }), /read back is equal/);
});
