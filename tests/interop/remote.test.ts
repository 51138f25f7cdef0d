import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { parseSafetensorsMetadata } from "@huggingface/hub";
import { AwsClient } from "aws4fetch";
import { open, save } from "../../mod.ts";
import { openRemote } from "../../src/remote.ts";
import { realModel } from "../../tools/peers.ts";
import { S3_KEYS, startNginx, startS3 } from "../../tools/servers.ts";
import { assertSameBytes, assertSameTensors, CLI, runAsync, scratch } from "../support.ts";
import { MINI } from "./support.ts";

test("from nginx, with ranges and without, a real model reads as it does locally", async () => {
  const folder = realModel(MINI);
  const options = { dtype: "BF16", split: { rank: 1, worldSize: 2, axis: 1 } };
  await using nginx = await startNginx(folder);
  for (const path of ["model.safetensors", "whole/model.safetensors"]) {
    const model = await openRemote(`${nginx.origin}/${path}`);
    assertSameTensors(await model.read(), open(folder));
    assertSameTensors(await model.read(options), await open(folder).read(options));
  }
});

test("four processes fetch little more than the model between them, and their parts rebuild it", async () => {
  using at = scratch();
  const folder = realModel("openai-community/gpt2");
  const ranks = ["0", "1", "2", "3"];
  await using nginx = await startNginx(folder);
  const results = await Promise.all(
    ranks.map((rank) =>
      runAsync([
        ...CLI,
        "extract",
        `${nginx.origin}/model.safetensors`,
        "--rank",
        rank,
        "--world-size",
        "4",
        "-o",
        at(rank),
      ])
    ),
  );
  for (const { status, stderr } of results) assert.equal(status, 0, stderr);
  const ratio = nginx.sentBytes() / statSync(join(folder, "model.safetensors")).size;
  const parts = ranks.map((rank) => open(at(rank)));
  assert(ratio >= 1 && ratio <= 1.05, `they fetched ${ratio} times the model`);
  for (const [name, { bytes }] of open(folder)) {
    assertSameBytes(Buffer.concat(parts.map((part) => part.get(name).bytes)), bytes, name);
  }
});

test("from an S3 store, presigned URLs and signed requests read shards, and a replaced object is noticed", async () => {
  using at = scratch();
  await using s3 = await startS3();
  const client = new AwsClient({ ...S3_KEYS, service: "s3", region: "us-east-1", retries: 12 });
  const local = open(realModel(MINI));
  const put = async (name, body) => {
    const response = await client.fetch(`${s3.origin}/models${name}`, { method: "PUT", body });
    assert(response.ok, await response.text());
  };
  const presign = async (name) => (await client.sign(`${s3.origin}/models/${name}`, { aws: { signQuery: true } })).url;
  await save(at(), local, { maxShardSize: "50MB" });
  await put("");
  const names = readdirSync(at()).sort();
  const urls = new Map();
  for (const name of names) {
    await put(`/${name}`, readFileSync(at(name)));
    urls.set(name, await presign(name));
  }

  const index = urls.get("model.safetensors.index.json");
  assertSameTensors(await (await openRemote(index, { shardUrl: (shard) => urls.get(shard) })).read(), local);
  assertSameTensors(await (await openRemote(index.split("?")[0], { fetch: client.fetch.bind(client) })).read(), local);
  await assert.rejects(openRemote(index), { code: "access-denied", message: /one object only/ });
  const forged = await openRemote(urls.get(names[0]).replace("X-Amz-Signature=", "$&00")).then(
    assert.fail,
    (error) => error,
  );
  assert(forged.code === "access-denied" && !forged.message.includes("X-Amz"));

  const first = await openRemote(urls.get(names[0]));
  await put(`/${names[0]}`, readFileSync(at(names[0])).fill(0, 4e7));
  await assert.rejects(first.read(), { code: "file-changed" });
});

/** `@huggingface/hub` insists on an ETag, which some mirrors leave out of their answers to ranges. */
async function fetchWithTag(...args) {
  const response = await fetch(...args);
  const headers = new Headers(response.headers);
  if (!headers.has("etag")) headers.set("etag", '"none"');
  return new Response(response.body, { status: response.status, headers });
}

test("a model on huggingface.co has the header that @huggingface/hub finds, and the bytes of its download", async () => {
  const repo = "openai-community/gpt2";
  const model = await openRemote(`hf://${repo}`);
  const { header: { __metadata__, ...entries } } = await parseSafetensorsMetadata({
    repo,
    path: "model.safetensors",
    fetch: fetchWithTag,
  });
  assert.deepEqual({ ...model.metadata }, __metadata__);
  assert.deepEqual(
    Array.from(model.keys(), (name) => model.info(name)).map((
      { name, dtype, shape, byteLength },
    ) => [name, dtype, shape, byteLength]),
    Object.entries(entries).map((
      [name, { dtype, shape, data_offsets: [start, end] }],
    ) => [name, dtype, shape, end - start]),
  );
  const options = { names: ["wte.weight", "ln_f.bias"], slices: { "wte.weight": [[-3, null]] } };
  assertSameTensors(await model.read(options), await open(realModel(repo)).read(options));
});
