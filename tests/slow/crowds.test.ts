// The pool in a whole process: under limits, beside many jobs, and at its end.
import assert from "node:assert/strict";
import { chmodSync, copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { save } from "../../mod.ts";
import { counting, IS_DENO, ON_LINUX, ROOT, RUNTIME, scratch, script, start, succeed } from "../support.ts";

const AS_ROOT = { skip: ON_LINUX.skip || process.getuid() !== 0 };
const EAGER =
  `const { TUNING } = await import("${ROOT}src/engine/tuning.ts"), { pool } = await import("${ROOT}src/engine/pool.ts");
  Object.assign(TUNING, { cores: 2, threadBytes: 1 });`;

/** `command` as a user who owns nothing, with the scratch folder as its home. */
function asStranger(at, [program, ...args], ...wrapper) {
  chmodSync(at(), 0o777);
  copyFileSync(program, at("runtime"));
  // A limit on threads counts all processes of a user, so test runs that overlap must not share one.
  const id = String(20_000 + process.pid % 40_000);
  const user = ["setpriv", "--reuid", id, "--regid", id, "--clear-groups"];
  return [...user, "env", `HOME=${at()}`, `DENO_DIR=${at("cache")}`, ...wrapper, at("runtime"), ...args];
}

test("32 jobs at once share their threads and fit in 256 descriptors", ON_LINUX, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [6e6]) });
  succeed(script(
    at,
    `${EAGER}
    const threadsFor = async (length) => {
      let most = 0;
      const onProgress = () => most = Math.max(most, fs.readdirSync("/proc/self/task").length);
      await Promise.all(Array.from({ length }, (_, i) => Promise.all([
        save("out" + i, open("m").select({ dtype: "BF16" }), { onProgress }),
        open("m").read({ slices: { w: [[0, 1e6]] } }),
      ])));
      return most;
    };
    const one = await threadsFor(1), all = await threadsFor(32);
    assert(all - one <= 16 && pool.counts.onWorkers > 0, one + " threads, then " + all);
    assert.equal(open("out31").get("w").to("F32").data[256], 256);`,
    { shell: "ulimit -n 256" },
  ));
});

test("under a low limit on threads, jobs carry on in the calling one", AS_ROOT, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [12e6]) });
  const code = `${EAGER}
    await save("out", open("m").select({ dtype: "F64" }));
    assert.deepEqual([(await open("out").read()).get("w").data[11e6], pool.counts.onWorkers], [11e6, 0]);`;
  succeed(asStranger(at, script(at, code), "prlimit", "--nproc=9"), { cwd: at() });
});

test("a user who does not own a file is told that it is cold, where its owner is", AS_ROOT, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [9e6]) });
  // A probe now and then finds the page that it has just had loaded, so several ranges are asked about.
  const command = script(
    at,
    `const { OpenFile } = await import("${ROOT}src/io/files/open_file.ts"), file = new OpenFile("m");
    file.start(8);
    const hasColdRange = () => [34, 30, 26, 22, 18, 14, 10, 6].some((mb) => file.isCold(mb * 1e6, 1e6));
    const wasCold = hasColdRange();
    fs.readFileSync("m");
    console.log(wasCold, hasColdRange());`,
  );
  const [owner, stranger] = [command, asStranger(at, command)].map((command) => {
    succeed(["dd", `if=${at("m")}`, "iflag=nocache", "count=0"]);
    return succeed(command, { cwd: at() });
  });
  assert.equal(stranger, owner);
  assert.match(owner, /false\S*\n$/);
});

test("workers do not keep alive a process whose job waits for ever", async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [3e6]) });
  succeed(
    script(
      at,
      `${EAGER} save(new WritableStream({ write: () => new Promise(() => {}) }), open("m").select({ dtype: "F16" }));`,
    ),
    { timeout: 20_000 },
  );
});

test("imported over HTTP, as from JSR, a pooled cast runs and the process exits", { skip: !IS_DENO }, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [30e6]) });
  const server = createServer((request, response) =>
    response.setHeader("content-type", "application/typescript").end(readFileSync(join(ROOT, request.url)))
  );
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  writeFileSync(
    at("main.mjs"),
    `
    import { open } from "http://127.0.0.1:${server.address().port}/mod.ts";
    import { pool } from "http://127.0.0.1:${server.address().port}/src/engine/pool.ts";
    const { data } = (await open(${JSON.stringify(at("m"))}).read({ dtype: "F64", onProgress() {
      // Gives the threads time to start, however busy the machine is.
      if (pool.counts.onWorkers === 0) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
    } })).get("w");
    if (data[16e6] !== 16e6 || (pool.counts.onWorkers === 0 && navigator.hardwareConcurrency > 1)) throw new Error(JSON.stringify(pool.counts));`,
  );
  assert.equal(
    await start(["env", `DENO_DIR=${at("cache")}`, ...RUNTIME, "--quiet", "--no-config", at("main.mjs")]).ended,
    0,
  );
  await new Promise((resolve) => server.close(resolve));
});
