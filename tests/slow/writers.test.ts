// A writer touches only its own model, and leaves exactly one whole result.
import assert from "node:assert/strict";
import { cpSync, existsSync, lstatSync, readdirSync, readFileSync, renameSync, symlinkSync, utimesSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { createWriter, open, save, serialize, Tensor } from "../../mod.ts";
import { stampAt } from "../../src/io/files/open_file.ts";
import { generateKeys, sign, verify } from "../../src/integrity/mod.ts";
import { audit } from "../../src/ops/mod.ts";
import {
  CLI,
  f32,
  hasSymlinks,
  IS_WINDOWS,
  ON_LINUX,
  run,
  runAsync,
  script,
  start,
  succeed,
  valuesOf,
  workplace,
} from "../support.ts";

const INDEX = "model.safetensors.index.json";
const filled = (value, count = 2) =>
  Object.fromEntries(Array.from({ length: count }, (_, i) => [`t${i}`, f32([2], [value, value])]));
const shardsOf = (stem, count) =>
  Array.from({ length: count }, (_, i) => `${stem}-0000${i + 1}-of-0000${count}.safetensors`);
const indexOf = (shards) =>
  JSON.stringify({ weight_map: Object.fromEntries(shards.map((shard, i) => [`t${i}`, shard])) });
const listing = (folder) => readdirSync(folder).sort();

function putSet(at, index, shards, value) {
  at.put({ [`m/${index}`]: indexOf(shards) });
  shards.forEach((shard, i) => at.put({ [`m/${shard}`]: serialize({ [`t${i}`]: f32([2], [value, value]) }) }));
}

function valuesIn(path) {
  using model = open(path, { mmap: false });
  return [...new Set([...model].flatMap(([, tensor]) => valuesOf(tensor)))];
}

test("writers that race leave one whole model, and a reader among them always opens one", async () => {
  using at = workplace();
  await save(at("m"), filled(0, 6), { maxShardSize: 8 });
  const writers = [[1, 8], [2, 8], [3, 16], [4, 99]].map(([value, maxShardSize]) =>
    runAsync(script(
      at,
      `const tensors = [0, 1, 2, 3, 4, 5].map((i) => ["t" + i, new Tensor("F32", [2], new Float32Array(2).fill(${value}))]);
      for (let i = 0; i < 25; i++) await save("m", tensors, { maxShardSize: ${maxShardSize} });`,
    ))
  );
  let results;
  Promise.all(writers).then((all) => {
    results = all;
  });
  const seen = new Set();
  while (!results) {
    const values = valuesIn(at("m"));
    assert.equal(values.length, 1, "a mix");
    seen.add(values[0]);
    await setTimeout(0);
  }
  assert.deepEqual(results.map(({ status, stderr }) => [status, stderr]), Array(4).fill([0, ""]));
  assert(seen.size > 2);
  const [winner] = valuesIn(at("m"));
  assert.deepEqual(
    listing(at("m")),
    winner === 4 ? ["model.safetensors"] : [...shardsOf("model", winner === 3 ? 3 : 6), INDEX],
  );
});

test("whole models that race leave one's weights with its own companions, and none of the other's", async () => {
  using at = workplace();
  const ROUNDS = 30;
  const extras = { 1: "chat_template.jinja", 2: "added_tokens.json" };
  for (const value of [1, 2]) {
    await save(at(`in${value}/`), filled(value), { maxShardSize: value === 1 ? 8 : 99 });
    for (const name of ["config.json", "tokenizer.json", extras[value]]) {
      at.put({ [`in${value}/${name}`]: `{"of":${value}}` });
    }
  }
  for (let round = 0; round < ROUNDS; round += 2) cpSync(at("in2"), at(`out${round}`), { recursive: true });
  const results = await Promise.all([1, 2].map((value) =>
    runAsync(script(
      at,
      `const { saveModel } = await import("${new URL("../../src/ops/mod.ts", import.meta.url)}");
      for (let round = 0; round < ${ROUNDS}; round++) {
        // Both have staged their files, and go on to publish them at the same moment.
        const onProgress = ({ doneBytes, totalBytes }) => {
          if (doneBytes < totalBytes) return;
          fs.writeFileSync(round + "-${value}", "");
          for (const end = Date.now() + 60_000; !fs.existsSync(round + "-${3 - value}") && Date.now() < end;);
        };
        await saveModel("out" + round + "/", open("in${value}"), { keepShards: true, onProgress });
      }`,
    ))
  ));
  assert.deepEqual(results.map(({ status, stderr }) => [status, stderr]), [[0, ""], [0, ""]]);
  const contentsOf = (folder) => listing(folder).map((name) => [name, readFileSync(join(folder, name), "latin1")]);
  for (let round = 0; round < ROUNDS; round++) {
    const [winner] = valuesIn(at(`out${round}`));
    assert.deepEqual(contentsOf(at(`out${round}`)), contentsOf(at(`in${winner}`)), `round ${round}`);
  }
});

test("a reader always opens a folder that another process keeps replacing with its companions", async () => {
  using at = workplace();
  for (const value of [1, 2]) {
    await save(at(`in${value}/`), filled(value), { maxShardSize: value === 1 ? 8 : 99 });
    at.put({ [`in${value}/config.json`]: `{"of":${value}}` });
  }
  cpSync(at("in1"), at("m"), { recursive: true });
  let result;
  runAsync(script(
    at,
    `const { saveModel } = await import("${new URL("../../src/ops/mod.ts", import.meta.url)}");
    for (let i = 0; i < 100; i++) await saveModel("m/", open("in" + (1 + i % 2)), { keepShards: true });`,
  )).then((ended) => {
    result = ended;
  });
  const seen = new Set();
  while (!result) {
    seen.add(String(valuesIn(at("m"))));
    await setTimeout(0);
  }
  assert.deepEqual([result.status, result.stderr, [...seen].sort()], [0, "", ["1", "2"]]);
});

test("of writers that may not overwrite, exactly one succeeds", async () => {
  using at = workplace();
  const ROUNDS = 40;
  const values = [1, 2];
  const results = await Promise.all(values.map((value) =>
    runAsync(script(
      at,
      `const tensors = [0, 1].map((i) => ["t" + i, new Tensor("F32", [2], new Float32Array(2).fill(${value}))]);
      for (let round = 0; round < ${ROUNDS}; round++) {
        // Both have written their data, and go on to publish it at the same moment.
        const onProgress = ({ doneBytes, totalBytes }) => {
          if (doneBytes < totalBytes) return;
          fs.writeFileSync(round + "-${value}", "");
          for (const end = Date.now() + 60_000; !fs.existsSync(round + "-${3 - value}") && Date.now() < end;);
        };
        const options = { maxShardSize: round % 2 ? 8 : undefined, overwrite: false, onProgress };
        console.log(await save("out" + round, tensors, options).then(() => "won", (error) => error.code));
      }`,
    ))
  ));
  for (let round = 0; round < ROUNDS; round++) {
    const outcomes = results.map(({ stdout }) => stdout.split("\n")[round]);
    assert.deepEqual(outcomes.toSorted(), ["output-exists", "won"], `round ${round}`);
    assert.deepEqual(valuesIn(at(`out${round}`)), [values[outcomes.indexOf("won")]]);
    if (round % 2) assert.deepEqual(listing(at(`out${round}`)), [...shardsOf("model", 2), INDEX]);
  }
});

test(
  "a killed writer's files pass an audit and are cleared by the next, but a living one's stay",
  async () => {
    using at = workplace();
    await save(at("m/"), filled(1));
    const child = start(script(
      at,
      `const writer = createWriter("m/other.safetensors", { w: { dtype: "U8", shape: [2e6] } });
    await writer.write("w", new Uint8Array(1e6));
    setInterval(() => {}, 1000);`,
    ));
    while (listing(at("m")).length < 2) await setTimeout(5);
    await save(at("m/"), filled(2));
    assert.equal(listing(at("m")).length, 2);
    child.kill("SIGKILL");
    await child.ended;
    assert.deepEqual((await audit(at("m"))).objections, []);

    const [recent, stale] = [1, 2].map(() => `.tensorfile-${crypto.randomUUID()}.tmp`);
    at.put({ [`m/${recent}`]: "", [`m/${stale}`]: "" });
    utimesSync(at("m", stale), 0, 0);
    await save(at("m/"), filled(3));
    assert.deepEqual(listing(at("m")), [recent, "model.safetensors"]);
  },
);

test("a save that takes no lock leaves that of a writer whose clock is an hour behind", async () => {
  using at = workplace();
  const [behind, stale] = [1, 2].map(() => `.tensorfile-${crypto.randomUUID()}.lock`);
  at.put({ [`m/${behind}`]: "", [`m/${stale}`]: "" });
  utimesSync(at("m", behind), new Date(), new Date(Date.now() - 3_600_000));
  utimesSync(at("m", stale), 0, 0);
  await save(at("m/one.safetensors"), filled(1));
  assert.deepEqual(listing(at("m")), [behind, "one.safetensors"]);
});

test("a save over its own source does not undo a newer model, but may follow itself", async () => {
  using at = workplace();
  for (const [before, after] of [[99, 99], [8, 8], [8, 99], [99, 8]]) {
    const { files } = await save(at("m"), filled(1), { maxShardSize: before });
    using model = open(at("m"));
    for (const target of [files.at(-1), files.at(-1)]) await save(target, model, { keepShards: before === 8 });
    await save(at("m"), filled(2), { maxShardSize: after });
    await assert.rejects(save(files.at(-1), model), { code: "file-changed" });
    assert.deepEqual(valuesIn(at("m")), [2]);
  }
  await save(at("a"), filled(1));
  await save(at("b"), filled(2));
  if (IS_WINDOWS) return; // There, nothing can be renamed over the source meanwhile.
  await assert.rejects(save(at("a"), open(at("a")), { onProgress: () => renameSync(at("b"), at("a")) }), {
    code: "file-changed",
  });
  assert.deepEqual(valuesIn(at("a")), [2]);
});

test("a variant keeps its names, and a model of the same name beside the source stays", async () => {
  using at = workplace();
  at.put({ "m/model.safetensors": serialize(filled(1)), "m/model.fp16.safetensors": serialize(filled(2)) });
  assert.match(
    at.cli("shard m/model.fp16.safetensors --max-shard-size 8 -o m/ --force"),
    /Deleted.*"m[/\\]+model\.fp16\.safetensors"/,
  );
  const variant = [...shardsOf("model.fp16", 2), "model.safetensors.index.fp16.json"];
  assert.deepEqual(listing(at("m")), [...variant, "model.safetensors"].sort());
  using half = open(at("m", variant[2]));
  await save(at("out/"), half, { keepShards: true });
  assert.deepEqual(listing(at("out")), variant);

  putSet(at, INDEX, shardsOf("model", 2), 3);
  assert.match(at.cli(`meta m/${INDEX} --set a=b --in-place`), /another model and was left alone/);
  at.cli(`shard m/${INDEX} -o m/ --force`);
  at.cli("cast m -t F16 -o m/ --force");
  assert.deepEqual(["model.safetensors", variant[2], INDEX].map((name) => valuesIn(at("m", name))), [[1], [2], [3]]);
});

test("just the shards that the old index names are deleted, whatever they are called", () => {
  for (const index of [INDEX, "unet.safetensors.fp16.index.json", "weights.index.json"]) {
    using at = workplace();
    putSet(at, index, ["part-a.safetensors", "sub/b.data"], 1);
    at.put({ "m/model-00007-of-00009.safetensors": serialize(filled(2)) });
    const { files, removed } = at.json(`meta m/${index} --set a=b --in-place`);
    assert.deepEqual([files.at(-1), removed], [
      join("m", index),
      ["m/part-a.safetensors", "m/sub/b.data"].map((path) => join(path)),
    ]);
    assert.deepEqual([valuesIn(at("m", index)), valuesIn(at("m/model-00007-of-00009.safetensors"))], [[1], [2]]);
  }
});

test("an index cannot have a configuration deleted, a file outside its folder, or another model's shard", async () => {
  using at = workplace();
  putSet(at, "other.safetensors.index.json", ["shared.safetensors"], 1);
  at.put({
    "m/config.json": "{}",
    "outside/x.safetensors": serialize(filled(1)),
    [`m/${INDEX}`]: indexOf(["config.json", "link/x.safetensors", "shared.safetensors"]),
  });
  if (hasSymlinks()) symlinkSync(at("outside"), at("m/link"));
  assert.deepEqual((await save(at("m"), filled(2))).removed, [at("m", INDEX)]);
  assert(["m/config.json", "outside/x.safetensors", "m/shared.safetensors"].every((name) => existsSync(at(name))));
  putSet(at, "other.safetensors.index.json", shardsOf("model", 2), 1);
  await assert.rejects(save(at("m"), filled(3), { maxShardSize: 8 }), {
    code: "output-exists",
    message: /another model/,
  });
  assert.deepEqual([valuesIn(at("m")), valuesIn(at("m/other.safetensors.index.json"))], [[2], [1]]);
});

test("an output that would not load, or would take the place of something else, is refused", ON_LINUX, async () => {
  using at = workplace();
  await save(at("m"), filled(1), { maxShardSize: 8 });
  await save(at("lora/"), filled(1), { fileName: "adapter_model.safetensors" });
  at.put({
    "m/config.json": "{}",
    "m/notes.txt": "mine",
    plain: serialize(filled(1)),
    extra: serialize({ e: f32([1], [1]) }),
    none: serialize({}),
    "old.bin": serialize(filled(1)),
  });
  symlinkSync("/proc/self/fd/1", at("stdout"));
  at.cli("keygen -o k");
  const state = () => readdirSync(at(), { recursive: true }).sort().map((name) => [name, lstatSync(at(name)).ino]);
  const before = state();
  for (
    const line of [
      ...["x.gguf", "x.bin", "x.PT", "m/config.json", "m/model-00001-of-00002.safetensors"].map((output) =>
        `merge m -o ${output}`
      ),
      ...["a:b", "x-00001-of-00002"].map((stem) => `shard m --max-shard-size 8 -o ${stem}.safetensors`),
      ...["plain", "m/config.json", "m/notes.txt", `m/${INDEX}`, "k.key"].map((output) =>
        `sign m -k k.key --detached -o ${output}`
      ),
      "shard lora --max-shard-size 8 -o cut/",
      "cast m/model-00001-of-00002.safetensors -t F16 -o m/",
      "merge m/model-00001-of-00002.safetensors extra -o m/",
      "schema plain -o plain",
      "cast none -t F16 -o out",
      "convert none -o out",
      "merge plain lora -o out",
    ]
  ) assert.equal(at.json(`${line} --force`, 1).error.code, "unsupported-job", line);
  assert.equal(
    run(["sh", "-c", '"$@" merge m -o stdout --force > report; s=$?; rm report; exit $s', "sh", ...CLI], { cwd: at() })
      .status,
    1,
  );
  assert.deepEqual(state(), before);
  at.cli("meta old.bin --set a=b --in-place");
  at.cli(`merge ${shardsOf("m/model", 2).join(" ")} extra -o m/ --force`);
  assert.deepEqual([...open(at("m")).keys()].sort(), ["e", "t0", "t1"]);
  await assert.rejects(save(at("out"), open(at("m")).select({ names: [] })), { code: "unsupported-job" });
  await assert.rejects(save(at("m"), {}), { code: "unsupported-job" });
});

test("a complete writer that is not closed says so, and an aborted or unfinished one does not", async () => {
  using at = workplace();
  const use = async (finish) => {
    await using writer = createWriter(at("m"), { w: { dtype: "U8", shape: [2] } });
    await writer.write("w", new Uint8Array(1));
    await finish(writer);
  };
  await assert.rejects(use((writer) => writer.write("w", new Uint8Array(1))), /Nothing was written.*close\(\)/);
  await use((writer) => writer.write("w", new Uint8Array(1)).then(() => writer.abort()));
  await assert.rejects(use(() => Promise.reject(new Error("mine"))), /^Error: mine/);
  assert.deepEqual(listing(at()), []);
});

test("arrays that change during a save fail it, unless it took a snapshot", async () => {
  using at = workplace();
  for (const length of [4, 5e6]) {
    const data = new Float64Array(length).fill(1);
    const tensors = { w: new Tensor("F64", [length], data) };
    const failing = save(at("m"), tensors);
    data.fill(2);
    await assert.rejects(failing, { code: "tensor-changed", message: /"w".*snapshot/ });
    const kept = save(at("m"), tensors, { snapshot: true });
    data.fill(3);
    await kept;
    assert.deepEqual(open(at("m")).get("w").stats().max, 2);

    using model = open(at("m"));
    const view = model.get("w").data;
    const cast = save(at("cast"), model.select({ dtype: "F16" }));
    view.fill(4);
    await assert.rejects(cast, { code: "tensor-changed" });
    const writer = createWriter(at("rows"), tensors);
    const written = writer.write("w", data);
    data.fill(5);
    await assert.rejects(written, { code: "tensor-changed" });
  }
  assert.deepEqual(listing(at()), ["m"]);
});

test("sign hashes the bytes that it writes, even if a change escapes the samples", async () => {
  using at = workplace();
  const data = new Uint8Array(2 ** 25);
  const { privateKey, publicKey } = generateKeys();
  let signing = true;
  const scribbling = (async () => {
    for (; signing; await setTimeout(0)) for (let at = 1001; at < data.length; at += 2 ** 16) data[at]++;
  })();
  await sign(at("m"), { w: new Tensor("U8", [data.length], data) }, { key: privateKey }).finally(() => {
    signing = false;
  });
  await scribbling;
  assert.deepEqual((await verify(open(at("m")), { key: publicKey })).checks, ["signature"]);
});

test("a file has one stamp on every runtime, so each can finish another's journal", ON_LINUX, () => {
  using at = workplace();
  succeed(["touch", "-d", "@1000.1237", at("m")]);
  assert.match(stampAt(at("m")), /:0:1000123$/);
});
