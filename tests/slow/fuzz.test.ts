import assert from "node:assert/strict";
import { test } from "node:test";
import { fuzz } from "../fuzz/run.ts";
import { TARGETS } from "../fuzz/targets.ts";

for (const name of Object.keys(TARGETS)) {
  test(`fuzzing the ${name} parser gives only our own errors`, async () => {
    const { outcomes, failures } = await fuzz(name, { cases: 3000 });
    assert.deepEqual(failures, []);
    assert(outcomes.accepted > 30 && outcomes.accepted < 2700, JSON.stringify(outcomes));
  });
}
