import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { Tally } from "../../examples/viewer/tally.ts";
import { DTYPES, save, serialize, Tensor } from "../../mod.ts";
import { realModel } from "../../tools/peers.ts";
import { startNginx } from "../../tools/servers.ts";
import { SAMPLES } from "../blobs.ts";
import { ignoreRange, serve } from "../server.ts";
import { entry, f32, filled, IS_DENO, noise, rawFile, ROOT, succeed, valuesOf, workplace } from "../support.ts";
import { allowPages, launch, withPage } from "./browser_support.ts";

const VIEWER = pathToFileURL(join(ROOT, "dist/viewer/index.html")).href;
const SCREENS = { desktop: { width: 1280, height: 800 }, phone: { width: 375, height: 667 } };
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
  at.put({ "set/config.json": "{}", "set/.git/model.safetensors": "" });
  return large.stats();
}

/** What a visitor does and sees. */
function visitor(page, at) {
  const self = {
    see: (text) => page.getByText(text).filter({ visible: true }).first().waitFor(),
    press: (name) => page.getByRole("button", { name }).first().click(),
    open: (hasText) => page.locator("summary", { hasText }).click(),
    text: (selector) => page.locator(selector).innerText(),
    async pick(...names) {
      const [chooser] = await Promise.all([
        page.waitForEvent("filechooser"),
        self.press(names[0].endsWith("/") ? "Choose a folder" : "Choose files"),
      ]);
      await chooser.setFiles(names.map((name) => at(name)));
    },
    async drop(...names) {
      const session = await page.context().newCDPSession(page);
      const data = { items: [], files: names.map((name) => at(name)), dragOperationsMask: 1 };
      for (const type of ["dragEnter", "dragOver", "drop"]) {
        await session.send("Input.dispatchDragEvent", { type, x: 50, y: 50, data });
      }
    },
    async visit(url) {
      await page.getByLabel("Address").fill(url);
      await self.press("Open");
    },
    async facts() {
      await self.see("Measured");
      const cells = await page.locator(".facts > div").allInnerTexts();
      return Object.fromEntries(cells.map((cell) => cell.split("\n")));
    },
    /** Whether all of an element is on the screen, with nothing over it. */
    isInView: (selector) =>
      page.locator(selector).evaluate((element) => {
        const { left, right, top, bottom } = element.getBoundingClientRect();
        return [top + 2, bottom - 2].every((y) => element.contains(document.elementFromPoint((left + right) / 2, y)));
      }),
    /** Keeps a picture in dist/viewer/, and checks that the page is no wider than the screen. */
    async look(name) {
      await page.screenshot({ path: join(ROOT, `dist/viewer/screenshots/${name}-${page.viewportSize().width}.png`) });
      assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
    },
  };
  return self;
}

const JOBS = {
  async "a local tensor is measured whole, with progress"({ page, user, expected }) {
    await user.pick("large.safetensors");
    await page.evaluate(() => {
      const values = document.getElementById("values");
      const seen = globalThis.seen = new Set();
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
    assert((await page.evaluate(() => [...seen])).includes("Measuring: 8.39 MB of 20 MB"));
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
        [() => user.drop("empty"), "holds no files"],
        [() => user.pick(...all, "b.safetensors"), 'Did not read "b.safetensors"'],
      ]
    ) {
      await open();
      await user.see(expected);
      if (expected instanceof RegExp) assert(await page.locator("main").isHidden());
    }
    await user.look("folder");
  },

  async "a folder can be dropped on a browser that has no file handles"({ page, user }) {
    await using server = await serve({ page: readFileSync(new URL(VIEWER)) });
    await page.goto(server.url("page"));
    assert(await page.evaluate(() => delete DataTransferItem.prototype.getAsFileSystemHandle));
    await user.drop("set");
    await user.see("3 tensors");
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
    await user.see("downloads 20 MB");
    await user.press("Download and measure");
    await user.see(/ignores ranges, so the file is read from its start: [\d.]+ MB of 20 MB/);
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
      const [name, ...range] of [["tokens", "1,001", "50,257"], ["weight F8", "2", "2"], ["<img", "1", "3"], [
        "ids",
        "-9,007,199,254,740,993",
        "9,223,372,036,854,775,807",
      ]]
    ) {
      if (name === "weight F8") await user.open(/^q /);
      await user.press(name);
      const { Min, Max } = await user.facts();
      assert.deepEqual([Min, Max], range);
    }
    await user.look("integers");
    await user.press("Metadata");
    assert.equal(await user.text(".entry"), `${MARKUP}\n${MARKUP}\\u202e`);
    assert.deepEqual([await page.locator("img").count(), await page.title()], [0, "b.safetensors · tensorfile viewer"]);
  },

  async "GGUF and checkpoints are shown"({ user }) {
    await user.drop("m.pt");
    await user.press("w F32");
    assert.equal((await user.facts()).Max, "5");
    await user.drop("m.gguf");
    await user.press("q Q8_0 [2, 32] · 68 B");
    await user.see("Measured all 64 values");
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

test("the viewer's tally of pieces is that of the whole tensor, in every dtype", () => {
  for (const dtype of DTYPES) {
    const whole = dtype === "F64" ? noise("F32", [4000]).to("F64") : noise(dtype, [4000]);
    const tally = new Tally();
    for (const range of [[0, 4], [4, 8], [8, 4000]]) tally.add(whole.slice(range));
    const { mean, std, ...exact } = whole.stats();
    const bins = tally.bins.map(() => 0);
    for (const [key, value] of Object.entries(exact)) assert.equal(Number(tally[key]), value, `${key} of ${dtype}`);
    assert(Math.abs(tally.mean - mean) + Math.abs(tally.std - std) <= 1e-9 * std, dtype);
    for (const value of (dtype === "C64" ? [...whole.data] : valuesOf(whole)).filter(Number.isFinite)) {
      bins[Math.floor(value / tally.width) - tally.firstBin]++;
    }
    assert.deepEqual(tally.bins, bins, dtype);
  }
});

test("the viewer", { skip: !IS_DENO }, async (t) => {
  using at = workplace();
  succeed([process.execPath, "task", "viewer"], { cwd: ROOT });
  const expected = await makeFiles(at);
  const file = readFileSync(at("large.safetensors"));
  mkdirSync(at("empty"));
  await using nginx = await startNginx(realModel("openai-community/gpt2"));
  await using browser = await launch();
  for (const [screen, viewport] of Object.entries(SCREENS)) {
    for (const [name, job] of Object.entries(JOBS)) {
      await t.test(`on a ${screen}, ${name}`, () =>
        withPage(
          browser,
          { url: VIEWER, viewport },
          (page) => job({ page, user: visitor(page, at), at, nginx, expected, file }),
        ));
    }
  }
});
