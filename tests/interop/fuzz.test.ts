import assert from "node:assert/strict";
import { test } from "node:test";
import { fuzzAgainstReference } from "../fuzz/run.ts";

test("on fuzzed headers we agree with the reference, but for the documented rules", () => {
  const { outcomes, failures } = fuzzAgainstReference({ cases: 20_000 });
  assert.deepEqual(failures, []);
  assert(outcomes["both accept"] > 1000 && outcomes["both refuse"] > 1000);
});
