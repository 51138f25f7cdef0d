import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { generateKeys, sign } from "../../src/integrity/mod.ts";
import { SAMPLES } from "../blobs.ts";
import { serve } from "../server.ts";
import { counting, flipped, IS_DENO, ROOT, scratch, succeed, valuesOf } from "../support.ts";
import { allowPages, launch, withPage } from "./browser_support.ts";

const encode = (text) => new TextEncoder().encode(text);
const SIGNED = join(ROOT, "tests/signed/v1");
const TENSORS = { a: counting("F32", [300_000]), b: counting("F32", [300_000]) };
/** What the page has beside the library. `outcome` gives an error as data. */
const SCRIPT = `import * as library from "/library.js";
  Object.assign(globalThis, library, {
    blobAt: async (url) => await (await fetch(url)).blob(),
    valuesOf: async (model, name, options) => [...(await model.read({ names: [name], ...options })).get(name).to("F64").data],
    outcome: (work) => Promise.try(work).catch((error) => [error.name, error.code, error.message].join(" ")),
  });`;

test("in Chromium", { skip: !IS_DENO }, async (t) => {
  // Left to itself, Bun would put in polyfills.
  const bundle = succeed([
    join(ROOT, "node_modules/.bin/bun"),
    "build",
    "src/browser.ts",
    "--target=browser",
    "--external=node:*",
  ], {
    cwd: ROOT,
  });
  assert.doesNotMatch(bundle, /^import |\bimport\(|\brequire\(/m);
  const files = {
    "app/page.html": encode('<link rel="icon" href="data:,"><script type="module" src="/page.js"></script>'),
    "page.js": encode(SCRIPT),
    "library.js": encode(bundle),
    "models/model.safetensors": serialize(TENSORS),
  };
  await using server = await serve(files, ({ path, url, headers }) => {
    headers["content-type"] = { html: "text/html", js: "text/javascript" }[path.split(".").at(-1)];
    headers["content-security-policy"] = url.searchParams.get("policy") ?? undefined;
  });
  // The same server under another name, whose pages are not a secure context and so lack WebCrypto.
  await using browser = await launch("--host-resolver-rules=MAP plain.test 127.0.0.1", "--no-proxy-server");
  const home = server.url("app/page.html");
  const step = (name, use, url = home) => t.test(name, () => withPage(browser, { url }, use));

  await step("relative and blob: URLs work", async (page) => {
    const results = await page.evaluate(async () => {
      const urls = [
        "../models/model.safetensors",
        "/models/",
        URL.createObjectURL(await blobAt("/models/model.safetensors")),
      ];
      const models = await Promise.all(urls.flatMap((url) => [openRemote(url), openModel(url)]));
      return await Promise.all(models.map((model) => valuesOf(model, "b", { slices: { b: [[-2, null]] } })));
    });
    assert.deepEqual(results, Array(6).fill([299_998, 299_999]));
  });

  await step("a repository of the Hub opens, in any format", async (page) => {
    files["o/r/resolve/main/m.gguf"] = SAMPLES.GGUF["m.gguf"];
    files["api/models/o/r/revision/main"] = encode('{"siblings": [{"rfilename": "m.gguf"}]}');
    const values = await page.evaluate(async () => {
      const local = (url, init) => fetch(new URL(url).pathname, init);
      return await valuesOf(await openModel("hf://o/r", { fetch: local, skipUnsupported: true }), "w");
    });
    assert.deepEqual(values, [0, 1, 2, 3, 4, 5]);
  });

  await step("checkpoints and GGUF open from blobs, and damage is refused", async (page) => {
    for (const [kind, sample] of Object.entries(SAMPLES)) {
      Object.assign(files, sample);
      const values = await page.evaluate(async (paths) => {
        const blobs = await Promise.all(paths.map(async (path) => [path, await blobAt(`/${path}`)]));
        const all = await (await openModel(blobs, { dequantize: true })).read();
        return [...all.get("w").data];
      }, Object.keys(sample));
      assert.deepEqual(values, [0, 1, 2, 3, 4, 5], kind);
    }
    files.damaged = flipped(SAMPLES["a PyTorch zip"]["m.pt"], 400_000);
    const damaged = await page.evaluate(() =>
      outcome(async () => await (await openModel(await blobAt("/damaged"))).read())
    );
    assert.match(damaged, /^TensorfileError corrupt-checkpoint .* fails its CRC/);
  });

  await step("verified() passes what a key has signed, and nothing else", async (page) => {
    using at = scratch();
    const lastOf = (path, key, name = "b") =>
      page.evaluate(async ([path, key, name]) => {
        const models = [await openRemote(path), await openBlob(await blobAt(path))];
        const read = async (model) => (await valuesOf(await verified(model, { key }), name)).at(-1);
        return await Promise.all(models.map((model) => outcome(() => read(model))));
      }, [path, key, name]);
    const refuses = async (results, pattern) => (await results).forEach((result) => assert.match(result, pattern));
    for (const algorithm of ["ecdsa-p256", "ed25519"]) {
      const { privateKey, publicKey } = generateKeys(algorithm);
      await sign(at("m.safetensors"), TENSORS, { key: privateKey });
      const file = readFileSync(at("m.safetensors"));
      files.signed = file;
      files.data = flipped(file, file.length - 1);
      files.header = flipped(file, file.indexOf('"a"') + 1, 1);
      assert.deepEqual(await lastOf("/signed", publicKey), [299_999, 299_999]);
      assert.deepEqual(await lastOf("/data", publicKey, "a"), [299_999, 299_999]);
      await refuses(lastOf("/data", publicKey), /^TensorfileError integrity .* changed in the tensor "b"/);
      await refuses(lastOf("/header", publicKey), /integrity .* signature does not match/);
      await refuses(lastOf("/signed", generateKeys(algorithm).publicKey), /integrity .* was signed with the key/);
      await refuses(lastOf("/models/model.safetensors", publicKey), /integrity .* not signed/);
    }
    // The samples that every release must verify.
    for (const name of readdirSync(join(SIGNED, "ecdsa-p256"))) {
      files[`set/${name}`] = readFileSync(join(SIGNED, "ecdsa-p256", name));
    }
    using set = open(join(SIGNED, "ecdsa-p256"));
    const [name] = set.keys();
    const key = readFileSync(join(SIGNED, "ecdsa-p256.pub"), "utf8");
    const values = await page.evaluate(
      async ([key, name]) => await valuesOf(await verified(await openRemote("/set/"), { key }), name),
      [key, name],
    );
    assert.deepEqual(values, valuesOf(set.get(name)));
  });

  await step("verified() says that it needs a secure context", async (page) => {
    const result = await page.evaluate(() =>
      outcome(async () => await verified(await openRemote("/models/"), { checksums: true }))
    );
    assert.match(result, /^TensorfileError .* only to pages on https: or localhost/);
  }, home.replace("127.0.0.1", "plain.test"));

  await step("a server without CORS is told from one that is down, and from a passing failure", async (page) => {
    await using other = await serve({ m: files["models/model.safetensors"] });
    const open = (retries) =>
      page.evaluate(([url, retries]) => outcome(async () => (await openRemote(url, { retries })).size), [
        other.url("m"),
        retries,
      ]);
    assert.match(await open(6), /network-error .* does not let this page read .* Access-Control-Allow-Origin\.$/);
    other.fault = (exchange) => {
      if (exchange.number === 3) exchange.status = 502;
      else allowPages(exchange);
    };
    assert.equal(await open(0), 2);
    await page.context().setOffline(true);
    assert.match(await open(0), /network-error .* cannot be reached/);
  });

  const advice = /^TensorfileError wasm-unavailable .* 'wasm-unsafe-eval' to its script-src/;
  for (const [sources, expected] of [["'self'", advice], ["'self' 'wasm-unsafe-eval'", /^F16$/]]) {
    await step(`with script-src ${sources}, copying works, and a cast works or says what to allow`, async (page) => {
      files.many = serialize(Array.from({ length: 6000 }, (_, i) => [`tensor.${i}`, counting("U8", [1])]));
      const [sizes, ...casts] = await page.evaluate(async () => {
        const model = await openRemote("/models/");
        const all = await model.read();
        const many = deserialize(await (await blobAt("/many")).bytes());
        return [
          [all.size, many.size],
          await outcome(() => all.get("a").slice([0, 9]).to("F16").dtype),
          await outcome(async () => (await model.read({ dtype: "F16", saturate: true })).get("a").dtype),
        ];
      });
      assert.deepEqual(sizes, [2, 6000]);
      for (const cast of casts) assert.match(cast, expected);
    }, `${home}?policy=script-src ${sources}`);
  }
});
