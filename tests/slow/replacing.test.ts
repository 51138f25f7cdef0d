// A writer is killed at, or fails, each rename, link and unlink in turn.
import assert from "node:assert/strict";
import { cpSync, readdirSync, readFileSync, renameSync, rmSync, statSync } from "node:fs";
import { once } from "node:events";
import process from "node:process";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { open, save, serialize } from "../../mod.ts";
import { tryLock } from "../../src/io/files/folder_lock.ts";
import { finishCommit } from "../../src/io/files/recovery.ts";
import { generateKeys, signDetached, verifyFiles } from "../../src/integrity/mod.ts";
import { saveModel } from "../../src/ops/mod.ts";
import { serveHub } from "../hub.ts";
import { llama } from "../small_models.ts";
import { languageFolder } from "../language_models.ts";
import {
  assertSameTensors,
  CLI,
  filled,
  ON_LINUX,
  run,
  runAsync,
  scratch,
  script,
  start,
  succeed,
  treeOf,
  workplace,
} from "../support.ts";

const WITH_CC = { skip: ON_LINUX.skip || run(["sh", "-c", "command -v cc"]).status !== 0 };
const INDEX = "model.safetensors.index.json";
const JOURNAL = ".tensorfile-journal";

function buildTrip(at) {
  succeed(["cc", "-shared", "-fPIC", "-o", at("trip.so"), new URL("../trip.c", import.meta.url).pathname]);
}

const tripping = (at, step, how) => ["env", `LD_PRELOAD=${at("trip.so")}`, `TRIP_STEP=${step}`, `TRIP_HOW=${how}`];

function copyFolder(from, to) {
  rmSync(to, { recursive: true, force: true });
  cpSync(from, to, { recursive: true });
}

/** The bytes of each file in and below a folder. */
function filesOf(folder, { hidden = false } = {}) {
  const names = treeOf(folder).filter((name) => hidden || !/(^|\/)\./.test(name));
  return Object.fromEntries(
    names.filter((name) => statSync(`${folder}/${name}`).isFile()).map((
      name,
    ) => [name, readFileSync(`${folder}/${name}`, "latin1")]),
  );
}

/** What transformers or diffusers would read in a folder, or `undefined` if they find nothing there to start from. */
function loaderView(folder) {
  const files = filesOf(folder, { hidden: true });
  const starts = [
    "model_index.json",
    "model.safetensors",
    INDEX,
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
  ];
  const start = starts.find((name) => name in files);
  if (start === undefined) return undefined;
  if (start === "model_index.json") return filesOf(folder);
  const shards = start === INDEX ? Object.values(JSON.parse(files[INDEX]).weight_map) : [start];
  const companions = Object.entries(filesOf(folder)).filter(([name]) => !/\.(safetensors|bin)/.test(name));
  return { weights: shards.map((shard) => files[shard]), companions };
}

const contentsOf = (folder) =>
  readdirSync(folder).filter((name) => !name.startsWith(".")).sort().flatMap((
    name,
  ) => [name, readFileSync(`${folder}/${name}`, "latin1")]);

test(
  "killed or failing at any step of replacing a set, one model opens whole, and the next save clears up",
  WITH_CC,
  async () => {
    using at = scratch();
    buildTrip(at);
    for (const [oldSize, newSize] of [[8, 8], [8, 16], [99, 8], [8, 99]]) {
      await save(at("old"), filled(1), { maxShardSize: oldSize });
      await save(at("new"), filled(2));
      const command = script(at, `await save("set", open("new"), { maxShardSize: ${newSize} });`);
      for (const how of ["kill", "fail"]) {
        const outcomes = new Set();
        let stderr = "tripped";
        for (let step = 1; stderr.includes("tripped"); step++) {
          copyFolder(at("old"), at("set"));
          stderr = run([...tripping(at, step, how), ...command]).stderr;
          assert.notEqual(loaderView(at("set")), undefined, `no model after step ${step}`);
          using model = open(at("set"));
          const [value] = model.get("t0").data;
          assertSameTensors(model, filled(value));
          outcomes.add(value);
          if (how === "fail" && value === 1) assert.deepEqual(contentsOf(at("set")), contentsOf(at("old")), `${step}`);
          if (how === "fail") assert.doesNotMatch(contentsOf(at("set")).join(), /"\.tensorfile-/, `step ${step}`);
          await save(at("set"), filled(3, 4), { maxShardSize: 8 });
          assert.equal(readdirSync(at("set")).length, 5, `left after step ${step}: ${readdirSync(at("set"))}`);
        }
        assert.deepEqual([...outcomes].sort(), [1, 2]);
      }
    }
  },
);

test(
  "killed at any step, the parts of two GGUF models are never there together",
  WITH_CC,
  () => {
    using at = workplace();
    buildTrip(at);
    at.put(languageFolder("m"));
    const line = (scheme, folder) => `convert m --scheme ${scheme} --max-shard-size 20KB -o ${folder}/m.gguf --force`;
    at.cli(line("F16", "old"));
    at.cli(line("BF16", "new"));
    const [old, whole] = [filesOf(at("old")), filesOf(at("new"))];
    const seen = new Set();
    for (let step = 1;; step++) {
      copyFolder(at("old"), at("set"));
      const command = [...tripping(at, step, "kill"), ...CLI, ...line("BF16", "set").split(" ")];
      if (!run(command, { cwd: at() }).stderr.includes("tripped")) break;
      const files = Object.entries(filesOf(at("set")));
      assert(
        [old, whole].some((model) => files.every(([name, bytes]) => model[name] === bytes)),
        `a mix after step ${step}`,
      );
      finishCommit(at("set"));
      seen.add([old, whole].findIndex((model) => isSame(filesOf(at("set")), model)));
    }
    assert.deepEqual([Object.keys(whole).length, ...[...seen].sort()], [2, 0, 1]);
  },
);

const isSame = (left, right) => JSON.stringify(left) === JSON.stringify(right);
const under = (folder, files) =>
  Object.fromEntries(Object.entries(files).map(([name, text]) => [`${folder}/${name}`, text]));

/**
 * Runs the command `line`, which writes to "set", on a copy of "old", and trips it at each step. `parts` are the folders
 * that a loader could be given. Gives the files of the finished output.
 */
async function tripEverywhere(at, line, { parts = ["."], env = {}, hows = ["kill", "fail"] } = {}) {
  const launch = (step, how) => {
    copyFolder(at("old"), at("set"));
    const command = [...tripping(at, step, how), ...CLI, ...line.split(" ")];
    return runAsync(command, { cwd: at(), env: { ...process.env, ...env } });
  };
  buildTrip(at);
  const untripped = await launch(0, "kill");
  assert.equal(untripped.status, 0, untripped.stderr);
  copyFolder(at("set"), at("whole"));
  const old = filesOf(at("old"));
  const whole = filesOf(at("whole"), { hidden: true });
  const stateOf = (part) => {
    const view = loaderView(at("set", part));
    if (view === undefined) return "closed";
    if (isSame(view, loaderView(at("old", part)))) return "old";
    return isSame(view, loaderView(at("whole", part))) ? "new" : "a mix";
  };
  for (const how of hows) {
    const seen = new Set();
    for (let step = 1;; step++) {
      const { status, stderr } = await launch(step, how);
      if (!stderr.includes("tripped")) break;
      const where = `${how} at step ${step}: ${treeOf(at("set"))}`;
      const states = parts.map(stateOf);
      const [state] = states;
      assert(!states.includes("a mix"), where);
      seen.add(state);
      if (status === 0) assert.equal(state, "new", where);
      if (how === "fail" && state !== "new") assert.deepEqual(filesOf(at("set")), old, where);

      // A copy has other inodes and times, and may have to go back to the old model.
      copyFolder(at("set"), at("copy"));
      finishCommit(at("copy"));
      assert(isSame(filesOf(at("copy")), old) || isSame(filesOf(at("copy")), whole), `a copy after ${where}`);

      finishCommit(at("set", parts[step % parts.length]));
      finishCommit(at("set"));
      const after = filesOf(at("set"));
      assert(isSame(after, whole) || (state === "old" && isSame(after, old)), `finished after ${where}`);
      assert.deepEqual(treeOf(at("set")).filter((name) => /\.old$|journal$/.test(name)), [], where);
    }
    assert.deepEqual([...seen].sort(), how === "kill" ? ["closed", "new", "old"] : ["new", "old"], how);
  }
  return whole;
}

/** A model's folder in which every file says `value`. */
async function putModel(at, folder, value, { maxShardSize, ...files } = {}) {
  await save(at(`${folder}/`), filled(value), { maxShardSize });
  at.put(under(folder, { "config.json": `{"of": ${value}}`, "tokenizer.json": `{"of": ${value}}`, ...files }));
}

for (
  const [title, oldSize, newSize] of [["a single file to shards", 99, 16], ["shards to a single file", 16, 99], [
    "shards to shards",
    16,
    16,
  ]]
) {
  test(`from ${title}, weights and companions change together`, WITH_CC, async () => {
    using at = workplace();
    const mine = { "pytorch_model.bin": "a fallback", "notes.txt": "mine" };
    await putModel(at, "old", 1, { maxShardSize: oldSize, "chat_template.jinja": "old", ...mine });
    await putModel(at, "new", 2);
    const whole = await tripEverywhere(at, `shard new --max-shard-size ${newSize} -o set/ --force`, {
      hows: oldSize === newSize ? ["kill", "fail"] : ["kill"],
    });
    const weights = newSize === 99
      ? ["model.safetensors"]
      : ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", INDEX];
    assert.deepEqual(Object.keys(whole), [
      "config.json",
      ...weights,
      "notes.txt",
      "pytorch_model.bin",
      "tokenizer.json",
    ]);
    assert.equal(whole["tokenizer.json"], '{"of": 2}');
  });
}

test("FP8 weights over their own BF16 source never lie beside its config.json", WITH_CC, async () => {
  using at = workplace();
  await save(at("old/"), Object.entries(llama()).map(([name, tensor]) => [name, tensor.to("BF16")]));
  at.put({ "old/config.json": '{"model_type": "llama", "tie_word_embeddings": true}' });
  const whole = await tripEverywhere(at, "quantize set --scheme FP8_DYNAMIC -o set/ --force");
  assert.match(whole["config.json"], /quantization_config/);
  assert.match(whole["model.safetensors"], /F8_E4M3/);
});

test("the components of a pipeline change together, whichever of its folders is opened next", WITH_CC, async () => {
  using at = workplace();
  for (const [folder, value] of [["old", 1], ["new", 2]]) {
    at.put(under(folder, {
      "model_index.json": '{"unet": [], "text_encoder": [], "scheduler": []}',
      "scheduler/scheduler_config.json": `{"of": ${value}}`,
      "text_encoder/config.json": `{"of": ${value}}`,
      "text_encoder/model.safetensors": serialize(filled(value)),
      "unet/config.json": "{}",
      "unet/diffusion_pytorch_model.safetensors": serialize(filled(value)),
    }));
  }
  const whole = await tripEverywhere(at, "cast new -t F32 -o set/ --force", {
    parts: [".", "unet", "text_encoder"],
    hows: ["kill"],
  });
  assert.deepEqual(whole, filesOf(at("new")));
});

async function hubOf(at, folder) {
  const files = Object.keys(filesOf(at(folder))).map((name) => [name, readFileSync(at(folder, name))]);
  const world = await serveHub("o/r", Object.fromEntries(files));
  return Object.assign(world, { env: { HF_ENDPOINT: world.hub.origin, HF_HOME: at("home"), HF_HUB_OFFLINE: "0" } });
}

test("a download replaces a single file by shards, with their companions", WITH_CC, async () => {
  using at = workplace();
  await putModel(at, "old", 1, { "added_tokens.json": "{}" });
  await putModel(at, "new", 2, { maxShardSize: 16 });
  await using world = await hubOf(at, "new");
  const { env } = world;
  assert.deepEqual(await tripEverywhere(at, "download hf://o/r -o set/ --force", { env }), filesOf(at("new")));
});

test("a download that has only to delete an old file brings back the ones that stay", WITH_CC, async () => {
  using at = workplace();
  await putModel(at, "new", 2, { maxShardSize: 16 });
  copyFolder(at("new"), at("old"));
  at.put({ "old/model.safetensors": serialize(filled(1)), "old/added_tokens.json": "{}" });
  await using world = await hubOf(at, "new");
  const whole = await tripEverywhere(at, "download hf://o/r -o set/ --force", { env: world.env, hows: ["kill"] });
  assert.deepEqual(whole, filesOf(at("new")));
});

test("sealed weights and the signature of their folder appear together", WITH_CC, async () => {
  using at = workplace();
  const { privateKey, publicKey } = generateKeys("ed25519");
  await putModel(at, "old", 1);
  at.put({ key: privateKey });
  await tripEverywhere(at, "sign set -k key --in-place", { hows: ["kill"] });
  const { checks } = await verifyFiles(at("whole"), { key: publicKey, detached: true });
  assert.deepEqual(checks, ["detached signature"]);
});

/** Leaves "set" closed, with the old weights set aside and `placed` of the new files in place. */
async function interrupted(placed) {
  const at = workplace();
  await putModel(at, "old", 1);
  await putModel(at, "new", 2);
  buildTrip(at);
  copyFolder(at("old"), at("set"));
  run([...tripping(at, 4 + placed, "kill"), ...CLI, ..."cast new -t F32 -o set/ --force".split(" ")], { cwd: at() });
  assert.equal(Object.keys(filesOf(at("set"))).length, placed);
  return at;
}

test("a writer finishes an interrupted commit first, and so overwrites nothing unasked", WITH_CC, async () => {
  using at = await interrupted(1);
  await assert.rejects(save(at("set/model.safetensors"), filled(3), { overwrite: false }), { code: "output-exists" });
  assert.deepEqual(filesOf(at("set"), { hidden: true }), filesOf(at("new")));
});

test("every command that reads finishes an interrupted commit, whatever it is given", WITH_CC, async () => {
  for (
    const line of [
      "inspect set",
      "stats set/model.safetensors",
      "validate set",
      "audit set",
      "repair set --in-place",
      "cast set -t F32 -o set/ --force",
    ]
  ) {
    using at = await interrupted(1);
    at.cli(line);
    assert.deepEqual(filesOf(at("set"), { hidden: true }), filesOf(at("new")), line);
  }
});

test("a journal cannot add a file to a folder after that has been verified", async () => {
  using at = workplace();
  const { privateKey, publicKey } = generateKeys();
  await putModel(at, "set", 1, { "sub/a.txt": "" });
  await signDetached(at("set"), { key: privateKey });
  const [placed, waiting] = [1, 2].map(() => `.tensorfile-${crypto.randomUUID()}.tmp`);
  const phases = [[{ from: placed, to: "a.txt" }, { from: waiting, to: "modeling.py" }]];
  at.put(under("set/sub", { [waiting]: "pass", [JOURNAL]: JSON.stringify({ closesFolder: false, phases }) }));
  await assert.rejects(verifyFiles(at("set"), { key: publicKey }), { code: "integrity", message: /modeling\.py/ });
});

test("finishing can itself be killed at any step", WITH_CC, async () => {
  for (let step = 1;; step++) {
    using at = await interrupted(0);
    const { stderr } = run([...tripping(at, step, "kill"), ...script(at, `await save("set/other.safetensors", {});`)]);
    assert([undefined, loaderView(at("new"))].some((view) => isSame(view, loaderView(at("set")))), `step ${step}`);
    finishCommit(at("set"));
    rmSync(at("set/other.safetensors"), { force: true });
    assert.deepEqual(filesOf(at("set")), filesOf(at("new")), `step ${step}`);
    if (!stderr.includes("tripped")) break;
  }
});

test("a file that was put there after the kill is not replaced, and nothing is lost", WITH_CC, async () => {
  using at = await interrupted(1);
  at.put({ "set/config.json": "mine" });
  const contents = () =>
    Object.entries(filesOf(at("set"), { hidden: true })).filter(([name]) => !name.endsWith(".lock"));
  const before = contents();
  const refusal = { code: "file-changed", message: /interrupted.*"config.json" has been put there/ };
  assert.throws(() => finishCommit(at("set")), refusal);
  await assert.rejects(saveModel(at("set/"), open(at("new"))), refusal);
  assert.deepEqual(contents(), before);
  renameSync(at("set/config.json"), at("mine"));
  finishCommit(at("set"));
  assert.deepEqual(filesOf(at("set"), { hidden: true }), filesOf(at("new")));
});

test("if the new files were deleted after the kill, the old model comes back", WITH_CC, async () => {
  using at = await interrupted(0);
  for (const name of readdirSync(at("set")).filter((name) => name.endsWith(".tmp"))) rmSync(at("set", name));
  finishCommit(at("set"));
  assert.deepEqual(filesOf(at("set"), { hidden: true }), filesOf(at("old")));
});

test("a reader waits for a living writer that has closed the folder", WITH_CC, async () => {
  using at = await interrupted(1);
  const names = readdirSync(at("set"));
  const hiddenOf = (name) =>
    JSON.parse(readFileSync(at("set", JOURNAL), "utf8")).phases.flat().find(({ to }) => to === name).from;
  const steps = ["config.json", "model.safetensors"].map((name) => [hiddenOf(name), name]);
  // This process takes the place of the killed writer.
  const lock = tryLock([at("set")]);
  const reader = start(script(
    at,
    `fs.writeSync(1, "ready");
    assert.equal(open("set").get("t0").data[0], 2);`,
  ));
  await once(reader.stdout, "data");
  await setTimeout(200);
  assert.throws(() => finishCommit(at("set")), { code: "file-changed", message: /being replaced/ });
  assert.deepEqual(Object.keys(filesOf(at("set"))), ["tokenizer.json"]);
  for (const [from, to] of steps) renameSync(at("set", from), at("set", to));
  for (const name of names.filter((name) => /old$|journal$/.test(name))) rmSync(at("set", name));
  lock[Symbol.dispose]();
  assert.equal(await reader.ended, 0);
});

test("a journal that came with a folder moves and deletes nothing of the user's", () => {
  const hidden = (kind) => `.tensorfile-${crypto.randomUUID()}.${kind}`;
  const [first, second] = [hidden("tmp"), hidden("tmp")];
  for (
    const rename of [
      { from: "mine", to: hidden("old") },
      { from: "mine", to: hidden("old"), stamp: "1:2:3:4" },
      { from: "mine", to: "other" },
      { from: second, to: "mine" },
      { from: second, to: "../outside" },
      { from: second, to: "sub/new" },
      null,
    ]
  ) {
    for (const closesFolder of [true, false]) {
      using at = workplace();
      const phases = [[{ from: first, to: "done" }, rename]];
      at.put(under("set", { mine: "mine", done: "", "sub/a": "", [second]: "theirs" }));
      at.put({ [`set/${JOURNAL}`]: JSON.stringify({ closesFolder, phases }) });
      const before = filesOf(at());
      try {
        finishCommit(at("set"));
      } catch (error) {
        assert.equal(error.code, "file-changed");
      }
      assert.deepEqual(filesOf(at()), before, JSON.stringify(rename));
    }
  }
});
