import assert from "node:assert/strict";
import { appendFileSync, copyFileSync, mkdirSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { open, save } from "../../mod.ts";
import { peer, realModel } from "../../tools/peers.ts";
import { CLI, noise, ROOT, run, scratch } from "../support.ts";
import { digestsOf, MINI, pythonIn } from "./support.ts";

const python = pythonIn("signing.py");
const commandsIn = (at) => (program, line, status = 0) => {
  const result = run([...program === "tensorfile" ? CLI : [peer(program)], ...line.split(" ")], { cwd: at() });
  assert.equal(result.status, status, `${program} ${line}: ${result.stdout} ${result.stderr}`);
  return result.stdout;
};

test("the reference and transformers load a signed real model, and a verifier written from the page accepts it", () => {
  using at = scratch();
  const call = commandsIn(at);
  const original = realModel(MINI);
  call("tensorfile", "keygen -o k");
  call("tensorfile", `sign ${original} -k k.key --max-shard-size 50MB -o set`);
  call("tensorfile", `sign ${original} -k k.key -o one`);
  copyFileSync(join(original, "config.json"), at("set/config.json"));
  assert.equal(python("loads_as", original, at("set")), true);
  assert.deepEqual(pythonIn("peer.py")("digests", at("one")), digestsOf(open(original)));
  const shards = readdirSync(at("set")).filter((name) => name.endsWith(".safetensors")).sort().map((name) =>
    at("set", name)
  );
  assert.deepEqual(python("verify_seals", at("k.pub"), at("one"), ...shards), [null, "1/2", "2/2"]);
  const kept = join(ROOT, "tests/signed/v1/ed25519");
  assert.deepEqual(python("verify_seals", `${kept}.pub`, `${kept}.safetensors`), [null]);
});

test("OpenSSL reads our keys, and we read its keys", async () => {
  using at = scratch();
  const call = commandsIn(at);
  await save(at("m"), { w: noise("U8", [9]) });
  for (
    const [ours, theirs] of [["ed25519", "genpkey -algorithm ed25519"], [
      "ecdsa-p256",
      "ecparam -genkey -name prime256v1",
    ]]
  ) {
    call("tensorfile", `keygen -o ${ours} --algorithm ${ours}`);
    assert.equal(call("openssl", `pkey -in ${ours}.key -pubout`), call("openssl", `pkey -pubin -in ${ours}.pub`));
    call("openssl", `${theirs} -out k.key`);
    call("openssl", "pkey -in k.key -pubout -out k.pub");
    call("tensorfile", "sign m -k k.key --in-place");
    call("tensorfile", "verify m -k k.pub");
  }
});

for (const curve of ["P-256", "P-384", "P-521"]) {
  test(`${curve}: model-signing accepts our bundles, and we accept its bundles`, async () => {
    using at = scratch();
    const call = commandsIn(at);
    call("openssl", `genpkey -algorithm EC -pkeyopt ec_paramgen_curve:${curve} -out k.key`);
    call("openssl", "pkey -in k.key -pubout -out k.pub");
    await save(at("m"), { a: noise("U8", [2500]), b: noise("U8", [5]) }, { maxShardSize: 9 });
    for (const folder of ["a", ".git"]) mkdirSync(at("m", folder));
    for (const name of ["a/é 1.py", "a.b", ".git/HEAD", ".gitattributes"]) writeFileSync(at("m", name), name);
    const theirs = (verb, model, signature, status) =>
      call(
        "model_signing",
        `${verb} key ${model} --signature ${signature} --${verb === "sign" ? "private_key k.key" : "public_key k.pub"}`,
        status,
      );

    call("tensorfile", "sign m -k k.key --detached");
    theirs("verify", "m", "m/model.sig");
    theirs("sign", "m", "m/model.sig");
    call("tensorfile", "verify m -k k.pub");
    if (curve !== "P-256") return;

    call("tensorfile", "sign m/a.b -k k.key --signature ours.sig");
    theirs("verify", "m/a.b", "ours.sig");
    theirs("sign", "m/a.b", "theirs.sig");
    call("tensorfile", "verify m/a.b -k k.pub --signature theirs.sig");
    rmSync(at("m/model.sig"));
    python("sign_in_shards", at("m"), at("k.key"));
    call("tensorfile", "verify m -k k.pub");
    call("tensorfile", "sign m -k k.key --signature ours.sig --force --ignore model.sig");
    appendFileSync(at("m/a/é 1.py"), "!");
    call("tensorfile", "verify m -k k.pub", 1);
    theirs("verify", "m", "ours.sig", 1);
  });
}
