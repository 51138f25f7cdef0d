// What Windows does differently. The tests of case also run on other file systems that ignore it.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { once } from "node:events";
import { chmodSync, closeSync, existsSync, openSync, readdirSync, readFileSync, renameSync, statSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import { open, save, serialize } from "../../mod.ts";
import { assertSameTensors, filled, IS_WINDOWS, ROOT, scratch, script, start, treeOf, workplace } from "../support.ts";

const ON_WINDOWS = { skip: !IS_WINDOWS };
const IGNORING_CASE = { skip: !existsSync(`${ROOT}MOD.TS`) };
const INDEX = "model.safetensors.index.json";
const IN_USE = { code: "io-error", message: /another program has it open/ };

const contentsOf = (folder) => readdirSync(folder).sort().map((name) => [name, readFileSync(`${folder}/${name}`)]);

function assertOpensAs(path, tensors) {
  using model = open(path);
  assertSameTensors(model, tensors);
}

/** Runs `code` in another process, which keeps what that has opened until the result is disposed of. */
async function holding(code) {
  using at = scratch();
  const child = start(script(at, `process.chdir(".."); ${code}; console.log(); process.stdin.resume();`));
  await once(child.stdout, "data");
  return {
    [Symbol.asyncDispose]() {
      child.stdin.end();
      return child.ended;
    },
  };
}

test("a model can be saved over its source again and again, and can still be read", async () => {
  for (const [target, options] of [["m", {}], ["set", { maxShardSize: 8 }]]) {
    using at = scratch();
    await save(at(target), filled(1), options);
    {
      using model = open(at(target), { mmap: false });
      for (const dtype of ["F16", "F64"]) await save(at(target), model.select({ dtype }), options);
      assertSameTensors(model, filled(1));
    }
    assertOpensAs(at(target), Object.entries(filled(1)).map(([name, tensor]) => [name, tensor.to("F64")]));
    assert.deepEqual(treeOf(at()).filter((name) => name.includes(".tensorfile")), []);
  }
});

test("a read-only file is replaced, and stays read-only", async () => {
  using at = scratch();
  await save(at("set"), filled(1), { maxShardSize: 8 });
  const paths = readdirSync(at("set")).map((name) => at("set", name));
  for (const path of paths) chmodSync(path, 0o444);
  await save(at("set"), filled(2), { maxShardSize: 8 });
  assertOpensAs(at("set"), filled(2));
  assert.deepEqual([readdirSync(at("set")).length, paths.map((path) => statSync(path).mode & 0o222)], [4, [
    0,
    0,
    0,
    0,
  ]]);
});

test("a save waits for a file that is open, and fails without a trace if that lasts", ON_WINDOWS, async () => {
  using at = scratch();
  await save(at("m"), filled(1));
  const fd = openSync(at("m"), "r");
  await assert.rejects(save(at("m"), filled(2)), IN_USE);
  assert.deepEqual(contentsOf(at()), [["m", Buffer.from(serialize(filled(1)))]]);
  setTimeout(() => closeSync(fd), 300);
  await save(at("m"), filled(2));
  assertOpensAs(at("m"), filled(2));
});

test("shards are replaced while another process has the model open", async () => {
  using at = scratch();
  await save(at("set"), filled(1), { maxShardSize: 8 });
  {
    await using _ = await holding(`open(${JSON.stringify(at("set"))})`);
    await save(at("set"), filled(2), { maxShardSize: 8 });
  }
  assertOpensAs(at("set"), filled(2));
  assert.equal(readdirSync(at("set")).length, 4);
});

test(
  "a shard that a program has locked leaves the old model as it was",
  { skip: !IS_WINDOWS || !globalThis.Bun },
  async () => {
    using at = scratch();
    await save(at("set"), filled(1), { maxShardSize: 8 });
    const before = contentsOf(at("set"));
    const shard = at("set", before[1][0]);
    // Python opens files so: others may read and write, but not rename or delete.
    const { CreateFileW, CloseHandle } = process.getBuiltinModule("bun:ffi").dlopen("kernel32.dll", {
      CreateFileW: { args: ["ptr", "u32", "u32", "ptr", "u32", "u32", "ptr"], returns: "i64" },
      CloseHandle: { args: ["i64"], returns: "i32" },
    }).symbols;
    const handle = CreateFileW(Buffer.from(`${shard}\0`, "utf16le"), 0x80000000, 3, null, 3, 0, null);
    await assert.rejects(save(at("set"), filled(2), { maxShardSize: 8 }), { ...IN_USE, path: shard });
    CloseHandle(handle);
    assert.deepEqual(contentsOf(at("set")), before);
  },
);

test("every spelling of a path means the same file, after a change of folder too", ON_WINDOWS, async () => {
  using at = scratch();
  using stack = new DisposableStack();
  const home = process.cwd();
  const drive = at().slice(0, 2);
  const long = at("x".repeat(150), "y".repeat(150));
  stack.defer(() => process.chdir(home));
  const spellings = [
    (name) => at(name).slice(2),
    (name) => at(name).slice(2).replaceAll("\\", "/"),
    (name) => drive + name,
    (name) => `.\\absent\\..\\${name}`,
    (name) => `\\\\?\\${at(name)}`,
    (name) => `\\\\localhost\\${at(name).replace(":", "$")}`,
    (name) => `${long}\\${name}`,
  ];
  for (const [i, spell] of spellings.entries()) {
    process.chdir(at());
    await save(spell(`set${i}`), filled(i), { maxShardSize: 8 });
    using model = open(spell(`set${i}`));
    await save(spell(`set${i}`), model, { maxShardSize: 16 });
    using fresh = open(spell(`set${i}`));
    process.chdir(home);
    // These take the descriptors, so that the files must be found again.
    for (const other of Array.from({ length: 50 }, () => open(at("set0")))) other.close();
    assertSameTensors(await fresh.read(), filled(i));
    assertOpensAs(spell === spellings.at(-1) ? `${long}\\set${i}` : at(`set${i}`), filled(i));
  }
});

test("no output gets a name that Windows reserves, or reads as another", ON_WINDOWS, async () => {
  using at = scratch();
  await save(at("m"), filled(1));
  for (const name of ["NUL", "con.safetensors", "m:stream", "m.", "m ", "a?b"]) {
    await assert.rejects(save(`${at()}\\${name}`, filled(2)), { code: "io-error", message: /Windows does not allow/ });
  }
  assert.deepEqual(contentsOf(at()), [["m", Buffer.from(serialize(filled(1)))]]);
});

test("a shard's name cannot leave its folder, or be a device", () => {
  using at = workplace();
  for (const shard of [".. \\m", "...\\m", "m:stream", "\\m", "\\\\host\\share\\m"]) {
    at.put({ [INDEX]: JSON.stringify({ weight_map: { w: shard } }) });
    assert.throws(() => open(at()), { code: "invalid-index" });
  }
  at.put({ [INDEX]: JSON.stringify({ weight_map: { w: "NUL" } }) });
  assert.throws(() => open(at()), { code: /missing-shard|io-error/ });
});

test("a model whose files are in another case is replaced whole", IGNORING_CASE, async () => {
  for (const [oldSize, newSize, count] of [[99, 8, 4], [8, 16, 3], [8, 8, 4], [8, 99, 1]]) {
    using at = scratch();
    await save(at(), filled(1), { maxShardSize: oldSize });
    for (const name of readdirSync(at())) renameSync(at(name), at(name.replace("m", "M")));
    await assert.rejects(save(at(), filled(2), { maxShardSize: newSize, overwrite: false }), { code: "output-exists" });
    await save(at(), filled(2), { maxShardSize: newSize });
    assert.equal(readdirSync(at()).length, count);
    assertOpensAs(at(), filled(2));
  }
});

test("a shard that another model names in another case is neither replaced nor deleted", IGNORING_CASE, async () => {
  using at = workplace();
  await save(at(), filled(1), { maxShardSize: 8 });
  at.put({ "other.safetensors.index.json": readFileSync(at(INDEX), "utf8").replaceAll("model-", "MODEL-") });
  await assert.rejects(save(at(), filled(2), { maxShardSize: 8 }), { code: "output-exists" });
  await save(at(), filled(2), { maxShardSize: 16 });
  assertOpensAs(at("other.safetensors.index.json"), filled(1));
});

test("a source is known in another case, so an edit of it does not replace a newer file", IGNORING_CASE, async () => {
  using at = scratch();
  await save(at("m"), filled(1));
  using model = open(at("M"));
  await save(at("m"), filled(2));
  await assert.rejects(save(at("m"), model), { code: "file-changed", message: /left as it is now/ });
});

test("the commands expand wildcards, and take backslashes", ON_WINDOWS, () => {
  using at = workplace();
  const file = serialize(filled(1));
  at.put({ "a.safetensors": file, "B.SAFETENSORS": file, "d/c.safetensors": file, "d/e/run.py": "" });
  const paths = (line) => at.json(`validate ${line}`).models.map(({ path }) => path);
  assert.deepEqual(paths("*.safetensors ?\\*.safetensors"), ["B.SAFETENSORS", "a.safetensors", "d\\c.safetensors"]);
  assert.match(at.cli("validate *.bin", 1), /file-not-found/);
  assert.deepEqual(at.json("audit d --ignore e\\run.py").ignored, ["e/run.py"]);
});
