import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";
import { save } from "../../mod.ts";
import { realModel } from "../../tools/peers.ts";
import { startNginx } from "../../tools/servers.ts";
import { f32, IS_DENO, ROOT, scratch, succeed } from "../support.ts";

const MARKUP = "<img src=x onerror=document.title='owned'>";

// The browser is the runtime under test, so once is enough. CHROMIUM is its path, if it is not on the PATH.
test(
  "the viewer shows a URL and a dropped file, reads only what it shows, and keeps text as text",
  { skip: !IS_DENO },
  async () => {
    using at = scratch();
    succeed([process.execPath, "task", "viewer"], { cwd: ROOT });
    await using nginx = await startNginx(realModel("openai-community/gpt2"));
    const executablePath = process.env.CHROMIUM ?? succeed(["which", "chromium"]).trim();
    const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] }), errors = [];
    try {
      const page = await browser.newPage({ viewport: { width: 1200, height: 800 } });
      page.on("pageerror", (error) => errors.push(error));
      await page.goto(pathToFileURL(join(ROOT, "dist/viewer/index.html")).href);
      const openUrl = async (name) => {
        await page.getByLabel("Address").fill(`${nginx.origin}/${name}`);
        await page.getByRole("button", { name: "Open" }).click();
      };
      await openUrl("model.safetensors");
      await page.getByText("160 tensors, 137,022,720 parameters, 548 MB").waitFor();
      assert(nginx.sentBytes() <= 2 ** 20);
      for (const step of [/^h\d+ tensors/, /^2\d+ tensors/, /^mlp/, /^c_fc/]) {
        await page.locator("summary", {
          hasText: step,
        }).click();
      }
      await page.getByRole("button", { name: /^weight F32 \[768, 3072\]|^weightF32/ }).click();
      await page.getByText("The first 516,096 of 2,359,296 values").waitFor();
      assert(nginx.sentBytes() <= 2 ** 20 + 4 * 516_096);
      assert.equal(await page.locator(".bars > div").count(), 64);
      await page.screenshot({ path: join(ROOT, "dist/viewer/screenshot.png") });

      await openUrl("config.json");
      await page.getByText(/not a safetensors file: it is JSON/).waitFor();

      await save(at("m"), { [MARKUP]: f32([4], [1, 1, 3, NaN]) }, { metadata: { [MARKUP]: `${MARKUP}\u202e` } });
      const dataTransfer = await page.evaluateHandle((bytes) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(bytes)], "m.safetensors"));
        return transfer;
      }, [...readFileSync(at("m"))]);
      await page.dispatchEvent("body", "drop", { dataTransfer });
      await page.getByRole("button", { name: "<img" }).click();
      await page.getByText("All 4 values: mean 1.67, deviation 0.943, 1 NaN").waitFor();
      assert.equal(await page.locator("dd").textContent(), `${MARKUP}\\u202e`);
      assert.deepEqual([await page.locator("img").count(), await page.title(), errors], [0, "safetensors viewer", []]);
    } finally {
      await browser.close();
    }
  },
);
