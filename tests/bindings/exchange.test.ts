// Outside CI, since these frameworks take gigabytes. Each gets an environment of its own, and is skipped if that fails.
import assert from "node:assert/strict";
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { open, save } from "../../mod.ts";
import { CACHE } from "../../tools/installed.ts";
import { peer } from "../../tools/peers.ts";
import { assertSameTensors, counting, f32, ROOT, run, scratch, succeed } from "../support.ts";

const USUAL = ["F32", "F16", "BF16", "I32", "I8", "U8"];
const FRAMEWORKS = {
  flax: { packages: ["jax"], dtypes: [...USUAL, "I16", "U16", "U32"] },
  // TensorFlow 2.22 cannot be imported with NumPy 2.6.
  tensorflow: { packages: ["tensorflow-cpu", "numpy<2.6"], dtypes: [...USUAL, "F64", "I16", "I64"] },
  paddle: { packages: ["paddlepaddle", "setuptools"], dtypes: ["F32", "F64", "I32", "I64"] },
};

function install(name, packages) {
  const folder = join(CACHE, `binding-${name}`);
  const python = join(folder, "bin/python");
  const mark = join(folder, "complete");
  if (existsSync(mark)) return python;
  succeed([peer("python"), "-m", "venv", folder]);
  if (
    run([python, "-m", "pip", "install", "--quiet", "safetensors==0.8.0", ...packages], { timeout: 900_000 }).status !==
      0
  ) return;
  writeFileSync(mark, "");
  return python;
}

for (const [name, { packages, dtypes }] of Object.entries(FRAMEWORKS)) {
  const python = install(name, packages);
  test(`safetensors.${name} reads our file, and we read its`, { skip: !python }, async () => {
    using at = scratch();
    await save(at("ours"), dtypes.map((dtype) => [dtype, counting(dtype, [2, 3])]));
    succeed([python, join(ROOT, "tests/bindings/exchange.py"), name, at("ours"), at("theirs")]);
    assert.equal(open(at("theirs")).metadata.format, name);
    assertSameTensors(open(at("theirs")), dtypes.map((dtype) => [dtype, f32([2, 3], [1, 2, 3, 4, 5, 6]).to(dtype)]));
  });
}
