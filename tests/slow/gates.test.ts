// A gate passes only what it has checked, and verify and audit agree.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { cpSync, existsSync, readFileSync, rmSync } from "node:fs";
import { basename } from "node:path";
import { test } from "node:test";
import { open, save, serialize } from "../../mod.ts";
import { generateKeys, sign, signDetached, verify, verifyFiles } from "../../src/integrity/mod.ts";
import { isFolder, removeTree } from "../../src/io/files/folder.ts";
import { audit } from "../../src/ops/mod.ts";
import { openRemote } from "../../src/remote.ts";
import { checkpoint, tensor } from "../checkpoints.ts";
import { serve } from "../server.ts";
import { counting, f32, workplace } from "../support.ts";

const TENSORS = { a: f32([2], [1, 2]), b: f32([2], [3, 4]) };
const WEIGHTS = serialize(TENSORS);
const KEYS = generateKeys();
const MODEL = { "m/model.safetensors": WEIGHTS, "m/config.json": "{}", "m/tokenizer.json": "{}" };
const APPLE_DOUBLE = "\0\x05\x16\x07\0\x02\0\0Mac OS X";

/** Gives "pass", or the reason that both gates give. */
async function verdictOn(path, options = {}) {
  const all = { key: KEYS.publicKey, ...options };
  const reason = await verifyFiles(path, all).then(() => undefined, (error) => error.message);
  const { objections } = await audit(path, { ...all, allow: ["pickle", "code", "unknown"] });
  if (reason === undefined) assert.deepEqual(objections, []);
  else assert(objections.includes(reason.replace(/\.$/, "")), `${reason} ${objections}`);
  return reason ?? "pass";
}

test("sign on a folder covers it all with either kind of key, and no part of that can be stripped", () => {
  for (const algorithm of ["ecdsa-p256", "ed25519"]) {
    using at = workplace();
    const both = (line, status) => ["verify", "audit"].map((gate) => at.cli(`${gate} ${line} -k k.pub`, status)).join();
    at.put({ ...MODEL, "m/model.fp16.safetensors": WEIGHTS });
    at.cli(`keygen -o k --algorithm ${algorithm}`);
    assert.doesNotMatch(at.cli("sign m -k k.key --in-place"), /does not cover/);
    assert.match(both("m"), /has signed every file that a loader could use/);
    at.cli("sign m -k k.key --detached");
    at.put({ "m/config.json": "[]" });
    assert.match(both("m", 1), /changes in: "config.json"/);
    both("m --only-weights");
    both("m/model.fp16.safetensors");
    rmSync(at("m/model.sig"));
    assert.match(both("m", 1), /no model.sig.*"config.json"/);
    assert.match(both("m --only-weights", 1), /"model.fp16.safetensors"/);
    both("m/model.safetensors");
    at.cli(`verify m -k k.pub --sha256 ${"0".repeat(64)}`, 2);
  }
});

test("a pipeline is signed as a whole, and a copy of weights alone needs no second signature", () => {
  using at = workplace();
  at.put({
    ...MODEL,
    "p/model_index.json": "{}",
    "p/unet/diffusion_pytorch_model.safetensors": WEIGHTS,
    "p/vae/diffusion_pytorch_model.safetensors": WEIGHTS,
  });
  for (
    const line of [
      "keygen -o k",
      "sign p -k k.key --in-place",
      "verify p -k k.pub",
      "sign m -k k.key -o out/ --only-weights",
      "verify out -k k.pub",
      "sign m -k k.key -o whole/",
      "verify whole -k k.pub --detached",
    ]
  ) at.cli(line);
  assert(!existsSync(at("out/model.sig")));
});

test("sealed weights pass beside what no loader reads, and beside nothing else", async () => {
  using at = workplace();
  await sign(at("sealed"), TENSORS, { key: KEYS.privateKey, maxShardSize: 8 });
  const beside = (files) => {
    if (isFolder(at("m"))) removeTree(at("m"));
    cpSync(at("sealed"), at("m"), { recursive: true });
    at.put(files);
    return verdictOn(at("m"));
  };
  assert.equal(
    await beside({ "m/README.md": "", "m/LICENSE": "", "m/.gitattributes": "", "m/._x.safetensors": APPLE_DOUBLE }),
    "pass",
  );
  for (
    const name of [
      "config.json",
      "vocab.txt",
      "x.py",
      "odd",
      "sub/config.json",
      "model.safetensors",
      "._x.safetensors",
      ".git/x.safetensors",
      "a.png",
    ]
  ) {
    const reason = await beside({ [`m/${name}`]: /safetensors|png/.test(name) ? WEIGHTS : "{}" });
    assert(reason.includes(`not signed`) && reason.includes(`"${name}"`), `${name}: ${reason}`);
  }
  await sign(at("sealed"), { ...TENSORS, c: TENSORS.a }, { key: KEYS.privateKey, maxShardSize: 16 });
  const index = JSON.parse(readFileSync(at("sealed/model.safetensors.index.json"), "utf8"));
  delete index.weight_map.a;
  assert.match(
    await beside({ "m/model.safetensors.index.json": JSON.stringify(index) }),
    /leaves out signed tensors: "a"/,
  );
});

test("an index that leaves out a signed tensor fails on the web as it does on a disk", async () => {
  using at = workplace();
  const { files } = await sign(at("m"), { ...TENSORS, c: TENSORS.a }, { key: KEYS.privateKey, maxShardSize: 16 });
  const served = Object.fromEntries(files.map((file) => [basename(file), readFileSync(file)]));
  const name = basename(files.at(-1));
  const index = JSON.parse(String(served[name]));
  await using server = await serve(served);
  const check = async () => await verify(await openRemote(server.url(name)), { key: KEYS.publicKey });
  assert.deepEqual((await check()).checks, ["signature"]);
  delete index.weight_map.a;
  served[name] = Buffer.from(JSON.stringify(index));
  await assert.rejects(check(), { code: "integrity", message: /leaves out signed tensors: "a"/ });
});

test("an ignored path may hold logs, and nothing that a loader could use", async () => {
  using at = workplace();
  at.put({ ...MODEL, "m/runs/train.log": "", "m/runs/metrics.json": "{}" });
  await signDetached(at("m"), { key: KEYS.privateKey, ignore: ["runs", "extra.json"] });
  assert.equal(await verdictOn(at("m")), "pass");
  const planted = {
    "runs/model.safetensors": WEIGHTS,
    "runs/last": checkpoint(tensor()),
    "runs/config.json": "{}",
    "runs/x.py": "",
    "extra.json": "{}",
    ".github/x.safetensors": WEIGHTS,
  };
  for (const [name, content] of Object.entries(planted)) {
    at.put({ [`m/${name}`]: content });
    assert.match(await verdictOn(at("m"), { ignore: [name] }), /a loader could use that/, name);
    rmSync(at("m", name));
  }
  at.put({ "m/runs/model.safetensors": WEIGHTS });
  assert.deepEqual((await signDetached(at("m"), { key: KEYS.privateKey, ignore: ["runs"] })).uncovered, [
    "runs/model.safetensors",
  ]);
});

test("a downloaded folder, a lone signed file and another's seal get one verdict", async () => {
  using at = workplace();
  at.put(MODEL);
  await sign(at("m"), open(at("m")), { key: generateKeys().privateKey });
  await signDetached(at("m"), { key: KEYS.privateKey });
  at.put({
    "m/.cache/huggingface/download/model.safetensors.metadata": "1",
    "m/.cache/huggingface/.gitignore": "*",
    "m/.DS_Store": "\0",
    "m/._config.json": APPLE_DOUBLE,
  });
  for (const path of ["m", "m/model.safetensors"]) assert.equal(await verdictOn(at(path)), "pass");

  at.put({ "lone/x.safetensors": WEIGHTS });
  await signDetached(at("lone/x.safetensors"), { key: KEYS.privateKey });
  for (const path of ["lone", "lone/x.safetensors"]) assert.equal(await verdictOn(at(path)), "pass");
  at.put({ "lone/y.safetensors": serialize({ a: TENSORS.b }) });
  for (const path of ["lone", "lone/y.safetensors"]) assert.notEqual(await verdictOn(at(path)), "pass");
});

test("audit fails weights with no elements, and only notes an empty placeholder", async () => {
  using at = workplace();
  const empty = counting("F32", [0]);
  const kinds = async (tensors) => {
    await save(at("m"), tensors);
    const { numbers, objections } = await audit(at("m"));
    return [numbers.findings.map(({ kind }) => kind), objections.length > 0];
  };
  for (
    const tensors of [{ x: empty }, { ...TENSORS, "l.weight": empty }, { ...TENSORS, "q.lora_A.default": empty }, {}]
  ) {
    assert.deepEqual(await kinds(tensors), [["unusable"], true]);
  }
  assert.deepEqual(await kinds({ ...TENSORS, scaled_fp8: empty }), [["empty"], false]);
});

test("audit checks lists of checksums, in each spelling", async () => {
  const [weights, config] = [WEIGHTS, "{}"].map((content) => createHash("sha256").update(content).digest("hex"));
  const cases = [
    [
      "SHA256SUMS",
      `${weights}  model.safetensors\r\n${config.toUpperCase()} *./config.json\r\n${config}  SHA256SUMS\r\n`,
      "intact",
    ],
    ["sha256sums.txt", `# made elsewhere\nSHA256 (/data/m/model.safetensors) = ${weights}\n`, "intact"],
    ["model.safetensors.sha256", `${weights}\n`, "intact"],
    ["checksums.txt", `${"0".repeat(32)}  model.safetensors\n`, "unchecked"],
    ["SHA256SUMS", `${config}  model.safetensors\n`, "failed"],
    ["checksums.txt", `${weights}  config.json\n`, "failed"],
    ["model.safetensors.sha256", config, "failed"],
    ["SHA256SUMS", `${weights}  gone.safetensors\n`, "failed"],
    ["SHA256SUMS", `${config}  ../outside.json\n`, "failed"],
    ["SHA256SUMS", `${weights.slice(1)}  model.safetensors\n`, "failed"],
  ];
  for (const [name, text, status] of cases) {
    using at = workplace();
    at.put({ ...MODEL, [`m/${name}`]: text, "outside.json": "{}" });
    const { origin, objections } = await audit(at("m"));
    assert.deepEqual([origin.at(-1).status, objections.length], [status, Number(status === "failed")], text);
  }
});
