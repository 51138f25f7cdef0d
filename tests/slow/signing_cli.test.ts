import assert from "node:assert/strict";
import {
  appendFileSync,
  linkSync,
  mkdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { test } from "node:test";
import { save } from "../../mod.ts";
import { counting, flipped, hasSymlinks, IS_WINDOWS, workplace } from "../support.ts";

async function setUp() {
  const at = workplace();
  const tensors = { a: counting("F32", [4]), b: counting("F32", [4]) };
  await save(at("m.safetensors"), tensors);
  await save(at("set"), tensors, { maxShardSize: 1 });
  at.cli("keygen -o k");
  return at;
}

test("keygen keeps the private key private, and never replaces a key", async () => {
  using at = await setUp();
  const before = readFileSync(at("k.key"), "utf8");
  if (IS_WINDOWS) assert.match(at.cli("keygen -o other"), /may read the key/);
  else assert.equal(statSync(at("k.key")).mode & 0o777, 0o600);
  assert.match(at.cli("keygen -o k", 1), /output-exists/);
  assert.equal(readFileSync(at("k.key"), "utf8"), before);
  at.cli("keygen -o e --algorithm rsa", 2);
});

test("sign, verify, hash and load say what was and was not checked", async () => {
  using at = await setUp();
  const { cli } = at;
  for (const line of ["sign m.safetensors -o s", "verify m.safetensors", "sign m.safetensors -k k.pub -o s"]) {
    cli(line, 2);
  }
  assert.match(cli("verify m.safetensors -k k.pub", 1), /not signed.*\[integrity\]/);
  assert.match(cli("verify m.safetensors --checksums", 1), /no checksum or hash/);
  cli("sign m.safetensors -k k.key -o s");
  assert.match(cli("verify s -k k.pub"), /has signed the weights, and no other file/);
  assert.match(cli("verify s --checksums"), /origin was not checked/);
  assert.equal(cli("meta s --get format"), "pt\n");
  const [{ sha256, autoV2 }] = JSON.parse(cli("hash s --json")).files;
  assert(cli("hash s").includes(autoV2));
  assert.equal(JSON.parse(cli(`verify s --sha256 ${sha256} --json`)).originChecked, false);
  cli(`verify m.safetensors --sha256 ${sha256}`, 1);
  writeFileSync(at("bad"), flipped(readFileSync(at("s")), statSync(at("s")).size - 1));
  assert.equal(JSON.parse(cli("verify bad -k k.pub --json", 1)).error.code, "integrity");
  cli("load s -k k.pub --check");
  cli("load bad -k k.pub", 1);
});

test("no editing command leaves a stale signature", async () => {
  using at = await setUp();
  at.cli("sign set -k k.key --in-place");
  at.cli("verify set -k k.pub");
  for (
    const [i, line] of ["cast set -t F16", "extract set -i a", "merge set", "meta set --set a=b", "shard set"].entries()
  ) {
    assert.match(at.cli(`${line} -o out${i}`), /Removed the signature/, line);
    assert.match(at.cli(`verify out${i} --checksums`, 1), /no checksum or hash/);
  }
  at.cli("repair set -o mended");
  at.cli("verify mended -k k.pub");
});

test("a detached signature covers every file in a folder", async () => {
  using at = await setUp();
  const { cli } = at;
  for (const folder of ["code", ".git", "logs"]) mkdirSync(at("set", folder));
  for (const name of ["code/model.py", ".git/HEAD", "logs/a", "empty"]) {
    writeFileSync(at("set", name), name === "empty" ? "" : name);
  }
  (hasSymlinks() ? symlinkSync : linkSync)(at("m.safetensors"), at("set/link"));
  assert.match(cli("sign set -k k.key --detached --ignore logs"), /Signed 6 files/);
  cli("sign set -k k.key --detached", 1);
  for (const name of [".git/HEAD", "logs/a"]) appendFileSync(at("set", name), "!");
  assert.match(cli("verify set -k k.pub"), /has signed every file/);

  assert.match(cli("verify set/link -k k.pub"), /has signed the weights, and no other file/);

  writeFileSync(at("set/.hidden.py"), "");
  assert.match(cli("verify set -k k.pub", 1), /not signed: "\.hidden\.py"/);
  renameSync(at("set/.hidden.py"), at("set/code/model.py"));
  assert.match(cli("verify set -k k.pub", 1), /changes in: "code\/model\.py"/);
  rmSync(at("set/empty"));
  assert.match(cli("verify set -k k.pub", 1), /lacks what was signed: "empty"/);
  cli("keygen -o other");
  assert.match(cli("verify set -k other.pub", 1), /and yours is/);
  assert.match(cli("meta set --set a=b --in-place"), /model\.sig" does not cover/);
  for (const text of ["", "null", '{"dsseEnvelope":1}']) {
    writeFileSync(at("set/model.sig"), text);
    assert.match(cli("verify set -k k.pub", 1), /not a bundle/);
  }
  rmSync(at("set/model.sig"));
  assert.match(cli("verify set -k k.pub --detached", 1), /there is no/);
  cli("keygen -o e --algorithm ed25519");
  assert.match(cli("sign set -k e.key --detached"), /model-signing tool takes only ECDSA/);
  cli("verify set -k e.pub --detached");
});

test("audit checks what it can under origin, and with a key fails on weights that it has not signed", async () => {
  using at = await setUp();
  const audit = (line, status) =>
    JSON.parse(at.cli(`audit ${line} --json`, status)).origin.filter((row) => row.status !== "computed")
      .map((row) => `${row.source}: ${row.status}`);
  assert.deepEqual(audit("set -k k.pub", 1), []);
  at.cli("sign set -k k.key --in-place");
  assert.deepEqual(audit("set"), ["checksums: intact", "signature: unchecked"]);
  assert.deepEqual(audit("set -k k.pub"), ["signature: signed"]);
  renameSync(at("m.safetensors"), at("set/more.safetensors"));
  audit("set -k k.pub", 1);
  at.cli("sign set -k k.key --detached");
  assert.deepEqual(audit("set -k k.pub"), ["signature: signed", "detached signature: signed"]);
  const shard = at("set/model-00001-of-00002.safetensors");
  writeFileSync(shard, flipped(readFileSync(shard), statSync(shard).size - 4));
  assert.equal(audit("set", 1)[0], "checksums: failed");
  assert.match(at.cli("audit set", 1), /AutoV3 +computed +[0-9A-F]{12}/);
});
