import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import * as ort from "onnxruntime-web";
import { deserialize, open, serialize } from "../../mod.ts";
import { openModel } from "../../src/ops/mod.ts";
import { hubFile, onnxPython } from "../../tools/peers.ts";
import { CLI, ROOT, scratch, succeed } from "../support.ts";
import { digestsOf } from "./support.ts";

const python = (...args) => JSON.parse(succeed([onnxPython(), join(ROOT, "tests/interop/onnx_models.py"), ...args]));

test("every type, as raw bytes, a typed list or external data, equals what Python's onnx reads", async () => {
  using at = scratch();
  const files = Object.entries(python("every_type", at()));
  assert.equal(files.length, 3);
  for (const [path, expected] of files) {
    using model = await openModel(path);
    assert.deepEqual(digestsOf(await model.read()), expected);
    assert.deepEqual(digestsOf(model), expected);
  }
});

test("a real model converts to the weights that Python's onnx reads", () => {
  using at = scratch();
  const path = hubFile("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx");
  succeed([...CLI, "convert", path, "-o", at("model.safetensors")]);
  using model = open(at());
  assert(model.size > 100);
  assert.deepEqual(digestsOf(model), python("digests", path));
});

test("the tensors of ONNX Runtime itself are saved", () => {
  const tensors = {
    F32: new ort.Tensor("float32", [1, 0], [2, 1]),
    F16: new ort.Tensor("float16", new Uint16Array([0x3c00, 0]), [2, 1]),
    I64: new ort.Tensor("int64", [1n, 0n], [2, 1]),
    BOOL: new ort.Tensor("bool", [true, false], [2, 1]),
  };
  const model = deserialize(serialize(tensors));
  for (const dtype of Object.keys(tensors)) {
    const { shape, data } = model.get(dtype, dtype).to("F64");
    assert.deepEqual([shape, [...data]], [[2, 1], [1, 0]]);
  }
});
