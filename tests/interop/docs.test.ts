// Runs the examples of the pages and of the API's comments, in a folder that has the files that they name.
import assert from "node:assert/strict";
import { cpSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { open, save, serialize } from "../../mod.ts";
import { generateKeys, saveKeys, sign } from "../../src/integrity/mod.ts";
import { checkpoint, dict, tensor } from "../checkpoints.ts";
import { zeroFiles } from "../distributed.ts";
import { serveHub } from "../hub.ts";
import { languageFolder, llamaConfig, llamaTensors } from "../language_models.ts";
import { CLI, counting, f32, IS_DENO, ROOT, run, runAsync, workplace } from "../support.ts";
import { buildStandIn } from "./support.ts";

const PAGES = [
  "README.md",
  ...readdirSync(join(ROOT, "docs")).filter((name) => name.endsWith(".md")).map((name) => `docs/${name}`),
];
const ENTRIES = Object.values(JSON.parse(readFileSync(join(ROOT, "deno.json"), "utf8")).exports);
const SHAPES = {
  "wte.weight": [20, 8],
  "ln_f.bias": [8],
  "h.0.attn.c_attn.weight": [8, 24],
  "h.0.mlp.c_fc.weight": [8, 32],
};

async function setUp() {
  const stack = new AsyncDisposableStack();
  const at = stack.use(workplace());
  const keys = generateKeys();
  await save(at("gpt2/"), Object.entries(SHAPES).map(([name, shape]) => [name, counting("F32", shape)]), {
    metadata: { format: "pt" },
  });
  for (const name of ["step-1000", "step-2000"]) cpSync(at("gpt2"), at(name), { recursive: true });
  for (const name of ["last.ckpt", "pytorch_model.bin"]) {
    writeFileSync(at(name), checkpoint(dict({ state_dict: dict({ w: tensor() }) })));
  }
  at.put(
    Object.fromEntries(Object.entries(zeroFiles(3)).map(([name, content]) => [`checkpoint-500/${name}`, content])),
  );
  const layer = "model.layers.0.mlp.up_proj";
  const size = { width: 128 };
  const wavy = (rows, columns) => f32([rows, columns], Array.from({ length: rows * columns }, (_, i) => Math.sin(i)));
  at.put({
    ...languageFolder("llama", llamaTensors(size), llamaConfig(size)),
    "adapter/adapter_model.safetensors": serialize({
      [`${layer}.lora_A.weight`]: wavy(1, 128),
      [`${layer}.lora_B.weight`]: wavy(128, 1),
    }),
    "adapter/adapter_config.json": '{"r": 1, "lora_alpha": 1}',
  });
  const factorsOf = (module) => ({
    [`${module}.lora_A.weight`]: wavy(1, 128),
    [`${module}.lora_B.weight`]: wavy(128, 1),
  });
  const ofUnet = "input_blocks.4.1.proj_in";
  const ofClip = "text_model.encoder.layers.0.mlp.fc1";
  const ofFlux = "double_blocks.0.img_attn.proj";
  at.put({
    "sdxl.safetensors": serialize({
      [`model.diffusion_model.${ofUnet}.weight`]: wavy(128, 128),
      [`conditioner.embedders.0.transformer.${ofClip}.weight`]: wavy(128, 128),
    }),
    "other.safetensors": serialize({
      [`model.diffusion_model.${ofUnet}.weight`]: wavy(128, 128),
      [`conditioner.embedders.0.transformer.${ofClip}.weight`]: wavy(128, 128),
    }),
    "style.safetensors": serialize({ ...factorsOf(`unet.${ofUnet}`), ...factorsOf(`text_encoder.${ofClip}`) }),
    "flux-fp8.safetensors": serialize({ [`${ofFlux}.weight`]: wavy(128, 128).to("F8_E4M3") }),
    "a.safetensors": serialize(factorsOf(ofFlux)),
    "b.safetensors": serialize(factorsOf(ofFlux)),
  });
  saveKeys(at("release"), keys);
  await sign(at("signed.safetensors"), open(at("gpt2")), { key: keys.privateKey });
  const { hub } = stack.use(
    await serveHub("openai-community/gpt2", { "model.safetensors": readFileSync(at("gpt2/model.safetensors")) }),
  );
  const env = { ...buildStandIn(at()), HF_ENDPOINT: hub.origin, HF_HUB_CACHE: at("cache") };
  const succeed = async (command) => {
    const { status, stdout, stderr } = await runAsync(command, { cwd: at(), env });
    assert.equal(status, 0, `${command.join(" ")}\n${stdout}${stderr}`);
    return stdout;
  };
  return Object.assign(stack, { succeed });
}

test("every TypeScript example type-checks and runs", { skip: !IS_DENO }, async () => {
  await using world = await setUp();
  const paths = [...PAGES, "mod.ts", "src"].map((path) => join(ROOT, path));
  const output = await world.succeed([
    process.execPath,
    "test",
    "-A",
    "--doc",
    "--config",
    join(ROOT, "deno.json"),
    ...paths,
  ]);
  assert(Number(/ok \| (\d+) passed \| 0 failed \(/.exec(output)?.[1]) >= 30, output);
});

test("every tensorfile command on a page runs", async () => {
  let count = 0;
  for (const page of PAGES) {
    const lines = readFileSync(join(ROOT, page), "utf8").match(/(?<=^(dist\/)?tensorfile ).*/gm);
    if (!lines) continue;
    await using world = await setUp();
    for (const line of lines) await world.succeed(["sh", "-c", `"$@" ${line}`, "sh", ...CLI]);
    count += lines.length;
  }
  assert(count >= 20);
});

test("every export is documented", { skip: !IS_DENO }, () => {
  const { stderr } = run([process.execPath, "doc", "--lint", ...ENTRIES], { cwd: ROOT });
  assert.doesNotMatch(stderr, /^error/m);
});
