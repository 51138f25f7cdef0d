// The entry point for pages. tests/interop/browser.test.ts runs it in Chromium.
import assert from "node:assert/strict";
import { createPublicKey } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { deserialize, save, serialize } from "../../mod.ts";
import { openBlob, openModel, openRemote, readPieces, verified } from "../../src/browser.ts";
import { generateKeys, sign } from "../../src/integrity/mod.ts";
import { openModel as openOnDisk } from "../../src/ops/mod.ts";
import { SAMPLES } from "../blobs.ts";
import { checkpoint, COUNTING, dict, storage, tensor } from "../checkpoints.ts";
import { ignoreRange, serve } from "../server.ts";
import {
  assertSameBytes,
  assertSameTensors,
  counting,
  filled,
  flipped,
  noise,
  scratch,
  valuesOf,
  workplace,
} from "../support.ts";

const blobsOf = (files) => Object.entries(files).map(([path, bytes]) => [`m/${path}`, new Blob([bytes])]);
const without = (files, pattern) => Object.fromEntries(Object.entries(files).filter(([name]) => !pattern.test(name)));

async function filesOf(write) {
  using at = scratch();
  await write(at());
  return Object.fromEntries(readdirSync(at()).map((name) => [name, readFileSync(at(name))]));
}

for (const [kind, files] of Object.entries(SAMPLES)) {
  test(`${kind} gives from blobs and from a URL what it gives on a disk`, async () => {
    using at = workplace();
    at.put(files);
    await using server = await serve(files);
    await using whole = await serve(files, ignoreRange);
    using local = await openOnDisk(at(), { dequantize: true });
    const [first] = Object.keys(files);
    const urls = /^(m|pytorch_model)\./.test(first) ? [server, whole] : [];
    for (const input of [blobsOf(files), ...urls.map(({ url }) => url(first))]) {
      const model = await openModel(input, { dequantize: true });
      const all = await model.read();
      assert.deepEqual(valuesOf(all.get("w")), [0, 1, 2, 3, 4, 5]);
      assert.equal(model.summary.format, local.summary.format);
      assertSameTensors(all, await local.read());
      const part = { slices: () => [[1, null]], dtype: "F64" };
      assertSameTensors(await model.read(part), await local.read(part));
    }
  });
}

test("a damaged member is refused when any part of it is read, and the others are not", async () => {
  const file = SAMPLES["a PyTorch zip"]["m.pt"];
  const model = await openModel(new Blob([flipped(file, 400_000)]));
  for (const options of [{}, { slices: { padding: [[0, 1]] } }, { dtype: { padding: "F32" } }]) {
    await assert.rejects(model.read(options), { code: "corrupt-checkpoint", message: /data\/1" fails its CRC/ });
  }
  assert.equal((await model.read({ names: ["w"] })).size, 1);
  for (const claim of [23, 25]) {
    const wrong = checkpoint(dict({ w: tensor([5]) }), {}, { deflate: true, claims: { "archive/data/0": claim } });
    await assert.rejects((await openModel(new Blob([wrong]))).read(), { message: /does not inflate to the 2\d bytes/ });
  }
});

test("opening a checkpoint fetches none of its data, however many tensors it has", async () => {
  const keys = Array.from({ length: 2500 }, (_, i) => `${i + 1}`);
  const data = COUNTING.padEnd(10_000, "x");
  const file = checkpoint(
    dict(Object.fromEntries(keys.map((key) => [key, tensor([6], [1], { from: storage(key) })]))),
    Object.fromEntries(keys.map((key) => [`data/${key}`, data])),
  );
  const blob = new Blob([file]);
  let readBytes = 0;
  blob.slice = (start, end) => {
    readBytes += end - start;
    return new Blob([file.subarray(start, end)]);
  };
  const model = await openModel(blob);
  assert(model.size === 2500 && readBytes < file.length / 10, `${readBytes}`);
  assert.deepEqual(valuesOf((await model.read({ names: ["2500"] })).get("2500")), [0, 1, 2, 3, 4, 5]);
});

test("among several files, the model is chosen as in a folder", async () => {
  const set = await filesOf((folder) => save(folder, filled(1), { maxShardSize: 8 }));
  const one = serialize(filled(2, 1));
  const bare = without(set, /index/);
  const notesOf = async (files) => (await openModel(blobsOf(files))).summary.notes;
  for (const files of [set, bare, { ...bare, "config.json": "{}", ".hidden.safetensors": one }]) {
    assertSameTensors(await (await openModel(blobsOf(files))).read(), filled(1));
  }
  for (const files of [set, bare]) {
    await assert.rejects(notesOf(without(files, /00002-of/)), { code: "missing-shard", message: /00002-of-00003/ });
  }
  const named = (files) => Object.entries(files).map(([name, bytes]) => new File([bytes], name));
  await assert.rejects(openBlob(named(without(bare, /00003-of/))), { code: "missing-shard" });
  await assert.rejects(openBlob(named({ ...bare, "b.safetensors": serialize({ b: noise("U8", [1]) }) })), {
    code: "ambiguous-folder",
  });
  await assert.rejects(notesOf({ "a.safetensors": one, "b.safetensors": one }), { code: "ambiguous-folder" });
  await assert.rejects(openModel([new File([one], "a"), new File([one], "a")]), { code: "ambiguous-folder" });
  assert.match(String(await notesOf({ ...set, "lora.safetensors": one })), /^Did not read "lora.safetensors"/);
  assert.match(String(await notesOf(without(bare, /[23]-of/))), /only one shard/);
  const stamped = { ...bare, "model-00001-of-00003.safetensors": serialize(filled(1, 1), { metadata: { step: "1" } }) };
  assert.match(String(await notesOf(stamped)), /leaves out .*"step"/);
  for (const wrong of [[], one, undefined, [new Blob([one]), new Blob([one])]]) {
    await assert.rejects(openModel(wrong), TypeError);
  }
});

test("a blob: URL is read like its blob", async () => {
  const url = URL.createObjectURL(new Blob([serialize(filled(1))]));
  assertSameTensors(await (await openRemote(url, { names: ["t0"] })).read(), filled(1, 1));
  URL.revokeObjectURL(url);
  await assert.rejects(openRemote(url), { code: "file-not-found", message: /revoked/ });
});

test("onWait tells of retries, and of a server that ignores ranges", async () => {
  const waits = [];
  const file = serialize({ a: noise("U8", [2e6]), b: noise("U8", [8]) });
  await using server = await serve(
    { m: file },
    (exchange) => {
      if (exchange.number) ignoreRange(exchange);
      else exchange.status = 429;
    },
  );
  const model = await openRemote(server.url("m?secret"), { onWait: (wait) => waits.push(wait) });
  const path = server.url("m");
  await model.read({ names: ["b"] });
  assert.deepEqual([waits[0].reason, waits[0].delayMs > 0, waits[1]], ["the server answered 429", true, {
    kind: "no-ranges",
    path,
  }]);
  assert.deepEqual(waits.at(-1), { kind: "skip", path, doneBytes: file.length - 8, totalBytes: file.length - 8 });
});

test("readPieces() gives every value once and in order, in one pass of a server that ignores ranges", async () => {
  const tensors = { a: noise("F6_E2M3", [1201, 4000]), b: counting("F32", [3, 1_500_001]), c: noise("C64", []) };
  await using server = await serve({ m: serialize(tensors) }, ignoreRange);
  const model = await openRemote(server.url("m"));
  for (const [name, { bytes, dtype }] of Object.entries(tensors)) {
    const requests = server.log.length;
    const pieces = await Array.fromAsync(readPieces(model, name));
    assertSameBytes(new Uint8Array(await new Blob(pieces.map(({ bytes }) => bytes)).arrayBuffer()), bytes);
    assert.deepEqual([pieces.length, pieces[0].dtype], [name === "c" ? 1 : 3, dtype]);
    assert(server.log.length - requests <= 1);
  }
  await assert.rejects(readPieces(model, "d").next(), { code: "tensor-not-found" });
});

for (const algorithm of ["ecdsa-p256", "ed25519"]) {
  test(`verified() checks ${algorithm} through WebCrypto`, async () => {
    const { privateKey, publicKey } = generateKeys(algorithm);
    const tensors = { a: counting("F32", [200_000]), "é😀": noise("U8", [3]) };
    const [file] = Object.values(await filesOf((folder) => sign(folder, tensors, { key: privateKey })));
    const read = async (bytes, key = publicKey) =>
      await (await verified(await openBlob(new Blob([bytes])), { key })).read();
    const der = createPublicKey(publicKey).export({ type: "spki", format: "der" });
    const kind = algorithm === "ed25519" ? "Ed25519" : { name: "ECDSA", namedCurve: "P-256" };
    const hidden = await crypto.subtle.importKey("spki", der, kind, false, ["verify"]);
    for (const key of [publicKey, new TextEncoder().encode(publicKey.replaceAll("\n", "\r\n")), hidden]) {
      assertSameTensors(await read(file, key), tensors);
    }
    assertSameTensors(await (await verified(deserialize(file), { checksums: true })).read(), tensors);
    const damaged = flipped(file, file.length - 500_000);
    const held = await verified(deserialize(damaged), { key: publicKey });
    assert.throws(() => held.get("a"), /read\(\)/);
    await assert.rejects(read(damaged), { code: "integrity", tensor: "a" });
    await assert.rejects(held.read(), { code: "integrity" });
    await assert.rejects(read(flipped(file, file.indexOf('"a"') + 1, 1), hidden), {
      message: /signature does not match/,
    });
    await assert.rejects(read(file, generateKeys(algorithm).publicKey), { message: /says that it was signed with/ });
    await assert.rejects(read(serialize(tensors)), { message: /not signed/ });
    for (const key of [privateKey, "", null, 1]) await assert.rejects(read(file, key), TypeError);
    await assert.rejects(verified(deserialize(file), {}), TypeError);
  });
}
