// Whole folders, loaded by the real loaders with no step by hand.
import assert from "node:assert/strict";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { open } from "../../mod.ts";
import { peer, realModel } from "../../tools/peers.ts";
import { CLI, IS_DENO, ROOT, succeed, workplace } from "../support.ts";
import { MINI, pythonIn } from "./support.ts";

const python = pythonIn("models.py");
// The loaders take most of the time, and the files are the same from both runtimes.
const ONCE = { skip: !IS_DENO };

test("from_pretrained loads a cast, a resharded and a converted model", ONCE, () => {
  using at = workplace();
  const source = realModel("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json", "tokenizer_config.json");
  python("pickled", source, at("pickled"));
  at.cli(`cast ${source} --dtype float32 -o cast/`);
  at.cli(`shard ${source} --max-shard-size 100MB -o sharded/`);
  assert.equal(at.json("convert pickled -o converted/").tied[0].head, "lm_head.weight");
  assert.equal(open(at("converted")).size, open(source).size);
  assert.deepEqual(
    python("logits", source, at("cast"), at("sharded"), at("converted")),
    ["float32", "bfloat16", "bfloat16"].map((dtype) => [`torch.${dtype}`, true, [19556, 905]]),
  );
});

test("diffusers loads a cast pipeline", ONCE, () => {
  using at = workplace();
  python("pipeline", at("in"));
  at.cli("cast in --dtype fp16 -o half/");
  assert.deepEqual(Object.keys(at.json("inspect half").dtypes), ["F16"]);
  assert(python("pictures", at("in"), at("half")));
  at.cli("cast in --variant fp16 --dtype F32 -o wide/");
  assert(python("pictures", at("in"), at("wide")));
});

test("huggingface_hub finds what download has put in the cache", () => {
  using at = workplace();
  const env = { ...process.env, HF_HUB_CACHE: at("cache") };
  succeed([...CLI, "download", `hf://${MINI}`], { env });
  const found = succeed([peer("python"), join(ROOT, "tests/interop/models.py"), "cached", MINI], {
    env: { ...env, HF_HUB_OFFLINE: "1" },
  });
  assert.deepEqual(JSON.parse(found), { warnings: 0, model: "BertModel", weights: ["model.safetensors"] });
});
