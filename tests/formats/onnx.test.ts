import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { existsSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { test } from "node:test";
import { createWriter, deserialize, open, save, serialize } from "../../mod.ts";
import { openModel as openInPage } from "../../src/browser.ts";
import { audit, average, download, openModel } from "../../src/ops/mod.ts";
import { serveHub } from "../hub.ts";
import { withVariables } from "../io/variables.ts";
import * as make from "../onnx.ts";
import { serve } from "../server.ts";
import { CLI, f32, hasSymlinks, runAsync, workplace } from "../support.ts";

const { bytes, external, floats, initializer, node, onnx, raw, varint } = make;
const FILES = { "model.onnx": make.EVERY_STORAGE, "data/w.bin": make.EVERY_STORAGE_DATA };
const BUFFERS = Object.fromEntries(Object.entries(FILES).map(([name, text]) => [name, Buffer.from(text, "latin1")]));
const EXPECTED = {
  raw: ["F32", [2, 1], [1, 2]],
  packed: ["F32", [2], [3, 4]],
  unpacked: ["F32", [2], [5, 6]],
  int8: ["I8", [3], [-128, 127, -1]],
  int64: ["I64", [2], [-(2n ** 63n), 2n ** 53n + 1n]],
  half: ["F16", [], [1]],
  empty: ["F32", [0, 3], []],
  outside: ["F32", [2], [7, 8]],
  inner: ["F32", [1], [0]],
  "inner#2": ["F32", [1], [1]],
};

async function contentOf(model) {
  const tensors = Array.from(await model.read(), ([name, { dtype, shape, data }]) => [name, [dtype, shape, [...data]]]);
  return Object.fromEntries(tensors);
}

test("initializers are read in every storage, from a path, a URL or blobs, with or without a disk", async () => {
  using at = workplace();
  at.put(FILES);
  await using server = await serve(BUFFERS);
  const blobs = Object.entries(BUFFERS).map(([name, content]) => [name, new Blob([content])]);
  const url = server.url("model.onnx");
  const doors = [[openModel, at()], [openModel, url], [openModel, blobs], [openInPage, url], [openInPage, blobs]];
  for (const [door, input] of doors) {
    using model = await door(input);
    assert.deepEqual(await contentOf(model), EXPECTED);
    assert.deepEqual([model.summary.format, model.metadata.author], ["onnx", "someone"]);
  }
  const audited = await runAsync([...CLI, "audit", url], { cwd: at() });
  assert.equal(audited.status, 0, audited.stdout + audited.stderr);
  using model = await openModel(at("model.onnx"));
  assert.deepEqual([model.info("outside").byteOffset, model.get("outside").data[1]], [4, 8]);
});

test("the commands read ONNX, and put no configuration beside names that it does not describe", async () => {
  using at = workplace();
  at.put({ "m/onnx/model.onnx": FILES["model.onnx"], "m/onnx/data/w.bin": FILES["data/w.bin"], "m/config.json": "{}" });
  assert.throws(() => open(at("m/onnx/model.onnx")), { code: "not-safetensors", message: /an ONNX model/ });
  at.cli("convert m -o out/");
  assert.deepEqual(readdirSync(at("out")), ["model.safetensors"]);
  using converted = open(at("out"));
  assert.deepEqual(await contentOf(converted), EXPECTED);
  for (const line of ["inspect m", "stats m", "show m raw", "schema m", "diff m out --ignore-metadata"]) at.cli(line);
  assert.deepEqual((await audit(at("m"))).objections, []);
});

test("a download takes the external data along", async () => {
  using at = workplace();
  await using servers = await serveHub("o/r", BUFFERS);
  using _ = withVariables({ HF_ENDPOINT: servers.hub.url("").slice(0, -1), HF_HUB_CACHE: at("cache") });
  await download("hf://o/r/model.onnx");
  using model = await openModel("hf://o/r/model.onnx");
  assert.deepEqual([...model.get("outside").data], [7, 8]);
  assert(model.info("outside").path.startsWith(at("cache")));
});

test("the path of external data never leaves the folder", async () => {
  using at = workplace();
  at.put({ secret: floats(1), "m/.env": floats(1), "m/sub/inside": floats(1) });
  const locations = ["../secret", at("secret"), "sub/../../secret", "..\\secret", ".env", "", "file:///etc/passwd"];
  if (hasSymlinks()) {
    symlinkSync(at("secret"), at("m/link"));
    symlinkSync(at(), at("m/up"));
    locations.push("link", "up/secret");
  }
  const openWith = (location) => {
    at.put({ "m/model.onnx": onnx([initializer("w", 1, [1], external({ location }))]) });
    return openModel(at("m/model.onnx"));
  };
  for (const location of locations) {
    await assert.rejects(openWith(location), { code: "unsupported-checkpoint" }, location);
  }
  await assert.rejects(openWith("absent"), { code: "missing-shard" });
  using model = await openWith("./sub/inside");
  assert.equal(model.get("w").data[0], 1);
});

test("data that does not fit its tensor is refused, and leaves no output", () => {
  using at = workplace();
  const cases = [
    initializer("w", 1, [2], raw(floats(1))),
    initializer("w", 1, [1], bytes(4, floats(1, 2))),
    initializer("w", 1, [1]),
    initializer("w", 1, [-1], raw("")),
    initializer("w", 6, [2], bytes(5, varint(300))),
    initializer("w", 6, [1], bytes(5, varint(1), varint(2))),
    initializer("w", 6, [1], bytes(7, varint(1))),
    initializer("w", 6, [2 ** 40], bytes(5, varint(1))),
    initializer("w", 1, [2], external({ location: "data" })),
    initializer("w", 1, [1], external({ location: "data", length: 2 })),
    initializer("w", 1, [1], external({ location: "data", offset: "-4" })),
  ].map((each) => onnx([each]));
  for (const content of [...cases, make.EVERY_STORAGE.slice(0, 100), make.number(1, 8)]) {
    at.put({ "m.onnx": content, data: floats(1) });
    assert.equal(at.json("convert m.onnx -o out.safetensors", 1).error.code, "corrupt-checkpoint");
    assert(!existsSync(at("out.safetensors")));
  }
});

test("what safetensors cannot hold is named, and constants are not passed over in silence", async () => {
  using at = workplace();
  const constant = bytes(5, make.tensor("", 2, [256], raw("\0".repeat(256))));
  at.put({
    "m.onnx": onnx([
      node("Constant", { attributes: [constant] }),
      initializer("w", 1, [1], raw(floats(1))),
      initializer("nibbles", 22, [2], raw("\x21")),
      bytes(15, bytes(1, make.tensor("sparse", 1, [1], raw(floats(1))))),
    ]),
  });
  await assert.rejects(openModel(at("m.onnx")), { code: "unsupported-dtype", tensor: "nibbles" });
  using model = await openModel(at("m.onnx"), { skipUnsupported: true });
  assert.deepEqual(model.summary.skipped.map(({ path }) => path), ["nibbles", "sparse", "y"]);
  assert.equal(at.json("convert m.onnx -x nibbles -x sparse -o out.safetensors").tensors, 1);
});

test("a quantized model keeps its scales in a cast, and is not taken for plain numbers", async () => {
  using at = workplace();
  at.put({
    "m.onnx": onnx([
      node("MatMulInteger"),
      initializer("w_quantized", 3, [2, 2], raw("\x01\x02\x03\x04")),
      initializer("w_scale", 1, [2], raw(floats(1e-9, 1))),
      initializer("w_zero_point", 3, [2], raw("\0\0")),
      initializer("bias", 1, [1], raw(floats(1))),
    ]),
  });
  at.cli("cast m.onnx -t F16 -o half.safetensors");
  using half = open(at("half.safetensors"));
  assert.deepEqual([half.info("w_scale").dtype, half.info("bias").dtype], ["F32", "F16"]);
  assert.equal(at.json("cast m.onnx -t F16 --dequantize -o out", 1).error.code, "scaled-weight");
  using model = await openModel(at("m.onnx"));
  assert.throws(() => average([model, model]), { code: "scaled-weight" });
});

test("an audit tells built-in operators from others, and a model cannot pass a pickle off as its data", async () => {
  using at = workplace();
  const weight = initializer("w", 1, [1], raw(floats(1)));
  const local = bytes(25, bytes(1, "Block"), bytes(10, "local"));
  const cases = [
    [onnx([node("Attention", { domain: "com.microsoft" }), weight]), "tensor-data"],
    [onnx([node("Block", { domain: "local" }), weight], local), "tensor-data"],
    [onnx([node("If", { attributes: [make.branch(node("PyOp", { domain: "ai.onnx.contrib" }))] }), weight]), "code"],
    [onnx([node("EPContext", { domain: "com.microsoft" }), weight]), "code"],
  ];
  for (const [content, need] of cases) {
    at.put({ "m.onnx": content });
    assert.equal((await audit(at("m.onnx"))).loading[0].need, need);
  }
  at.put({ "m.onnx": onnx([initializer("w", 1, [1], external({ location: "w.pkl" }))]), "w.pkl": "cos\nsystem\n)R." });
  assert.deepEqual((await audit(at())).loading.map(({ need }) => need), ["tensor-data", "pickle"]);
});

test("save, serialize and a writer take the tensors of ONNX Runtime", async () => {
  using at = workplace();
  const logits = { type: "float32", dims: [1, 2], data: new Float32Array([1, 2]) };
  const bits = { type: "float16", dims: [1], data: new Uint16Array([0x3c00]) };
  const model = deserialize(serialize({ logits, bits }));
  assert.deepEqual(await contentOf(model), { logits: ["F32", [1, 2], [1, 2]], bits: ["F16", [1], [1]] });
  assert.throws(() => serialize({ text: { type: "string", dims: [1], data: ["a"] } }), /"text".*no dtype/);
  assert.throws(() => serialize(logits), /needs a name/);

  const form = { dtype: "F32", shape: [1, 2] };
  await save(at("lazy"), { logits: { ...form, load: () => logits } });
  const writer = await createWriter(at("written"), { logits: form });
  await writer.write("logits", logits);
  await writer.close();
  for (const name of ["lazy", "written"]) {
    assert.deepEqual(new Uint8Array(readFileSync(at(name))), serialize({ logits: f32([1, 2], [1, 2]) }));
  }
});
