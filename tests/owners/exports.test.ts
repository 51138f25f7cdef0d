// Whole models that ModelOpt and auto-round have exported: dequantized, they load in transformers and compute the same.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { exportersPython, ownersPython } from "../../tools/peers.ts";
import { ROOT, succeed, workplace } from "../support.ts";

const SCRIPT = join(ROOT, "tests/owners/exports.py");
/** ModelOpt is compared with the model from before rounding, where a wrong layout gives an error of about 1. */
const TOOLS = [
  ["modelopt", exportersPython, 19, (name) => /FP4|AWQ/.test(name) ? 0.35 : 0.08],
  ["auto-round", ownersPython, 16, () => 0.005],
];

for (const [tool, python, count, toleranceOf] of TOOLS) {
  test(`what ${tool} exports is valid, and dequantizes to a plain model`, () => {
    using at = workplace();
    succeed([python(), SCRIPT, tool, at()]);
    for (const name of readdirSync(at()).flatMap((name) => /(.*)\.expected$/.exec(name)?.[1] ?? [])) {
      at.cli(`validate ${name}`);
      assert.doesNotMatch(at.cli(`inspect ${name}`), /at least/, name);
      at.cli(`cast ${name} --dequantize --dtype F32 -o ${name}.decoded/`);
      assert.deepEqual(readdirSync(at(`${name}.decoded`)).filter((file) => file.includes("quant")), [], name);
      assert.doesNotMatch(readFileSync(at(`${name}.decoded/config.json`), "utf8"), /quant/, name);
    }
    const errors = Object.entries(
      JSON.parse(succeed([ownersPython(), SCRIPT, "compare", at()]).trim().split("\n").at(-1)),
    );
    assert.equal(errors.length, count);
    assert.deepEqual(errors.filter(([name, error]) => !(error < toleranceOf(name))), []);
  });
}
