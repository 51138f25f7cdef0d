import assert from "node:assert/strict";
import { copyFileSync, existsSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { open } from "../../mod.ts";
import { convert, openCheckpoint } from "../../src/convert.ts";
import { GLOBALS } from "../../src/formats/pytorch/weights_only.ts";
import { audit } from "../../src/ops/mod.ts";
import { peer, realModel } from "../../tools/peers.ts";
import { CLI, ROOT, RUNTIME, scratch, succeed } from "../support.ts";
import { digestsOf, MINI, pythonIn } from "./support.ts";

const python = pythonIn("checkpoints.py");

async function assertConverts(files) {
  assert(Object.keys(files).length > 1);
  for (const [path, expected] of Object.entries(files)) {
    await convert(path, `${path}.safetensors`);
    using checkpoint = openCheckpoint(path);
    using converted = open(`${path}.safetensors`);
    for (const model of [checkpoint, converted]) assert.deepEqual([path, digestsOf(model)], [path, expected]);
  }
}

for (const [what, writer] of [["random views and nestings", "random_files"], ["modules and TorchScript", "modules"]]) {
  test(`${what} convert to PyTorch's tensors`, async () => {
    using at = scratch();
    await assertConverts(python(writer, at()));
  });
}

test("a real model converts from both formats, and transformers loads the result", async () => {
  using at = scratch();
  const original = realModel(MINI);
  await assertConverts(python("real_model", at(), original));
  succeed([...CLI, "convert", at("legacy"), "--dtype", "BF16", "--max-shard-size", "20MB", "-o", at("out")]);
  copyFileSync(join(original, "config.json"), at("out/config.json"));
  assert.equal(pythonIn("peer.py")("loads_as_cast", original, at("out")), true);
});

test("audit draws the line of weights_only where PyTorch does", async () => {
  using at = scratch();
  const verdicts = Object.entries(python("weights_only", at()));
  assert.equal(new Set(verdicts.map(([, loads]) => loads)).size, 2);
  for (const [path, loads] of verdicts) {
    assert.equal((await audit(path)).loading[0].need, loads ? "weights-only" : "pickle", path);
  }
});

test("the example's pickle does create its marker when Python loads it", () => {
  using at = scratch();
  succeed([...RUNTIME, join(ROOT, "examples/harmless_pickle.ts"), at()]);
  assert(!existsSync(at("marker")));
  succeed([peer("python"), "-c", "import pickle; assert pickle.load(open('model.pkl', 'rb'))['weight'].sum() == 6"], {
    cwd: at(),
  });
  assert(existsSync(at("marker")));
});

test("audit's list of what weights_only accepts is PyTorch's own", () => {
  const code = "import json, torch._weights_only_unpickler as u; print(json.dumps(list(u._get_allowed_globals())))";
  assert.deepEqual([...GLOBALS].sort(), JSON.parse(succeed([peer("python"), "-c", code])).sort());
});
