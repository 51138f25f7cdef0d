import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { ROOT, scratch, succeed } from "../support.ts";

for (const [name, most] of [["deserializeRaw", 10_000], ["deserialize", 64_000]]) {
  test(`a page that imports only ${name} takes under ${most} bytes, gzipped`, () => {
    using at = scratch();
    writeFileSync(at("page.js"), `export { ${name} } from ${JSON.stringify(join(ROOT, "src/core.ts"))};`);
    const bundle = succeed([
      join(ROOT, "node_modules/.bin/bun"),
      "build",
      at("page.js"),
      "--minify",
      "--target",
      "browser",
    ]);
    const { length } = gzipSync(bundle, { level: 9 });
    assert(bundle.includes("invalid-layout") && length < most, `${length} bytes`);
  });
}
