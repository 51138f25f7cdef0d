import assert from "node:assert/strict";
import { closeSync, openSync, readFileSync, truncateSync, writeFileSync, writeSync } from "node:fs";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { DTYPES, open, save, serialize } from "../../mod.ts";
import {
  assertSameBytes,
  assertSameTensors,
  entry,
  f32,
  IS_DENO,
  IS_WINDOWS,
  MAPPING,
  misalignedFile,
  noise,
  scratch,
  script,
  sparseFile,
  succeed,
  valuesOf,
} from "../support.ts";

for (const mmap of [true, false]) {
  const how = mmap ? "mapped" : "unmapped";

  test(`every dtype comes back (${how})`, async () => {
    using at = scratch();
    const tensors = DTYPES.map((dtype) => [dtype, noise(dtype, [3, 4])]);
    await save(at("m"), tensors, { metadata: { format: "pt" } });
    using model = open(pathToFileURL(at("m")), { mmap });
    assert.deepEqual([model.size, model.metadata.format, model.info("F6_E2M3").byteLength], [22, "pt", 9]);
    assertSameTensors(await model.read(), tensors);
    assertSameTensors(model, tensors);
    assert.equal(model.get("F32", "F32"), model.get("F32"));
  });

  for (const aligned of [true, false]) {
    test(`an edit is read and saved, and never reaches the file (${how}, ${aligned ? "aligned" : "misaligned"})`, async () => {
      using at = scratch();
      const w = f32([3], [1, 2, 3]);
      const file = aligned ? serialize({ w }) : misalignedFile({ w: entry("F32", [3], 0, 12) }, w.bytes);
      writeFileSync(at("m"), file);
      using model = open(at("m"), { mmap });
      const tail = model.select({ slices: { w: [[1]] }, dtype: "F16" });
      model.get("w").data[1] = -2;
      assert.deepEqual(valuesOf((await tail.read()).get("w")), [-2, 3]);
      await save(at("copy"), model);
      assertSameBytes(readFileSync(at("copy")), serialize({ w: f32([3], [1, -2, 3]) }));
      assertSameBytes(readFileSync(at("m")), file);
    });
  }

  test(`offsets past 4 GiB are right, in a file of 100 GB (${how})`, async () => {
    using at = scratch();
    const sizes = { a: 3e9, near: 4, b: 3e9, far: 4, huge: 94e9, last: 4 };
    const dataOffset = sparseFile(at("m"), sizes);
    const marks = { near: 3e9, far: 6e9 + 4, huge: 100e9 + 4, last: 100e9 + 8 };
    const fd = openSync(at("m"), "r+");
    for (const [name, offset] of Object.entries(marks)) {
      writeSync(fd, new TextEncoder().encode(name.padEnd(4)), 0, 4, dataOffset + offset);
    }
    closeSync(fd);
    using model = open(at("m"), { mmap });
    const text = ({ bytes }) => new TextDecoder().decode(bytes).trim();
    const names = ["near", "far", "last"];
    assert.deepEqual([...(await model.read({ names })).values()].map(text), names);
    assert.deepEqual(names.map((name) => text(model.get(name))), names);
    assert.equal(text(model.slice("huge", [-4])), "huge");
    if (mmap) assert.throws(() => model.get("huge"), { code: "tensor-too-large", message: /"huge".*slice/ });
  });

  test(`a file that is rewritten in place is never read through the old header (${how})`, async () => {
    using at = scratch();
    const changed = { code: "file-changed" };
    const [a, b] = [f32([1], [1]), f32([1], [2])];
    for (let i = 0; i < 200; i++) {
      writeFileSync(at("m"), serialize({ a, b }));
      using model = open(at("m"), { mmap });
      if (i % 2) model.get("a");
      writeFileSync(at("m"), serialize({ b, c: a }));
      assert.throws(() => model.get("b"), changed);
      await assert.rejects(model.read(), changed);
    }
  });
}

test("a model keeps its file when another is renamed over it, until its descriptor is evicted", async () => {
  using at = scratch();
  const old = { w: noise("U8", [30e6]) };
  await save(at("m"), old);
  using kept = open(at("m"));
  using evicted = open(at("m"));
  using mapped = open(at("m"));
  await save(at("m"), { w: noise("U8", [30e6]) });
  assertSameTensors(await kept.read(), old);
  mapped.get("w");
  const others = Array.from({ length: 100 }, () => open(at("m")));
  assert.throws(() => evicted.get("w"), { code: "file-changed" });
  assertSameTensors(mapped, old);
  for (const other of others) other.close();
});

test("a file that is truncated after opening is an error, not a signal", async () => {
  using at = scratch();
  await save(at("m"), { w: noise("BF16", [40e6]) });
  using model = open(at("m"));
  truncateSync(at("m"), 1e6);
  assert.throws(() => model.get("w"), { code: "file-changed" });
  for (const job of [() => model.read(), () => model.read({ dtype: "F32" }), () => save(at("copy"), model)]) {
    await assert.rejects(job, { code: "file-changed" });
  }
});

test("mistakes get clear errors", async () => {
  using at = scratch();
  assert.throws(() => open(at("absent")), { code: "file-not-found", message: /absent/ });
  if (!IS_WINDOWS) succeed(["mkfifo", at("pipe")]);
  assert.throws(() => open(IS_WINDOWS ? "\\\\.\\NUL" : at("pipe")), {
    code: "io-error",
    message: IS_WINDOWS ? /NUL/ : /not a regular file/,
  });
  assert.throws(() => open(3), TypeError);
  await save(at("m"), { "model.embed.weight": f32([], [1]), other: f32([], [1]) });
  const model = open(at("m"));
  assert.throws(() => model.get("embed.wieght"), { code: "tensor-not-found", message: /mean "model.embed.weight"\?/ });
  assert.throws(() => model.get("other", "F16"), { code: "dtype-mismatch", message: /F32, not F16/ });
  model.close();
  model.close();
  assert.throws(() => model.get("other"), /closed/);
  await assert.rejects(model.read(), /closed/);
});

test("open() maps nothing before the first get(), and views take no memory", MAPPING, () => {
  using at = scratch();
  sparseFile(at("big.model"), { a: 1e9, b: 1e9 });
  succeed(script(
    at,
    `
    const before = anonymousBytes(), model = open("big.model");
    assert.equal(mappings("big.model"), 0);
    assert.equal([...model].length, 2);
    assert.equal(mappings("big.model"), 1);
    assert(anonymousBytes() - before < 20e6);
    process.chdir("/");
    assert.equal(model.get("b").bytes[5], 0);`,
  ));
});

test("without FFI permission the results are the same, and nothing prompts", { skip: !IS_DENO }, async () => {
  using at = scratch();
  const w = noise("BF16", [20e6]);
  await save(at("m"), { w });
  succeed(script(
    at,
    `
    using model = open("m");
    await save("read", await model.read({ dtype: "F32" }));
    await save("cast", model.select({ dtype: "F32" }));
    await save("got", { w: model.get("w").to("F32") });
    assert.equal(Deno.permissions.querySync({ name: "ffi" }).state, "prompt");`,
    { denoFlags: [`--allow-read=${at()}`, `--allow-write=${at()}`] },
  ));
  for (const name of ["read", "cast", "got"]) assertSameBytes(readFileSync(at(name)), serialize({ w: w.to("F32") }));
});

test("where mmap fails, plain reads take over", MAPPING, async () => {
  using at = scratch();
  await save(at("m"), { w: f32([2], [1, 2]) });
  const ffi = new URL("../../ffi/libc.ts", import.meta.url).href;
  succeed(script(
    at,
    `
    const libc = (await import("${ffi}")).native();
    libc.c = { ...libc.c, mmap: () => -1 };
    assert.deepEqual([...open("m").get("w").data], [1, 2]);
    assert.equal(mappings(process.cwd()), 0);`,
  ));
});
