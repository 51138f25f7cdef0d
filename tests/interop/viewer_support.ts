import assert from "node:assert/strict";
import { join } from "node:path";
import process from "node:process";
import { pathToFileURL } from "node:url";
import { ROOT, succeed } from "../support.ts";

export const VIEWER = pathToFileURL(join(ROOT, "dist/viewer/index.html")).href;
export const SCREENS = { desktop: { width: 1280, height: 800 }, phone: { width: 375, height: 667 } };

export function buildViewer() {
  succeed([process.execPath, "task", "viewer"], { cwd: ROOT });
}

/** What a visitor does and sees. */
export function visitor(page, at) {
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
    /** Searches for a tensor, and opens the first match. */
    async find(name) {
      await page.getByLabel("Search").fill(name);
      await page.keyboard.press("Enter");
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
