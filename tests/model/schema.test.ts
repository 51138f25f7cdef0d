import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import process from "node:process";
import { test } from "node:test";
import fc from "fast-check";
import { bind, bindCopies, checkSchema, defineSchema, deserialize, save, serialize } from "../../mod.ts";
import { schemaOf } from "../../src/ops/schema_of.ts";
import { formatSchema } from "../../src/ops/schema_file.ts";
import { CLI, counting, IS_DENO, MOD, run, scratch, SEEDED, succeed } from "../support.ts";

const SCHEMA = defineSchema({
  embed: { $name: "wte.weight", dtype: ["F32", "BF16"], shape: ["vocabulary", "width"] },
  h: {
    $repeat: "layers",
    $each: {
      qkv: { dtype: "F32", shape: ["width", "3*width"] },
      experts: { $repeat: 2, $each: { shape: [null] } },
      lora: { $optional: true, a: { shape: ["rank", "width"] }, b: { shape: ["width", "rank"] } },
    },
  },
  head: { tiedTo: "wte.weight", shape: ["vocabulary", "width"] },
});
const layer = (i) => ({ [`h.${i}.qkv`]: [4, 12], [`h.${i}.experts.0`]: [1], [`h.${i}.experts.1`]: [7] });
const SHAPES = { "wte.weight": [10, 4], ...layer(0), ...layer(1), ...layer(2) };
const tensorsOf = (shapes) =>
  Object.entries(shapes).filter(([, shape]) => shape).map((
    [name, shape],
  ) => [name, counting(shape.dtype ?? "F32", shape.shape ?? shape)]);
const modelOf = (shapes) => deserialize(serialize(tensorsOf(shapes)));
const problemsOf = (changes, options) =>
  checkSchema(modelOf({ ...SHAPES, ...changes }), SCHEMA, options).map(({ kind, name }) => `${kind} ${name}`);

test("bind gives views in the schema's structure, with the dimensions solved", async () => {
  const model = modelOf({ ...SHAPES, "h.1.lora.a": [2, 4], "h.1.lora.b": [4, 2] });
  const { weights, dimensions } = bind(model, SCHEMA);
  assert.deepEqual(dimensions, { layers: 3, vocabulary: 10, width: 4, rank: 2 });
  assert(weights.h[2].experts[1] === model.get("h.2.experts.1") && weights.head === weights.embed);
  assert.deepEqual(weights.h.map(({ lora }) => lora?.b.shape), [undefined, [4, 2], undefined]);
  const copies = await bindCopies(model.select({ dtype: { "wte.weight": "BF16" } }), SCHEMA);
  assert(copies.weights.head === copies.weights.embed && copies.weights.head.dtype === "BF16");
});

test("a mismatch lists everything at once, and blames the odd tensor even if it comes first", () => {
  const changes = {
    "wte.weight": [10, 5],
    "h.0.qkv": { dtype: "F16", shape: [4, 12] },
    "h.2.qkv": null,
    "h.2.qkw": [4, 12],
    "h.1.experts.0": [],
  };
  assert.throws(() => bind(modelOf({ ...SHAPES, ...changes, ...layer(3), ...layer(4) }), SCHEMA), {
    code: "schema-mismatch",
    message: `Cannot use the buffer: its tensors do not fit the schema (1 missing, 4 misshapen, 1 unexpected):
  "h.2.qkv" is missing. Is it "h.2.qkw"?
  "wte.weight" is F32 [10, 5], not F32 or BF16 [vocabulary = 10, width = 4].
  "h.0.qkv" is F16 [4, 12], not F32 [width = 4, 3*width = 12].
  "h.1.experts.0" is F32 [], not F32 [any].
  "head", tied to "wte.weight", is F32 [10, 5], not F32 [vocabulary = 10, width = 4].
  "h.2.qkw" is not in the schema.`,
  });
});

test("layers: a gap is missing, a stray number is unexpected, and a given count is held to", () => {
  const without = (i) => Object.fromEntries(Object.keys(layer(i)).map((name) => [name, null]));
  assert.deepEqual(problemsOf(without(1)), Object.keys(layer(1)).map((name) => `missing ${name}`));
  assert.deepEqual(problemsOf(without(2)), []);
  assert.equal(problemsOf(without(2), { dimensions: { layers: 3 } }).length, 3);
  assert.equal(problemsOf({ ...without(0), ...without(1), ...without(2) }).length, 3);
  assert.deepEqual(problemsOf({ "h.999999999.qkv": [1], "h.01.qkv": [1] }).sort(), [
    "unexpected h.01.qkv",
    "unexpected h.999999999.qkv",
  ]);
  assert.deepEqual(problemsOf({ x: [1], y: [1] }, { allowUnexpected: (name) => name === "x" }), ["unexpected y"]);
  assert.throws(() => checkSchema(modelOf({}), { $repeat: 1e15, $each: { shape: [] } }), { code: "schema-mismatch" });
});

test("an optional part is whole or absent, and either of two tied tensors may be the one that is stored", () => {
  assert.deepEqual(problemsOf({ "h.0.lora.a": [2, 4] }), ["missing h.0.lora.b"]);
  assert.deepEqual(problemsOf({ "wte.weight": null, head: [10, 4] }), []);
  assert.deepEqual(problemsOf({ "wte.weight": null }), ["missing wte.weight", "missing head"]);
  const { weights } = bind(modelOf({ ...SHAPES, head: [10, 4] }), SCHEMA);
  assert.notEqual(weights.head, weights.embed);
});

test("products are solved where the shapes settle them, and never guessed", () => {
  const model = modelOf({ w: [12, 9] });
  const schema = { w: { shape: ["heads*size", "side*side"] } };
  assert.throws(() => bind(model, schema), /do not settle the dimensions heads, size/);
  assert.deepEqual(bind(model, schema, { dimensions: { heads: 4 } }).dimensions, { heads: 4, size: 3, side: 3 });
  assert.throws(() => bind(model, schema, { dimensions: { heads: 5 } }), { code: "schema-mismatch" });
  assert.equal(checkSchema(model, { w: { shape: ["n*n", 9] } }).length, 1);
});

test("a schema with a mistake in it is refused", () => {
  for (
    const node of [
      { shape: [], dtpye: "F32" },
      { shape: [-1] },
      { shape: ["a b"] },
      { shape: [], dtype: "float" },
      { dtype: "F32" },
      { $optinal: true },
      { $repeat: 2 },
      null,
    ]
  ) {
    assert.throws(
      () => defineSchema({ w: node }),
      { name: "TypeError", message: /^The schema at "w/ },
      JSON.stringify(node),
    );
  }
});

test("any model fits the schema that is made of it, and no model with one change does", () => {
  const step = fc.constantFrom("0", "1", "2", "a", "", "shape", "$repeat", "$$", "__proto__", "\x1b");
  const names = fc.uniqueArray(fc.array(step, { minLength: 1, maxLength: 4 }).map((steps) => steps.join(".")), {
    minLength: 1,
    maxLength: 30,
  });
  fc.assert(
    fc.property(names, (all) => {
      const shapes = Object.fromEntries(all.map((name) => [name, [2]]));
      const text = formatSchema(schemaOf(modelOf(shapes))).join("\n");
      assert(!text.includes("\x1b"));
      assert.deepEqual(checkSchema(modelOf(shapes), JSON.parse(text)), []);
      for (const shape of [null, [3]]) {
        assert.equal(checkSchema(modelOf({ ...shapes, [all[0]]: shape }), JSON.parse(text)).length, 1);
      }
    }),
    { ...SEEDED, numRuns: 2000 },
  );
});

test("schema writes what validate --schema gates on", async () => {
  using at = scratch();
  const cli = (line) => run([...CLI, ...line.split(" ")], { cwd: at() });
  await save(at("m"), tensorsOf(SHAPES));
  await save(at("other"), tensorsOf({ ...SHAPES, ...layer(3), "wte.weight": [11, 4] }));
  assert.deepEqual([
    cli("schema m -o s.json").status,
    cli("schema m -o s.json").status,
    cli("validate m --schema s.json").status,
  ], [0, 1, 0]);
  assert.equal(JSON.parse(cli("schema m").stdout).h.$repeat, 3);
  assert.match(
    cli("validate other --schema s.json").stdout,
    /\(1 misshapen, 3 unexpected\): \[schema-mismatch\]\n {2}"wte\.weight" is F32 \[11, 4\]/,
  );
  writeFileSync(
    at("s.json"),
    `\ufeff${readFileSync(at("s.json"), "utf8").replace("[10, 4]", '["n", 4]').replaceAll("\n", "\r\n")}`,
  );
  assert.equal(cli("validate other --schema s.json --allow-unexpected").status, 0);
  for (const text of ["{", '{"w": {"dtype": "F32"}}']) {
    writeFileSync(at("s.json"), text);
    assert.equal(JSON.parse(cli("validate m --schema s.json --json").stdout).error.code, "invalid-schema");
  }
});

test("TypeScript types the result exactly", { skip: !IS_DENO }, async () => {
  using at = scratch();
  await save(at("m"), tensorsOf(SHAPES));
  writeFileSync(
    at("made.ts"),
    succeed([...CLI, "schema", at("m"), "--typescript"]).replace("@tensorfile/tensorfile/core", MOD),
  );
  writeFileSync(
    at("main.ts"),
    `import { bind, type Model } from "${MOD}";
    import made from "./made.ts";
    type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends (<T>() => T extends B ? 1 : 2) ? true : false;
    const is = <A>() => <B>(_: B, ..._wrong: Same<A, B> extends true ? [] : [never]) => {};
    declare const model: Model;
    const { weights, dimensions } = bind(model, ${JSON.stringify(SCHEMA)});
    is<"F32" | "BF16">()(weights.embed.dtype);
    is<Float32Array<ArrayBuffer>>()(weights.h[0].qkv.data);
    is<2>()(weights.h[0].qkv.shape.length);
    is<number>()(dimensions.width);
    is<number>()(dimensions.layers);
    is<number | undefined>()(dimensions.rank);
    is<12>()(bind(model, made).weights.h[0].qkv.shape[1]);
    // @ts-expect-error: it may be absent
    weights.h[0].lora.a;
    // @ts-expect-error: no such part
    weights.h[0].qkw;
    // @ts-expect-error: no such dimension
    dimensions.height;
    // @ts-expect-error: no such dtype
    bind(model, { w: { dtype: "F33", shape: [] } });`,
  );
  succeed([process.execPath, "check", "--no-config", at("main.ts")]);
});

test("inspect puts ModelSpec, kohya and quantization metadata into words, and survives junk in them", async () => {
  using at = scratch();
  const tensors = { "q.weight": counting("F8_E4M3", [2, 2]), "q.weight_scale": counting("F32", []) };
  const metadata = {
    "modelspec.title": "Cats",
    "modelspec.thumbnail": `data:image/png;base64,${"A".repeat(4000)}`,
    ss_network_dim: "32",
    ss_optimizer: "None",
    ss_training_finished_at: "1700000000.5",
    ss_tag_frequency: JSON.stringify({ a: { " cat": 3, dog: 4 }, b: { cat: 2, "\x1b[2J": 1 } }),
    _quantization_metadata: JSON.stringify({ format_version: "1.0", layers: { q: { format: "float8_e4m3fn" } } }),
  };
  await save(at("m"), tensors, { metadata });
  const text = succeed([...CLI, "inspect", at("m")]).replace(/ +/g, " ");
  for (
    const line of [
      "Title Cats",
      "Thumbnail image/png, about 3000 bytes",
      "Rank 32",
      "Finished 2023-11-14",
      "Top tags cat (5), dog (4), \\u001b[2J (1)",
      "Layers float8_e4m3fn (1)",
      "Weights with a scale F8_E4M3 (1)",
    ]
  ) assert(text.includes(`\n ${line}\n`), `${line} in ${text}`);
  assert(!text.includes("ss_") && succeed([...CLI, "inspect", at("m"), "--all"]).includes("ss_optimizer"));
  for (const junk of ["{", "null", "[[1]]", '{"layers": {"a": null}}', "1e999"]) {
    await save(at("m"), tensors, { metadata: Object.keys(metadata).map((key) => [key, junk]) });
    assert.match(succeed([...CLI, "inspect", at("m")]), /Training \(kohya\)/);
  }
});
