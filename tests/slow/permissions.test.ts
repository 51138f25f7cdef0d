// The rows of the table in docs/installation.md.
import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { save, serialize } from "../../mod.ts";
import { npy } from "../checkpoints.ts";
import { serveHub } from "../hub.ts";
import { serve } from "../server.ts";
import { counting, IS_DENO, IS_NODE, ROOT, scratch, script, succeed } from "../support.ts";

test("each job runs with its least Deno permissions, and names the one that it lacks", { skip: !IS_DENO }, async () => {
  using at = scratch();
  const tensors = { w: counting("F32", [9e6]), b: counting("F32", [2]) };
  const file = serialize(tensors);
  await save(at("in/"), tensors, { maxShardSize: "1MB" });
  writeFileSync(at("in/w.npy"), npy("|u1", [1], "a"), "latin1");
  for (const folder of ["out", "keys", "tmp"]) mkdirSync(at(folder));
  await using server = await serve({ "m": file, "o/r/resolve/main/model.safetensors": file });
  const net = `--allow-net=${new URL(server.origin).host}`;
  const write = ["--allow-write=out"];
  const env = { ...process.env, HF_ENDPOINT: server.origin, TMPDIR: at("tmp") };
  // Deno's node:child_process would grant everything to a Deno that is started without a permission.
  const cli = async (line, flags) => {
    const args = ["run", "--no-prompt", ...flags, join(ROOT, "src/cli/main.ts"), ...line.split(" ")];
    const { code, stdout, stderr } = await new Deno.Command(process.execPath, { args, cwd: at(), env }).output();
    return { status: code, stdout: new TextDecoder().decode(stdout), stderr: new TextDecoder().decode(stderr) };
  };

  for (
    const [line, flags] of [
      ["--help", []],
      ["inspect in", ["--allow-read=in"]],
      ["stats in", ["--allow-read=in"]],
      ["hash in", ["--allow-read=in"]],
      ["load in --check", ["--allow-read=in"]],
      ["audit in", ["--allow-read=in"]],
      ["cast in -t BF16 -o out/ --force", ["--allow-read=in,out", ...write]],
      ["convert in/w.npy -o out/w --force", ["--allow-read=in,out", ...write]],
      ["keygen -o keys/k", ["--allow-read=keys", "--allow-write=keys"]],
      ["sign in -k keys/k.key -o out/ --force", ["--allow-read=in,out,keys/k.key", ...write]],
      ["verify out -k keys/k.pub", ["--allow-read=out,keys/k.pub"]],
      [`inspect ${server.url("m")}`, [net]],
      ["stats hf://o/r", [net, "--allow-env=HF_*"]],
      [`audit ${server.url("m")}`, [net, "--allow-env=TMPDIR", "--allow-read=tmp", "--allow-write=tmp"]],
    ]
  ) {
    // Without its variables, an hf:// address would lead to another host.
    const needed = line.includes("hf://") ? [net] : flags;
    for (const result of await Promise.all(needed.map((flag) => cli(line, flags.filter((other) => other !== flag))))) {
      assert.match(
        `${result.status} ${result.stdout}${result.stderr}`,
        /^1 (tensorfile:|FAIL) .*--allow-\w+.*\[io-error\]\n$/,
        `${line}: ${result.stdout}${result.stderr}`,
      );
    }
    const { status, stderr } = await cli(line, flags);
    assert.equal(status, 0, `${line}: ${stderr}`);
  }

  await using world = await serveHub("o/r", { "model.safetensors": file });
  Object.assign(env, { HF_ENDPOINT: world.hub.origin, HF_HUB_CACHE: at("out") });
  const hub = ["--allow-net=127.0.0.1", "--allow-env=HF_*", "--allow-read=out"];
  assert.match((await cli("download hf://o/r", hub)).stderr, /--allow-write/);
  assert.equal((await cli("download hf://o/r", [...hub, ...write])).status, 0);
  env.HF_HUB_OFFLINE = "1";
  assert.equal((await cli("stats hf://o/r", hub.slice(1))).status, 0);
});

test("under Node's --permission, reads need no FFI and no workers, and what is denied is an io-error", {
  skip: !IS_NODE,
}, async () => {
  using at = scratch();
  await save(at("m"), { w: counting("F32", [4e7]) });
  const [node, ...args] = script(
    at,
    `const model = open("m");
    assert.deepEqual([model.get("w").data[7], (await model.read({ dtype: "F64" })).get("w").data[1e7]], [7, 1e7]);
    assert.throws(() => open("../other"), { code: "io-error", message: /--allow-fs-read/ });
    assert.throws(() => open("hf://o/r"), { code: "file-not-found" });
    await assert.rejects(save("out", { w: new Uint8Array(1) }), { code: "io-error", message: /Permission Model/ });
    assert(!fs.readdirSync(".").some((name) => /^(out|\\.tensorfile)/.test(name)));`,
  );
  succeed([
    node,
    "--permission",
    `--allow-fs-read=${ROOT}`,
    `--allow-fs-read=${at()}`,
    `--allow-fs-write=${at()}`,
    ...args,
  ]);
});
