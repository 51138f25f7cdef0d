import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { mkdirSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { test } from "node:test";
import { serialize } from "../../mod.ts";
import { audit } from "../../src/ops/mod.ts";
import { call, checkpoint, COUNTING, dict, npy, tensor, text, zip } from "../checkpoints.ts";
import { external, floats, initializer, onnx } from "../onnx.ts";
import { CLI, entry, f32, rawFile, run, scratch, workplace } from "../support.ts";

const WEIGHTS = serialize({ w: f32([2], [1, 2]) });
const CALL = call("builtins.print", text("hello"));

async function auditOf(files, options = {}) {
  using at = scratch();
  for (const [name, content] of Object.entries(files)) writeFileSync(at(name), content, "latin1");
  return await audit(at(), options);
}

test("each file is classed by what its loader must do", async () => {
  const cases = {
    "a.safetensors": [WEIGHTS, "tensor-data"],
    "renamed.bin": [WEIGHTS, "tensor-data"],
    "a.npy": [npy("<f4", [6], COUNTING), "tensor-data"],
    "plain.pt": [checkpoint(tensor()), "weights-only"],
    "disguised.safetensors": [checkpoint(dict({ w: tensor(), x: CALL })), "pickle"],
    "protocol4.pt": [checkpoint(`${tensor()}\x94`), "pickle"],
    "extra.pt": [checkpoint(tensor(), { "more.pkl": `${CALL}.` }), "pickle"],
    "objects.npy": [npy("|O", [1], `\x80\x02${CALL}.`), "pickle"],
    "script.pt": [checkpoint(tensor(), { "constants.pkl": ").", "code/__torch__.py": "" }), "code"],
    ".hidden.py": ["", "code"],
    "config.json": ['\xef\xbb\xbf{"limit": Infinity, "text": {"auto_m\\u0061p": {"AutoModel": "x.Y"}}}', "code"],
    "vocab.json": ['{"auto_map": 7}', "document"],
    "merges.txt": ["cat\ndog\nbird\n", "document"],
    "notes.txt": ["S'hi'\n0cbuiltins\nprint\n(S'hello'\ntR.", "unknown"],
    "padded.txt": [`${"N0".repeat(60_000)}cbuiltins\nprint\n)R${"z".repeat(2.1e7)}`, "unknown"],
    "cut.pt": [checkpoint(`${CALL}\xff`), "unknown"],
    "second.pkl": [`\x80\x02N.${CALL}.`, "unknown"],
    "broken.json": ["{", "unknown"],
    "model.gguf": ["GGUF\x03\0\0\0", "unknown"],
    "other.zip": [zip({ "a.txt": "" }), "unknown"],
  };
  const { loading } = await auditOf(
    Object.fromEntries(Object.entries(cases).map(([name, [content]]) => [name, content])),
  );
  const byName = Object.fromEntries(loading.map((file) => [basename(file.path), file]));
  for (const [name, [, need]] of Object.entries(cases)) {
    assert.equal(byName[name].need, need, `${name}: ${byName[name].detail}`);
  }
  for (const name of ["disguised.safetensors", "extra.pt", "objects.npy", "notes.txt", "cut.pt", "second.pkl"]) {
    assert.deepEqual(byName[name].globalsBeyond, ["builtins.print"], name);
  }
});

test("a safetensors file that is also a pickle is not tensor data", async () => {
  // The length field reads as a text of 0x7f bytes. Then a "V" in the name takes the rest of the header as a line.
  const payload = Buffer.from(`${CALL}.`, "latin1");
  const length = 0x7f58;
  const skipped = 5 + 0x7f - 8;
  const header = JSON.stringify({ [`${"x".repeat(skipped - 2)}VA`]: entry("U8", [payload.length], 0, payload.length) });
  const { loading } = await auditOf({ "model.safetensors": rawFile(`${header.padEnd(length - 1)}\n`, payload) });
  assert.deepEqual([loading[0].need, loading[0].globals], ["unknown", ["builtins.print"]]);
});

test("unusable numbers are found, and zeros alone are only noted", async () => {
  const kinds = async (files) => (await auditOf(files)).numbers.findings.map(({ kind }) => kind);
  const { numbers, objections } = await auditOf({
    "m.safetensors": serialize({ w: f32([1], [1]), bias: f32([1], [0]) }),
  });
  assert.deepEqual([numbers.findings[0].tensors, objections], [["bias"], []]);
  assert.deepEqual(await kinds({ "m.pt": checkpoint(tensor([1]), { "data/0": "\0\0\xc0\x7f" }) }), ["non-finite"]);
  for (
    const files of [
      { "m.safetensors": serialize({ w: f32([1], [0]) }) },
      { "m.bin": "version https://git-lfs.github.com/spec/v1\nsize 5\n" },
      { "m.safetensors": WEIGHTS.subarray(0, -1) },
      { "model.safetensors.index.json": '{"weight_map": {"w": "gone.safetensors"}}' },
      { "model-00001-of-00002.safetensors": WEIGHTS },
    ]
  ) assert.deepEqual(await kinds(files), ["unusable"]);
});

test("hashes, signatures and licences are reported as declared", async () => {
  const { origin, licences } = await auditOf({
    "LICENSE": "\nMIT License\r\ntext",
    "README.md": '---\r\ntags:\r\n- x\r\nlicense:\r\n- "apache-2.0"\r\n- mit\r\n---\r\nlicense: not this',
    "m.safetensors": serialize({ w: f32([1], [1]) }, {
      metadata: { sshs_model_hash: "abc", "modelspec.license": "CC0" },
    }),
    "model.sig": "{}",
  });
  assert.deepEqual(
    origin.filter(({ status }) => status !== "computed").map(({ value, status }) => [value, status]),
    [["abc", "failed"], ["a detached signature", "unchecked"]],
  );
  assert.deepEqual(licences.map(({ value }) => value), ["MIT License", "apache-2.0, mit", "CC0"]);
});

test("the command passes only tensor data unless a policy allows more, and never says safe", () => {
  using at = scratch();
  const cli = (...args) => run([...CLI, "audit", at(), ...args]);
  assert.equal(cli().status, 1);
  writeFileSync(at("model.safetensors"), WEIGHTS);
  const { status, stdout } = cli();
  assert.equal(status, 0);
  assert.match(stdout, /^1\. [^]*\n2\. [^]*\n3\. [^]*\n4\. .*\n +No licence is declared/);
  assert.doesNotMatch(stdout, /\bsafe\b/i);
  assert.equal(cli("--require-license").status, 1);
  mkdirSync(at("old"));
  writeFileSync(at("old/pytorch_model.bin"), checkpoint(tensor()));
  assert.deepEqual([cli().status, cli("--allow", "weights-only").status, cli("--allow", "all").status], [1, 0, 2]);
  assert.equal(JSON.parse(cli("--json").stdout).error.code, "audit-failed");
});

test("a file that a model names as its data is still examined as the text that it is", async () => {
  using at = workplace();
  const naming = (location) => onnx([initializer("w", 1, [1], external({ location, length: 4 }))]);
  const cases = [
    ["config.json", JSON.stringify({ auto_map: { AutoModel: "owner/repo--net.Net" } }), "code"],
    ["hparams.yaml", "net: !!python/object/apply:os.getcwd []", "code"],
    ["w.bin", floats(1), "tensor-data"],
    ["m.onnx_data", floats(1), "tensor-data"],
  ];
  for (const [i, [name, content, need]] of cases.entries()) {
    at.put({ [`${i}/m.onnx`]: naming(name), [`${i}/${name}`]: content });
    const { loading, objections } = await audit(at(`${i}`));
    assert.equal(loading.find(({ path }) => path.endsWith(name)).need, need, name);
    assert.equal(objections.length, need === "code" ? 1 : 0, name);
  }
});
