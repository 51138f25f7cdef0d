// Which model a folder stands for, by every door.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { openModel as openInPage } from "../../src/browser.ts";
import { openModel } from "../../src/ops/mod.ts";
import { checkpoint, dict, int, tensor } from "../checkpoints.ts";
import * as make from "../onnx.ts";
import { serve } from "../server.ts";
import { f32, noise, workplace } from "../support.ts";

const safe = (name) => serialize({ [name]: noise("F32", [64]) });
const pickle = (name, members) => checkpoint(dict({ [name]: tensor() }), members);
const graph = (name) => make.onnx([make.initializer(name, 1, [1], make.raw(make.floats(1)))]);
const blobsOf = (files) => Object.entries(files).map(([name, data]) => [name, new Blob([Buffer.from(data, "latin1")])]);
const LARGE = { "data/1": "\0".repeat(10_000) };

/** The files of a folder, and the tensor that `openModel` and then `open` find there. A pattern stands for an error. */
const FOLDERS = [
  [{ "pytorch_model.bin": pickle("w"), "optimizer.safetensors": safe("state") }, "w", /only "pytorch_model.bin"/],
  [{ "pytorch_model.bin": pickle("w", LARGE), "value_head.safetensors": safe("head") }, "w", /convert/],
  [{ "pytorch_model.bin": pickle("w"), "converted.safetensors": safe("copy") }, "copy", "copy"],
  [{ "tuned.safetensors": safe("w"), "optimizer.safetensors": safe("state") }, "w", "w"],
  [{ "pytorch_model.bin": pickle("w"), "2_Dense/model.safetensors": safe("x") }, "w", /only "pytorch_model.bin"/],
  [{ "model.safetensors": safe("w"), "model.onnx": graph("x") }, "w", "w"],
  [{ "last.pt": pickle("w"), "model.onnx": graph("x") }, "w", /"last.pt", "model.onnx"/],
  [
    { "config.json": "{}", "onnx/model.onnx": graph("w"), "onnx/model_fp16.onnx": graph("x") },
    "w",
    /only "onnx.+model\.onnx"/,
  ],
  [{ "encoder.onnx": graph("a"), "decoder.onnx": graph("b") }, /"decoder.onnx", "encoder.onnx"/, /only "decoder.onnx"/],
  [{ "a/last.pt": pickle("a"), "b/last.pt": pickle("b") }, /choose one.*last\.pt.*last\.pt/, /no safetensors/],
  [{ "model_index.json": "{", "unet/model.safetensors": safe("w") }, /model_index.json.*not valid JSON/, /unet/],
  [{ "optimizer.safetensors": safe("state"), "config.json": "{}" }, /state of a training run/, /name it/],
  [{ "tf_model.h5": "\x89HDF", "flax_model.msgpack": "\x81" }, /"flax_model.msgpack", "tf_model.h5"/, /only "flax/],
  [
    { "pytorch_model-00001-of-00002.bin": pickle("a"), "pytorch_model-00002-of-00002.bin": pickle("b") },
    /shards "pytorch_model-00001-of-00002.bin".* no index/,
    /only "pytorch_model-00001-of-00002.bin"/,
  ],
];

test("a disk, blobs and a page choose the same model in a folder, or say what is there", async () => {
  for (const [files, anyFormat, onlySafetensors] of FOLDERS) {
    using at = workplace();
    at.put(files);
    const doors = [
      [() => openModel(at()), anyFormat],
      [() => openModel(blobsOf(files)), anyFormat],
      [() => openInPage(blobsOf(files)), anyFormat],
      [() => open(at()), onlySafetensors],
    ];
    for (const [door, expected] of doors) {
      if (expected instanceof RegExp) await assert.rejects(Promise.try(door), expected);
      else {
        using model = await door();
        assert.deepEqual([...model.keys()], [expected], Object.keys(files).join());
      }
    }
  }
});

test("convert prefers a checkpoint to safetensors, but not an export", () => {
  using at = workplace();
  at.put({ "a/model.safetensors": safe("w"), "a/pytorch_model.bin": pickle("w") });
  at.put({ "b/model.safetensors": safe("w"), "b/model.onnx": graph("w") });
  for (const name of ["a", "b"]) at.cli(`convert ${name} -o ${name}.out`);
  assert.deepEqual(["a", "b"].map((name) => open(at(`${name}.out`)).info("w").shape), [[6], [64]]);
});

test("openModel has the same options and gives the same names everywhere, and sends headers for every file", async () => {
  using at = workplace();
  const file = checkpoint(dict({ state_dict: dict({ "module.w": tensor() }), step: int(1) }));
  at.put({ "last.ckpt": file });
  await using server = await serve({ "last.ckpt": file });
  const sent = [];
  const options = {
    select: "state_dict",
    mmap: false,
    retries: 0,
    onProgress() {},
    headers: { "x-key": "1" },
    fetch(url, request) {
      sent.push(new Headers(request.headers).get("x-key"));
      return fetch(url, request);
    },
  };
  const url = server.url("last.ckpt");
  const blob = new Blob([file]);
  for (
    const [door, input] of [[openModel, at("last.ckpt")], [openModel, url], [openModel, blob], [openInPage, url], [
      openInPage,
      blob,
    ]]
  ) {
    using model = await door(input, options);
    assert.deepEqual([...(await model.read()).keys()], ["w"]);
  }
  assert.deepEqual(new Set(sent), new Set(["1"]));
});

test("of a flat checkpoint, convert takes the weights and says that it left the optimizer", () => {
  using at = workplace();
  const state = { optimizer: dict({ "state.layers.0.w.exp_avg": tensor() }), train_state: dict({ step: tensor() }) };
  at.put({ "step.pt": checkpoint(dict({ "layers.0.w": tensor(), "norm.w": tensor(), ...state })) });
  const namesAfter = (flags) => {
    const text = at.cli(`convert step.pt ${flags} -o out --force`);
    using model = open(at("out"));
    return [[...model.keys()].sort().join(), /left the state of the training run.*--select optimizer/.test(text)];
  };
  assert.deepEqual(namesAfter(""), ["layers.0.w,norm.w", true]);
  assert.deepEqual(namesAfter("--exclude optimizer.* --exclude norm.*"), ["layers.0.w", true]);
  assert.deepEqual(namesAfter("--select optimizer"), ["state.layers.0.w.exp_avg", false]);
  assert.deepEqual(namesAfter("--include train_state.*"), ["train_state.step", false]);
  at.put({ "step.pt": checkpoint(dict({ "norm.w": tensor(), "optimizer.state.norm.w.step": tensor() })) });
  assert.deepEqual(namesAfter(""), ["norm.w", true]);
  assert.equal(at.json("convert step.pt --include typo -o other", 1).error.code, "tensor-not-found");
});

test("only convert renames the tensors of safetensors, and its patterns are for the new names", () => {
  using at = workplace();
  at.put({ "in": serialize({ "module.a": f32([1], [1]), "module.b": f32([1], [2]) }) });
  assert.match(at.cli("cast in -t F16 -o half"), /"module\.".*convert/);
  at.cli("convert in --include b -o out");
  assert.deepEqual(["half", "out"].map((name) => [...open(at(name)).keys()]), [["module.a", "module.b"], ["b"]]);
});

test("convert drops the wrappers of every component, also where only some are safetensors", () => {
  using at = workplace();
  at.put({
    "p/model_index.json": '{"unet": [], "vae": []}',
    "p/unet/diffusion_pytorch_model.safetensors": safe("module.w"),
    "p/vae/diffusion_pytorch_model.bin": pickle("module.w"),
  });
  at.cli("convert p -o out/");
  for (const name of ["unet", "vae"]) {
    using model = open(at("out", name));
    assert.deepEqual([...model.keys()], ["w"], name);
  }
});
