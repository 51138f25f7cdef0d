import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { execFile, spawn, spawnSync } from "node:child_process";
import { randomFillSync } from "node:crypto";
import { mkdirSync, mkdtempSync, readdirSync, symlinkSync, truncateSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, sep } from "node:path";
import process from "node:process";
import { fileURLToPath } from "node:url";
import { canLend } from "../ffi/loan.ts";
import { Tensor } from "../mod.ts";
import { byteLengthOf } from "../src/format/shape.ts";
import { removeTree } from "../src/io/files/folder.ts";

export const IS_DENO = "Deno" in globalThis;
export const IS_NODE = !IS_DENO && !("Bun" in globalThis);
export const IS_WINDOWS = process.platform === "win32";
/** Node 24 has no FFI, and Windows does not map. */
export const MAPS = canLend();
export const ROOT = fileURLToPath(new URL("..", import.meta.url));
export const MOD = new URL("../mod.ts", import.meta.url).href;
/** The command that runs a script on the runtime under test. */
export const RUNTIME = [process.execPath, ...IS_DENO ? ["run", "-A", "--no-check"] : []];
/** The command that runs a file of tests. Node needs no runner for that. */
export const TEST_RUNNER = [
  process.execPath,
  ...byRuntime({ deno: ["test", "-A", "--no-check"], bun: ["test", "--timeout", "300000"], node: [] }),
];
/** `TENSORFILE` points the command-line tests at the compiled executable. */
export const CLI = process.env.TENSORFILE ? [process.env.TENSORFILE] : [...RUNTIME, join(ROOT, "src/cli/main.ts")];
export const SEEDED = { seed: 20270101, numRuns: 300 };

/** The one of three values that is for the runtime under test. */
function byRuntime({ deno, bun, node }) {
  if (IS_DENO) return deno;
  return IS_NODE ? node : bun;
}

/** A folder that is deleted at the end of a `using` block. Calling it gives a path inside. */
export function scratch() {
  const folder = mkdtempSync(join(tmpdir(), "tensorfile-test-"));
  return Object.assign((...names) => join(folder, ...names), {
    [Symbol.dispose]: () => removeTree(folder),
  });
}

/** The bytes of a file with exactly this header: an object, its text, or its bytes. */
export function rawFile(header, data = 0) {
  const json = Buffer.from(
    typeof header === "string" || header instanceof Uint8Array ? header : JSON.stringify(header),
  );
  const length = Buffer.alloc(8);
  length.writeBigUInt64LE(BigInt(json.length));
  return Buffer.concat([length, json, typeof data === "number" ? Buffer.alloc(data, 7) : data]);
}

export function entry(dtype, shape, start, end) {
  return { dtype, shape, data_offsets: [start, end] };
}

/** A file whose data starts one byte past a multiple of 8. */
export function misalignedFile(header, data) {
  const json = JSON.stringify(header);
  return rawFile(json.padEnd(Math.ceil(json.length / 8) * 8 + 1), data);
}

/** Writes a sparse file of U8 tensors with the given sizes, and returns where its data starts. */
export function sparseFile(path, sizes) {
  let end = 0;
  const entries = [];
  for (const [name, length] of Object.entries(sizes)) {
    entries.push([name, entry("U8", [length], end, end + length)]);
    end += length;
  }
  const header = rawFile(Object.fromEntries(entries));
  writeFileSync(path, header);
  if (IS_WINDOWS) run(["fsutil", "sparse", "setflag", path]);
  truncateSync(path, header.length + end);
  return header.length;
}

export function f32(shape, values) {
  return new Tensor("F32", shape, Float32Array.from(values));
}

/** A tensor that holds 0, 1, 2 and so on. */
export function counting(dtype, shape) {
  const length = shape.reduce((a, b) => a * b, 1);
  return new Tensor("I32", shape, new Int32Array(length).map((_, i) => i)).to(dtype);
}

export function noise(dtype, shape) {
  return new Tensor(dtype, shape, randomFillSync(new Uint8Array(byteLengthOf(dtype, shape))));
}

export function valuesOf(tensor) {
  return [...tensor.to("F64").data];
}

export function assertSameBytes(actual, expected, what = "bytes") {
  assert(Buffer.compare(actual, expected) === 0, `${what} differ`);
}

export function assertSameTensors(actual, expected) {
  const [got, wanted] = [actual, expected].map((all) => new Map(Symbol.iterator in all ? all : Object.entries(all)));
  assert.deepEqual([...got.keys()].sort(), [...wanted.keys()].sort());
  for (const [name, { dtype, shape, bytes }] of wanted) {
    assert.deepEqual([name, got.get(name).dtype, got.get(name).shape], [name, dtype, shape]);
    assertSameBytes(got.get(name).bytes, bytes, `the bytes of ${name}`);
  }
}

export function run([program, ...args], options = {}) {
  const result = spawnSync(program, args, { encoding: "utf8", timeout: 300_000, maxBuffer: 2 ** 28, ...options });
  return { ...result, stderr: withoutNoise(result.stderr) };
}

/** Under Wine, Bun complains of each package.json that it reads. */
function withoutNoise(stderr) {
  return IS_WINDOWS ? stderr?.replace(/^Internal error: directory mismatch.*\n/gm, "") : stderr;
}

/** Runs a command that must succeed, and returns what it printed. */
export function succeed(command, options = {}) {
  const { status, signal, stdout, stderr } = run(command, options);
  assert.equal(status, 0, `${signal ?? ""} ${stderr} ${stdout}`);
  return stdout;
}

/** Like `run`, for a test whose own process must go on serving. */
export function runAsync([program, ...args], options = {}) {
  return new Promise((resolve) =>
    execFile(
      program,
      args,
      { maxBuffer: 2 ** 28, ...options },
      (error, stdout, stderr) =>
        resolve({ status: error ? error.code ?? error.signal : 0, stdout, stderr: withoutNoise(stderr) }),
    )
  );
}

/** A scratch folder in which `at.cli(line, status)` runs a command, and `at.put(files)` writes files and their folders. */
export function workplace() {
  const at = scratch();
  const cli = (line, status = 0) => {
    const result = run([...CLI, ...line.split(" ").filter(Boolean)], { cwd: at() });
    assert.equal(result.status, status, `${line}: ${result.stdout} ${result.stderr}`);
    return result.stdout + result.stderr;
  };
  const put = (files) => {
    for (const [name, content] of Object.entries(files)) {
      mkdirSync(dirname(at(name)), { recursive: true });
      writeFileSync(at(name), content, "latin1");
    }
  };
  return Object.assign(at, { cli, put, json: (line, status) => JSON.parse(cli(`${line} --json`, status)) });
}

/** A copy of `bytes` with one bit flipped. */
export function flipped(bytes, at, bit = 0) {
  const copy = new Uint8Array(bytes);
  copy[at] ^= 1 << bit;
  return copy;
}

export function start([program, ...args]) {
  const child = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"] });
  return Object.assign(child, { ended: new Promise((resolve) => child.on("close", (status) => resolve(status))) });
}

/** Writes a script with the library, `assert`, `fs` and `gc` in scope, and returns the command that runs it. */
export function script(at, code, { denoFlags = ["-A"], shell = "" } = {}) {
  const path = at(`script-${crypto.randomUUID()}.mjs`);
  writeFileSync(
    path,
    `import assert from "node:assert/strict"; import fs from "node:fs"; import process from "node:process";
    import { createWriter, open, save, Tensor } from "${MOD}";
    const collect = async () => {
      for (let i = 0; i < 3; i++) { globalThis.Bun ? Bun.gc(true) : gc(); await new Promise((r) => setTimeout(r, 10)); }
    };
    const mappings = (path) => fs.readFileSync("/proc/self/maps", "utf8").split("\\n").filter((l) => l.includes(path)).length;
    const anonymousBytes = () => 1024 * /RssAnon:\\s+(\\d+)/.exec(fs.readFileSync("/proc/self/status", "utf8"))[1];
    process.chdir(${JSON.stringify(at())});
    ${code}`,
  );
  const command = [
    process.execPath,
    ...byRuntime({ deno: ["run", "--v8-flags=--expose-gc", ...denoFlags], bun: [], node: ["--expose-gc"] }),
    path,
  ];
  return shell ? ["sh", "-c", `${shell}; exec "$@"`, "sh", ...command] : command;
}

/** For tests that look into /proc. */
export const ON_LINUX = { skip: process.platform !== "linux" };

/** For tests of what Windows lacks: `ulimit`, `umask`, named pipes among files, and signals to another process. */
export const ON_POSIX = { skip: IS_WINDOWS };

/** Whether symbolic links can be made. Windows asks for a privilege, and Wine says that it has made one, but has not. */
export function hasSymlinks() {
  using at = scratch();
  try {
    symlinkSync("target", at("link"), "file");
  } catch {
    return false;
  }
  return readdirSync(at()).length === 1;
}

/** The paths of all that is in and below a folder, in order, with `/` between the steps. */
export function treeOf(folder) {
  return readdirSync(folder, { recursive: true }).map((name) => name.replaceAll(sep, "/")).sort();
}

/** For tests that need mapping, which takes Linux and FFI. */
export const MAPPING = { skip: ON_LINUX.skip || !MAPS };

/** Small tensors that all start with `value`. */
export const filled = (value, count = 3) =>
  Object.fromEntries(Array.from({ length: count }, (_, i) => [`t${i}`, f32([2], [value, i])]));
