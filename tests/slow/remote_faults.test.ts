import assert from "node:assert/strict";
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import { inspect } from "node:util";
import { deserialize, open, save, serialize } from "../../mod.ts";
import { openRemote } from "../../src/remote.ts";
import { withVariables } from "../io/variables.ts";
import { ignoreRange, serve } from "../server.ts";
import { assertSameBytes, assertSameTensors, CLI, counting, noise, runAsync, scratch } from "../support.ts";

const TENSORS = { w: noise("U8", [3e6]) };
const FILE = serialize(TENSORS);
const OTHER = serialize({ w: noise("U8", [3e6]) });
const COMMIT = "a".repeat(40);
const set = (fields) => (exchange) => Object.assign(exchange, fields);
const answer = (status, headers = {}) => (exchange) => Object.assign(exchange, { status, headers, body: undefined });

test("429, 5xx, silence and dropped connections are retried from the byte where they stopped", async () => {
  const faults = [answer(429), answer(503), { cut: 1000 }, { stall: 5000 }, { stall: -1 }, { cut: 0 }];
  await using server = await serve({ m: FILE }, (exchange) => {
    const fault = exchange.number % 2 === 0 && faults[exchange.number / 2 % faults.length];
    if (exchange.number < 12) typeof fault === "function" ? fault(exchange) : Object.assign(exchange, fault);
  });
  assertSameTensors(await (await openRemote(server.url("m"), { stallMs: 400 })).read(), TENSORS);
  const starts = server.log.map(({ request }) => Number(/\d+/.exec(request.range)));
  assert(starts.length > 2 * faults.length && starts.includes(starts[6] + 5000));
  assert.equal(server.sentBytes, FILE.length);
});

test("a pass without ranges starts again after a drop", async () => {
  await using server = await serve({ m: FILE }, (exchange) => {
    ignoreRange(exchange);
    if (exchange.number === 1) exchange.cut = 2e6;
  });
  assertSameTensors(await (await openRemote(server.url("m"))).read(), TENSORS);
  assert.equal(server.log.length, 3);
});

test("Retry-After is waited for, and a server that keeps failing is given up", async () => {
  const times = [];
  await using server = await serve(
    { m: FILE },
    (exchange) => times.push(Date.now()) > 1 || answer(429, { "retry-after": "1" })(exchange),
  );
  await openRemote(server.url("m"));
  assert(times[1] - times[0] >= 1000);
  server.fault = answer(503, { "retry-after": new Date(Date.now() + 36e5).toUTCString() });
  await assert.rejects(openRemote(server.url("m")), { code: "network-error", message: /asks to wait 3\d{3} seconds/ });
  server.fault = answer(500);
  await assert.rejects(openRemote(server.url("m"), { retries: 1 }), { code: "network-error", message: /500 on try 2/ });
});

test("an abort ends a wait for an answer, for bytes, or for the next try", async () => {
  await using server = await serve({ m: FILE });
  const model = await openRemote(server.url("m"));
  for (const fault of [set({ stall: -1 }), set({ stall: 10 }), answer(429, { "retry-after": "300" })]) {
    server.fault = fault;
    await assert.rejects(model.read({ signal: AbortSignal.timeout(100) }), { name: "TimeoutError" });
    await assert.rejects(openRemote(server.url("m"), { signal: AbortSignal.timeout(100) }), { name: "TimeoutError" });
  }
});

test("a file that changes midway is an error, and leaves no output", async () => {
  using at = scratch();
  const byTime = ({ headers, file }) =>
    Object.assign(headers, { etag: undefined, "last-modified": file === FILE ? "a" : "b" });
  const bySize = ({ headers }) => delete headers.etag;
  for (
    const [fault, next] of [[undefined, OTHER], [ignoreRange, OTHER], [byTime, OTHER], [bySize, FILE.subarray(1)], []]
  ) {
    await using server = await serve({ m: FILE }, fault);
    const model = await openRemote(server.url("m"));
    server.files.m = next;
    await assert.rejects(save(at("out"), model), { code: "file-changed" });
    assert.deepEqual(readdirSync(at()), []);
  }
});

test("an answer with other bytes than were asked for is refused", async () => {
  await using server = await serve({ m: FILE });
  const model = await openRemote(server.url("m"), { retries: 0 });
  for (
    const fault of [
      ({ headers, body }) => Object.assign(headers, { "content-range": `bytes 0-${body.length - 1}/${FILE.length}` }),
      ({ headers }) => delete headers["content-range"],
      ({ headers }) => Object.assign(headers, { "content-range": "bytes x" }),
      (exchange) => Object.assign(exchange, { body: exchange.body.subarray(1) }),
      (exchange) => Object.assign(exchange, { chunked: true, body: exchange.body.subarray(1) }),
      (exchange) => Object.assign(exchange, { chunked: true, body: FILE }),
      answer(302, { location: "file:///m" }),
      answer(302, { location: "/m" }),
    ]
  ) {
    server.fault = fault;
    await assert.rejects(model.read(), { code: "network-error" }, String(fault));
  }
});

test("401, 403 and 404 say what to do, and no failure shows a secret", async () => {
  await using server = await serve({ m: FILE });
  const url = server.url("m?name=(1)&X-Amz-Signature=SECRET").replace("//", "//me:SECRET@");
  const cases = [
    [answer(401), "access-denied", /credentials/],
    [answer(403), "access-denied", /expires/],
    [answer(404), "file-not-found", /address/],
    [set({ cut: 0 }), "network-error", /Try again/],
    [(exchange) => Object.assign(exchange, { body: new Uint8Array(exchange.body.length) }), "not-safetensors", /zeros/],
  ];
  for (const [fault, code, advice] of cases) {
    server.fault = fault;
    const error = await openRemote(url, { retries: 0, headers: { "x-key": "SECRET" } }).catch((error) => error);
    assert.equal(error.code, code);
    assert.match(error.message, advice);
    assert.doesNotMatch(inspect(error), /SECRET/);
  }
  assert.equal(server.log[0].request.authorization, `Basic ${btoa("me:SECRET")}`);
  const fetch = (href) => Promise.reject(new TypeError(`error sending request for url (${href})`));
  for (
    const [address, options] of [[url, { fetch }], [url, { headers: { a: "SECRET\0" } }], ["s3://b/k?s=SECRET", {}]]
  ) {
    assert.doesNotMatch(
      inspect(await openRemote(address, { retries: 0, ...options }).then(assert.fail, (error) => error)),
      /SECRET/,
    );
  }
});

/** A Hub whose `main` is `COMMIT`, and whose files are on another host behind addresses that expire. */
async function hubOf(files) {
  const cdn = await serve(files, (exchange) => exchange.url.search === `?t=${cdn.epoch}` || answer(403)(exchange));
  cdn.epoch = 0;
  const hub = await serve({}, (exchange) => {
    const [, revision, path] = /^o\/r\/resolve\/(main|a{40}|refs\/pr\/1)\/(.*)/.exec(exchange.path) ?? [];
    const siblings = Object.keys(files).map((rfilename) => ({ rfilename }));
    const headers = { "x-repo-commit": COMMIT, location: cdn.url(`${path}?t=${cdn.epoch}`) };
    if (exchange.path.startsWith("o/gated/")) answer(403, { "x-error-code": "GatedRepo" })(exchange);
    else if (exchange.request.authorization !== "Bearer hf_SECRET") answer(401)(exchange);
    else if (revision) answer(path in files ? 302 : 404, headers)(exchange);
    else if (!exchange.path.startsWith("api/models/o/r/revision/")) {
      answer(404, { "x-error-code": "RevisionNotFound" })(exchange);
    } else {Object.assign(exchange, {
        status: 200,
        body: new TextEncoder().encode(JSON.stringify({ sha: COMMIT, siblings })),
      });}
  });
  const at = scratch();
  const stack = new AsyncDisposableStack();
  for (const resource of [cdn, hub, at]) stack.use(resource);
  const env = { HF_ENDPOINT: `${hub.origin}/`, HF_HOME: at("home"), HF_TOKEN: "hf_SECRET" };
  stack.use(withVariables(env));
  const cli = async (line, status = 0) => {
    const result = await runAsync([...CLI, ...line.split(" ")], { cwd: at(), env: { ...process.env } });
    assert.equal(result.status, status, `${line}: ${result.stdout} ${result.stderr}`);
    assert.doesNotMatch(result.stdout + result.stderr, /SECRET|tensorfile-\w{6}\b/);
    return result.stdout + result.stderr;
  };
  return Object.assign(stack, { hub, cdn, at, cli });
}

test("the Hub: its token stays at home, its commit is pinned, and an expired redirect is renewed", async () => {
  await using world = await hubOf({ "model.safetensors": FILE });
  const { hub, cdn } = world;
  const model = await openRemote("hf://o/r", { headers: { "x-key": "SECRET" } });
  await model.read();
  const resolves = () => hub.log.filter(({ path }) => path.endsWith("/model.safetensors")).length;
  assert.equal(resolves(), 1);
  cdn.epoch++;
  assertSameTensors(await model.read(), TENSORS);
  assert(resolves() === 2 && hub.log.slice(1).every(({ path }) => path.includes(COMMIT)));
  assert(hub.log.every(({ request }) => request.range === undefined), "the CDN's address would be bound to a range");
  assert.doesNotMatch(JSON.stringify(cdn.log.map(({ request }) => request)), /SECRET/);

  for (
    const address of [
      "hf://o/r@refs/pr/1/model.safetensors",
      hub.url("o/r/blob/main/model.safetensors"),
      hub.url("o/r"),
      hub.url("o/r/resolve/refs/pr/1/model.safetensors"),
      hub.url("o/r/tree/refs%2Fpr%2F1"),
      "https://hf.co/o/r/blob/refs/pr/1/model.safetensors",
      "hf.co/o/r",
    ]
  ) {
    assert.equal((await openRemote(address)).size, 1);
  }
  await openRemote(cdn.url("model.safetensors?t=1"));
  assert.equal(cdn.log.at(-1).request.authorization, undefined);
  await assert.rejects(openRemote("hf://o/gated"), { code: "access-denied", message: /accept its terms/ });
  await assert.rejects(openRemote("hf://o/r@nope"), { code: "file-not-found", message: /no such revision/ });
  await assert.rejects(openRemote("hf://o/r/../x.safetensors"), TypeError);

  delete process.env.HF_TOKEN;
  await assert.rejects(openRemote("hf://o/r"), { code: "access-denied", message: /HF_TOKEN/ });
  mkdirSync(world.at("home"));
  writeFileSync(world.at("home/token"), "hf_SECRET\r\n");
  assert.equal((await openRemote("hf://o/r")).size, 1);
});

test("on the Hub, a folder with one model opens, and one with several lists them", async () => {
  await using _ = await hubOf({ "unet/diffusion_pytorch_model.safetensors": FILE, "lora/cat.safetensors": FILE });
  for (const folder of ["unet", "lora/"]) assert.equal((await openRemote(`hf://o/r/${folder}`)).size, 1);
  await assert.rejects(openRemote("hf://o/r"), { code: "ambiguous-folder", message: /unet\/.*lora\/cat/ });
  await assert.rejects(openRemote("hf://o/r/vae"), { code: "file-not-found" });
});

test("every command that reads a model takes a URL", async () => {
  const file = serialize({ a: counting("F32", [4, 6]), b: counting("F32", [8]) }, { metadata: { format: "pt" } });
  const npy = Uint8Array.from(
    "\x93NUMPY\x01\0\x36\0{'descr': '|u1', 'fortran_order': False, 'shape':(2,)}\x01\x02",
    (c) => c.charCodeAt(0),
  );
  const files = { "model.safetensors": file, "x/w.npy": npy, "x/long.safetensors": new Uint8Array([...file, 0]) };
  await using world = await hubOf(files);
  const { cli, at } = world;
  await using plain = await serve(files);
  const url = plain.url("model.safetensors?sig=SECRET");
  const outputs = await Promise.all([
    `inspect ${url}`,
    `validate ${url} --values`,
    `show hf://o/r b`,
    `stats ${url}`,
    `diff ${url} hf://o/r`,
    `meta ${url}`,
    `hash ${url}`,
    `load ${url} --check`,
    `audit ${url}`,
    `cast ${url} -t F16 -o cast`,
    `merge ${url} -o merged`,
    `shard ${url} --max-shard-size 1 -o shards`,
    `extract ${url} --rank 1 --world-size 2 --axis a=1 -o rank`,
    `sign ${url} --checksums -o sealed`,
    `repair hf://o/r/x/long.safetensors -o mended`,
    `convert hf://o/r/x -o converted`,
  ].map((line) => cli(line)));
  assert.match(outputs[0], /model\.safetensors: 2 tensors/);
  assert.match(outputs[14], /hf:\/\/o\/r\/x\/long\.safetensors": dropped 1 trailing/);
  for (const name of ["merged", "mended"]) assertSameBytes(readFileSync(at(name)), file);
  assertSameTensors(open(at("rank")), await deserialize(file).read({ slices: { a: [null, [3, 6]] } }));
  assert(open(at("converted")).size === 1 && existsSync(at("shards/model.safetensors.index.json")));
  files.sealed = readFileSync(at("sealed"));
  assert.match(await cli(`verify ${plain.url("sealed")} --checksums`), /^ok/);
  await cli(`meta ${url} --set a=b --in-place`, 2);
  await cli(`inspect ${url} ${url}`, 2);
  assert.match(await cli(`inspect ${plain.url("nope?sig=SECRET")}`, 1), /file-not-found/);
});

test("a validator that vanishes or appears is a change, and a coding that means nothing is none", async () => {
  const DATE = "Fri, 01 Jan 2027 00:00:00 GMT";
  const outcome = async (first, later) => {
    await using server = await serve(
      { m: FILE },
      ({ number, headers }) => Object.assign(headers, number === 0 ? first : later),
    );
    return await (await openRemote(server.url("m"))).read().then(() => "read", ({ code }) => code);
  };
  const dated = { etag: undefined, "last-modified": DATE };
  const bare = { etag: undefined };
  for (
    const [first, later] of [[{}, bare], [{ "last-modified": DATE }, dated], [dated, bare], [dated, {}], [bare, {}]]
  ) {
    assert.equal(await outcome(first, later), "file-changed");
  }
  for (const headers of [dated, bare, { "content-encoding": "" }, { "content-encoding": "aws-chunked" }]) {
    assert.equal(await outcome(headers, headers), "read");
  }
});

test("the Hub's RateLimit says how long to wait", async () => {
  await using world = await hubOf({ "model.safetensors": FILE });
  world.hub.fault = answer(429, { ratelimit: '"api";r=9;t=5, "resolvers";r=0;t=400' });
  await assert.rejects(openRemote("hf://o/r"), {
    code: "network-error",
    message: /on try 1. It asks to wait 400 seconds/,
  });
});

test("a folder that open() calls ambiguous is ambiguous on the web, and a gate there sees all of it", async () => {
  const files = { "model.safetensors": FILE, "adapter_model.safetensors": FILE, "one/vae/x.safetensors": FILE };
  await using world = await hubOf(files);
  await using server = await serve(files);
  for (const address of ["hf://o/r", "hf://o/r/one", server.url("")]) {
    await assert.rejects(openRemote(address), { code: "ambiguous-folder" });
  }

  await world.cli("keygen -o k");
  await world.cli("sign hf://o/r/model.safetensors -k k.key -o signed");
  Object.assign(files, {
    "s/model.safetensors": readFileSync(world.at("signed")),
    "s/config.json": new TextEncoder().encode("{}"),
  });
  for (const gate of ["verify", "audit"]) {
    assert.match(await world.cli(`${gate} hf://o/r/s -k k.pub`, 1), /"config.json"/);
  }
  assert.match(await world.cli(`verify ${server.url("s/")} -k k.pub`, 1), /does not say which files/);
  for (const input of ["hf://o/r/s/model.safetensors", `${server.url("s/")} --only-weights`]) {
    await world.cli(`verify ${input} -k k.pub`);
  }
});
