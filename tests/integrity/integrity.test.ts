import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { createHash } from "node:crypto";
import { copyFileSync, openSync, readFileSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import fc from "fast-check";
import { createWriter, deserialize, open, save, serialize, Tensor, TensorfileError } from "../../mod.ts";
import { generateKeys, hashes, sign, verified, verify } from "../../src/integrity/mod.ts";
import { chunkBytesFor } from "../../src/integrity/seal.ts";
import { statistics } from "../../src/ops/mod.ts";
import { openRemote } from "../../src/remote.ts";
import { ignoreRange, serve } from "../server.ts";
import {
  assertSameBytes,
  assertSameTensors,
  counting,
  f32,
  flipped,
  noise,
  rawFile,
  ROOT,
  scratch,
  SEEDED,
} from "../support.ts";

const { privateKey, publicKey: key } = generateKeys("ed25519");
const INTEGRITY = { code: "integrity" };
const SMALL = {
  a: f32([2, 2], [1, 2, 3, 4]),
  b: f32([2, 2], [5, 6, 7, 8]),
  "é😀": noise("U8", [3]),
  none: f32([0], []),
};
const LARGE = { a: counting("F32", [1024, 1024]), b: counting("F32", [2000, 1000]), c: counting("F32", [7]) };
const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");

async function signed(tensors, options = { key: privateKey }) {
  using at = scratch();
  await sign(at("m"), tensors, { metadata: { format: "pt", note: "hello" }, ...options });
  return readFileSync(at("m"));
}

/** `file` after `edit` has changed its parsed header. */
function edited(file, edit) {
  const end = 8 + file.readUInt32LE(0);
  const header = JSON.parse(file.subarray(8, end));
  edit(header);
  return rawFile(header, file.subarray(end));
}

for (const algorithm of ["ed25519", "ecdsa-p256", "checksums"]) {
  test(`${algorithm}: a flipped bit fails, or changes nothing that a reader sees`, async () => {
    const keys = algorithm !== "checksums" && generateKeys(algorithm);
    const trust = keys ? { key: keys.publicKey } : { checksums: true };
    const file = await signed(SMALL, keys ? { key: keys.privateKey } : trust);
    const meaning = serialize(deserialize(file));
    assertSameBytes(meaning, file);
    await fc.assert(
      fc.asyncProperty(fc.noBias(fc.nat(8 * file.length - 1)), async (bit) => {
        const bytes = flipped(file, bit >> 3, bit % 8);
        const error = await Promise.try(() => verify(deserialize(bytes), trust)).then(
          () => undefined,
          (error) => error,
        );
        if (error) assert(error instanceof TensorfileError, error);
        else assertSameBytes(serialize(deserialize(bytes)), meaning);
      }),
      { ...SEEDED, numRuns: 4000 },
    );
  });
}

test("every edit of a header that leaves it valid fails before any data is read", async () => {
  const file = await signed(SMALL);
  const stranger = await signed(SMALL, { key: generateKeys("ed25519").privateKey });
  const seal = (header) => Object.keys(header.__metadata__).filter((name) => name.startsWith("tensorfile.seal."));
  for (
    const edit of [
      (h) => Object.assign(h, { a: h.b, b: h.a }),
      (h) => Object.assign(h.a, { dtype: "I32" }),
      (h) => Object.assign(h.a, { shape: [4] }),
      (h) => delete Object.assign(h, { z: h.a }).a,
      (h) => delete h.none,
      (h) => Object.assign(h, { more: h.none }),
      (h) => Object.assign(h.a, { scale: 2 }),
      (h) => Object.assign(h.__metadata__, { note: "bye" }),
      (h) => Object.assign(h.__metadata__, { more: "" }),
      (h) => delete h.__metadata__.note,
      (h) => seal(h).forEach((name) => delete h.__metadata__[name]),
      ...seal({ __metadata__: deserialize(file).metadata }).map((name) => (h) => delete h.__metadata__[name]),
    ]
  ) assert.throws(() => verified(deserialize(edited(file, edit)), { key }), INTEGRITY, String(edit));
  assert.throws(() => verified(deserialize(stranger), { key }), { code: "integrity", message: /and yours is/ });
  const reordered = edited(file, (h) => delete Object.assign(h, { z: h.a }).a && delete Object.assign(h, { a: h.z }).z);
  assertSameTensors(verified(deserialize(reordered), { key }), SMALL);
});

test("a forgotten key never passes, and neither does a file with nothing to check", async () => {
  const sealed = deserialize(await signed(SMALL, { checksums: true }));
  const bare = deserialize(serialize(SMALL));
  for (
    const trust of [undefined, {}, { key: undefined }, { checksums: false }, { key, checksums: true }, { key: "a.pub" }]
  ) {
    assert.throws(() => verified(sealed, trust), TypeError);
    await assert.rejects(verify(sealed, trust), TypeError);
    await assert.rejects(sign("unwritten", SMALL, trust), TypeError);
  }
  await assert.rejects(sign("unwritten", SMALL, { key }), /private key/);
  await assert.rejects(verify(sealed, { key }), { code: "integrity", message: /not signed/ });
  await assert.rejects(verify(bare, { checksums: true }), { code: "integrity", message: /no checksum or hash/ });
  assert.equal((await verify(sealed, { checksums: true })).signedBy, undefined);
  assert.equal((await verify(deserialize(await signed(SMALL)), { key })).signedBy, sha256(key));
});

test("a verified model checks what it delivers, names the damaged tensor, and reads no other chunk", async () => {
  using at = scratch();
  const file = await signed(LARGE);
  const damaged = flipped(file, file.length - 5e6);
  const named = { code: "integrity", message: /the tensor "b"\./ };
  writeFileSync(at("good"), file);
  writeFileSync(at("bad"), damaged);
  await using server = await serve({ good: file, bad: damaged });
  await using plain = await serve({ good: file, bad: damaged }, ignoreRange);
  const selections = [{}, { dtype: "BF16" }, { split: { rank: 1, worldSize: 3, axis: -1 } }];
  for (
    const opener of [
      (name) => open(at(name)),
      (name) => openRemote(server.url(name)),
      (name) => openRemote(plain.url(name)),
    ]
  ) {
    const good = verified(await opener("good"), { key });
    const bad = verified(await opener("bad"), { key });
    for (const options of selections) {
      assertSameTensors(await good.read(options), await deserialize(file).read(options));
      assertSameTensors(
        await verified((await opener("good")).select(options), { key }).read(),
        await good.read(options),
      );
      await assert.rejects(bad.read(options), named);
    }
    await assert.rejects(save(at("out"), bad), named);
    await assert.rejects(statistics(bad), named);
    await assert.rejects(verify(await opener("bad"), { key }), named);
    assertSameTensors(await bad.read({ names: ["a", "c"] }), { a: LARGE.a, c: LARGE.c });
    await bad.read({ split: { rank: 0, worldSize: 4, axis: 0 } });
  }
  using bad = verified(open(at("bad")), { key });
  assert.throws(() => bad.get("b"), named);
  assert.throws(() => bad.slice("b", [700, 800]), named);
  assertSameBytes(bad.slice("b", 0).bytes, LARGE.b.slice(0).bytes);
  const model = verified(await openRemote(server.url("good")), { key });
  const before = server.sentBytes;
  await model.read({ names: ["c"] });
  assert(server.sentBytes - before <= 2 ** 18);
});

test("a verified get is a copy, so a later change to the file or to an unverified view does not reach it", async () => {
  using at = scratch();
  await sign(at("m"), LARGE, { key: privateKey });
  const plain = open(at("m"));
  plain.get("a").bytes.fill(9);
  const model = verified(plain, { key });
  const a = model.get("a");
  writeSync(openSync(at("m"), "r+"), Buffer.alloc(8e6, 1), 0, 8e6, 4000);
  assertSameBytes(a.bytes, LARGE.a.bytes);
  assert.throws(() => model.get("b"), INTEGRITY);
  model.close();
  assert.throws(() => plain.get("a"), /closed/);
});

test("a set of shards fails with one missing, extra, or from another signed model", async () => {
  using at = scratch();
  const shard = (set, n) => at(set, `model-0000${n}-of-00003.safetensors`);
  const index = at("x/model.safetensors.index.json");
  for (const set of ["x", "y"]) {
    await sign(at(set), { a: SMALL.a, b: SMALL.b, c: SMALL.a }, { key: privateKey, maxShardSize: 1 });
  }
  await sign(at("x/extra"), { d: SMALL.a }, { key: privateKey });
  const map = JSON.parse(readFileSync(index)).weight_map;
  const setMap = (weight_map) => writeFileSync(index, JSON.stringify({ weight_map }));
  assert.equal((await verify(open(at("x")), { key })).files, 3);
  assert.throws(() => verified(open(shard("x", 1)), { key }), { code: "integrity", message: /1 of the 3 shards/ });
  for (const weightMap of [{ a: map.a, c: map.c }, { ...map, d: "extra" }, {}]) {
    setMap(weightMap);
    assert.throws(() => verified(open(at("x")), { key }), INTEGRITY);
    await assert.rejects(verify(open(at("x")), { checksums: true }), INTEGRITY);
  }
  setMap(map);
  await verify(open(shard("x", 1)), { sha256: sha256(readFileSync(shard("x", 1))) });
  copyFileSync(at("x/extra"), shard("x", 4));
  await assert.rejects(verify(open(at("x")), { key }), { code: "integrity", message: /extra shards.*00004/ });
  copyFileSync(shard("y", 2), shard("x", 2));
  assert.throws(() => verified(open(at("x")), { key }), { code: "integrity", message: /not sealed together/ });
});

test("a copy keeps its signature, and any edit removes it", async () => {
  using at = scratch();
  await sign(at("m"), SMALL, { key: privateKey });
  await sign(at("set"), SMALL, { key: privateKey, maxShardSize: 16 });
  await save(at("copy"), open(at("m")));
  await save(at("copies"), verified(open(at("set")), { key }), { keepShards: true });
  for (const path of ["copy", "copies"]) await verify(open(at(path)), { key });

  const model = open(at("m"));
  const { metadata } = model;
  const touched = open(at("m"));
  touched.get("a").data[0] = 9;
  const saves = [
    [model.select({ dtype: "F16" })],
    [model.select({ rename: { b: "bb" } })],
    [model.select({ names: (name) => name !== "none" })],
    [model, { metadata: { ...metadata, note: "" } }],
    [model, { maxShardSize: 16 }],
    [touched],
    [SMALL, { metadata }],
    [open(at("set"))],
    [open(at("set")).select({ names: ["a"] }), { keepShards: true }],
  ];
  for (const [i, [tensors, options]] of saves.entries()) {
    const { staleKeys, unsharedKeys, files } = await save(at(`out${i}`), tensors, options);
    assert(staleKeys.includes("tensorfile.seal.signature") && unsharedKeys.length === 0, `save ${i}`);
    for (const file of files) assert(!readFileSync(file).includes("tensorfile.seal"), `save ${i}`);
  }
  await createWriter(at("written"), {}, { metadata }).close();
  assert.deepEqual({ ...open(at("written")).metadata }, { format: "pt" });
});

test("lazy tensors, shared memory, an empty model and a model over itself are signed", async () => {
  using at = scratch();
  const shared = new Tensor("U8", [1e6], new SharedArrayBuffer(1e6));
  const lazy = { ...LARGE.b, load: () => LARGE.b };
  const second = generateKeys();
  for (const tensors of [{ shared, lazy, c: LARGE.c }, {}]) {
    await sign(at("m"), tensors, { key: privateKey });
    await verify(open(at("m")), { key });
    assert.deepEqual((await sign(at("m"), open(at("m")), { key: second.privateKey })).staleKeys, []);
    await verify(open(at("m")), { key: second.publicKey });
  }
});

test("the seal of a terabyte takes under 3 MB", () => {
  assert(32 * 4 / 3 * 1e12 / chunkBytesFor(1e12) < 3e6);
});

test("files that version 1 signed verify for good", async () => {
  for (const [name, keyName] of [["ed25519.safetensors", "ed25519.pub"], ["ecdsa-p256", "ecdsa-p256.pub"]]) {
    const model = open(join(ROOT, "tests/signed/v1", name));
    const key = readFileSync(join(ROOT, "tests/signed/v1", keyName));
    await verify(model, { key });
    assert.deepEqual([model.size, ...verified(model, { key }).get("b").data], [4, 5, 6, 7, 8]);
  }
});

test("hashes are those that people publish, and those that a file carries are checked", async () => {
  using at = scratch();
  for (const size of [0, 10, 4e7]) {
    const w = noise("U8", [size]);
    const data = sha256(w.bytes);
    const metadata = {
      "modelspec.hash_sha256": `0x${data.toUpperCase()}`,
      sshs_model_hash: data,
      pad: "x".repeat(size / 10),
    };
    await save(at("m"), { w }, { metadata });
    const whole = sha256(readFileSync(at("m")));
    assert.deepEqual(await hashes(open(at("m"))), [{
      path: at("m"),
      sha256: whole,
      dataSha256: data,
      modelspec: `0x${data}`,
      autoV2: whole.slice(0, 10).toUpperCase(),
      autoV3: data.slice(0, 12).toUpperCase(),
    }]);
    assert.deepEqual((await verify(open(at("m")), { sha256: whole.toUpperCase() })).checks, [
      "sha256",
      ...Object.keys(metadata).slice(0, 2),
    ]);
    await verify(open(at("m")), { checksums: true });
    await assert.rejects(verify(open(at("m")), { sha256: data }), INTEGRITY);
    await assert.rejects(verify(open(at("m")), { key }), INTEGRITY);
  }
  await sign(at("m"), SMALL, { key: privateKey, metadata: { sshs_model_hash: "00" } });
  await assert.rejects(verify(open(at("m")), { key }), { code: "integrity", message: /sshs_model_hash says "00"/ });
  await save(at("set"), Array.from({ length: 5 }, (_, i) => [`t${i}`, noise("U8", [9e6 + i])]), { maxShardSize: 1 });
  for (const file of await hashes(open(at("set")))) assert.equal(file.sha256, sha256(readFileSync(file.path)));
});
