// The main job, from an empty folder, by each way of getting the package.
import assert from "node:assert/strict";
import { copyFileSync, cpSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { delimiter, dirname, join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { open, save } from "../../mod.ts";
import { peer } from "../../tools/peers.ts";
import { serve } from "../server.ts";
import { assertSameTensors, counting, IS_DENO, ROOT, runAsync, scratch, succeed } from "../support.ts";

// Each test starts every runtime itself, so it need run under only one.
const ONCE = { skip: !IS_DENO };
const NAME = "@tensorfile/tensorfile";
const [DENO, BUN] = ["deno", "bun"].map((name) => join(ROOT, "node_modules/.bin", name));
const COMPILERS = ["typescript", "typescript-5.9"].map((name) => join(ROOT, "node_modules", name, "bin/tsc"));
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

/** Runs the job on each runtime, and the command. Checks the types, and a page's bundle. */
function assertWholePackage(at, compilers = COMPILERS.slice(0, 1)) {
  const env = { ...process.env, PATH: dirname(peer("node")) + delimiter + process.env.PATH };
  const inside = (...command) => succeed(command, { cwd: at(), env });
  writeFileSync(at("job.mts"), jobFor((name) => NAME + name.slice(1)));
  for (const command of [[DENO, "run", "-A"], [BUN], [peer("node")]]) {
    assert.equal(inside(...command, "job.mts"), "1.5 30000000\n", command[0]);
  }
  assert.match(inside(at("node_modules/.bin/tensorfile"), "stats", "half"), /w +BF16 +\[30000000\] +1\.5000/);

  copyFileSync(join(ROOT, "tests/interop/types.mts"), at("types.mts"));
  const strictly = "--noEmit --strict --module nodenext --target es2022 --lib es2022,dom job.mts types.mts".split(" ");
  for (const compiler of compilers) inside(peer("node"), compiler, ...strictly);

  writeFileSync(
    at("page.js"),
    `import { serialize } from "${NAME}/core"; import { openBlob } from "${NAME}/remote";
    console.log(await Array.fromAsync(await openBlob(new Blob([serialize({ w: Float32Array.of(1.5) })]))));`,
  );
  inside(BUN, "build", "page.js", "--target", "browser", "--outfile", "bundle.mjs");
  assert.doesNotMatch(readFileSync(at("bundle.mjs"), "utf8"), /generated\/worker/);
  assert.match(inside(peer("node"), "bundle.mjs"), /Tensor F32 \[1\] \{ 1\.5 \}/);
}

test("from a package built here, with types for TypeScript 5.9 and 7, with or without those of Node", ONCE, () => {
  using at = scratch();
  const tarball = succeed(["npm", "pack", "--silent", "--pack-destination", at()], { cwd: ROOT }).trim();
  writeFileSync(at("package.json"), "{}");
  succeed(["npm", "install", "--no-audit", `./${tarball}`], { cwd: at() });
  assertWholePackage(at, COMPILERS);
  writeFileSync(
    at("node.mts"),
    `import { createPublicKey } from "node:crypto"; import type { Key } from "${NAME}/integrity";
    export const key: Key = createPublicKey("");`,
  );
  const options = "--noEmit --strict --module nodenext --target esnext --types node --typeRoots".split(" ");
  succeed([peer("node"), COMPILERS[0], ...options, join(ROOT, "node_modules/@types"), "types.mts", "node.mts"], {
    cwd: at(),
  });
  succeed([DENO, "check", "types.mts"], { cwd: at() });
});

test("on Node, workers do every kind of job on every kind of source", ONCE, () => {
  succeed([peer("node"), join(ROOT, "tests/engine/jobs.ts")]);
});

test("from a git URL: with Bun, where there is no Node, and with npm", ONCE, () => {
  using repository = scratch();
  using forBun = scratch();
  using forNpm = scratch();
  for (const file of sourceFiles()) cpSync(join(ROOT, file), repository(file));
  for (const line of ["init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm test"]) {
    succeed(["git", ...line.split(" ")], { cwd: repository() });
  }
  const url = `git+${pathToFileURL(repository())}`;
  for (const at of [forBun, forNpm]) writeFileSync(at("package.json"), "{}");
  using programs = scratch();
  symlinkSync(BUN, programs("bun"));
  for (const name of ["git", "sh"]) symlinkSync(succeed(["which", name]).trim(), programs(name));
  succeed([BUN, "add", "--trust", url], { cwd: forBun(), env: { ...process.env, PATH: programs() } });
  assertWholePackage(forBun);
  succeed(["npm", "install", "--no-audit", url], { cwd: forNpm() });
  assertWholePackage(forNpm);
});

test("over HTTP, as from JSR, with only the files that are published", ONCE, async () => {
  using at = scratch();
  const published = sourceFiles().filter((file) => /^(mod\.ts|deno\.json|src\/|ffi\/)/.test(file));
  await using server = await serve(
    Object.fromEntries(published.map((file) => [file, readFileSync(join(ROOT, file))])),
    ({ path, headers }) => {
      headers["content-type"] = path.endsWith(".json") ? "application/json" : "application/typescript";
    },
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
  const w = counting("F32", [3e7]);
  const cli = (line) => succeed([alone("tensorfile"), ...line.split(" ")], { cwd: alone(), env: {} });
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
