// What each registry would be given, as its own tool lists it.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join, posix } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { IS_DENO, ROOT, run, succeed } from "../support.ts";

const LISTERS = {
  npm() {
    const output = succeed(["npm", "pack", "--dry-run", "--json", "--ignore-scripts", "--silent"], { cwd: ROOT });
    const [{ files }] = Object.values(JSON.parse(output));
    return files.map(({ path }) => path);
  },
  JSR() {
    const command = [process.execPath, "publish", "--dry-run", "--allow-dirty", "--no-check"];
    const { status, stderr } = run(command, { cwd: ROOT, env: { ...process.env, NO_COLOR: "1" } });
    assert.equal(status, 0, stderr);
    return Array.from(stderr.matchAll(/^ +(file:\S+) \(/gm), ([, url]) => url.slice(pathToFileURL(ROOT).href.length));
  },
};

/** The files that a page links to or shows. */
function linksOf(page) {
  const prose = readFileSync(join(ROOT, page), "utf8").replace(/```[^]*?```/g, "");
  const targets = Array.from(prose.matchAll(/\]\(([^)#\s]+)[^)]*\)/g), ([, target]) => target);
  return targets.filter((target) => !/^\w+:/.test(target)).map((target) => posix.join(posix.dirname(page), target));
}

for (const [registry, list] of Object.entries(LISTERS)) {
  test(`the package for ${registry} has every file that its pages link to`, { skip: !IS_DENO }, () => {
    const files = new Set(list());
    assert(files.has("README.md") && linksOf("README.md").length > 0);
    const pages = [...files].filter((file) => file.endsWith(".md"));
    const broken = pages.flatMap((page) => linksOf(page).filter((to) => !files.has(to)).map((to) => `${page}: ${to}`));
    assert.deepEqual(broken, []);
  });
}
