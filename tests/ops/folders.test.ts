import assert from "node:assert/strict";
import { existsSync, readFileSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { open, serialize, Tensor } from "../../mod.ts";
import { editConfig } from "../../src/write/folder/config_edit.ts";
import { openModel, saveModel } from "../../src/ops/mod.ts";
import { checkpoint, dict, tensor } from "../checkpoints.ts";
import { f32, hasSymlinks, SEEDED, treeOf, workplace } from "../support.ts";

const WEIGHTS = serialize({ w: f32([2], [1, 2]) }, { metadata: { format: "pt" } });
const filesIn = (folder) => treeOf(folder).filter((name) => statSync(`${folder}/${name}`).isFile());
const under = (folder, files) =>
  Object.fromEntries(Object.entries(files).map(([name, content]) => [`${folder}/${name}`, content]));
const edited = (text, edit) => new TextDecoder().decode(editConfig(new TextEncoder().encode(text), edit).bytes);

test("a cast carries the model's other files, corrects the dtype, and leaves the rest behind", () => {
  using at = workplace();
  const config = (dtype) =>
    `{\r\n\t"z": 1.0, "dtype": "${dtype}", "seed": 18446744073709551615,\n "text_config": {"torch_dtype":"${dtype}", "eps": 1e-05, "max": Infinity}}`;
  const carried = {
    "tokenizer.json": "{}",
    "chat_template.jinja": "x",
    LICENSE: "MIT",
    "README.md": "#",
    "modeling.py": "pass",
    "1_Pooling/config.json": "{}",
  };
  const left = {
    "pytorch_model.bin": "x",
    "model.fp16.safetensors": WEIGHTS,
    "onnx/model.onnx": "x",
    "optimizer.pt": "x",
    "model.sig": "x",
    "release.key": "x",
  };
  at.put(
    under("in", { ...carried, ...left, ".env": "x", "config.json": config("float32"), "model.safetensors": WEIGHTS }),
  );
  const said = at.cli("cast in --dtype bf16 -o out/");
  assert.deepEqual(filesIn(at("out")), [...Object.keys(carried), "config.json", "model.safetensors"].sort());
  assert.equal(readFileSync(at("out/config.json"), "utf8"), config("bfloat16"));
  assert.match(said, /own code.*"modeling.py"/);
  for (const name of Object.keys(left)) assert(said.includes(`"${name.replace(/\/.*/, "/")}"`), name);
  at.cli("cast in --dtype bf16 --only-weights -o bare/");
  at.cli("cast in/model.safetensors --dtype bf16 -o named/");
  at.cli("extract in --rename w=v -o renamed/");
  for (const folder of ["bare", "named", "renamed"]) assert.deepEqual(filesIn(at(folder)), ["model.safetensors"]);
  at.cli("cast in --variant fp16 --dtype F64 -o wide/");
  assert(existsSync(at("wide/model.safetensors")));
  at.cli("cast in --dtype F16 -o in --force");
  assert.equal(readFileSync(at("in/config.json"), "utf8"), config("float16"));
});

test("an edit of a configuration changes nothing else in any JSON", () => {
  const value = fc.letrec((tie) => ({
    object: fc.dictionary(fc.constantFrom("dtype", "torch_dtype", "quantization_config", "a", "b"), tie("any"), {
      noNullPrototype: true,
    }),
    any: fc.oneof({ maxDepth: 4 }, fc.constantFrom("float32", "int8", null, 1), tie("object")),
  })).object;
  const expected = (node, isDtype) => {
    if (isDtype && node === "float32") return "float16";
    if (typeof node !== "object" || node === null) return node;
    const kept = Object.entries(node).filter(([key]) => key !== "quantization_config");
    return Object.fromEntries(kept.map(([key, item]) => [key, expected(item, isDtype || key.endsWith("dtype"))]));
  };
  fc.assert(
    fc.property(value, fc.constantFrom(0, 2), (config, indent) => {
      const result = edited(JSON.stringify(config, null, indent), { dtype: "F16", isDequantized: true });
      assert.equal(JSON.stringify(JSON.parse(result)), JSON.stringify(expected(config)));
    }),
    SEEDED,
  );
  const quantized = '{"quantization_config": {"dtype": "float32"}}';
  assert.equal(edited(quantized, { dtype: "F16" }), quantized);
  const silent = '{"model_type": "gpt2", "quantization_config": {}}';
  assert.equal(
    edited(silent, { dtype: "F16", isMixed: true, isDequantized: true }),
    '{"model_type": "gpt2",\n  "dtype": "float16"}',
  );
});

test(
  "a link is followed within the folder and into the cache's blobs, and nowhere else",
  { skip: !hasSymlinks() },
  async () => {
    using at = workplace();
    const repository = "hub/models--o--r";
    const snapshot = `${repository}/snapshots/${"c".repeat(40)}`;
    const blob = "b".repeat(40);
    at.put({
      secret: "private",
      [`${repository}/blobs/${blob}`]: "{}",
      [`hub/models--o--other/blobs/${blob}`]: "private",
    });
    at.put(under(snapshot, { "model.safetensors": WEIGHTS, "real.txt": "text", ".git/config": "private" }));
    const links = {
      "config.json": `../../blobs/${blob}`,
      "inner.txt": "real.txt",
      "other.txt": `../../../models--o--other/blobs/${blob}`,
      "README.md": at("secret"),
      "git.txt": ".git/config",
      folder: at(),
    };
    for (const [name, target] of Object.entries(links)) symlinkSync(target, at(`${snapshot}/${name}`));
    using model = open(at(snapshot));
    const { carried, leftBehind } = await saveModel(at("out/"), model);
    assert.deepEqual(carried, ["config.json", "inner.txt", "real.txt"]);
    assert.deepEqual(leftBehind.map(({ name }) => name), ["README.md", "folder", "git.txt", "other.txt"]);
    assert.deepEqual(filesIn(at("out")), ["config.json", "inner.txt", "model.safetensors", "real.txt"]);
  },
);

const PIPELINE = {
  "model_index.json": JSON.stringify({
    unet: ["diffusers", "U"],
    text_encoder: ["transformers", "T"],
    scheduler: ["diffusers", "S"],
  }),
  "scheduler/scheduler_config.json": "{}",
  "text_encoder/config.json": '{"dtype": "float32"}',
  "text_encoder/model.safetensors": WEIGHTS,
  "unet/config.json": "{}",
  "unet/diffusion_pytorch_model.safetensors": WEIGHTS,
};

test("a pipeline is one input to every command", () => {
  using at = workplace();
  const variant = serialize({ w: f32([2], [7, 8]).to("F16") });
  at.put(under("in", { ...PIPELINE, "unet/diffusion_pytorch_model.fp16.safetensors": variant }));
  assert.deepEqual(at.json("inspect in").tensors.map(({ name }) => name), ["text_encoder/w", "unet/w"]);
  assert.deepEqual(at.json("show in unet/w --variant fp16").values, [7, 8]);
  assert.equal(at.json("inspect in --variant bf16", 1).error.code, "file-not-found");
  at.cli("cast in --dtype F16 --keep unet/* -o out/");
  assert.deepEqual(filesIn(at("out")), Object.keys(PIPELINE));
  assert.deepEqual(at.json("stats out").tensors.map(({ dtype }) => dtype), ["F16", "F32"]);
  assert.equal(readFileSync(at("out/text_encoder/config.json"), "utf8"), '{"dtype": "float16"}');
  at.cli("diff in out --ignore-dtype");
  at.cli("meta out --set a=b --in-place");
  {
    using unet = open(at("out/unet"));
    assert.equal(unet.metadata.a, "b");
  }
  at.cli("sign out --checksums --in-place");
  assert.equal(at.json("verify out --checksums").files, 2);
  at.cli("keygen -o k");
  at.cli("sign in --key k.key -o signed/");
  assert(at.json("verify signed --key k.pub").isWholeFolder);
  assert.equal(at.json("load in").tensors, 2);
  assert.equal(at.json("merge in -o one.safetensors", 1).error.code, "unsupported-job");
});

test("after a failure in the last component, nothing of the output is there", async () => {
  using at = workplace();
  at.put(under("in", { ...PIPELINE, "unet/diffusion_pytorch_model.safetensors": serialize({ w: f32([1], [1e9]) }) }));
  using model = await openModel(at("in"));
  await assert.rejects(saveModel(at("out/"), model.select({ dtype: "F16" })), { code: "out-of-range" });
  assert(!existsSync(at("out")));
});

test("a head is left out only if it is tied and equal, and other duplicates are counted", () => {
  using at = workplace();
  const run = (isTied, head) => {
    const state = dict({
      "model.embed_tokens.weight": tensor([3]),
      "lm_head.weight": head,
      a: tensor([2], [1], { offset: 4 }),
      b: tensor([2], [1], { offset: 4 }),
    });
    at.put({
      "in/pytorch_model.bin": checkpoint(state),
      "in/config.json": JSON.stringify({ tie_word_embeddings: isTied }),
    });
    const { tied, duplicates } = at.json("convert in -o out/ --force");
    using model = open(at("out"));
    return [tied.length, model.has("lm_head.weight"), duplicates.byteLength];
  };
  assert.deepEqual(run(true, tensor([3])), [1, false, 8]);
  assert.deepEqual(run(false, tensor([3])), [0, true, 20]);
  assert.deepEqual(run(true, tensor([3], [1], { offset: 1 })), [0, true, 8]);
});

test("a file that hides an index, and a shard outside it, are pointed out", () => {
  using at = workplace();
  at.put({ "in.safetensors": serialize({ a: f32([1], [1]), b: new Tensor("U8", [4], new Uint8Array(4)) }) });
  at.cli("shard in.safetensors --max-shard-size 4 -o m/");
  writeFileSync(at("m/model-00003-of-00003.safetensors"), WEIGHTS);
  assert.match(at.cli("inspect m"), /Did not read "model-00003-of-00003.safetensors"/);
  writeFileSync(at("m/model.safetensors"), WEIGHTS);
  assert.match(at.json("stats m").notes[0], /hides the index/);
});

test("an edited configuration loses its byte-order mark", () => {
  using at = workplace();
  at.put({ "in/model.safetensors": WEIGHTS, "in/config.json": '\xef\xbb\xbf{"dtype": "float32"}' });
  assert.match(at.cli("cast in --dtype F16 -o out/"), /byte-order mark/);
  assert.equal(readFileSync(at("out/config.json"), "latin1"), '{"dtype": "float16"}');
});

test("a configuration that cannot be parsed is named as the cause, and never taken for absent", () => {
  using at = workplace();
  at.put({ "in/model.safetensors": WEIGHTS, "in/config.json": '{"model_type": "llama",}' });
  for (
    const line of ["quantize in --scheme FP8_DYNAMIC -o out/", "cast in --dtype F16 -o out/", "validate in", "audit in"]
  ) {
    assert.match(at.cli(line, 1), /config\.json.*not (valid|a) JSON/, line);
  }
  assert(!existsSync(at("out")));
  assert.match(at.cli("shard in -o copy/"), /"config.json" is not a JSON object/);
  assert.match(at.cli("cast in --dtype F16 --only-weights -o bare/"), /config\.json.*not valid JSON/);
});

test("replacing a model deletes the companions that would contradict the new one, and no others", () => {
  using at = workplace();
  const fresh = { "config.json": "{}", "model.safetensors": WEIGHTS, "vocab.txt": "new" };
  const stale = { "hf_quant_config.json": "{}", "model.sig": "old", "model_index.json": "{}", "tokenizer.json": "old" };
  const kept = { "README.md": "mine", "preprocessor_config.json": "{}" };
  at.put({ ...under("in", fresh), ...under("out", { ...fresh, ...stale, ...kept }), "empty/tokenizer.json": "mine" });
  assert.deepEqual(at.json("shard in -o out/ --force").removed.map((path) => path.slice(4)).sort(), Object.keys(stale));
  assert.deepEqual(filesIn(at("out")), Object.keys({ ...fresh, ...kept }).sort());
  assert.deepEqual(at.json("shard in -o empty/ --force").removed, []);
  at.put({ "tuned/adapter_config.json": "{}" });
  assert.match(at.cli("shard in -o tuned/ --force"), /will apply the adapter/);
  assert(existsSync(at("tuned/adapter_config.json")));
  at.put({ "in/model.sig": "mine" });
  assert.deepEqual(at.json("shard in -o in/ --force").removed, []);
});

test("open weights are not saved with the companions of a model that has replaced them", async () => {
  using at = workplace();
  at.put(under("in", { "model.safetensors": WEIGHTS, "config.json": "{}" }));
  at.put(
    under("other", { "model.safetensors": serialize({ a: f32([1], [1]), b: f32([1], [2]) }), "config.json": "{ }" }),
  );
  using model = open(at("in"));
  for (const options of [{}, { fileName: "model.safetensors", maxShardSize: 4 }]) {
    await saveModel(at("in/"), model, options);
  }
  await saveModel(at("copy/"), model);
  using other = open(at("other"));
  await saveModel(at("in/"), other, { maxShardSize: 4 });
  await assert.rejects(saveModel(at("mix/"), model), { code: "file-changed" });
  assert(!existsSync(at("mix")));
});
