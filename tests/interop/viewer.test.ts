import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { save, serialize, Tensor } from "../../mod.ts";
import { realModel } from "../../tools/peers.ts";
import { startNginx } from "../../tools/servers.ts";
import { SAMPLES } from "../blobs.ts";
import { checkpoint, dict, tensor } from "../checkpoints.ts";
import { ignoreRange, serve } from "../server.ts";
import { entry, f32, filled, IS_DENO, rawFile, workplace } from "../support.ts";
import { allowPages, launch, withPage } from "./browser_support.ts";
import { makeQuantizedModels, QUANTIZED_JOBS } from "./viewer_quantized.ts";
import { buildViewer, SCREENS, VIEWER, visitor } from "./viewer_support.ts";

const MARKUP = "<img src=x onerror=document.title='owned'>";
const LARGE = 5_000_000;

async function makeFiles(at) {
  // The greatest value, the NaN and the least value are each in a piece of their own.
  const values = new Float32Array(LARGE).map((_, i) => Math.sin(i) + Math.sin(i * i) + Math.cos(i / 7));
  Object.assign(values, { 2_500_000: 17.1, [LARGE - 2]: NaN, [LARGE - 1]: -Infinity, 1_000_000: -9.5 });
  const large = new Tensor("F32", [1000, 5000], values);
  const keys = Array.from({ length: 1500 }, (_, i) => [`key${i}`, "x"]);
  at.put({
    "large.safetensors": serialize({ large, tail: new Tensor("U8", [3], Uint8Array.of(1, 2, 3)) }),
    "a.safetensors": serialize(filled(1, 300), {
      metadata: { card: "one\ntwo\r\n\tthree", long: `${"word ".repeat(5000)}END`, ...Object.fromEntries(keys) },
    }),
    "b.safetensors": serialize({
      ids: new Tensor("I64", [3], BigInt64Array.of(2n ** 63n - 1n, -(2n ** 53n) - 1n, 0n)),
      tokens: new Tensor("I32", [2], Int32Array.of(50_257, 1001)),
      [MARKUP]: f32([4], [1, 1, 3, NaN]),
      "q.weight": f32([256, 256], Array(65_536).fill(2)).to("F8_E4M3"),
      "q.weight_scale_inv": f32([2, 2], [1, 2, 3, 4]),
    }, { metadata: { [MARKUP]: `${MARKUP}\u202e` } }),
    "crowd.safetensors": rawFile(
      Object.fromEntries(
        Array.from({ length: 100_000 }, (_, i) => [`experts.${i}.weight`, entry("U8", [1], i, i + 1)]),
      ),
      100_000,
    ),
    ...SAMPLES.GGUF,
    ...SAMPLES["a PyTorch zip"],
  });
  await save(at("set/"), filled(1), { maxShardSize: 8 });
  const names = ["a.layernorm.weight", "h.0.norm.weight", "Norm.weight", "norm.weight"];
  at.put({
    "names.safetensors": serialize(names.map((name) => [name, f32([1], [0])])),
    "cache/blobs/1234": serialize(filled(1)),
    "cache/refs/main": "abc",
  });
  mkdirSync(at("cache/snapshots/abc"), { recursive: true });
  symlinkSync("../../blobs/1234", at("cache/snapshots/abc/model.safetensors"));
  at.put({ "set/config.json": "{}", "set/.git/model.safetensors": "" });
  return large.stats();
}

const JOBS = {
  async "a local tensor is measured whole, with progress"({ page, user, expected }) {
    await user.pick("large.safetensors");
    await page.evaluate(() => {
      const values = document.getElementById("values");
      const seen = new Set();
      globalThis.seen = seen;
      new MutationObserver(() => seen.add(values.querySelector(".activity span")?.textContent))
        .observe(values, { subtree: true, childList: true });
    });
    await user.press("large F32");
    const { Mean, Std, ...facts } = await user.facts();
    assert.deepEqual(facts, { Min: "-9.5", Max: "17.1", NaN: "1", Infinite: "1", Zero: "0" });
    assert.deepEqual([+Mean, +Std], [expected.mean, expected.std].map((value) => +value.toPrecision(6)));
    const bars = await page.locator(".bars > div").evaluateAll((bars) => bars.map(({ title }) => title));
    assert.equal(bars.reduce((sum, title) => sum + parseInt(title.replaceAll(",", "")), 0), LARGE - 2);
    assert.deepEqual([bars[0], bars.at(-1)], ["1 value from -9.5", "1 value from 17"]);
    assert((await page.evaluate(() => [...seen])).includes("Measuring: 8.39 MB of 20.0 MB"));
    await user.look("measured");
  },

  async "a remote tensor is downloaded only when asked for"({ user, nginx }) {
    const before = nginx.sentBytes();
    await user.visit(`${nginx.origin}/model.safetensors?token=secret`);
    await user.see("160 tensors, 137,022,720 parameters, 548 MB");
    assert.equal(await user.text("#name"), `${nginx.origin}/model.safetensors`);
    for (const step of [/^h \d+ tensors/, /^2 \d+ tensors/, /^mlp /, /^c_fc /]) await user.open(step);
    await user.press("weight F32 [768, 3072]");
    await user.see("downloads 9.44 MB");
    assert(nginx.sentBytes() - before <= 2 ** 20);
    await user.look("cost");
    await user.press("Download and measure");
    await user.see("Measured all 2,359,296 values");
    assert(nginx.sentBytes() - before <= 2 ** 20 + 4 * 2_359_296);
    await user.look("remote");
    await user.visit(`${nginx.origin}/config.json`);
    await user.see("not a safetensors file: it is JSON");
  },

  async "several files follow the rule for folders"({ page, user, at }) {
    const all = readdirSync(at("set")).filter((name) => name.startsWith("model")).sort().map((name) => `set/${name}`);
    for (
      const [open, expected] of [
        [() => user.drop("set"), "3 tensors"],
        [() => user.pick(all[0], all[2]), /lack "model-00002-of-00003/],
        [() => user.pick("set/"), "3 tensors"],
        [() => user.drop(...all.slice(1)), /lacks 1 of 3 shards: "model-00001/],
        [() => user.pick(...all.slice(0, 3)), "3 tensors"],
        [
          () => user.drop("a.safetensors", "b.safetensors"),
          /choose one of its models: "a.safetensors", "b.safetensors"/,
        ],
        [() => user.drop(all[0]), "only one shard"],
        [() => user.drop("empty"), "shows no files in that folder"],
        [() => user.pick(...all, "b.safetensors"), 'Did not read "b.safetensors"'],
      ]
    ) {
      await open();
      await user.see(expected);
      if (expected instanceof RegExp) assert(await page.locator("main").isHidden());
    }
    await user.look("folder");
  },

  async "a folder can be dropped on a page that a server gave"({ page, user }) {
    await using server = await serve({ page: readFileSync(new URL(VIEWER)) });
    await page.goto(server.url("page"));
    await user.drop("set");
    await user.see("3 tensors");
    await user.drop("cache/snapshots/abc");
    await user.see("does not follow symbolic links");
  },

  async "a folder of links is explained, and the links themselves open"({ page, user }) {
    for (const open of [() => user.drop("cache/snapshots/abc"), () => user.drop("cache"), () => user.pick("cache/")]) {
      await page.reload();
      await open();
      await user.see("does not follow symbolic links");
    }
    await user.look("links");
    await user.drop("cache/snapshots/abc/model.safetensors");
    await user.see("3 tensors");
  },

  async "a folder that the browser withholds is called that"({ page, user }) {
    await page.evaluate(() => {
      DataTransferItem.prototype.getAsFileSystemHandle = () => Promise.reject(new DOMException("", "AbortError"));
    });
    await user.drop("set");
    await user.see("did not let this page read that folder");
  },

  async "an exact name comes first in the search"({ page, user }) {
    await user.pick("names.safetensors");
    await page.getByLabel("Search").fill("norm.weight");
    assert.deepEqual(await page.locator(".tensor > span").allInnerTexts(), [
      "norm.weight",
      "Norm.weight",
      "h.0.norm.weight",
      "a.layernorm.weight",
    ]);
  },

  async "an error names no option and no flag"({ user, at }) {
    at.put({ "twice.pt": checkpoint(dict({ "a.b": tensor(), a: dict({ b: tensor() }) })) });
    await user.pick("twice.pt");
    await user.see("two paths");
    assert.match(await user.text("#status"), /give the name "a\.b"\.$/);
  },

  async "a server without CORS is called that"({ user, file }) {
    await using server = await serve({ m: file });
    await user.visit(server.url("m"));
    await user.see("does not let this page read the answer (CORS)");
    assert.doesNotMatch(await user.text("#status"), /later/);
    await user.look("cors");
  },

  async "a 429 is counted down, and can be cancelled"({ user, file }) {
    await using server = await serve({ m: file }, (exchange) => {
      if (exchange.number < 2) {
        Object.assign(exchange, { status: 429, headers: { "retry-after": exchange.number ? "0" : "90" } });
      }
      allowPages(exchange);
    });
    await user.visit(server.url("m"));
    await user.see(/the server answered 429\. Trying again in \d\d s/);
    await user.look("waiting");
    await user.press("Cancel");
    await user.see("Cancelled");
    await user.press("Open");
    await user.see("2 tensors");
    assert.equal(await user.text("#status"), "");
  },

  async "a server that ignores ranges is named, with the cost and the progress"({ user, file }) {
    await using server = await serve({ m: file }, (exchange) => {
      ignoreRange(exchange);
      allowPages(exchange);
      if (exchange.number === 1) exchange.stall = 10e6;
    });
    await user.visit(server.url("m"));
    await user.see("This server ignores ranges");
    await user.press("tail");
    await user.see("downloads 20.0 MB");
    await user.press("Download and measure");
    await user.see(/ignores ranges, so the file is read from its start: [\d.]+ MB of 20\.0 MB/);
    await user.look("no-ranges");
    await user.press("Cancel");
    await user.press("Download and measure");
    assert.equal((await user.facts()).Max, "3");
  },

  async "details stay in view, and metadata is all there, line by line"({ page, user }) {
    await user.pick("a.safetensors");
    await user.press("t199 ");
    await user.see("Measured");
    for (const selector of ["#chosen", ".facts", "[aria-current]"]) assert(await user.isInView(selector), selector);
    await user.look("far-down");
    await user.press("Metadata 1,502");
    assert(await user.isInView(".entry:first-child b"));
    await page.getByLabel("Search").fill("card");
    assert.equal(await user.text(".value"), "one\ntwo\n\tthree");
    await page.getByLabel("Search").fill("end");
    await user.press("Show more (24,003 characters left)");
    assert((await user.text(".value")).endsWith("word END"));
    await page.getByLabel("Search").fill("");
    await user.look("metadata");
    for (let left = 1302; left > 0; left -= 200) await user.press(`Show more (${left.toLocaleString("en")} left)`);
    assert.equal(await page.locator(".entry").count(), 1502);
    assert(await user.isInView(".facts"));
  },

  async "the open model is named, and a file can be picked again"({ page, user, at, nginx }) {
    await user.visit(`${nginx.origin}/model.safetensors`);
    await user.see("160 tensors");
    for (const count of [4, 5]) {
      writeFileSync(at("again.safetensors"), serialize(filled(count, count)));
      await user.pick("again.safetensors");
      await user.see(`${count} tensors`);
      assert(await page.locator("aside").isHidden());
      await user.press("t0");
      assert.equal((await user.facts()).Max, `${count}`);
    }
    const names = async () => [
      await page.getByLabel("Address").inputValue(),
      await page.title(),
      await page.locator("#name").textContent(),
    ];
    assert.deepEqual(await names(), ["", "again.safetensors · tensorfile viewer", "again.safetensors"]);
    assert.equal(await page.locator("#files").inputValue(), "");
    await user.drop("set/config.json");
    await user.see("it is JSON");
    assert.deepEqual(await names(), ["", "tensorfile viewer", ""]);
  },

  async "integers are exact, and text stays text"({ page, user }) {
    await user.drop("b.safetensors");
    for (
      const [name, ...range] of [["tokens", "1,001", "50,257"], ["weight scaled F8", "2", "8"], ["<img", "1", "3"], [
        "ids",
        "-9,007,199,254,740,993",
        "9,223,372,036,854,775,807",
      ]]
    ) {
      if (name === "weight scaled F8") await user.open(/^q /);
      await user.press(name);
      const { Min, Max } = await user.facts();
      assert.deepEqual([Min, Max], range);
    }
    await user.look("integers");
    await user.press("Metadata");
    assert.equal(await user.text(".entry:last-child"), `${MARKUP}\n${MARKUP}\\u202e`);
    assert.deepEqual([await page.locator("img").count(), await page.title()], [0, "b.safetensors · tensorfile viewer"]);
  },

  async "GGUF and checkpoints are shown"({ user }) {
    await user.drop("m.pt");
    await user.press("w F32");
    assert.equal((await user.facts()).Max, "5");
    await user.drop("m.gguf");
    await user.press("q Q8_0 [2, 32] · 68 B");
    await user.see("Measured all 64 dequantized values");
    await user.see("Quantized: Q8_0 (1 weight)");
    await user.press("Metadata");
    await user.see("9223372036854775809");
    await user.look("gguf");
  },

  async "100,000 tensors can be searched and walked by keyboard"({ page, user }) {
    const focused = () => page.evaluate(() => document.activeElement.textContent);
    const keys = async (...all) => {
      for (const key of all) await page.keyboard.press(key);
    };
    await user.pick("crowd.safetensors");
    await user.see("Show more (99,800 left)");
    await keys("/", "ArrowDown", "ArrowDown", "ArrowDown");
    assert.match(await focused(), /^1\.weight/);
    await keys("/", ..."9999 WEIGHT", "Enter");
    await user.see("Tensors 19");
    assert.equal(await user.text("#chosen"), "experts.9999.weight");
    await keys("ArrowDown", "Enter");
    assert.deepEqual([await user.text("#chosen"), (await user.facts()).Max], ["experts.19999.weight", "7"]);
    await user.look("search");
    await keys("Escape");
    assert(await page.locator("aside").isHidden());
    assert.match(await focused(), /^experts\.19999/);
    assert(await page.locator("*").count() < 2000);
  },
};

test("the viewer", { skip: !IS_DENO }, async (t) => {
  using at = workplace();
  buildViewer();
  const expected = await makeFiles(at);
  await makeQuantizedModels(at);
  const file = readFileSync(at("large.safetensors"));
  mkdirSync(at("empty"));
  await using nginx = await startNginx(realModel("openai-community/gpt2"));
  await using browser = await launch();
  for (const [screen, viewport] of Object.entries(SCREENS)) {
    for (const [name, job] of Object.entries({ ...JOBS, ...QUANTIZED_JOBS })) {
      await t.test(`on a ${screen}, ${name}`, () =>
        withPage(
          browser,
          { url: VIEWER, viewport },
          (page) => job({ page, user: visitor(page, at), at, nginx, expected, file }),
        ));
    }
  }
});
