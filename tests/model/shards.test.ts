import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, renameSync, symlinkSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { open, save, serialize } from "../../mod.ts";
import {
  assertSameTensors,
  f32,
  filled,
  hasSymlinks,
  IS_WINDOWS,
  ON_POSIX,
  scratch,
  script,
  succeed,
} from "../support.ts";

const INDEX = "model.safetensors.index.json";
function lay(folder, files) {
  mkdirSync(folder, { recursive: true });
  for (const [name, content] of Object.entries(files)) {
    writeFileSync(
      `${folder}/${name}`,
      name.endsWith(".json") ? JSON.stringify({ weight_map: content }) : serialize(content),
    );
  }
  return folder;
}

function assertOpensAs(path, tensors) {
  using model = open(path);
  assertSameTensors(model, tensors);
}

test("save() with maxShardSize writes the layout of transformers", async () => {
  using at = scratch();
  const tensors = { ...filled(1), big: f32([5], [1, 2, 3, 4, 5]) };
  await save(at("new/set"), tensors, { maxShardSize: "16B", metadata: { format: "pt" } });
  const shard = (n) => `model-0000${n}-of-00003.safetensors`;
  assert.deepEqual(readdirSync(at("new/set")).sort(), [shard(1), shard(2), shard(3), INDEX]);
  assert.deepEqual(JSON.parse(readFileSync(at("new/set", INDEX), "utf8")), {
    metadata: { total_size: 44 },
    weight_map: { big: shard(3), t0: shard(1), t1: shard(1), t2: shard(2) },
  });
  using model = open(at("new/set", INDEX));
  assert.equal(model.metadata.format, "pt");
  assertSameTensors(await model.read(), tensors);
  await assert.rejects(save(at("x"), tensors, { maxShardSize: "lots" }), RangeError);
});

test("folders open as transformers, diffusers and PEFT lay them out", () => {
  using at = scratch();
  const { t0, t1 } = filled(1);
  const other = filled(2);
  const both = { t0, t1 };
  const layouts = [
    { "adapter_model.safetensors": both, "._adapter_model.safetensors": other },
    { "anything.safetensors": both },
    { "diffusion_pytorch_model.safetensors": both, "diffusion_pytorch_model.fp16.safetensors": other },
    {
      "unet.safetensors.index.fp16.json": { t0: "x.safetensors", t1: "./y.safetensors" },
      "x.safetensors": { t0 },
      "y.safetensors": { t1 },
    },
    { [INDEX]: { t0: "a.safetensors" }, "a.safetensors": both, "consolidated.safetensors": other },
    { [INDEX]: { t0: "gone.safetensors" }, "model.safetensors": both },
  ];
  layouts.forEach((files, i) => assertOpensAs(lay(at(`${i}`), files), both));
});

test("the Hub cache's links are followed", { skip: !hasSymlinks() }, async () => {
  using at = scratch();
  await save(at("snapshot"), filled(1), { maxShardSize: 8 });
  for (const [i, name] of readdirSync(at("snapshot")).entries()) {
    renameSync(at("snapshot", name), at(`blob${i}`));
    symlinkSync(`../blob${i}`, at("snapshot", name));
  }
  assertOpensAs(at("snapshot"), filled(1));
});

test("a folder or index that is not one model says why", () => {
  using at = scratch();
  const { t0, t1 } = filled(1);
  const cases = [
    [{ "a.safetensors": {}, "b.safetensors": {} }, "ambiguous-folder", /"a.safetensors", "b.safetensors"/],
    [{}, "file-not-found", /no safetensors file/],
    [{ "model-00001-of-00002.safetensors": { t0 } }, "invalid-index", /no index/],
    [{ [INDEX]: { t0: "gone" } }, "missing-shard", /"gone"/],
    [{ [INDEX]: { t0: "b", t1: "a" }, a: { t0 }, b: { t1 } }, "invalid-index", /"t0" in "b"/],
    [{ [INDEX]: { t0: "a", t1: "b" }, a: { t0 }, b: { t0, t1 } }, "duplicate-name", /"t0"/],
    [{ [INDEX]: { t0: 1 } }, "invalid-index", /not a string/],
    [{ [INDEX]: undefined }, "invalid-index", /no "weight_map"/],
    ...["../x", "/etc/x", "a/../../x", "..\\x", "C:x", ""].map((
      t0,
    ) => [{ [INDEX]: { t0 } }, "invalid-index", /inside/]),
  ];
  cases.forEach(([files, code, message], i) => assert.throws(() => open(lay(at(`${i}`), files)), { code, message }));
  lay(at("pipeline/vae"), { "diffusion_pytorch_model.safetensors": {} });
  assert.throws(() => open(at("pipeline")), { code: "ambiguous-folder", message: /vae[/\\]+diffusion/ });
});

test("an index may have a byte-order mark and any metadata, but not a name twice", () => {
  using at = scratch();
  lay(at(), { a: filled(1) });
  writeFileSync(
    at(INDEX),
    '\ufeff{\r\n"metadata": {"total_size": "wrong", "loss": NaN},\r\n"weight_map": {"t0": "a"}}\r\n',
  );
  assertOpensAs(at(), filled(1));
  for (const text of ['{"weight_map": {"t0": "a", "t0": "a"}}', '{"weight_map": {"t0": "a"', ""]) {
    writeFileSync(at(INDEX), text);
    assert.throws(() => open(at()), { code: "invalid-index" });
  }
});

test("a model's metadata is what its shards agree on, and the rest is kept or reported", async () => {
  using at = scratch();
  const { t0, t1 } = filled(1);
  lay(at("in"), { [INDEX]: { t0: "a", t1: "b" } });
  await save(at("in/a"), { t0 }, { metadata: { format: "pt", part: "1" } });
  await save(at("in/b"), { t1 }, { metadata: { format: "pt", part: "2" } });
  using model = open(at("in"));
  assert.deepEqual({ ...model.metadata }, { format: "pt" });
  assert.deepEqual((await save(at("one"), model)).unsharedKeys, ["part"]);
  const { files, unsharedKeys } = await save(at("out"), model, { keepShards: true });
  using second = open(files[1]);
  assert.deepEqual([{ ...second.metadata }, unsharedKeys], [{ format: "pt", part: "2" }, []]);
});

test("a set can be saved over itself, and leaves nothing stale", async () => {
  using at = scratch();
  lay(at(), { "model.safetensors": filled(1), "other.safetensors": {} });
  for (const [maxShardSize, count] of [[8, 4], [8, 4], [16, 3], [99, 1]]) {
    using model = open(at());
    await save(at(), model, { maxShardSize });
    // Under Wine, Deno lists a deleted file until it is closed.
    if (IS_WINDOWS) model.close();
    assertOpensAs(at(), filled(1));
    assert.equal(readdirSync(at()).length, count + 1);
  }
  await assert.rejects(save(at(), {}, { maxShardSize: 8, overwrite: false }), { code: "output-exists" });
});

test("500 shards work under ulimit -n 256", ON_POSIX, () => {
  using at = scratch();
  succeed(script(
    at,
    `
    const tensors = Array.from({ length: 500 }, (_, i) => ["t" + i, new Tensor("F32", [1], new Float32Array([i]))]);
    await save("set", tensors, { maxShardSize: 4 });
    const model = open("set");
    assert.equal((await model.read({ dtype: "F64" })).get("t499").data[0], 499);
    assert.deepEqual([...model].map(([, tensor]) => tensor.data[0]), tensors.map((_, i) => i));`,
    { shell: "ulimit -n 256" },
  ));
});
