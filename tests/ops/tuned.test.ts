// What trainers leave: adapters with their folders, further weights, and wrapped checkpoints.
import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { open, serialize, Tensor } from "../../mod.ts";
import { average, merge, mergeAdapters, saveModel } from "../../src/ops/mod.ts";
import { checkpoint, dict, raw, tensor } from "../checkpoints.ts";
import { adapterFiles, configIn, folderOf, modelOf, wavy } from "../small_models.ts";
import { f32, valuesOf, workplace } from "../support.ts";

const read = (path) => open(path, { mmap: false });
const zeros = (...shape) => f32(shape, Array(shape.reduce((a, b) => a * b)).fill(0));
const factors = (layer, down = [1, 2], up = [1, 10]) => ({
  [`${layer}.lora_A.weight`]: f32([1, down.length], down),
  [`${layer}.lora_B.weight`]: f32([up.length, 1], up),
});
/** A pickle with the vector `[value]` under each of `names`. */
const pickleOf = (names, value = 1) =>
  checkpoint(dict(Object.fromEntries(names.map((name) => [name, tensor([1], [1])]))), {
    "data/0": raw(Float32Array.of(value)),
  });

async function merged(at, base, config, adapter, settings) {
  at.put({ ...folderOf("m", base, config), ...adapterFiles("a", adapter, { lora_alpha: 1, ...settings }) });
  await saveModel(at("out/"), await mergeAdapters(read(at("m")), [{ model: read(at("a")) }]));
  return Object.fromEntries(Array.from(read(at("out")), ([name, tensor]) => [name, valuesOf(tensor)]));
}

test("a layer's class says whether it is transposed, whatever fan_in_fan_out was saved", async () => {
  using at = workplace();
  const [PLAIN, TURNED] = [[1, 2, 10, 20], [1, 10, 2, 20]];
  const square = "h.0.attn.c_proj";
  const wide = { "h.0.mlp.c_fc.weight": zeros(2, 3), "h.0.mlp.c_fc.bias": zeros(3) };
  for (
    const [config, more, expected] of [
      [{ model_type: "gpt2" }, {}, TURNED],
      [{ model_type: "gpt_bigcode" }, {}, PLAIN],
      [{}, wide, TURNED],
    ]
  ) {
    for (const fan_in_fan_out of [true, false]) {
      const result = await merged(at, { [`${square}.weight`]: zeros(2, 2), ...more }, config, factors(square), {
        fan_in_fan_out,
      });
      assert.deepEqual(result[`${square}.weight`], expected);
    }
  }
  const base = { "a.weight": zeros(2, 3), "b.weight": zeros(2, 2) };
  const turned = factors("a", [1, 2], [1, 10, 100]);
  assert.deepEqual((await merged(at, base, {}, turned))["a.weight"], [1, 10, 100, 2, 20, 200]);
  await assert.rejects(merged(at, base, {}, { ...turned, ...factors("b") }), { message: /either way round/ });
});

test("a type's own tie is followed, also where its configuration is silent", async () => {
  using at = workplace();
  const table = "backbone.embeddings.weight";
  const result = await merged(at, { [table]: f32([2, 1], [1, 2]) }, { model_type: "mamba" }, {
    [table]: f32([2, 1], [3, 4]),
  }, { modules_to_save: ["embeddings"] });
  assert.deepEqual([result, configIn(at("out")).tie_word_embeddings], [
    { [table]: [3, 4], "lm_head.weight": [1, 2] },
    false,
  ]);
});

test("trainable tokens untie a head only if it has other indices", async () => {
  using at = workplace();
  const base = { "model.embed_tokens.weight": f32([3, 1], [1, 2, 3]) };
  const tokens = (head) => ({
    "model.embed_tokens.token_adapter.trainable_tokens_delta": f32([1, 1], [7]),
    "lm_head.token_adapter.trainable_tokens_delta": f32([1, 1], [head]),
  });
  const withIndex = (index, head) =>
    merged(at, base, { model_type: "gemma" }, tokens(head), {
      trainable_token_indices: { embed_tokens: [0], lm_head: [index] },
    });
  assert.deepEqual(await withIndex(0, 7), { "model.embed_tokens.weight": [7, 2, 3] });
  assert.deepEqual(await withIndex(2, 9), { "model.embed_tokens.weight": [7, 2, 3], "lm_head.weight": [1, 2, 9] });
});

test("the adapter's tokenizer replaces the base's as a whole, and weights beside it are pointed out", () => {
  using at = workplace();
  at.put({
    ...folderOf("m", { "layers.0.l.weight": wavy([2, 2]) }, {}),
    ...Object.fromEntries(
      ["tokenizer.json", "added_tokens.json", "chat_template.jinja", "README.md"].map((name) => [`m/${name}`, "base"]),
    ),
    ...adapterFiles("a", factors("layers.0.l")),
    "a/tokenizer.json": "tuned",
    "a/tokenizer_config.json": '{"chat_template": "tuned"}',
    "a/README.md": "tuned",
    "a/non_lora_state_dict.bin": pickleOf(["projector"]),
    "a/training_args.bin": "",
  });
  for (const [input, more] of [["a", ""], ["a/adapter_model.safetensors", "--scheme FP8_DYNAMIC"]]) {
    assert.match(
      at.cli(`merge m --lora ${input} ${more} -o out/ --force`),
      /Did not merge "non_lora_state_dict.bin" beside/,
    );
    assert.deepEqual(readdirSync(at("out")).sort(), [
      "README.md",
      "config.json",
      "model.safetensors",
      "tokenizer.json",
      "tokenizer_config.json",
    ]);
    assert.deepEqual(["tokenizer.json", "README.md"].map((name) => readFileSync(at(`out/${name}`), "utf8")), [
      "tuned",
      "base",
    ]);
  }
});

test("an average covers the further weights of its folders, or is refused", async () => {
  using at = workplace();
  for (const [name, value] of [["a", 1], ["b", 3], ["c", 8]]) {
    at.put({
      ...folderOf(name, { w: f32([4096], Array(4096).fill(value)) }, {}),
      [`${name}/modules.json`]: '[{"path": "2_Dense"}, {"path": "3_Dense"}]',
      [`${name}/2_Dense/model.safetensors`]: serialize({ w: f32([1], [value]) }),
      [`${name}/3_Dense/pytorch_model.bin`]: pickleOf(["w"], value),
      [`${name}/fixed.pt`]: pickleOf(["w"]),
    });
  }
  const [a, b, c] = ["a", "b", "c"].map((name) => read(at(name)));
  const { notes } = await saveModel(at("out/"), average([c, average([a, b])]));
  for (const module of ["2_Dense", "3_Dense"]) {
    assert.deepEqual(readdirSync(at(`out/${module}`)), ["model.safetensors"]);
    assert.deepEqual(valuesOf(read(at(`out/${module}`)).get("w")), [5]);
  }
  assert(existsSync(at("out/fixed.pt")));
  assert.match(notes.join(), /Averaged "2_Dense\/model.safetensors" too/);
  assert.match(at.cli("average a b/model.safetensors -o none/", 1), /not beside/);
  at.put({ "b/fixed.pt": pickleOf(["w"], 2) });
  assert.match(at.cli("average a b -o none/", 1), /"fixed.pt" would have to be averaged too/);
  assert(!existsSync(at("none")));
  at.cli("average a b --only-weights -o none/");
});

test("a replacement must replace something", async () => {
  using at = workplace();
  const whole = modelOf({ "first_stage_model.decoder.weight": zeros(1) });
  const replacing = (tensors) => merge(at("out"), [whole, modelOf(tensors)], { replace: true });
  await assert.rejects(replacing({ "decoder.weight": zeros(1) }), {
    message: /replace nothing.*"first_stage_model.decoder.weight"/,
  });
  await assert.rejects(replacing({ other: zeros(1) }), { message: /without the option replace/ });
  assert(!existsSync(at("out")));
});

test("joining unites ComfyUI's lists of layers, and never puts its older marker beside one", async () => {
  using at = workplace();
  const codes = new Tensor("F8_E4M3", [2, 2], new Uint8Array(4));
  const format = { format: "float8_e4m3fn" };
  const listed = (layer) =>
    modelOf({ [`${layer}.weight`]: codes, [`${layer}.weight_scale`]: f32([], [2]) }, {
      _quantization_metadata: JSON.stringify({ layers: { [layer]: format } }),
    });
  await merge(at("out"), [listed("a"), listed("b")]);
  assert.deepEqual(JSON.parse(read(at("out")).metadata._quantization_metadata), { layers: { a: format, b: format } });
  const old = modelOf({ "unet.scaled_fp8": codes, "unet.l.weight": codes, "unet.l.scale_weight": f32([], [2]) });
  await assert.rejects(merge(at("none"), [old, listed("b")]), {
    code: "scaled-weight",
    message: /would ignore the marker/,
  });
});

test("convert drops wrappers inside names, from a pickle and from safetensors", () => {
  using at = workplace();
  const names = [
    "module._fsdp_wrapped_module.layers.0._orig_mod._checkpoint_wrapped_module.w",
    "module._fsdp_wrapped_module.x.module.w",
  ];
  at.put({
    pickle: pickleOf(names),
    flat: serialize(names.map((name) => [name, zeros(1)])),
    twins: pickleOf(["a._orig_mod.w", "a.w"]),
  });
  for (const input of ["pickle", "flat"]) {
    assert.match(at.cli(`convert ${input} -o out.safetensors --force`), /"_orig_mod", "_checkpoint_wrapped_module"/);
    assert.deepEqual([...read(at("out.safetensors")).keys()].sort(), ["layers.0.w", "x.module.w"]);
  }
  assert.equal(at.json("convert twins -o none.safetensors", 1).error.code, "duplicate-name");
});

test("convert names an adapter as PEFT does, refuses one that is not merged, and finds verl's configuration", () => {
  using at = workplace();
  const layer = "base_model.model.layers.0.q";
  at.put({
    "adapter/pytorch_model.bin": pickleOf([`${layer}.lora_A.weight`, `${layer}.lora_B.weight`]),
    "both/pytorch_model.bin": pickleOf([`${layer}.base_layer.weight`, `${layer}.lora_A.default.weight`]),
    "step/actor/model_world_size_1_rank_0.pt": pickleOf(["w"]),
    "step/actor/huggingface/config.json": "{}",
    "step/data.pt": "",
  });
  at.cli("convert adapter -o a/");
  assert.deepEqual(readdirSync(at("a")), ["adapter_model.safetensors"]);
  for (const line of ["convert both -o b/", "cast both -t BF16 -o b.safetensors"]) {
    assert.match(at.cli(line, 1), /not merged/);
  }
  at.cli("convert both --only-weights -o b/");
  at.cli("convert step -o c/");
  assert.deepEqual(readdirSync(at("c")).sort(), ["config.json", "model.safetensors"]);
});
