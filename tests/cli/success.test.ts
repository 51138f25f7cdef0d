// Success means that the job was done as it was asked for.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { closeSync, existsSync, openSync } from "node:fs";
import { totalmem } from "node:os";
import { test } from "node:test";
import * as library from "../../mod.ts";
import { bind, checkSchema, deserialize, open, save, serialize } from "../../mod.ts";
import { convert, openCheckpoint } from "../../src/convert.ts";
import { loadToDevice } from "../../src/cuda/mod.ts";
import * as integrity from "../../src/integrity/mod.ts";
import * as ops from "../../src/ops/mod.ts";
import { openRemote, readStream } from "../../src/remote.ts";
import { call, checkpoint, dict, global, int, object, raw, tensor, text, tuple } from "../checkpoints.ts";
import {
  assertSameTensors,
  CLI,
  counting,
  f32,
  MOD,
  ON_LINUX,
  ROOT,
  run,
  script,
  sparseFile,
  succeed,
  valuesOf,
  workplace,
} from "../support.ts";

const T = tensor();
const W = f32([2], [1, 2]);

test("a model is not cast to integers, though a tensor may be", () => {
  using at = workplace();
  at.put({ m: serialize({ w: W }), "m.pt": checkpoint(dict({ w: T })) });
  for (const line of ["cast m -t I8 -o out", "convert m.pt -t U8 -o out", "load m -t BOOL"]) {
    assert.match(at.cli(line, 2), /not quantization/);
  }
  assert.equal(open(at("m")).select({ dtype: { w: "I8" } }).info("w").dtype, "I8");
});

test("an adapter is not joined to a base, but adapters join each other", async () => {
  using at = workplace();
  const modelOf = (...names) => deserialize(serialize(names.map((name) => [name, W])));
  const peft = modelOf(
    "base_model.model.q.lora_A.weight",
    "base_model.model.head.weight",
    "base_model.model.head.bias",
  );
  const kohya = modelOf("lora_unet_q.lora_down.weight", "lora_unet_q.alpha");
  const base = modelOf("q.weight", "w_lora.0.weight", "r.weight");
  for (const adapter of [peft, kohya]) {
    await assert.rejects(ops.merge(at("out"), [base, adapter]), {
      code: "unsupported-job",
      message: /would not apply it/,
    });
  }
  assert.equal((await ops.merge(at("out"), [peft, kohya])).tensors, 5);
  assert.equal((await ops.merge(at("out"), [base, modelOf("vae.weight")])).tensors, 4);
});

test("no part of a distributed checkpoint is converted as if it were the whole", async () => {
  using at = workplace();
  const states = (weights, ranks = 1) =>
    checkpoint(dict({ module: dict({ w: weights }), dp_world_size: int(2), mp_world_size: int(ranks) }));
  const sharded = (offset) =>
    serialize({ w: W }, { metadata: { DCP_SHARDING_INFO: JSON.stringify({ w: { saved_offsets: [offset] } }) } });
  const parts = {
    "dcp/__0_0.distcp": checkpoint(T),
    "dcp/.metadata": `\x80\x02${object("torch.distributed.checkpoint.metadata.Metadata", {})}.`,
    "renamed.pt": Buffer.concat([checkpoint(T), checkpoint(T)]),
    "shard-00001-model-00001-of-00001.safetensors": sharded(0),
    "renamed.safetensors": sharded(2),
    "model_world_size_2_rank_0.pt": checkpoint(dict({ w: T })),
    "zero/a_optim_states.pt": checkpoint(dict({ optimizer_state_dict: dict({ fp32_flat_groups: tuple(T) }) })),
    "zero/mp_rank_00_model_states.pt": states(T),
    "stage3.pt": states(tensor([0])),
    "parallel.pt": states(T, 2),
  };
  at.put({
    ...parts,
    "shipped/mp_rank_00_model_states.pt": states(T),
    "whole.safetensors": sharded(0),
    "none.pt": checkpoint(dict({ step: int(1) })),
  });
  for (const name of [...Object.keys(parts), "zero"]) {
    await assert.rejects(
      convert(at(name), at("out")),
      { code: "unsupported-checkpoint", message: /not a whole model/ },
      name,
    );
  }
  await assert.rejects(convert(at("dcp"), at("out")), { code: "corrupt-checkpoint" });
  await assert.rejects(convert(at("none.pt"), at("out")), { code: "unsupported-job" });
  assert(!existsSync(at("out")));
  for (const name of ["shipped", "whole.safetensors"]) assert.equal((await convert(at(name), at("out"))).tensors, 1);
  assert.equal((await convert(at("zero/mp_rank_00_model_states.pt"), at("out"), { select: "module" })).tensors, 1);
});

test("convert drops a wrapper's prefix if every tensor has it, and says so", () => {
  using at = workplace();
  const namesAfter = (content, said) => {
    at.put({ in: content });
    assert.equal(/Dropped "(.*)"/.exec(at.cli("convert in -o out --force"))?.[1], said);
    using model = open(at("out"));
    return [...model.keys()];
  };
  const both = dict({ "module._orig_mod.a": T, "module._orig_mod.b.module.c": T });
  assert.deepEqual(namesAfter(checkpoint(dict({ model: both, step: int(1) })), "module._orig_mod."), [
    "a",
    "b.module.c",
  ]);
  assert.deepEqual(namesAfter(serialize({ "_orig_mod.a": W }), "_orig_mod."), ["a"]);
  assert.deepEqual(namesAfter(checkpoint(dict({ "module.a": T, b: T })), undefined), ["b", "module.a"]);
});

test("a TorchScript module gives its parameters and buffers, and no other attribute", () => {
  using at = workplace();
  const source = 'class Net(Module):\n  __parameters__ = []\n  __buffers__ = ["mean", ]\n' +
    'class Rnn(Module):\n  __parameters__ = ["w", "b", ]\n  __buffers__ = []\n';
  const rnn = object("__torch__.Rnn", {
    w: T,
    b: T,
    _flat_weights: call("torch.jit._pickle.build_tensorlist", `](${T}${T}e`),
  });
  at.put({
    in: checkpoint(object("__torch__.Net", { mean: T, cache: T, rnn }), {
      "constants.pkl": ").",
      "code/__torch__.py": source,
    }),
  });
  using model = openCheckpoint(at("in"));
  assert.deepEqual([...model.keys()], ["mean", "rnn.w", "rnn.b"]);
  assert.deepEqual(model.summary.skipped.map(({ path }) => path), [
    "cache",
    "rnn._flat_weights.0",
    "rnn._flat_weights.1",
  ]);
});

test("a cast of a column slice is right for a tensor that is stored through a cast", async () => {
  using at = workplace();
  const values = counting("F32", [700, 300]);
  const stored = tensor([700, 300], [300, 1]);
  const w = call(
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    stored,
    global("torch.bfloat16"),
    text("xla"),
    "\x89",
  );
  at.put({ in: checkpoint(dict({ w }), { "data/0": raw(values.bytes) }) });
  using model = openCheckpoint(at("in"));
  for (const specs of [[null, [100, 200]], [[3, null, 2], [1, null, 3]], []]) {
    for (const dtype of ["F32", "F64"]) {
      assertSameTensors(await model.read({ slices: { w: specs }, dtype }), {
        w: values.to("BF16").slice(...specs).to(dtype),
      });
    }
  }
});

test("a pickle past the limit on opcodes is refused in little memory", ON_LINUX, () => {
  using at = workplace();
  at.put({ in: `\x80\x02${"]".repeat(20_000_001)}.` });
  succeed(script(
    at,
    `const { openCheckpoint } = await import("${ROOT}src/convert.ts");
    assert.throws(() => openCheckpoint("in"), { code: "unsupported-checkpoint", message: /opcodes/ });
    assert(anonymousBytes() < 2e8, String(anonymousBytes()));`,
  ));
});

test("a read far larger than memory is refused before it starts", ON_LINUX, async () => {
  using at = workplace();
  sparseFile(
    at("m"),
    Object.fromEntries(Array.from({ length: Math.ceil(20 * totalmem() / 2e9) }, (_, i) => [`t${i}`, 2e9])),
  );
  await assert.rejects(open(at("m")).read({ onProgress: () => assert.fail("it started") }), {
    code: "out-of-memory",
    message: /at most \d+ of memory/,
  });
});

test("a report that cannot be written fails its command", ON_LINUX, () => {
  using at = workplace();
  at.put({ m: serialize({ w: W }) });
  const full = openSync("/dev/full", "w");
  for (const [line, expected] of [["hash m", 1], ["inspect m --json", 1], ["diff m m", 2], ["--help", 1]]) {
    const { status, stderr } = run([...CLI, ...line.split(" ")], { cwd: at(), stdio: ["ignore", full, "pipe"] });
    assert.deepEqual([status, /standard output.*io-error/.test(stderr)], [expected, true], line);
  }
  closeSync(full);
});

test("a bug is not reported as wrong usage", () => {
  using at = workplace();
  at.put({ m: serialize({ w: W }) });
  const { status, stdout } = run(script(
    at,
    `const { main } = await import("${new URL("src/cli/main.ts", MOD)}"), { inspect } = await import("${new URL(
      "src/cli/commands/inspect.ts",
      MOD,
    )}");
    inspect.run = () => undefined.length;
    process.exitCode = await main(["inspect", "m", "--json"]);`,
  ));
  assert.deepEqual([status, JSON.parse(stdout).error.code], [70, "internal"]);
});

test("rename rules apply in turn", () => {
  using at = workplace();
  at.put({ m: serialize({ "model.a.gamma": W, "model.b": W }) });
  at.cli("extract m --rename model.*=* --rename *.gamma=*.weight --rename b=c -o out");
  assert.deepEqual([...open(at("out")).keys()], ["a.weight", "c"]);
});

test("every call refuses an option that it does not have", async () => {
  using at = workplace();
  await save(at("m"), { w: W });
  const path = at("m");
  const model = open(path);
  const schema = { w: { shape: ["width"] } };
  const { privateKey: key } = integrity.generateKeys();
  const calls = [
    ...[open, openCheckpoint, ops.audit, ops.openMended].map((call) => (options) => call(path, options)),
    ...[serialize, loadToDevice, integrity.hashes, ops.statistics].map((call) => (options) => call(model, options)),
    ...[bind, library.bindCopies, checkSchema].map((call) => (options) => call(model, schema, options)),
    ...[integrity.verify, integrity.verified].map((call) => (options) => call(model, { key, ...options })),
    ...[integrity.signDetached, integrity.verifyDetached, integrity.verifyFiles].map((call) => (options) =>
      call(path, { key, ...options })
    ),
    (options) => model.select(options),
    (options) => model.read(options),
    (options) => model.read({ split: { rank: 0, worldSize: 1, axis: 0, ...options } }),
    (options) => model.read({ dequantize: options }),
    (options) => W.to("F16", options),
    (options) => W.take([0], options),
    (options) => save(at("out"), model, options),
    (options) => library.createWriter(at("out"), {}, options),
    (options) => convert(path, at("out"), options),
    (options) => integrity.sign(at("out"), model, { key, ...options }),
    (options) => ops.merge(at("out"), [model], options),
    (options) => ops.diff(model, model, options),
    (options) => ops.validate(path, options).next(),
    (options) => openRemote("http://127.0.0.1:1/m", options),
    (options) => readStream(new Blob([]).stream(), options),
  ];
  for (const call of calls) {
    await assert.rejects(
      Promise.try(call, { dtpye: "F16" }),
      { name: "TypeError", message: /no option "dtpye"/ },
      String(call),
    );
  }
  await assert.rejects(save(at("out"), model, { dtype: "F16" }), /no option "dtype"/);
  await assert.rejects(save(at("out"), model, { maxShardsize: 1 }), /Did you mean maxShardSize/);
  assert.throws(() => bind(model, schema, { dimensions: { widht: 3 } }), /no dimension "widht". It has: width/);
  assert(!existsSync(at("out")));
});

test("a new tensor owns an exact buffer that can be transferred, at every size", async () => {
  using at = workplace();
  for (const rows of [2, 3000]) {
    const w = counting("F32", [rows, 1001]);
    const all = Array.from({ length: rows }, (_, i) => i);
    await save(at("m"), { w });
    for (
      const { bytes, byteLength } of [
        w.to("F64"),
        w.to("F32"),
        w.take(all),
        w.slice(null, [1]),
        open(at("m")).slice("w", [1]),
      ]
    ) {
      assert.deepEqual([bytes.byteOffset, bytes.buffer.byteLength], [0, byteLength]);
      assert.equal(structuredClone(bytes.buffer, { transfer: [bytes.buffer] }).byteLength, byteLength);
      assert.equal(bytes.length, 0);
    }
  }
});

test("a model outlives the transfer of a tensor's buffer", async () => {
  using at = workplace();
  await save(at("m"), { w: W, v: W });
  using model = open(at("m"), { mmap: false });
  for (
    const use of [
      () => model.get("w"),
      async () => (await model.read()).get("w"),
      () => deserialize(serialize(model)).get("w"),
    ]
  ) {
    model.get("w").bytes.buffer.transfer();
    assert.deepEqual(valuesOf(await use()), [1, 2]);
  }
});
