// Every command that writes, under a kill, a Ctrl-C, a full disk, and an input that shrinks.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdirSync, readdirSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { crc32 } from "node:zlib";
import { open, save } from "../../mod.ts";
import { generateKeys } from "../../src/integrity/mod.ts";
import { npy, raw } from "../checkpoints.ts";
import { randomFrom } from "../fuzz/mutate.ts";
import { CLI, counting, entry, f32, ON_LINUX, rawFile, run, scratch, succeed } from "../support.ts";

/** `ROUNDS=50 npm test` tries more moments. */
const ROUNDS = Number(process.env.ROUNDS ?? 2);
const WRITERS = [
  "cast m -t BF16",
  "extract m -x t0",
  "merge m",
  "shard m --max-shard-size 10MB",
  "meta m --set a=b",
  "repair m",
  "sign m -k key",
  "convert w.npy",
];
const CAN_MOUNT = { skip: run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"]).status !== 0 };

async function setUp() {
  const at = scratch();
  const w = counting("F32", [2e6]);
  await save(at("m"), Array.from({ length: 5 }, (_, i) => [`t${i}`, w]));
  await save(at("old"), Array.from({ length: 5 }, (_, i) => [`old${i}`, f32([1], [i])]), { maxShardSize: 1 });
  writeFileSync(at("w.npy"), npy("<f4", [1e7], raw(w.bytes).repeat(5)), "latin1");
  writeFileSync(at("key"), generateKeys().privateKey);
  return at;
}

function contentOf(path) {
  using model = open(path, { mmap: false });
  return JSON.stringify([...model].map(([name, { dtype, bytes }]) => [name, dtype, crc32(bytes)]).sort());
}

function launch(at, line) {
  const child = spawn(CLI[0], [...CLI.slice(1), ...line.split(" ")], {
    cwd: at(),
    stdio: ["ignore", "pipe", "ignore"],
  });
  let said = "";
  child.stdout.on("data", (text) => {
    said += text;
  });
  return Object.assign(child, { ended: once(child, "close").then(([status, signal]) => ({ status, signal, said })) });
}

const temporariesIn = (folder) => readdirSync(folder).filter((name) => name.endsWith(".tmp"));

async function untilWriting(child, folder) {
  while (child.exitCode === null && temporariesIn(folder).length === 0) await setTimeout(1);
}

test("killed or interrupted at any moment, a command leaves the old output whole or the new one", async () => {
  using at = await setUp();
  const random = randomFrom(2027);
  const old = contentOf(at("old"));
  const begin = async (line) => {
    rmSync(at("out"), { recursive: true, force: true });
    cpSync(at("old"), at("out"), { recursive: true });
    const child = launch(at, `${line} -o out --force`);
    await untilWriting(child, at("out"));
    return child;
  };
  for (const line of WRITERS) {
    const whole = await begin(line);
    const started = performance.now();
    assert.equal((await whole.ended).status, 0, line);
    const span = performance.now() - started;
    const fresh = contentOf(at("out"));
    for (let round = 0; round < ROUNDS; round++) {
      const child = await begin(line);
      const signal = round % 2 ? "SIGINT" : "SIGKILL";
      await setTimeout(random(span));
      child.kill(signal);
      await child.ended;
      assert([old, fresh].includes(contentOf(at("out"))), `${line} after ${signal}`);
      if (signal === "SIGINT") assert.deepEqual(temporariesIn(at("out")), [], line);
    }
  }
});

test("on a full disk, a command says so and leaves the old output and nothing else", CAN_MOUNT, async () => {
  using at = await setUp();
  mkdirSync(at("disk"));
  const attempts = [
    ...WRITERS.map((line) => `${line} -o disk/out --force`),
    "schema m -o disk/out/s",
    "sign disk/out -k key --detached",
    "keygen -o disk/out/k",
  ];
  // The last three write so little that they need a disk with no room at all.
  const lines = attempts.map((line, i) =>
    `${i === WRITERS.length ? "cat /dev/zero > disk/filler; " : ""}"$@" ${line} --json`
  );
  const script = `mount -t tmpfs -o size=14m none disk && cp -r old disk/out; ${
    lines.join("; ")
  }; cp -r disk/out after`;
  const results = succeed(["unshare", "-rm", "sh", "-c", script, "sh", ...CLI], { cwd: at() }).trim().split("\n");
  assert.equal(results.length, attempts.length);
  for (const [i, result] of results.entries()) assert.match(result, /"io-error".*disk is full/, attempts[i]);
  assert.deepEqual(readdirSync(at("after")).sort(), readdirSync(at("old")).sort());
  assert.equal(contentOf(at("after")), contentOf(at("old")));
});

test("a command whose input is truncated under it ends with an error, not a signal", ON_LINUX, async () => {
  using at = await setUp();
  const readers = [
    "stats m",
    "validate m --values",
    "diff m m",
    "hash m",
    "load m",
    "audit m",
    `verify m --sha256 ${"0".repeat(64)}`,
  ];
  const bytesRead = (pid) => Number(/rchar: (\d+)/.exec(succeed(["cat", `/proc/${pid}/io`]))[1]);
  mkdirSync(at("out"));
  for (const line of [...WRITERS.map((line) => `${line.replace("w.npy", "m")} -o out`), ...readers]) {
    const header = rawFile({ t0: entry("U8", [8], 0, 8), t1: entry("F32", [1e9], 8, 8 + 4e9) });
    writeFileSync(at("m"), header);
    truncateSync(at("m"), header.length + 8 + 4e9);
    const child = launch(at, `${line} --json`);
    if (readers.includes(line)) { while (bytesRead(child.pid) < 1e8) await setTimeout(1); }
    else await untilWriting(child, at("out"));
    truncateSync(at("m"), 1000);
    const { status, signal, said } = await child.ended;
    assert.deepEqual([status > 0, signal, readdirSync(at("out"))], [true, null, []], line);
    assert.match(said, /changed, replaced or removed/, line);
  }
});
