import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { once } from "node:events";
import { chmodSync, readdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { createWriter, open, save, serialize, Tensor } from "../../mod.ts";
import {
  assertSameBytes,
  assertSameTensors,
  counting,
  f32,
  hasSymlinks,
  IS_WINDOWS,
  noise,
  ON_POSIX,
  scratch,
  script,
  start,
  succeed,
} from "../support.ts";

const OLD = serialize({ old: f32([1], [1]) });

function assertUntouched(at) {
  assertSameBytes(readFileSync(at("m")), OLD);
  assert.deepEqual(readdirSync(at()).filter((name) => !name.startsWith("script")), ["m"]);
}

function collector() {
  const chunks = [];
  return Object.assign(new WritableStream({ write: (chunk) => void chunks.push(chunk) }), {
    bytes: () => Buffer.concat(chunks),
  });
}

test("save() writes what serialize() makes, from tensors, lazy tensors and models, to files and streams", async () => {
  using at = scratch();
  const tensors = {
    big: noise("F32", [5e6 + 1]),
    mid: noise("F16", [40_001]),
    none: noise("U8", [0]),
    tiny: noise("U8", [3]),
  };
  const options = { metadata: { format: "pt" } };
  const expected = serialize(tensors, options);
  writeFileSync(at("source"), expected);
  using model = open(at("source"));
  const lazy = (name) => ({ ...model.info(name), load: () => Promise.resolve(tensors[name].bytes) });
  for (const input of [tensors, model, { ...tensors, mid: lazy("mid"), tiny: lazy("tiny") }]) {
    const stream = collector();
    const saved = await save(at("m"), input, options);
    assert.deepEqual(saved, {
      files: [at("m")],
      tensors: 4,
      byteLength: expected.length,
      removed: [],
      staleKeys: [],
      unsharedKeys: [],
    });
    assertSameBytes(readFileSync(at("m")), expected);
    await save(stream, input, options);
    assertSameBytes(stream.bytes(), expected);
  }
});

test("a model can be saved over its own mapped file", async () => {
  using at = scratch();
  const tensors = { a: noise("U8", [9e6]), b: noise("U8", [9e6]) };
  await save(at("m"), tensors);
  using model = open(at("m"));
  const a = model.get("a");
  await save(at("m"), model.select({ rename: { a: "z" } }));
  using saved = open(at("m"));
  assertSameTensors(saved, { z: tensors.a, b: tensors.b });
  assertSameTensors({ a, b: model.get("b") }, tensors);
});

test("lazy tensors load one at a time, and may share a buffer", async () => {
  using at = scratch();
  const buffer = new Float32Array(2);
  const lazy = (value) => ({ dtype: "F32", shape: [2], load: () => buffer.fill(value) });
  await save(at("m"), { b: lazy(2), a: lazy(1) });
  assertSameBytes(readFileSync(at("m")), serialize({ a: f32([2], [1, 1]), b: f32([2], [2, 2]) }));
});

test("a failed or aborted save leaves the old file and nothing else", async () => {
  using at = scratch();
  writeFileSync(at("m"), OLD);
  const a = noise("F32", [5e6]);
  const lazy = (load) => ({ a, z: { dtype: "F32", shape: [2], load } });
  const controller = new AbortController();
  await assert.rejects(save(at("m"), lazy(() => assert.fail("broken"))), /broken/);
  await assert.rejects(save(at("m"), lazy(() => f32([1, 2], [1, 2]))), /declared as F32 \[2\]/);
  await assert.rejects(save(at("m"), { a }, { signal: controller.signal, onProgress: () => controller.abort() }), {
    name: "AbortError",
  });
  await assert.rejects(save(at("m"), { __metadata__: a }), { code: "invalid-header" });
  await assert.rejects(save(at("m"), { a }, { overwrite: false }), { code: "output-exists" });
  assertUntouched(at);
});

test("a write that the system refuses midway leaves the old file", ON_POSIX, () => {
  using at = scratch();
  writeFileSync(at("m"), OLD);
  succeed(script(
    at,
    `
    await assert.rejects(save("m", { w: new Tensor("U8", [9e7], new Uint8Array(9e7)) }), { code: "io-error", message: /"m"/ });`,
    { shell: "trap '' XFSZ; ulimit -f 40000" },
  ));
  assertUntouched(at);
});

test("a kill in the middle leaves the old file", async () => {
  using at = scratch();
  writeFileSync(at("m"), OLD);
  const child = start(script(
    at,
    `
    const stall = () => new Promise(() => { console.log("halfway"); setInterval(() => {}, 1000); });
    await save("m", { a: new Tensor("U8", [9e6], new Uint8Array(9e6)), b: { dtype: "U8", shape: [1], load: stall } });`,
  ));
  await once(child.stdout, "data");
  child.kill("SIGKILL");
  await child.ended;
  assertSameBytes(readFileSync(at("m")), OLD);
});

test("a new file follows the umask, and an old one keeps its mode", ON_POSIX, () => {
  using at = scratch();
  writeFileSync(at("m"), OLD);
  chmodSync(at("m"), 0o404);
  succeed(script(at, `await save("m", {}); await save("new", {});`, { shell: "umask 027" }));
  assert.deepEqual([statSync(at("m")).mode & 0o777, statSync(at("new")).mode & 0o777], [0o404, 0o640]);
});

test("a link is replaced, not written through, and a pipe is left alone", { skip: !hasSymlinks() }, async () => {
  using at = scratch();
  writeFileSync(at("blob"), OLD);
  symlinkSync("blob", at("link"));
  await save(at("link"), {});
  assertSameBytes(readFileSync(at("blob")), OLD);
  if (IS_WINDOWS) return;
  succeed(["mkfifo", at("pipe")]);
  await assert.rejects(save(at("pipe"), {}), /not a regular file/);
});

test("a hash of the data is kept only while the data is", async () => {
  using at = scratch();
  const metadata = { format: "pt", sshs_model_hash: "abc", "modelspec.hash_sha256": "0xabc" };
  await save(at("m"), { a: f32([1], [1]), b: f32([1], [2]) }, { metadata });
  using model = open(at("m"));
  const keysAfter = async (source, options = {}) => {
    await save(at("out"), source, options);
    using saved = open(at("out"));
    return Object.keys(saved.metadata).length;
  };
  assert.equal(await keysAfter(model.select({ rename: { b: "c" } })), 3);
  for (const options of [{ dtype: "F16" }, { names: ["a"] }, { rename: { a: "c" } }]) {
    assert.equal(await keysAfter(model.select(options)), 1);
  }
  model.get("a").data[0] = 5;
  assert.equal(await keysAfter(model, { metadata: { ...metadata, sshs_model_hash: "new" } }), 2);
});

test("a writer takes chunks in any order, for a file or shards", async () => {
  using at = scratch();
  const tensors = { a: counting("F32", [3, 50_000]), b: counting("I64", [3, 2]), none: f32([0], []) };
  for (const [path, options] of [[at("m"), {}], [at("set"), { maxShardSize: 100 }]]) {
    await using writer = createWriter(path, tensors, options);
    for (const row of [0, 1, 2]) {
      await Promise.all([writer.write("a", tensors.a.slice(row)), writer.write("b", tensors.b.slice(row).data)]);
    }
    await writer.close();
    using model = open(path);
    assertSameTensors(model, tensors);
    await assert.rejects(writer.write("a", new Uint8Array()), /closed/);
  }
});

test("a writer refuses too much, too little and the wrong type, and leaves nothing", async () => {
  using at = scratch();
  writeFileSync(at("m"), OLD);
  const misuses = [
    [(writer) => writer.write("w", new Float32Array(2)), /takes 8 bytes but got 12/],
    [(writer) => writer.close(), /takes 8 bytes but got 4/],
    [(writer) => writer.write("w", new Int32Array(1)), TypeError],
    [(writer) => writer.write("w", new Tensor("I32", [1], new Int32Array(1))), TypeError],
    [(writer) => writer.write("x", new Float32Array(1)), /not declared/],
    [(writer) => writer[Symbol.asyncDispose]().then(() => writer.close()), /aborted/],
  ];
  for (const [misuse, error] of misuses) {
    const writer = createWriter(at("m"), { w: { dtype: "F32", shape: [2] } });
    await writer.write("w", new Float32Array(1));
    await assert.rejects(misuse(writer), error);
    assertUntouched(at);
  }
});

test("a stream needs the order of names, and is aborted on failure", async () => {
  const tensors = { byte: counting("U8", [2]), wide: counting("F64", [2]) };
  const stream = collector();
  const writer = createWriter(stream, tensors);
  for (const name of writer.names) await writer.write(name, tensors[name]);
  await writer.close();
  assertSameBytes(stream.bytes(), serialize(tensors));
  let reason;
  await assert.rejects(
    createWriter(
      new WritableStream({
        abort(why) {
          reason = why;
        },
      }),
      tensors,
    ).write("byte", tensors.byte),
    /order/,
  );
  assert.match(reason.message, /order/);
});
