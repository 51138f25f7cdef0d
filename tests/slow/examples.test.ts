import assert from "node:assert/strict";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { crc32 } from "node:zlib";
import { save, serialize } from "../../mod.ts";
import { assertSameBytes, counting, f32, noise, ON_LINUX, ROOT, run, RUNTIME, scratch, succeed } from "../support.ts";

const example = (name, ...args) => [...RUNTIME, join(ROOT, "examples", name), ...args];
const PT = { metadata: { format: "pt" } };

test("first_model prints what it wrote", () => {
  assert.match(succeed(example("first_model.ts")), /linear\.weight {2}BF16 \[2, 3\] {2}1 2 3 4 5 6/);
});

test("average averages floats and keeps the rest", async () => {
  using at = scratch();
  const steps = counting("I64", [2]);
  await save(at("a"), { w: f32([2], [1, 2]).to("BF16"), steps });
  await save(at("b"), { w: f32([2], [3, 3]), steps });
  succeed(example("average.ts", at("a"), at("b"), at("out")));
  assertSameBytes(readFileSync(at("out")), serialize({ w: f32([2], [2, 2.5]).to("BF16"), steps }, PT));
});

test("merge_lora adds the scaled product, and refuses a setting that it would ignore", async () => {
  using at = scratch();
  const bias = f32([2], [1, 1]);
  await save(at("base"), { "q.weight": counting("F16", [2, 3]), "q.bias": bias });
  await save(at("lora/"), {
    "base_model.model.q.lora_A.weight": f32([1, 3], [1, 2, 3]),
    "base_model.model.q.lora_B.weight": f32([2, 1], [1, 10]),
  }, { fileName: "adapter_model.safetensors" });
  writeFileSync(at("lora/adapter_config.json"), JSON.stringify({ r: 1, lora_alpha: 2 }));
  succeed(example("merge_lora.ts", at("base"), at("lora"), at("out")));
  assertSameBytes(
    readFileSync(at("out")),
    serialize({ "q.weight": f32([2, 3], [2, 5, 8, 23, 44, 65]).to("F16"), "q.bias": bias }, PT),
  );
  for (
    const setting of [{ layer_replication: [[0, 1]] }, { use_dora: true }, { init_lora_weights: "pissa" }, {
      peft_type: "ADALORA",
    }, { r: 2 }]
  ) {
    writeFileSync(
      at("lora/adapter_config.json"),
      JSON.stringify({ r: 1, lora_alpha: 2, rank_pattern: {}, ...setting }),
    );
    assert.notEqual(run(example("merge_lora.ts", at("base"), at("lora"), at("refused"))).status, 0);
    assert(!existsSync(at("refused")));
  }
});

test("rank reads the share that the launcher's variables name", async () => {
  using at = scratch();
  await save(at("m"), {
    "q_proj.weight": counting("U8", [8, 2]),
    "o_proj.weight": counting("U8", [2, 8]),
    norm: counting("U8", [2]),
  });
  for (const variables of [["RANK=3", "WORLD_SIZE=4"], ["OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=4"]]) {
    assert.equal(succeed(["env", ...variables, ...example("rank.ts", at("m"))]), "rank 3 of 4: 3 tensors, 10 bytes\n");
  }
});

test("harmless_pickle is named by audit, and converted without being run", () => {
  using at = scratch();
  assert.match(
    succeed(example("harmless_pickle.ts", at())),
    /pickle, naming builtins\.open,.*\n.*weight = 1 2 3\nmarker created: false/,
  );
});

test("tensorflow finds the nearest rows, without a copy", async () => {
  using at = scratch();
  await save(at("m"), { table: f32([4, 2], [1, 0, -1, 0, 0, 5, 9, 1]) });
  assert.match(succeed(example("tensorflow.ts", at("m"), "table", "0")), /Nearest rows: 0, 3, 2\nCopied: false\n$/);
});

test("onnx multiplies by F32 and BF16 weights, and saves the result", async () => {
  using at = scratch();
  await save(at("m"), { F32: counting("F32", [3, 2]), BF16: counting("BF16", [3, 2]) });
  for (const name of ["F32", "BF16"]) {
    assert.equal(succeed(example("onnx.ts", at("m"), name, at("sums"))), "Tensor F32 [1, 2] { 6, 9 }\n");
  }
});

test("share holds one model in Workers and in processes without a copy", ON_LINUX, async () => {
  using at = scratch();
  const w = noise("U8", [2e8]);
  await save(at("m"), { w });
  const rows = [
    ...succeed(example("share.ts", at("m"))).matchAll(/holds 200 MB with the checksum (\d+), in (-?\d+) MB/g),
  ];
  assert.deepEqual(rows.map(([, checksum, own]) => [+checksum, own < 50]), Array(4).fill([crc32(w.bytes), true]));
});
