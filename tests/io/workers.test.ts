import assert from "node:assert/strict";
import { once } from "node:events";
import { readdirSync, readlinkSync, renameSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Worker } from "node:worker_threads";
import { save } from "../../mod.ts";
import { filled, IS_DENO, IS_WINDOWS, MOD, ON_LINUX, scratch } from "../support.ts";

const WHERE_VISIBLE = { skip: ON_LINUX.skip && !IS_WINDOWS };

function isOpen(path) {
  if (!IS_WINDOWS) return readdirSync("/proc/self/fd").some((fd) => targetOf(fd) === path);
  try {
    writeFileSync(`${path}.new`, "");
    return renameSync(`${path}.new`, path) ?? false;
  } catch {
    return true;
  }
}

function targetOf(fd) {
  try {
    return readlinkSync(`/proc/self/fd/${fd}`);
  } catch {
    // That was the descriptor of the listing.
  }
}

async function startWorker(at, code) {
  await save(at("m"), filled(1));
  writeFileSync(
    at("worker.mjs"),
    `import { parentPort } from "node:worker_threads"; import { open } from "${MOD}";
    const path = ${JSON.stringify(at("m"))}; ${code}`,
  );
  const worker = new Worker(at("worker.mjs"));
  const ended = new Promise((resolve) => worker.on("exit", resolve));
  return { worker, ended, said: (await once(worker, "message"))[0] };
}

const ENDINGS = {
  "runs out of work": "open(path); parentPort.postMessage(0);",
  "is terminated while it waits": "await open(path).read(); parentPort.postMessage(1); setInterval(() => {}, 1000);",
  // Deno cannot stop such a Worker, and Bun on Windows keeps a descriptor until the running script returns.
  ...!IS_DENO && !IS_WINDOWS && {
    "is terminated in a loop": 'open(path, { mmap: false }).get("t0"); parentPort.postMessage(1); for (;;);',
  },
};

for (const [ending, code] of Object.entries(ENDINGS)) {
  test(`a Worker that ${ending} leaves no file open`, WHERE_VISIBLE, async () => {
    using at = scratch();
    const { worker, ended, said } = await startWorker(at, code);
    if (said) worker.terminate();
    await ended;
    for (let tries = 0; isOpen(at("m")); tries++) {
      assert(tries < 500, "it is still open");
      await setTimeout(10);
    }
  });
}

test("a Worker closes each descriptor at once, and only once", ON_LINUX, async () => {
  using at = scratch();
  const { ended, said: [before, after, isStillOpen] } = await startWorker(
    at,
    `import fs from "node:fs";
    const count = () => fs.readdirSync("/proc/self/fd").length;
    const use = () => { const model = open(path); model.get("t0"); model.close(); };
    use();
    const before = count();
    for (let i = 0; i < 100; i++) use();
    const after = count(), fd = fs.openSync(path);
    globalThis.Bun?.gc(true);
    parentPort.postMessage([before, after, fs.fstatSync(fd).isFile()]);
    fs.closeSync(fd);`,
  );
  await ended;
  assert.deepEqual([after <= before, isStillOpen], [true, true]);
});
