// Each decoder against the library that owns its format, on random weights.
import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { open, save } from "../../mod.ts";
import { openModel, quantize } from "../../src/ops/mod.ts";
import { exportersPython, ownersPython } from "../../tools/peers.ts";
import { modelOf, wavy } from "../small_models.ts";
import { ROOT, scratch, succeed } from "../support.ts";

/** These owners round their result to BF16, or multiply in another order. The others must be met exactly. */
const TOLERANCES = [[/^ct-(NV|MX)FP|^mlx-nv/, 2 ** -7], [/^bnb|^mlx-affine|^comfy-(int8|convrot)/, 2 ** -19]];

function assertClose(actual, expected, name) {
  const tolerance = TOLERANCES.find(([pattern]) => pattern.test(name))?.[1] ?? 0;
  assert.deepEqual([...actual.keys()].sort(), [...expected.keys()].sort(), name);
  for (const [key, { shape, data }] of expected) {
    const ours = actual.get(key);
    const floor = /affine|comfy/.test(name) ? 4 : 0;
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
  const script = join(ROOT, "tests/owners/decoders.py");
  succeed([
    ownersPython(),
    script,
    at(),
    ..."ggml compressed_tensors packed_integers bitsandbytes gptq_and_awq mlx gpt_oss".split(" "),
  ]);
  succeed([exportersPython(), script, at(), "comfy_kitchen", "modelopt"]);
  const names = readdirSync(at()).flatMap((name) => /(.*)\.expected$/.exec(name)?.[1] ?? []);
  const refused = [];
  assert.equal(names.length, 72);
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
  const offTheEdges =
    /^bnb.*(-333|True.* 1$)|^gptq.*True 1|^gpt-oss 1|^packed-.-38|^comfy-..fp|^modelopt-blocks|^ct-(FP8_BLOCK|W.A16.* 1)/;
  assert.deepEqual(refused.filter((what) => !offTheEdges.test(what)), []);
});

test("COMFY_INT8 has the scales and, but for ties, the codes of comfy-kitchen", async () => {
  using at = scratch();
  const layer = "model.diffusion_model.blocks.0.q.";
  for (const [columns, size] of [[768, 256], [320, 64], [48, 16]]) {
    const base = modelOf({ [`${layer}weight`]: wavy([70, columns]) });
    await save(at("base"), base);
    await save(at("ours"), await quantize(base, { scheme: "COMFY_INT8" }));
    const code = `
import json, sys
from comfy_kitchen.tensor import QuantizedTensor
from safetensors.torch import load_file
base, ours = map(load_file, sys.argv[1:])
marker = json.loads(ours["${layer}comfy_quant"].numpy().tobytes())
assert marker.pop("format") == "int8_tensorwise" and marker["convrot_groupsize"] == ${size}
theirs = QuantizedTensor.from_float(base["${layer}weight"], "TensorWiseINT8Layout", per_channel=True, **marker).state_dict("${layer}weight")
assert all(ours[name].dtype == value.dtype and ours[name].shape == value.shape for name, value in theirs.items())
assert ours["${layer}weight_scale"].allclose(theirs["${layer}weight_scale"], rtol=1e-5, atol=0)
assert (ours["${layer}weight"] != theirs["${layer}weight"]).float().mean() < 1e-3`;
    succeed([exportersPython(), "-c", code, at("base"), at("ours")]);
  }
});
