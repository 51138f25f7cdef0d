// A computed model reads its inputs when a job starts, as a selection does.
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { test } from "node:test";
import { deserialize, serialize } from "../../mod.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { average, mergeAdapters, quantize, saveModel } from "../../src/ops/mod.ts";
import { checkpoint, COUNTING, dict, tensor } from "../checkpoints.ts";
import { assertSameTensors, f32, flipped, workplace } from "../support.ts";

const NAME = "double_blocks.0.img_attn.qkv.weight";
const FLUX = ["double_blocks.0.img_attn.norm.key_norm.scale", "single_blocks.0.linear1.weight", "img_in.weight"];
const ramp = (shape) => f32(shape, Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => i % 7 - 3));
const baseOf = () =>
  deserialize(
    serialize(
      Object.fromEntries([NAME, ...FLUX].map((name) => [name, ramp(name.endsWith("scale") ? [128] : [128, 128])])),
    ),
  );
const LAYER = "lora_unet_double_blocks_0_img_attn_qkv";
const adapterOf = () =>
  deserialize(
    serialize({ [`${LAYER}.lora_up.weight`]: ramp([128, 2]), [`${LAYER}.lora_down.weight`]: ramp([2, 128]) }),
  );

const COMPUTATIONS = {
  average: (base) => average([base, baseOf()]),
  "an average of a selection": (base) => average([base.select({ dtype: "BF16" })]),
  mergeAdapters: (base, model) => mergeAdapters(base, [{ model }]),
  W4A16: (base) => quantize(base, { scheme: "W4A16" }),
  "one scale for a whole weight": async (base, model) =>
    quantize(await mergeAdapters(base, [{ model }]), { scheme: "COMFY_FP8" }),
};

for (const [what, compute] of Object.entries(COMPUTATIONS)) {
  test(`${what} sees edits that are made after the call`, async () => {
    const edit = (base, adapter) => {
      base.get(NAME).data[5] = 1000;
      base.get(FLUX[0]).data.fill(9);
      adapter.get(`${LAYER}.lora_up.weight`).data[0] = 50;
    };
    const [early, late] = [0, 1].map(() => [baseOf(), adapterOf()]);
    edit(...early);
    const expected = await (await compute(...early)).read();
    const computed = await compute(...late);
    const before = serialize(computed);
    for (const [, { shape }] of computed) assert(shape);
    edit(...late);
    assert.notDeepEqual(serialize(computed), before);
    assertSameTensors(await computed.read(), expected);
    assertSameTensors(new Map(computed), expected);
  });
}

test("an edit of a computed model's tensor reaches what is computed from it, and not its input", () => {
  const base = baseOf();
  const first = average([base]);
  const second = average([first], { weights: [2] });
  first.get(NAME).data[0] = 4;
  assert.deepEqual([second, base].map((model) => model.slice(NAME, 0, 0).data[0]), [8, -3]);
});

test("saving a computed model checks the CRCs of each of its inputs", async () => {
  using at = workplace();
  const good = checkpoint(dict({ w: tensor() }));
  at.put({ good, bad: flipped(good, good.indexOf(COUNTING, 0, "latin1") + 5) });
  for (const names of [["good", "bad"], ["bad", "good"]]) {
    using stack = new DisposableStack();
    const models = names.map((name) => stack.use(openCheckpoint(at(name), { checkCrcs: false })));
    const twice = average([average(models)]).select({ dtype: "F16" });
    await assert.rejects(saveModel(at("out"), twice), { code: "corrupt-checkpoint" });
    assert.equal(at.json(`average ${names.join(" ")} -o out`, 1).error.code, "corrupt-checkpoint");
    assert(!existsSync(at("out")));
  }
});
