// The main job, from an empty folder, by each way of getting the package.
import assert from "node:assert/strict";
import { copyFileSync, cpSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { open, save } from "../../mod.ts";
import { peer } from "../../tools/peers.ts";
import { serve } from "../server.ts";
import { assertSameTensors, counting, IS_DENO, ROOT, runAsync, scratch, succeed } from "../support.ts";

// Each of these runs every runtime itself.
const ONCE = { skip: !IS_DENO }, NAME = "@tensorfile/tensorfile";
const [DENO, BUN, TSC] = ["deno", "bun", "tsc"].map((name) => join(ROOT, "node_modules/.bin", name));
const EXPORTS = JSON.parse(readFileSync(join(ROOT, "deno.json"), "utf8")).exports;
const sourceFiles = () =>
  succeed(["git", "ls-files", "--cached", "--others", "--exclude-standard"], { cwd: ROOT }).trim().split("\n");

/** A program that is large enough for threads, and that imports every entry point. */
const jobFor = (specifierOf) => `
  import { bind, open, save, Tensor } from "${specifierOf(".")}";
  import { generateKeys, sign, verify } from "${specifierOf("./integrity")}";
  ${Object.keys(EXPORTS).map((name) => `import "${specifierOf(name)}";`).join("\n")}
  await save("m.safetensors", { w: new Tensor("F32", [3e7], new Float32Array(3e7).fill(1.5)) });
  const { privateKey, publicKey } = generateKeys();
  await sign("half", open("m.safetensors").select({ dtype: "BF16" }), { key: privateKey });
  await verify(open("half"), { key: publicKey });
  const { weights, dimensions } = bind(open("half"), { w: { dtype: "BF16", shape: ["n"] } });
  console.log(weights.w.to("F32").data[29e6], dimensions.n);`;

function assertJobRuns(at, commands) {
  writeFileSync(at("job.mts"), jobFor((name) => NAME + name.slice(1)));
  for (const command of commands) {
    assert.equal(succeed([...command, "job.mts"], { cwd: at() }), "1.5 30000000\n", command[0]);
  }
}

test("from a package built here: on Deno, Bun and Node, with types and the command", ONCE, () => {
  using at = scratch();
  const tarball = succeed(["npm", "pack", "--silent", "--pack-destination", at()], { cwd: ROOT }).trim();
  writeFileSync(at("package.json"), "{}");
  succeed(["npm", "install", "--no-audit", `./${tarball}`], { cwd: at() });
  assertJobRuns(at, [[DENO, "run", "-A"], [BUN], [peer("node")]]);
  const types = ["--typeRoots", join(ROOT, "node_modules/@types"), "--types", "node"];
  succeed([TSC, "--noEmit", "--strict", "--module", "nodenext", "--target", "esnext", ...types, "job.mts"], {
    cwd: at(),
  });
  const env = { ...process.env, PATH: `${dirname(peer("node"))}:${process.env.PATH}` };
  assert.match(
    succeed([at("node_modules/.bin/tensorfile"), "stats", "half"], { cwd: at(), env }),
    /w +BF16 +\[30000000\] +1\.5000/,
  );
});

test("on Node, workers do every kind of job on every kind of source", ONCE, () => {
  succeed([peer("node"), join(ROOT, "tests/engine/jobs.ts")]);
});

test("from a git URL: with Bun, and with npm for Deno and Node", ONCE, () => {
  using repository = scratch(), forBun = scratch(), forNpm = scratch();
  for (const file of sourceFiles()) cpSync(join(ROOT, file), repository(file));
  for (const line of ["init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm test"]) {
    succeed(["git", ...line.split(" ")], { cwd: repository() });
  }
  const url = `git+${pathToFileURL(repository())}`;
  for (const at of [forBun, forNpm]) writeFileSync(at("package.json"), "{}");
  succeed([BUN, "add", url], { cwd: forBun() });
  assertJobRuns(forBun, [[BUN]]);
  succeed(["npm", "install", "--no-audit", url], { cwd: forNpm() });
  assertJobRuns(forNpm, [[DENO, "run", "-A"], [peer("node")]]);
});

test("over HTTP, as from JSR, with only the files that are published", ONCE, async () => {
  using at = scratch();
  const published = sourceFiles().filter((file) => /^(mod\.ts|deno\.json|src\/|ffi\/)/.test(file));
  await using server = await serve(
    Object.fromEntries(published.map((file) => [file, readFileSync(join(ROOT, file))])),
    ({ path, headers }) =>
      headers["content-type"] = path.endsWith(".json") ? "application/json" : "application/typescript",
  );
  writeFileSync(at("job.ts"), jobFor((name) => server.url(EXPORTS[name].slice(2))));
  const deno = (...args) =>
    runAsync([DENO, "run", "-A", "--quiet", ...args], { cwd: at(), env: { ...process.env, DENO_DIR: at("cache") } });
  assert.deepEqual(await deno("job.ts"), { status: 0, stdout: "1.5 30000000\n", stderr: "" });
  assert.match((await deno(server.url("src/cli/main.ts"), "hash", "half")).stdout, /AutoV3/);
});

test("the executable, copied alone, with its threads and kernels", ONCE, async () => {
  using at = scratch();
  succeed([DENO, "task", "compile", "--outfile", at("built")], { cwd: ROOT });
  using alone = scratch();
  copyFileSync(at("built"), alone("tensorfile"));
  const w = counting("F32", [3e7]),
    cli = (line) => succeed([alone("tensorfile"), ...line.split(" ")], { cwd: alone(), env: {} });
  await save(alone("m"), { w });
  for (
    const line of [
      "cast m -t BF16 -o half",
      "keygen -o k",
      "sign half -k k.key --in-place",
      "verify half -k k.pub",
      "hash half",
    ]
  ) cli(line);
  assertSameTensors(open(alone("half")), { w: w.to("BF16") });
});
