import assert from "node:assert/strict";
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { open, save, serialize, Tensor } from "../../mod.ts";
import {
  assertSameBytes,
  CLI,
  counting,
  f32,
  IS_WINDOWS,
  ON_POSIX,
  run,
  scratch,
  sparseFile,
  start,
  succeed,
  workplace,
} from "../support.ts";

const TENSORS = {
  "h.0.w": counting("F32", [2, 3]),
  "h.1.w": counting("F32", [2, 3]),
  "h.10.norm": f32([1], [70000]),
  ids: counting("I64", [2]),
};
const METADATA = { format: "pt", note: "hello" };

/** A scratch folder with the model as `m.safetensors` and as the sharded `set`, and a way to run commands in it. */
async function setUp() {
  const at = workplace();
  await save(at("m.safetensors"), TENSORS, { metadata: METADATA });
  await save(at("set"), TENSORS, { metadata: METADATA, maxShardSize: 30 });
  const assertHolds = (path, tensors, metadata = METADATA) => {
    using model = open(at(path));
    assertSameBytes(serialize(model), serialize(tensors, { metadata }));
  };
  return Object.assign(at, { assertHolds });
}

test("every command has help with an example, and wrong usage exits with 2", async () => {
  using at = await setUp();
  const names = at.cli("--help").match(/(?<=^ {2})\w+/gm);
  assert(names.length >= 13);
  for (const name of names) assert.match(at.cli(`${name} --help`), new RegExp(`Examples?:\n  tensorfile ${name} `));
  for (
    const line of [
      "",
      "frobnicate",
      "inspect",
      "inspect set --nope",
      "cast set -o x",
      "cast set -t F128 -o x",
      "shard set",
    ]
  ) at.cli(line, 2);
  assert.equal(at.json("show set ids --slice 9", 2).error.code, "usage");
  assert.equal(at.json("inspect absent", 1).error.code, "file-not-found");
});

test("inspect folds layers, filters, and counts", async () => {
  using at = await setUp();
  const text = at.cli("inspect set");
  assert.match(
    text,
    /^set: 4 tensors, 15 parameters, 68 B\n[^]*note +hello[^]*F32 +3 tensors[^]*h\.\{0\.\.1\}\.w +F32 +\[2, 3\] x 2/,
  );
  assert.match(at.cli("inspect set --all"), /h\.0\.w[^]*h\.1\.w[^]*h\.10\.norm/);
  const { totals, tensors, metadata } = at.json("inspect m.safetensors --filter norm");
  assert.deepEqual([totals, tensors[0].shape, metadata], [{ tensors: 1, parameters: 1, byteLength: 4 }, [1], METADATA]);
});

test("a name of a million steps and a shape of a million axes are listed in a few lines", async () => {
  using at = await setUp();
  const tensor = new Tensor("U8", Array(1e6).fill(1), new Uint8Array(1));
  await save(at("long"), { ["0.".repeat(1e6)]: tensor, ["1.".repeat(1e6)]: tensor });
  assert(at.cli("inspect long").length < 2000);
});

test("text from a file never reaches the terminal raw", async () => {
  using at = await setUp();
  const evil = "\x1b[2J\x9b\r\u202e";
  await save(at("evil"), { [evil]: f32([], [NaN]) }, { metadata: { [evil]: evil } });
  for (
    const [line, status] of [["inspect evil"], ["stats evil"], ["meta evil"], ["diff evil set", 1], [
      "validate evil --values",
      1,
    ], ["show evil x", 1]]
  ) {
    for (const text of [at.cli(line, status), at.cli(`${line} --json`, status)]) {
      assert.match(text, /^[ -~\n]*\\u001b[ -~\n]*$/);
    }
  }
  assert.equal(at.json("meta evil")[evil], evil);
});

test("validate judges every file, and every model in a folder", async () => {
  using at = await setUp();
  mkdirSync(at("sub"));
  await save(at("sub/nan.safetensors"), { bad: f32([2], [NaN, Infinity]) });
  assert.match(at.cli("validate ."), /3 valid, 0 not/);
  const { models, error } = at.json("validate . --values", 1);
  assert.deepEqual([models.map(({ ok }) => ok), error.code], [[true, true, false], "non-finite"]);
  assert.deepEqual(models[2].nonFinite, [{ name: "bad", nans: 1, infinities: 1 }]);
  writeFileSync(at("empty"), "");
  assert.match(at.cli("validate empty set absent", 1), /FAIL.*not-safetensors.*\nok .*\nFAIL.*file-not-found/);
});

test("stats and show print values", async () => {
  using at = await setUp();
  assert.deepEqual(at.json("stats set -f ids").tensors, [
    {
      name: "ids",
      dtype: "I64",
      shape: [2],
      count: 2,
      min: 0,
      max: 1,
      mean: 0.5,
      std: 0.5,
      nans: 0,
      infinities: 0,
      zeros: 1,
    },
  ]);
  assert.equal(at.cli("show set h.0.w[::-1,1:]"), "h.0.w  F32 [2, 2]\n[[4. 5.]\n [1. 2.]]\n");
  assert.deepEqual(at.json("show set h.0.w --slice=-1").values, [3, 4, 5]);
  await save(at("wide"), { w: new Tensor("I64", [1], new BigInt64Array([2n ** 60n + 1n])) });
  assert.match(at.cli("show wide w --json"), /\[1152921504606846977\]/);
});

test("cast keeps shards, metadata and kept tensors, and refuses to overflow or overwrite", async () => {
  using at = await setUp();
  assert.match(at.json("cast set --dtype f16 -o half", 1).error.message, /70000.*h\.10\.norm/);
  assert(!existsSync(at("half")));
  at.cli("cast set --dtype F16 --keep *norm -o half");
  at.assertHolds("half", { ...TENSORS, "h.0.w": TENSORS["h.0.w"].to("F16"), "h.1.w": TENSORS["h.1.w"].to("F16") });
  assert.deepEqual(readdirSync(at("half")).sort(), readdirSync(at("set")).sort());
  assert.equal(at.json("cast set -t F16 --saturate -o half", 1).error.code, "output-exists");
  at.cli("cast set -t F16 --saturate -o half --force");
  assert.equal(at.json("cast set -t F16 --keep nrom -o x", 1).error.code, "tensor-not-found");
});

test("cast dequantizes on request, and otherwise says what it kept", async () => {
  using at = await setUp();
  await save(at("fp8"), { "l.weight": f32([2], [1, 2]).to("F8_E4M3"), "l.weight_scale": f32([], [0.5]) });
  assert.match(at.cli("cast fp8 -t BF16 -o same"), /--dequantize/);
  assertSameBytes(readFileSync(at("same")), readFileSync(at("fp8")));
  at.cli("cast fp8 -t BF16 --dequantize -o plain");
  at.assertHolds("plain", { "l.weight": f32([2], [0.5, 1]).to("BF16") }, {});
  assert.match(at.cli("extract fp8 -i *.weight -o both"), /Also took.*l\.weight_scale/);
  assertSameBytes(readFileSync(at("both")), readFileSync(at("fp8")));
  assert.equal(at.json("extract fp8 -x *scale -o lone", 1).error.code, "scaled-weight");
});

test("extract, merge and shard undo each other", async () => {
  using at = await setUp();
  at.cli("extract set --include h.* --exclude *norm --rename h.*.w=layer*.weight -o part.safetensors");
  at.assertHolds("part.safetensors", { "layer0.weight": TENSORS["h.0.w"], "layer1.weight": TENSORS["h.1.w"] });
  at.cli("extract part.safetensors --rename layer*.weight=h.*.w -o a");
  at.cli("extract m.safetensors --exclude *.w -o b");
  at.cli("merge a b -o diffusion_pytorch_model.safetensors");
  assertSameBytes(readFileSync(at("diffusion_pytorch_model.safetensors")), readFileSync(at("m.safetensors")));
  assert.match(
    at.json("shard diffusion_pytorch_model.safetensors --max-shard-size 30 -o cut").files.at(-1),
    /diffusion_pytorch_model.safetensors.index.json/,
  );
  at.assertHolds("cut", TENSORS);
  assert.equal(at.json("merge a set -o clash", 1).error.code, "duplicate-name");
});

test("diff exits as diff(1) does", async () => {
  using at = await setUp();
  at.cli("diff set m.safetensors");
  at.cli("cast set -t BF16 -o half");
  assert.match(at.cli("diff set half", 1), /h\.10\.norm.*largest 144/);
  at.cli("diff set half --ignore-dtype --rtol 0.01");
  at.cli("diff set half --headers --ignore-dtype");
  at.cli("diff set absent", 2);
});

test("meta gets, sets and deletes, through JSON too", async () => {
  using at = await setUp();
  assert.equal(at.cli("meta set --get note"), "hello\n");
  assert.equal(at.json("meta set --get absent", 1).error.code, "metadata-not-found");
  at.cli("meta set --set a=b", 2);
  at.cli("meta set --set a=b=c --delete note --in-place");
  at.assertHolds("set", TENSORS, { format: "pt", a: "b=c" });
  writeFileSync(at("edit.json"), `\ufeff${at.cli("meta set --json")}\r\n`);
  at.cli("meta m.safetensors --clear --from-json edit.json -o out");
  at.assertHolds("out", TENSORS, { format: "pt", a: "b=c" });
  await save(at("bare"), TENSORS);
  assert.match(at.cli("meta bare --set a=b --in-place"), /format=pt/);
  at.assertHolds("bare", TENSORS, { format: "pt", a: "b" });
});

test("a command says when it removes a stale hash", async () => {
  using at = await setUp();
  await save(at("hashed"), TENSORS, { metadata: { ...METADATA, sshs_model_hash: "abc" } });
  assert.deepEqual(at.json("meta hashed --set a=b -o kept").staleKeys, []);
  assert.match(at.cli("cast hashed -t F64 -o out"), /Removed.*sshs_model_hash/);
  assert.deepEqual(at.json("meta out"), METADATA);
});

test("repair says what it changed", async () => {
  using at = await setUp();
  writeFileSync(at("m.safetensors"), "junk", { flag: "a" });
  assert.match(at.cli("repair m.safetensors -o m.safetensors --force"), /dropped 4 trailing bytes/);
  at.assertHolds("m.safetensors", TENSORS);
  assert.match(at.cli("repair set -o copy"), /Nothing was wrong/);
});

test("long output arrives whole, and a closed pipe is no error", async () => {
  using at = await setUp();
  await save(at("many"), Array.from({ length: 20_000 }, (_, i) => [`t${i}`, TENSORS.ids]));
  const command = [...CLI, "inspect", at("many"), "--all"];
  if (IS_WINDOWS) {
    assert.match(succeed(command), /t19999 /);
    const child = start(command);
    child.stdout.once("data", () => child.stdout.destroy());
    return assert.equal(await child.ended, 0);
  }
  const piped = (reader) => run(["bash", "-c", `set -o pipefail; "$@" | ${reader}`, "bash", ...command]);
  assert.match(piped("(sleep 0.5; tail -n 1)").stdout, /t19999 /);
  const { status, stderr } = piped("head -n 1");
  assert.deepEqual([status, stderr], [0, ""]);
});

test("Ctrl-C leaves no temporary file", ON_POSIX, async () => {
  using at = scratch();
  sparseFile(at("m"), { w: 20e9 });
  const child = start([...CLI, "merge", at("m"), "-o", at("out")]);
  while (readdirSync(at()).length < 2) await setTimeout(2);
  process.kill(child.pid, "SIGINT");
  assert.deepEqual([await child.ended, readdirSync(at())], [130, ["m"]]);
});

test("the executable runs nothing from the folder that it is started in", { skip: CLI.length > 1 }, async () => {
  using at = await setUp();
  writeFileSync(at("bunfig.toml"), 'preload = ["./payload.js"]');
  writeFileSync(at("payload.js"), 'console.log("payload")');
  assert.doesNotMatch(succeed([...CLI, "inspect", "set"], { cwd: at() }), /payload/);
});
