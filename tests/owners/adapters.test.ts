// Adapters that PEFT and mlx-lm have made, merged by the command and run in the library that made them.
import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { mlxPython, transformersPython } from "../../tools/loaders.ts";
import { CLI, ROOT, scratch, succeed } from "../support.ts";

function answerOf(python, script, ...args) {
  using at = scratch();
  const command = [python, join(ROOT, "tests/owners", script), JSON.stringify(CLI), ...args];
  return JSON.parse(succeed(command, { cwd: at(), timeout: 900_000 }).trim().split("\n").at(-1));
}

test("PEFT's adapters of each kind give its outputs", () => {
  const names = answerOf(transformersPython(), "adapters.py");
  assert(names.length > 100);
  assert.deepEqual(answerOf(transformersPython(), "adapters.py", ...names), []);
});

test("mlx-lm's adapters give its outputs, on a base of transformers and on one that it has converted", () => {
  assert.deepEqual(answerOf(mlxPython(), "mlx_adapters.py"), []);
});
