import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { deserialize, open, save, serialize, Tensor } from "../../mod.ts";
import { diff, statistics } from "../../src/ops/mod.ts";
import { openBlob, openRemote, readStream } from "../../src/remote.ts";
import { ignoreRange, serve } from "../server.ts";
import {
  assertSameBytes,
  assertSameTensors,
  counting,
  entry,
  f32,
  noise,
  rawFile,
  scratch,
  SEEDED,
} from "../support.ts";

const TENSORS = {
  big: counting("F32", [1500, 2048]),
  "q.weight": noise("U8", [64, 64]).to("F32").to("F8_E4M3"),
  "q.weight_scale": f32([2, 2], [1, 2, 3, 4]),
  nibbles: noise("F4", [3001, 1024]),
  wide: noise("I64", [3, 70_000]),
  none: noise("F16", [0]),
};
const FILE = serialize(TENSORS, { metadata: { format: "pt" } });
const LOCAL = deserialize(FILE);
const SELECTIONS = [
  {},
  { dtype: "BF16", dequantize: true },
  { names: ["nibbles"], dtype: { nibbles: "F64" } },
  { names: ["big", "wide"], split: { rank: 1, worldSize: 3, axis: 1 }, dtype: "F64" },
  { names: ["big", "wide"], slices: { big: [[null, null, -100], [7, null, 3]], wide: [null, 5] } },
];

async function shardsOf(tensors, maxShardSize) {
  using at = scratch();
  await save(at(), tensors, { maxShardSize });
  return Object.fromEntries(readdirSync(at()).map((name) => [`set/${name}`, readFileSync(at(name))]));
}

for (
  const [kind, fault] of Object.entries({
    "ranges": undefined,
    "no ranges": ignoreRange,
    "no ranges and no length": (exchange) => ignoreRange(Object.assign(exchange, { chunked: true })),
    "ranges that it cuts short": (exchange) => {
      if (!exchange.file) return;
      const first = Number(/\d+/.exec(exchange.headers["content-range"]));
      exchange.body = exchange.body.subarray(0, 300_000);
      exchange.headers["content-range"] = `bytes ${first}-${first + exchange.body.length - 1}/${FILE.length}`;
    },
  })
) {
  test(`from a server with ${kind}, every job gives what it gives locally`, async () => {
    await using server = await serve({ m: FILE }, fault);
    using at = scratch();
    const model = await openRemote(server.url("m"));
    assert.deepEqual([{ ...model.metadata }, [...model.keys()]], [{ format: "pt" }, [...LOCAL.keys()]]);
    for (const options of SELECTIONS) {
      assertSameTensors(await model.read(options), await LOCAL.read(options));
      await save(at("out"), model.select(options));
      assertSameBytes(readFileSync(at("out")), serialize(LOCAL.select(options)));
    }
    assert.deepEqual(await statistics(model), await statistics(LOCAL));
    assert((await diff(model, LOCAL)).equal);
    assert.throws(() => serialize(model), /cannot be read synchronously/);
  });
}

test("a caller's fetch may answer with a byte stream that closes without a word to its reader", async () => {
  const fetch = () => {
    let sent = false;
    const pull = (controller) => {
      if (sent) controller.close();
      else controller.enqueue(FILE.slice());
      sent = true;
    };
    const headers = { "content-length": String(FILE.length) };
    return Promise.resolve(new Response(new ReadableStream({ type: "bytes", pull }), { headers }));
  };
  const model = await openRemote("http://127.0.0.1/m", { fetch, retries: 0, stallMs: 5000 });
  assertSameTensors(await model.read(), await LOCAL.read());
});

test("a job that fetches more than it holds at a time gives what it gives locally", async () => {
  const local = deserialize(serialize({ a: noise("I16", [6000, 8192]), b: noise("U8", [5001, 3001]) }));
  const model = await openBlob(new Blob([serialize(local)]));
  const options = { slices: { a: [null, [1, null]] }, dtype: () => "I32" };
  assert((await diff(model.select(options), local.select(options))).equal);
});

test("any slice and cast of a blob equals the local one", async () => {
  const bytes = serialize({ w: counting("I32", [5, 70, 1100]) });
  const model = await openBlob(new Blob([bytes]));
  const bound = fc.option(fc.integer({ min: -1200, max: 1200 }));
  const step = fc.constantFrom(1, 1, 2, 65, -1, -3);
  await fc.assert(
    fc.asyncProperty(
      fc.array(fc.tuple(bound, bound, step), { maxLength: 3 }),
      fc.constantFrom("I32", "F64", "BF16"),
      async (specs, to) => {
        const options = { slices: { w: specs }, dtype: { w: to } };
        assertSameTensors(await model.read(options), await deserialize(bytes).read(options));
      },
    ),
    SEEDED,
  );
});

test("without ranges, a read or a save is one pass, even of a file in another order", async () => {
  const sizes = { c: 5e6, b: 100, a: 9e6, d: 3e6 };
  const data = noise("U8", [17e6 + 100]).bytes;
  const header = {};
  let end = 0;
  for (const [name, length] of Object.entries(sizes)) {
    header[name] = entry("U8", [length], end, end + length);
    end += length;
  }
  const file = rawFile(header, data);
  await using server = await serve({ m: file, usual: FILE }, ignoreRange);
  using at = scratch();
  const model = await openRemote(server.url("m"));
  const usual = await openRemote(server.url("usual"));
  await save(at("out"), model);
  assertSameTensors(open(at("out")), deserialize(file));
  await model.read();
  await usual.read(SELECTIONS[2]);
  await usual.read(SELECTIONS[3]);
  assert.equal(server.log.filter(({ path }) => path !== "config.json").length, 6);
});

test("a usual header takes one request of under 1 MiB, and any other takes two", async () => {
  const long = serialize({ w: f32([1], [1]) }, { metadata: { note: "x".repeat(5e6) } });
  await using server = await serve({ m: serialize({ big: TENSORS.big }), long });
  await openRemote(server.url("m"));
  assert(server.log.length === 1 && server.sentBytes <= 2 ** 20);
  assert.equal((await openRemote(server.url("long"))).metadata.note.length, 5e6);
  assert.equal(server.log.length, 3);
});

test("near ranges are merged, large ones are split, and far ones fetch nothing between them", async () => {
  const small = Array.from({ length: 3000 }, (_, i) => [`t${i}`, counting("F32", [200])]);
  await using server = await serve({ m: FILE, small: serialize(small) });
  const model = await openRemote(server.url("m"));
  const many = await openRemote(server.url("small"));
  const cost = async (job) => {
    const [requests, bytes] = [server.log.length, server.sentBytes];
    await job();
    return [server.log.length - requests, server.sentBytes - bytes];
  };
  assert((await cost(() => many.read({ dtype: "F16" })))[0] <= 12);
  assert((await cost(() => model.read({ names: ["big"] })))[0] >= 8);
  assert.deepEqual(await cost(() => model.read({ names: ["big"], slices: { big: [[0, null, 500]] } })), [3, 3 * 8192]);
  assert((await cost(() => model.read({ names: ["big"], slices: { big: [null, 0] } })))[0] <= 64);
});

test("shards are opened together, or only those that the names and their scales need", async () => {
  const files = await shardsOf(TENSORS, 1);
  const shards = Object.keys(files).length - 1;
  const allAsked = Promise.withResolvers();
  await using server = await serve(files, async ({ number }) => {
    if (number === shards) allAsked.resolve();
    if (number > 0) await allAsked.promise;
  });
  const index = server.url("set/model.safetensors.index.json");
  assertSameTensors(await (await openRemote(index)).read(), TENSORS);
  assert.equal((await openRemote(server.url("set/"))).size, 6);

  server.log.length = 0;
  const part = await openRemote(index, { names: ["q.weight"] });
  assert.deepEqual([...part.keys()], ["q.weight", "q.weight_scale"]);
  assert.deepEqual(server.log.map(({ path }) => /index|of-|config/.exec(path)[0]), ["index", "of-", "of-", "config"]);
  assert.throws(() => part.select({ dtype: { "q.weight": "F32" } }), { code: "scaled-weight" });
  await assert.rejects(openRemote(index, { names: ["bog"] }), { code: "tensor-not-found" });
  delete files["set/model-00002-of-00005.safetensors"];
  await assert.rejects(openRemote(index), { code: "missing-shard", message: /1 of 5 shards.*00002/ });
});

test("a folder's other usual names are asked for together, once the likeliest is known to be absent", async () => {
  const allAsked = Promise.withResolvers();
  const files = { "d/adapter_model.safetensors": serialize({ w: f32([1], [1]) }) };
  await using server = await serve(files, async ({ number }) => {
    if (number === 5) allAsked.resolve();
    if (number > 0) await allAsked.promise;
  });
  assert.deepEqual([...(await openRemote(server.url("d/"))).keys()], ["w"]);
  assert.equal(server.log.length, 6);
});

test("a shard's name stays a name in its folder, and keeps a folder's token but not an object's signature", async () => {
  const indexOf = (shard) => new TextEncoder().encode(JSON.stringify({ weight_map: { w: shard } }));
  const name = "%2e%2e/a?b#c d";
  const w = serialize({ w: f32([1], [1]) });
  await using server = await serve({
    "x/a.index.json": indexOf(name),
    [`x/${name}`]: w,
    "x/b.index.json": indexOf("../w"),
    w,
  });
  await openRemote(server.url("x/a.index.json?sv=1&sig=2"));
  await openRemote(server.url("x/a.index.json?X-Amz-Signature=2"));
  await openRemote(server.url("x/a.index.json"), { shardUrl: () => server.url("w?own=1") });
  assert.deepEqual([1, 3, 5].map((i) => server.log[i].url.search), ["?sv=1&sig=2", "", "?own=1"]);
  await assert.rejects(openRemote(server.url("x/b.index.json")), { code: "invalid-index" });
});

test("a wrong or damaged file gets the error that it gets locally", async () => {
  const text = (value) => new TextEncoder().encode(value);
  const small = serialize({ w: noise("U8", [2e6]) });
  const files = {
    empty: new Uint8Array(),
    page: text("<!doctype html><title>Sign in</title>"),
    header: small.subarray(0, 20),
    truncated: small.subarray(0, -1),
    trailing: new Uint8Array([...small, 0]),
  };
  for (const fault of [undefined, ignoreRange, (exchange) => ignoreRange(Object.assign(exchange, { chunked: true }))]) {
    await using server = await serve(files, fault);
    for (const [name, bytes] of Object.entries(files)) {
      const { code } = await Promise.try(deserialize, bytes).catch((error) => error);
      await assert.rejects(async () => await (await openRemote(server.url(name))).read(), { code }, name);
      await assert.rejects(openBlob(new Blob([bytes])), { code });
      await assert.rejects(async () => await Array.fromAsync(await readStream(new Blob([bytes]).stream())), { code });
    }
  }
});

test("a stream gives tensor after tensor, reads no further than it must, and is cancelled on a break", async () => {
  let position = 0;
  let cancelled = false;
  const streamOf = (step) =>
    new ReadableStream({
      start() {
        position = 0;
      },
      pull(controller) {
        if (position >= FILE.length) return controller.close();
        position += step;
        controller.enqueue(FILE.subarray(position - step, position));
      },
      cancel() {
        cancelled = true;
      },
    }, { highWaterMark: 0 });
  assertSameTensors(await Array.fromAsync(await readStream(streamOf(4099))), TENSORS);

  const model = await readStream(streamOf(1001));
  assert.deepEqual([model.metadata.format, model.tensors.length, position], ["pt", 6, 1001]);
  for await (const [name, tensor] of model) {
    assert(name === "wide" && tensor instanceof Tensor && position < 1.7e6);
    break;
  }
  assert(cancelled);
  await assert.rejects(readStream(new ReadableStream(), { signal: AbortSignal.timeout(10) }), { name: "TimeoutError" });
});

test("several files are the shards of one model", async () => {
  const files = Object.entries(await shardsOf(TENSORS, "2MB")).filter(([name]) => !name.endsWith(".json"))
    .map(([name, bytes]) => new File([bytes], name));
  assertSameTensors(await (await openBlob(files)).read(), TENSORS);
  await assert.rejects(openBlob([files[0], files[0]]), { code: "duplicate-name" });
});
