import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { createHash } from "node:crypto";
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { listFiles } from "../../src/io/files/tree.ts";
import { download, openModel } from "../../src/ops/mod.ts";
import { openRemote } from "../../src/remote.ts";
import { checkpoint, dict, tensor } from "../checkpoints.ts";
import { gguf, GGUF_PLAIN, GGUF_VALUES } from "../distributed.ts";
import { COMMIT, serveHub } from "../hub.ts";
import { withVariables } from "./variables.ts";
import { ignoreRange } from "../server.ts";
import {
  assertSameBytes,
  CLI,
  f32,
  flipped,
  hasSymlinks,
  IS_WINDOWS,
  noise,
  runAsync,
  scratch,
  treeOf,
} from "../support.ts";

const SNAPSHOT = `cache/models--o--r/snapshots/${COMMIT}`;
const LARGE = serialize({ w: noise("U8", [20_000_000]), x: f32([2], [1, 2]) });
const bytesOf = (text) => Buffer.from(text, "latin1");
const MODEL = {
  "model.safetensors": LARGE,
  "config.json": bytesOf('{"dtype": "float32"}'),
  "a/empty.txt": bytesOf(""),
  "a/same.txt": bytesOf(""),
};
const DUPLICATES = {
  "pytorch_model.bin": bytesOf("x"),
  "onnx/model.onnx": bytesOf("x"),
  "model.fp16.safetensors": serialize({ h: f32([], [1]) }),
};

/** The repository `o/r`, and an empty cache. */
async function hubOf(files) {
  const stack = await serveHub("o/r", files);
  const at = stack.use(scratch());
  const { hub } = stack;
  const env = {
    HF_ENDPOINT: hub.origin,
    HF_HUB_CACHE: at("cache"),
    HF_HOME: at("home"),
    HF_HUB_OFFLINE: "0",
    TMPDIR: at(),
    TEMP: at(),
  };
  stack.use(withVariables(env));
  const cli = async (line) => {
    const { status, stdout, stderr } = await runAsync([...CLI, ...line.split(" "), "--json"], {
      cwd: at(),
      env: process.env,
    });
    assert.equal(status, 0, stdout + stderr);
    return JSON.parse(stdout);
  };
  return Object.assign(stack, { at, cli });
}

test("a download fills the cache with one model, which then opens without the network", async () => {
  await using world = await hubOf({ ...MODEL, ...DUPLICATES });
  const { at, hub, cdn, cli } = world;
  assert.throws(() => open("hf://o/r"), { code: "file-not-found" });
  const { path, files, leftBehind } = await download("hf://o/r");
  assert.deepEqual([path, files, leftBehind.length], [at(SNAPSHOT), Object.keys(MODEL), 3]);
  for (const name of files) assertSameBytes(readFileSync(`${path}/${name}`), MODEL[name]);
  const weights = join(path, "model.safetensors");
  const blob = join("../../blobs", createHash("sha256").update(LARGE).digest("hex"));
  if (hasSymlinks()) assert.equal(readlinkSync(weights), blob);
  else assert.equal(statSync(weights).ino, statSync(join(path, blob)).ino);
  assert.equal(readFileSync(at("cache/models--o--r/refs/main"), "utf8"), COMMIT);
  assert(cdn.log.length > 1 && cdn.sentBytes === LARGE.length);

  assert.equal((await download("hf://o/r")).fetchedBytes, 0);
  assert.deepEqual([...(await (await openRemote("hf://o/r")).read()).get("x").data], [1, 2]);
  assert.equal(cdn.sentBytes, LARGE.length);

  assert.equal((await cli("inspect hf://o/r/model.safetensors")).tensors[0].path, weights);
  hub.fault = (exchange) => Object.assign(exchange, { status: 503, headers: { "retry-after": "1000" } });
  assert.match((await cli("stats hf://o/r -f x")).notes[0], /the cached copy/);

  process.env.HF_HUB_OFFLINE = "1";
  hub.log.length = 0;
  assert.deepEqual([...open("hf://o/r").get("x").data], [1, 2]);
  assert.deepEqual((await cli("cast hf://o/r --dtype F16 -o half/")).carried, [
    "a/empty.txt",
    "a/same.txt",
    "config.json",
  ]);
  assert.equal((await download("hf://o/r", { folder: at("copy") })).files.length, 4);
  await assert.rejects(download("hf://o/other"), { code: "file-not-found", message: /HF_HUB_OFFLINE/ });
  assert.deepEqual(hub.log, []);
});

test("a download that was cut short shows nothing, and goes on where it stopped", async () => {
  for (const folder of [undefined, "out"]) {
    await using world = await hubOf(MODEL);
    const { at, cdn } = world;
    const options = { folder: folder && at(folder), retries: 0 };
    const target = at(folder ?? SNAPSHOT);
    cdn.fault = (exchange) => {
      if (!exchange.request.range.startsWith("bytes=0-")) exchange.status = 503;
    };
    await assert.rejects(download("hf://o/r", options), { code: "network-error" });
    assert(!existsSync(`${target}/config.json`) && !existsSync(`${target}/model.safetensors`));
    cdn.fault = undefined;
    assert.equal((await download("hf://o/r", options)).fetchedBytes, LARGE.length - 2 ** 22);
    assertSameBytes(readFileSync(`${target}/model.safetensors`), LARGE);
    assert.deepEqual(readdirSync(at(), { recursive: true }).filter((name) => /incomplete|\.cache/.test(name)), []);
  }
});

test("wrong bytes from the server are refused, and wrong ones of an earlier run are fetched again", async () => {
  await using world = await hubOf(MODEL);
  const { at, cdn } = world;
  const blobs = at("cache/models--o--r/blobs");
  cdn.fault = (exchange) => {
    exchange.body = flipped(exchange.body, 5);
  };
  await assert.rejects(download("hf://o/r"), { code: "integrity", path: "hf://o/r/model.safetensors" });
  assert(!existsSync(at(SNAPSHOT)) && readdirSync(blobs).every((name) => name.length === 40));
  writeFileSync(`${blobs}/${createHash("sha256").update(LARGE).digest("hex")}.tensorfile.incomplete`, "junk");
  cdn.fault = ignoreRange;
  await Promise.all([download("hf://o/r"), download("hf://o/r")]);
  assertSameBytes(readFileSync(at(`${SNAPSHOT}/model.safetensors`)), LARGE);
});

test("in a folder, a download keeps what is equal, and replaces what differs only if it may", async () => {
  await using world = await hubOf({ ...MODEL, ...DUPLICATES });
  const { at, cli } = world;
  await cli("download hf://o/r -o out");
  writeFileSync(at("out/config.json"), "mine");
  await assert.rejects(download("hf://o/r", { folder: at("out"), overwrite: false }), { code: "output-exists" });
  assert.equal((await cli("download hf://o/r -o out --force")).fetchedBytes, MODEL["config.json"].length);
  await cli("download hf://o/r --variant fp16 -o half");
  assert.deepEqual(readdirSync(at("half")).sort(), ["a", "config.json", "model.fp16.safetensors"]);
  assert.equal((await cli("download hf://o/r/a/same.txt -o one")).path, join("one", "same.txt"));
  assert(!existsSync(at("cache")));
});

const SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const indexOf = (shards) =>
  bytesOf(JSON.stringify({ weight_map: Object.fromEntries(shards.map((shard, i) => [`t${i}`, shard])) }));
const shardedAs = (index, shards) => ({
  [index]: indexOf(shards),
  ...Object.fromEntries(shards.map((shard, i) => [shard, serialize({ [`t${i}`]: f32([1], [i]) })])),
});
const LAYOUTS = {
  single: { "model.safetensors": serialize({ w: f32([1], [1]) }) },
  shards: shardedAs("model.safetensors.index.json", SHARDS),
  otherShards: shardedAs("model.safetensors.index.json", ["a.safetensors", SHARDS[1], "c.safetensors"]),
  pickle: { "pytorch_model.bin": bytesOf(checkpoint(dict({ w: tensor() }))) },
  pickleShards: shardedAs("pytorch_model.bin.index.json", ["pytorch_model-00001-of-00001.bin"]),
};

function putAll(folder, files) {
  for (const [name, bytes] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), bytes);
  }
}

test("a download replaces an old model of any layout whole, only if it may, and leaves the user's files", async () => {
  const partial = (hash, middle) => `.cache/huggingface/download/${hash.repeat(64)}${middle}.incomplete`;
  const mine = {
    "notes.txt": "mine",
    "lora.safetensors": "mine",
    "model.fp16.safetensors": "mine",
    "model-00009-of-00009.safetensors": "mine",
    [partial("a", "")]: "the Hub's client",
  };
  const stale = { "chat_template.jinja": "old", "hf_quant_config.json": "{}", [partial("b", ".tensorfile")]: "old" };
  const companions = { "config.json": bytesOf("{}"), "tokenizer.json": bytesOf("{}") };
  for (const fresh of [LAYOUTS.single, LAYOUTS.shards, LAYOUTS.pickle]) {
    await using world = await hubOf({ ...fresh, ...companions });
    for (const [layout, old] of Object.entries(LAYOUTS).filter(([, files]) => files !== fresh)) {
      const folder = world.at(layout);
      const filesNow = () => listFiles(folder).map(({ name }) => name).sort();
      putAll(folder, { ...old, ...companions, ...mine, ...stale });
      const before = filesNow();
      await assert.rejects(download("hf://o/r", { folder, overwrite: false }), { code: "output-exists" });
      assert.deepEqual(filesNow(), before);
      const { removed } = await download("hf://o/r", { folder });
      const after = Object.keys({ ...fresh, ...companions, ...mine }).sort();
      assert.deepEqual(filesNow(), after);
      assert.deepEqual(
        removed.toSorted(),
        before.filter((name) => !after.includes(name)).map((name) => join(folder, name)).sort(),
      );
    }
  }
});

test("a download keeps the repository's own other format, and a file that is named deletes nothing", async () => {
  await using world = await hubOf({ ...LAYOUTS.single, ...LAYOUTS.pickle, "config.json": bytesOf("{}") });
  const { at, cli } = world;
  putAll(at("clone"), { ...LAYOUTS.pickle, "generation_config.json": "mine" });
  assert.deepEqual((await cli("download hf://o/r -o clone")).removed, []);
  putAll(at("trained"), LAYOUTS.shards);
  assert.deepEqual((await cli("download hf://o/r/pytorch_model.bin -o trained --force")).removed, []);
  assert.match((await cli("download hf://o/r -o trained --force")).removed.join(), /index.json,.*00001-of.*00002-of/);
});

test("inspect fetches little of a checkpoint, and other commands download it for the while", async () => {
  const padding = "\0".repeat(8_000_000);
  await using world = await hubOf({
    "pytorch_model.bin": checkpoint(dict({ w: tensor() }), { "data/1": padding }),
    "config.json": MODEL["config.json"],
    "m.gguf": bytesOf(gguf(GGUF_VALUES, [GGUF_PLAIN, ["big", [2_000_000], 0, padding]])),
  });
  const { at, cdn, cli } = world;
  assert.equal((await cli("inspect hf://o/r")).totals.parameters, 6);
  assert.equal((await cli(`inspect ${cdn.url("m.gguf")}`)).totals.tensors, 2);
  assert(cdn.sentBytes < 500_000, `${cdn.sentBytes}`);
  assert.deepEqual((await cli("convert hf://o/r --dtype BF16 -o out/")).edited.map(({ name }) => name), [
    "config.json",
  ]);
  {
    using model = await openModel("hf://o/r");
    assert.deepEqual([...(await model.read()).get("w").data], [0, 1, 2, 3, 4, 5]);
  }
  assert.deepEqual(readdirSync(at()).filter((name) => name.startsWith("tensorfile-")), []);
});

test("a cache that has files in place of links serves offline too", async () => {
  await using world = await hubOf(MODEL);
  const { at } = world;
  const { path } = await download("hf://o/r");
  for (const [name, bytes] of Object.entries(MODEL)) {
    rmSync(join(path, name));
    writeFileSync(join(path, name), bytes);
  }
  rmSync(at("cache/models--o--r/blobs"), { recursive: true });
  process.env.HF_HUB_OFFLINE = "1";
  await download("hf://o/r", { folder: at("copy") });
  for (const [name, bytes] of Object.entries(MODEL)) assertSameBytes(readFileSync(at("copy", name)), bytes);
});

test("on Windows, a download makes no file whose name means something else there", { skip: !IS_WINDOWS }, async () => {
  const unfit = ["CONFIG.JSON", "GIT~1/config", "a\\.git\\config", "config.json.", "nul.txt", "what*.md"];
  await using world = await hubOf({ ...MODEL, ...Object.fromEntries(unfit.map((name) => [name, bytesOf("x")])) });
  const { at } = world;
  const { files, leftBehind } = await download("hf://o/r", { folder: at("out") });
  assert.deepEqual([files, leftBehind.map(({ name }) => name)], [Object.keys(MODEL), unfit]);
  assert.deepEqual(treeOf(at("out")), ["a", ...Object.keys(MODEL)].sort());
  await assert.rejects(download("hf://o/r/nul.txt"), { code: "io-error", message: /Windows does not allow/ });
});
