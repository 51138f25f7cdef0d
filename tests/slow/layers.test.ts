// The rules of docs/architecture.md that a program can check.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { IS_DENO, ROOT, succeed } from "../support.ts";

/** A folder imports only from itself and from those before it. */
const LAYERS = [
  "generated",
  "format",
  "ffi",
  "tensor",
  "architectures",
  "engine",
  "listing",
  "quantized",
  "model",
  "formats",
  "io",
  "open",
  "write",
  "schema",
  "integrity",
  "compute",
  "cuda",
  "ops",
  "cli",
];
const ENTRY_POINTS = Object.values(JSON.parse(readFileSync(join(ROOT, "deno.json"), "utf8")).exports);

/** The text of each module, by its path. */
const SOURCES = new Map(
  ["src", "ffi"]
    .flatMap((top) => readdirSync(join(ROOT, top), { recursive: true }).map((name) => join(top, name)))
    .filter((path) => path.endsWith(".ts"))
    .map((path) => [path, readFileSync(join(ROOT, path), "utf8")]),
);

const IMPORTS = new Map(Array.from(SOURCES, ([path, source]) => {
  const found = source.matchAll(/(?:from |import\()"(\.[^"]*\.ts)"/g);
  return [path, Array.from(found, ([, target]) => join(dirname(path), target))];
}));

test("imports point one way, with no cycle, types included", () => {
  const rankOf = (path) => LAYERS.indexOf(path.replace(/^src\//, "").split("/")[0]) >>> 0;
  const done = new Set();
  const visit = (path, trail) => {
    assert(!trail.includes(path), [...trail, path].join(" -> "));
    for (const target of done.has(path) ? [] : IMPORTS.get(path)) {
      assert(rankOf(target) <= rankOf(path), `${path} imports ${target}`);
      visit(target, [...trail, path]);
    }
    done.add(path);
  };
  for (const path of IMPORTS.keys()) visit(path, []);
});

test("the table of model types is imported in one place, and only when it is needed", () => {
  const table = join("src", "architectures", "model_types.ts");
  const importers = [...IMPORTS.keys()].filter((path) => IMPORTS.get(path).includes(table));
  assert.deepEqual(importers, [join("src", "architectures", "lookup.ts")]);
  assert.doesNotMatch(SOURCES.get(importers[0]), /from "\.\/model_types/);
});

test("the documentation of the entry points names no type that they do not export", { skip: !IS_DENO }, () => {
  const text = succeed([process.execPath, "doc", ...ENTRY_POINTS], {
    cwd: ROOT,
    env: { ...process.env, NO_COLOR: "1" },
  });
  const declared = (text, start) =>
    Array.from(text.matchAll(new RegExp(`^${start}(?:interface|type|class) (\\w+)`, "gm")), ([, name]) => name);
  const exported = new Set(declared(text, ""));
  const internal = SOURCES.values().flatMap((source) => declared(source, "(?:export )?"))
    .filter((name) => !exported.has(name));
  const code = text.split("\n").filter((line) =>
    /^(?:async )?(?:function|class|interface|type|const) |^ {2}\S.*(?:: |\()(?!.*[.,]$)/.test(line)
  ).join("\n");
  assert(exported.has("Tensor"));
  assert.deepEqual([
    ...internal.filter((name) => new RegExp(`[:<|&(,] ?${name}\\b|(?:extends|implements) ${name}\\b`).test(code)),
  ], []);
});

test("no message outside the command line names a flag", { skip: !IS_DENO }, () => {
  const plugin = {
    name: "messages",
    rules: {
      "no-flag": {
        create(context) {
          const check = (node, text) => {
            if (/(?:^|[\s(`])--[a-z]/.test(text)) context.report({ node, message: text });
          };
          return {
            Literal: (node) => check(node, String(node.value)),
            TemplateElement: (node) => check(node, node.cooked),
          };
        },
      },
    },
  };
  const flagsIn = (path, source) =>
    Deno.lint.runPlugin(plugin, path, source).map(({ message }) => `${path}: ${message}`);
  assert.equal(flagsIn("sample.ts", 'f(--i, "Use --force.", `${i} (--like)`); // --json').length, 2);
  const library = [...SOURCES].filter(([path]) => /^src.(?!cli|generated)/.test(path));
  assert.deepEqual(library.flatMap(([path, source]) => flagsIn(path, source)), []);
});

test("no two types share a name", () => {
  const declaration = /^ *(?:export )?(?:declare )?(?:abstract )?(?:interface|class|type(?= \w+(?:<| =))) (\w+)/gm;
  const declared = [...SOURCES].flatMap(([path, source]) =>
    Array.from(source.matchAll(declaration), ([, name]) => ({ name, path }))
  );
  assert(declared.some(({ name }) => name === "Tensor"));
  // A class and an interface of one name in one module are one type.
  const shared = Array.from(Map.groupBy(declared, ({ name }) => name))
    .map(([name, all]) => [name, ...new Set(all.map(({ path }) => path))])
    .filter(({ length }) => length > 2);
  assert.deepEqual(shared.map((words) => words.join(" ")), []);
});
