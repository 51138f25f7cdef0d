// Chromium is the runtime under test, so these tests run once, on Deno. CHROMIUM is its path, if it is not on the PATH.
import assert from "node:assert/strict";
import process from "node:process";
import { chromium } from "playwright-core";
import { succeed } from "../support.ts";

export async function launch(...args) {
  const executablePath = process.env.CHROMIUM ?? succeed(["which", "chromium"]).trim();
  return await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic", ...args] });
}

/** Calls `use` with a new page at `url`, and fails if anything there is thrown and not caught. */
export async function withPage(browser, { url, ...options }, use) {
  const page = await browser.newPage(options);
  const errors = [];
  try {
    page.setDefaultTimeout(20_000);
    page.on("pageerror", (error) => errors.push(error));
    await page.goto(url);
    await use(page);
    assert.deepEqual(errors, []);
  } finally {
    await page.close();
  }
}

/** A fault of `serve` that lets a page on another origin read the answer. */
export function allowPages({ headers }) {
  Object.assign(headers, { "access-control-allow-origin": "*", "access-control-expose-headers": "*" });
}
