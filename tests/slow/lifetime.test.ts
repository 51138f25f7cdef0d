// A mistake here is a segfault, so every case runs in a process of its own.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { save, Tensor } from "../../mod.ts";
import { counting, MAPPING, MAPS, MOD, ON_LINUX, scratch, script, start, succeed } from "../support.ts";

async function inChild(code, options = {}) {
  using at = scratch();
  await save(at("big.model"), { a: counting("I32", [4e6]), b: counting("I32", [4e6]) });
  await save(at("tiny.model"), { a: counting("I32", [4]) });
  succeed(script(at, code, options));
}

test("a tensor, its bytes or its buffer alone outlives close and collection", MAPPING, () =>
  inChild(`
    const take = (pick) => { using model = open("big.model"); return pick(model.get("b")); };
    let tensor = take((t) => t), data = take((t) => t.data), [buffer, at] = take(({ bytes }) => [bytes.buffer, bytes.byteOffset]);
    tensor.data[0] = -1;
    fs.unlinkSync("big.model");
    await collect();
    assert.deepEqual([tensor.data[0], tensor.data[3e6], data[0], data[3e6], new Int32Array(buffer, at)[3e6]], [-1, 3e6, 0, 3e6, 3e6]);
    assert.equal(mappings("big.model"), 3);
    tensor = data = buffer = undefined;
    await collect();
    assert(mappings("big.model") < 3);`));

test("an attempt to transfer a tensor's buffer harms no tensor", { skip: !MAPS }, () =>
  inChild(`
    using model = open("big.model");
    for (const tensors of [await model.read(), new Map(model)]) {
      const { buffer } = tensors.get("a").bytes, { port1 } = new MessageChannel();
      assert.throws(() => buffer.transfer());
      assert.throws(() => buffer.transferToFixedLength(8));
      assert.throws(() => structuredClone(buffer, { transfer: [buffer] }));
      assert.throws(() => port1.postMessage(buffer, [buffer]));
      port1.close();
      await collect();
      assert.deepEqual([tensors.get("a").data[3e6], tensors.get("b").data[3e6]], [3e6, 3e6]);
    }`));

test("a byte stream either refuses a tensor's bytes or keeps them alive", { skip: !MAPS }, () =>
  inChild(`
    const model = open("big.model"), tensor = model.get("a");
    let chunk;
    try {
      const stream = new ReadableStream({ type: "bytes", start: (controller) => controller.enqueue(tensor.bytes) });
      chunk = (await stream.getReader().read()).value;
      assert.throws(() => tensor.bytes, /transferred/);
    } catch (error) {
      assert(error instanceof TypeError);
      chunk = tensor.bytes;
    }
    assert.equal(model.get("b").data[3e6], 3e6);
    model.close();
    await collect();
    assert.equal(new Int32Array(chunk.buffer, chunk.byteOffset)[3e6], 3e6);`));

test("a pending write outlives its model", () =>
  inChild(`
    const write = () => { using model = open("big.model"); return fs.promises.writeFile("out", model.get("b").bytes); };
    const copy = () => { using model = open("big.model"); model.get("a").data[0] = -1; return save("copy", model); };
    await Promise.all([write(), copy(), collect()]);
    assert.equal(fs.readFileSync("out").readInt32LE(12e6), 3e6);
    assert.deepEqual([open("copy").get("a").data[0], open("copy").get("b").data[3e6]], [-1, 3e6]);`));

test("100,000 cycles without close leak no mapping and no descriptor", MAPPING, () =>
  inChild(
    `
    const descriptors = () => fs.readdirSync("/proc/self/fd").length, before = descriptors();
    for (let i = 0; i < 100_000; i++) assert.equal(open("tiny.model").get("a").data[3], 3);
    assert(descriptors() - before <= 50);
    await collect();
    assert(mappings("tiny.model") < 10);
    const kept = Array.from({ length: 20 }, () => open("tiny.model").get("a"));
    assert(mappings("tiny.model") >= kept.length);`,
    { shell: "ulimit -n 256" },
  ));

test("cycles on a large file leak no mapping", MAPPING, async () => {
  using at = scratch();
  await save(at("big.model"), { a: new Tensor("U8", [1e8], new Uint8Array(1e8)) });
  succeed(script(
    at,
    `
    for (let i = 0; i < 3000; i++) assert.equal(open("big.model").get("a").data[3], 0);
    assert(mappings("big.model") < 1000);
    await collect();
    assert(mappings("big.model") < 10);`,
  ));
});

test("close() and finished jobs leave no descriptor", ON_LINUX, () =>
  inChild(`
    const held = () => fs.readdirSync("/proc/self/fd").filter((fd) => {
      try { return fs.readlinkSync("/proc/self/fd/" + fd).startsWith(process.cwd()); } catch { return false; }
    });
    const model = open("big.model"), jobs = [model.read(), model.read({ dtype: () => "F64" }), save("copy", model)];
    model.close();
    const [plain, cast] = await Promise.all(jobs);
    assert.deepEqual([plain.get("b").data[3e6], cast.get("b").data[3e6]], [3e6, 3e6]);
    assert.deepEqual(held(), []);`));

test("a Worker's mappings end with it", MAPPING, async () => {
  using at = scratch();
  await save(at("big.model"), { a: counting("I32", [4e6]) });
  writeFileSync(
    at("worker.mjs"),
    `import { parentPort } from "node:worker_threads"; import { open } from "${MOD}";
    globalThis.kept = open("big.model").get("a"); parentPort.on("message", () => {}); parentPort.postMessage(kept.data[3e6]);`,
  );
  succeed(script(
    at,
    `
    const worker = new (await import("node:worker_threads")).Worker(new URL("worker.mjs", import.meta.url));
    assert.equal(await new Promise((resolve) => worker.on("message", resolve)), 3e6);
    assert.equal(mappings("big.model"), 1);
    worker.terminate();
    for (let i = 0; i < 300 && mappings("big.model") > 0; i++) await collect();
    assert.equal(mappings("big.model"), 0);`,
  ));
});

test("three processes share one copy of a model", MAPPING, async () => {
  using at = scratch();
  await save(at("big.model"), { a: counting("I32", [16e6]) });
  const code =
    `globalThis.data = open("big.model").get("a").data; console.log(data.lastIndexOf(0)); process.stdin.resume();`;
  const children = [1, 2, 3].map(() => start(script(at, code)));
  await Promise.all(children.map((child) => once(child.stdout, "data")));
  const shares = children.map(({ pid }) =>
    1024 * /big\.model\n[^]*?\nPss: +(\d+)/.exec(readFileSync(`/proc/${pid}/smaps`, "utf8"))[1]
  );
  for (const child of children) child.stdin.end();
  await Promise.all(children.map((child) => child.ended));
  assert(Math.abs(shares[0] + shares[1] + shares[2] - 64e6) < 1e6, String(shares));
});
