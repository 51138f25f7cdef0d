// What jobs hold does not grow with their data.
import { truncateSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { entry, ON_LINUX, rawFile, scratch, script, sparseFile, succeed } from "../support.ts";

test("a save takes no second copy of the model", ON_LINUX, () => {
  using at = scratch();
  sparseFile(at("m"), { a: 3e8, b: 3e8 });
  succeed(script(
    at,
    `
    const before = anonymousBytes(), model = open("m");
    let peak = 0;
    model.get("a");
    await save("copy", model, { onProgress: () => peak = Math.max(peak, anonymousBytes()) });
    assert(peak > 0 && peak - before < 64e6, String(peak - before));`,
  ));
});

test("lazy tensors made from a mapped model are let go", ON_LINUX, () => {
  using at = scratch();
  sparseFile(at("m"), Object.fromEntries(Array.from({ length: 300 }, (_, i) => [i, 8e6])));
  succeed(script(
    at,
    `
    const before = anonymousBytes(), model = open("m");
    let peak = 0;
    const lazy = (name) => [name, { ...model.info(name), load: () => model.get(name).to("I16").to("U8") }];
    await save("copy", [...model.keys()].slice(0, 60).map(lazy), { onProgress: () => peak = Math.max(peak, anonymousBytes()) });
    assert(peak > 0 && peak - before < 300e6, String(peak - before));`,
  ));
});

test("dequantizing holds no more than a window of the scales", ON_LINUX, () => {
  using at = scratch();
  const header = {};
  const [rows, columns] = [4096, 8192];
  let end = 0;
  for (let i = 0; i < 12; i++) {
    header[`l${i}.weight`] = entry("F8_E4M3", [rows, columns], end, end + rows * columns);
    end += rows * columns;
    header[`l${i}.weight_scale`] = entry("F32", [rows, columns / 8], end, end + rows * columns / 2);
    end += rows * columns / 2;
  }
  writeFileSync(at("m"), rawFile(header));
  truncateSync(at("m"), rawFile(header).length + end);
  succeed(script(
    at,
    `
    const before = anonymousBytes(), decoded = open("m").select({ dequantize: true, dtype: "BF16" });
    let peak = 0;
    const saved = await save(new WritableStream(), decoded, { onProgress: () => peak = Math.max(peak, anonymousBytes()) });
    assert(saved.tensors === 12 && peak - before < 150e6, String(peak - before));`,
  ));
});

test("without a mapping, a loop that looks at each tensor does not keep them", ON_LINUX, () => {
  using at = scratch();
  sparseFile(at("m"), Object.fromEntries(Array.from({ length: 100 }, (_, i) => [i, 8e6])));
  succeed(script(
    at,
    `
    const before = anonymousBytes();
    let peak = 0;
    for (const [, { shape }] of open("m", { mmap: false })) peak = Math.max(peak, anonymousBytes() + shape.length);
    assert(peak - before < 300e6, String(peak - before));`,
  ));
});
