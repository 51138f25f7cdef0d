// A computed model reads its inputs when a job starts, as a selection does.
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { test } from "node:test";
import { deserialize, serialize } from "../../mod.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { average, mergeAdapters, openModel, quantize, saveModel } from "../../src/ops/mod.ts";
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

test("a cut that takes all of a tensor is still a copy, so an edit of it does not reach the model", () => {
  for (const options of [{ split: { rank: 0, worldSize: 1, axis: 0 } }, { slices: { [NAME]: [[0, 128]] } }]) {
    const base = baseOf();
    const cut = base.select(options);
    cut.get(NAME).data[0] = 4;
    assert.deepEqual([cut, base].map((model) => model.slice(NAME, 0, 0).data[0]), [4, -3]);
    assert.equal(cut.info(NAME).byteOffset, undefined);
  }
});

test("a save reports the tensors that share a storage, even after they were handed out", async () => {
  using at = workplace();
  at.put({ "tied.pt": checkpoint(dict({ a: tensor(), b: tensor() })) });
  using model = openCheckpoint(at("tied.pt"));
  assert.deepEqual(Array.from(model.values(), ({ data }) => data[1]), [1, 1]);
  const { duplicates } = await saveModel(at("out.safetensors"), model);
  assert.deepEqual(duplicates, { names: ["b"], byteLength: 24 });
});

test("a model can be computed from a pipeline of which nothing is selected", async () => {
  using at = workplace();
  at.put({
    "model_index.json": JSON.stringify({ _class_name: "Pipeline", unet: ["diffusers", "UNet"] }),
    "unet/diffusion_pytorch_model.safetensors": serialize({ w: ramp([2]) }),
  });
  using pipeline = await openModel(at());
  assert.deepEqual([...pipeline.keys()], ["unet/w"]);
  assert.equal(average([pipeline.select({ names: [] })]).size, 0);
});
