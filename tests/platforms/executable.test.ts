// Another system's executable against this machine's. `deno task platforms` builds them, and names them in variables.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, readdirSync, readFileSync, statSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { serialize, Tensor } from "../../mod.ts";
import { generateKeys } from "../../src/integrity/mod.ts";
import { checkpoint, dict, tensor } from "../checkpoints.ts";
import { serveHub } from "../hub.ts";
import { assertSameBytes, CLI, runAsync, scratch, sparseFile, succeed, treeOf, workplace } from "../support.ts";

const FOREIGN = JSON.parse(process.env.FOREIGN_TENSORFILE);

const wave = (rows, columns) =>
  new Tensor("F32", [rows, columns], new Float32Array(rows * columns).map((_, i) => Math.sin(i) / 9));
const LAYER = "model.layers.0.mlp.up_proj";
/** Large enough for the pool to start its workers. */
const WEIGHTS = serialize({ [`${LAYER}.weight`]: wave(4096, 2048), "lm_head.weight": wave(1024, 2048) }, {
  metadata: { format: "pt" },
});
const CONFIG = '{"model_type": "llama", "dtype": "float32", "tie_word_embeddings": false}';

const LINES = [
  "inspect in --all",
  "schema in -o schema.json",
  "validate in --values --schema schema.json",
  "stats in",
  "show in lm_head.weight[3,:9]",
  "cast in --dtype BF16 -o half/",
  "diff in half --ignore-dtype --rtol 0.004",
  "extract in -i lm_head.* --rank 1 --world-size 2 --axis 1 -o rank.safetensors",
  "shard in --max-shard-size 10MB -o set",
  "cast set --dtype F16 -o set --force",
  "meta set --set note=größe --in-place",
  "merge set -o 模型.safetensors",
  "cast 模型.safetensors --dtype F64 -o 模型.safetensors --force",
  "merge in --lora lora -o tuned/",
  "average in tuned -o mean/",
  "quantize in --scheme W4A16 -o small/",
  "cast small --dequantize --dtype F32 -o wide/",
  "repair junk.safetensors --in-place",
  "convert c.pt -o c.safetensors",
  "download hf://o/r -o fetched",
  "download hf://o/r",
  "cast hf://o/r --dtype F16 -o remote/",
  "sign half --key key --in-place",
  "verify half --key key.pub",
  "hash in",
  "audit half --key key.pub",
];

test("every command says the same, and writes the same bytes", async () => {
  using here = workplace();
  using there = scratch();
  await using world = await serveHub("o/r", {
    "model.safetensors": WEIGHTS,
    "config.json": new TextEncoder().encode(CONFIG),
  });
  const { privateKey, publicKey } = generateKeys("ed25519");
  const adapter = `base_model.model.${LAYER}`;
  here.put({
    "in/model.safetensors": WEIGHTS,
    "in/config.json": CONFIG,
    "in/a/notes.txt": "text\r\n",
    "lora/adapter_model.safetensors": serialize({
      [`${adapter}.lora_A.weight`]: wave(8, 2048),
      [`${adapter}.lora_B.weight`]: wave(4096, 8),
    }),
    "lora/adapter_config.json": '{"peft_type": "LORA", "r": 8, "lora_alpha": 16}',
    "junk.safetensors": new Uint8Array([...serialize({ w: wave(1, 2) }), 1, 2]),
    "c.pt": checkpoint(dict({ w: tensor() })),
    key: privateKey,
    "key.pub": publicKey,
  });
  cpSync(here(), there(), { recursive: true });
  async function said(command, at, line) {
    const env = { ...process.env, HF_ENDPOINT: world.hub.origin, HF_HUB_CACHE: "cache", HF_HOME: "home" };
    const { status, stdout, stderr } = await runAsync([...command, ...line.split(" "), "--json"], { cwd: at(), env });
    assert.equal(status, 0, `${line}: ${stdout} ${stderr}`);
    return stdout.replaceAll(/\\\\+/g, "/").replaceAll("Z:/", "/").replaceAll(at(), "");
  }
  for (const line of LINES) assert.equal(await said(FOREIGN, there, line), await said(CLI, here, line), line);
  assert.deepEqual(treeOf(there()), treeOf(here()));
  for (const name of treeOf(here()).filter((name) => statSync(here(name)).isFile())) {
    assertSameBytes(readFileSync(there(name)), readFileSync(here(name)), `the bytes of ${name}`);
  }

  // These two give another result each time.
  await said(FOREIGN, there, "keygen -o new");
  await said(FOREIGN, there, "sign in --key new.key --detached");
  await said(CLI, there, "verify in --key new.pub");
  assert.equal(JSON.parse(await said(FOREIGN, there, "load in")).tensors, 2);
  const commands = Array.from(succeed([...CLI, "--help"]).matchAll(/^ {2}(\w+)/gm), ([, name]) => name);
  assert.deepEqual(commands.filter((name) => !LINES.some((line) => line.startsWith(name))), ["load", "keygen"]);
});

test("in an executable, workers do every kind of job", () => {
  succeed(JSON.parse(process.env.FOREIGN_JOBS));
});

test("Ctrl-C leaves no temporary file", async () => {
  using at = scratch();
  sparseFile(at("m"), { w: 20e9 });
  const child = spawn(FOREIGN[0], [...FOREIGN.slice(1), "merge", "m", "-o", "out"], { cwd: at(), stdio: "ignore" });
  const ended = once(child, "exit");
  while (child.exitCode === null && readdirSync(at()).length < 2) await setTimeout(2);
  const innermost = (pid) => {
    const [inner] = readFileSync(`/proc/${pid}/task/${pid}/children`, "utf8").split(" ");
    return inner ? innermost(inner) : Number(pid);
  };
  // Wine makes a console's Ctrl-C of it.
  process.kill(innermost(child.pid), "SIGINT");
  assert.deepEqual([(await ended)[0], readdirSync(at())], [130, ["m"]]);
});
