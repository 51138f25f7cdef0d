// Each decoder against the library that owns its format, on random weights.
import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { open, save } from "../../mod.ts";
import { openModel } from "../../src/ops/mod.ts";
import { ownersPython } from "../../tools/peers.ts";
import { ROOT, scratch, succeed } from "../support.ts";

/** These owners round their result to BF16, or multiply in another order. The others must be met exactly. */
const TOLERANCES = [[/^ct-(NV|MX)FP|^mlx-nv/, 2 ** -7], [/^bnb|^mlx-affine/, 2 ** -19]];

function assertClose(actual, expected, name) {
  const tolerance = TOLERANCES.find(([pattern]) => pattern.test(name))?.[1] ?? 0;
  assert.deepEqual([...actual.keys()].sort(), [...expected.keys()].sort(), name);
  for (const [key, { shape, data }] of expected) {
    const ours = actual.get(key);
    const floor = /affine/.test(name) ? 4 : 0;
    assert.deepEqual(ours.shape, shape, `${name} ${key}`);
    const at = data.findIndex((value, i) =>
      !(Object.is(value, ours.data[i]) ||
        Math.abs(value - ours.data[i]) <= tolerance * Math.max(floor, Math.abs(value)))
    );
    assert.equal(at, -1, `${name} ${key}: ${ours.data[at]} should be ${data[at]}`);
  }
}

test("every decoder gives its owner's values, for a whole weight and for a rank's share", async () => {
  using at = scratch();
  succeed([ownersPython(), join(ROOT, "tests/owners/decoders.py"), at()]);
  const names = readdirSync(at()).flatMap((name) => /(.*)\.expected$/.exec(name)?.[1] ?? []);
  const refused = [];
  assert.equal(names.length, 39);
  for (const name of names) {
    using model = await openModel(at(name), { dequantize: true });
    using expected = open(at(`${name}.expected`));
    assertClose(await model.read({ dequantize: true }), await expected.read(), name);
    for (const axis of [0, 1]) {
      const split = { rank: 1, worldSize: 2, axis };
      const share = await expected.read({ split });
      assertClose(await model.read({ dequantize: true, split }), share, name);
      try {
        await save(at("rank"), model.select({ split }));
      } catch (error) {
        assert.equal(error.code, "scaled-weight");
        refused.push(`${name} ${axis}`);
        continue;
      }
      // What is cut as it is stored is still a valid weight.
      assertClose(await open(at("rank"), { mmap: false }).read({ dequantize: true }), share, name);
    }
  }
  const offTheEdges = /^bnb.*(-333|True.* 1$)|^gptq.*True 1|^gpt-oss 1|^ct-(FP8_BLOCK|W.A16.* 1)/;
  assert.deepEqual(refused.filter((what) => !offTheEdges.test(what)), []);
});
