// The generated table of model types.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { Architecture } from "../../src/architectures/architecture.ts";
import { MODEL_TYPES, VERSIONS } from "../../src/architectures/model_types.ts";
import { exceptionsIn, rowIn } from "../../src/architectures/row.ts";
import { pageOf } from "../../tools/architectures/page.ts";
import { ROOT } from "../support.ts";

const ROWS = new Map(Object.keys(MODEL_TYPES).sort().map((type) => [type, rowIn(MODEL_TYPES, type)]));
const architectureOf = (type) => new Architecture(type, ROWS.get(type));

test("the manual's page is that of the table", () => {
  assert.equal(readFileSync(join(ROOT, "docs/model-types.md"), "utf8").replaceAll("\r", ""), pageOf(ROWS, VERSIONS));
});

test("every rule of every row is one that JavaScript can run", () => {
  for (const type of ROWS.keys()) {
    const architecture = architectureOf(type);
    assert.equal(architecture.find("no.such.0.tensor").kind, undefined, type);
    assert.equal(typeof architecture.keepsInF32("F16")("no.such.0.tensor"), "boolean");
  }
  assert.equal(rowIn(MODEL_TYPES, "constructor"), undefined);
});

test("the most used types load in both loaders", () => {
  for (const type of "llama mistral qwen2 qwen3 gemma3 mixtral qwen3_moe deepseek_v3 llama4_text bert".split(" ")) {
    const row = ROWS.get(type);
    for (const trials of [row.transformers, row.vllm]) {
      const exceptions = ["FP8_DYNAMIC", "W4A16"].flatMap((scheme) => exceptionsIn(trials, scheme));
      assert.deepEqual([...row.linear, ...row.experts].filter((template) => exceptions.includes(template)), [], type);
      assert(!exceptions.includes(undefined), type);
    }
  }
});

test("each spelling that checkpoints have leads to the same layer", () => {
  for (
    const [type, loaded, kind, ...spellings] of [
      ["gemma3", "model.language_model.layers.7.mlp.up_proj", "linear", "language_model.model.layers.7.mlp.up_proj"],
      [
        "gemma3",
        "model.vision_tower.encoder.layers.1.mlp.fc1",
        "tower",
        "vision_tower.vision_model.encoder.layers.1.mlp.fc1",
      ],
      ["qwen2_5_vl", "model.language_model.layers.0.mlp.up_proj", "linear", "model.layers.0.mlp.up_proj"],
      ["gpt2", "transformer.h.3.attn.c_proj", "transposed", "h.3.attn.c_proj"],
      ["mixtral", "model.layers.2.mlp.experts.gate_up_proj", "experts", "model.layers.2.block_sparse_moe.experts.5.w3"],
    ]
  ) {
    for (const spelling of spellings) {
      const found = architectureOf(type).find(`${spelling}.weight`);
      assert.deepEqual([found.layers, found.kind], [[loaded], kind]);
    }
  }
  assert.equal(architectureOf("nomic_bert").find("encoder.layers.0.attn.Wqkv.weight").layers.length, 3);
});
