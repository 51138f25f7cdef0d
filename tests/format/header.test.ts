import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import fc from "fast-check";
import { deserialize, DTYPES, serialize, Tensor, TensorfileError } from "../../src/core.ts";
import { matchEntries } from "../../src/format/usual_entries.ts";
import { scanHeader } from "../../src/format/header_scanner.ts";
import { byteLengthOf } from "../../src/format/shape.ts";
import { assertSameBytes, assertSameTensors, entry, f32, rawFile, SEEDED } from "../support.ts";

const W = '{"dtype":"U8","shape":[2],"data_offsets":[0,2]}';
const withShape = (shape) => rawFile(`{"w":{"dtype":"U8","shape":${shape},"data_offsets":[0,2]}}`, 2);
const withExtra = (value) => rawFile(`{"w":{"x":${value},${W.slice(1)}}`, 2);
const latin1 = (text) => Buffer.from(text, "latin1");

const REFUSED = {
  "an empty file": [latin1(""), "not-safetensors", /empty/],
  "zeros": [Buffer.alloc(5000), "not-safetensors", /all zeros/],
  "an LFS pointer": [
    latin1("version https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 548105171\r\n"),
    "not-safetensors",
    /LFS.*548105171/,
  ],
  "a web page": [latin1("\xef\xbb\xbf\n <!doctype html><p>Sign in"), "not-safetensors", /web page/],
  "JSON with a brace at byte 8": [latin1('{"err": {"code": 403}}'), "not-safetensors", /JSON/],
  "short JSON": [latin1("{}"), "not-safetensors", /JSON/],
  "a server's text": [latin1("Entry not found"), "not-safetensors", /text.*Entry not found/],
  "GGUF": [latin1("GGUF\x03\0\0\0\0\0\0\0"), "not-safetensors", /GGUF/],
  "a zip checkpoint": [latin1("PK\x03\x04\0\0\0\0\0\0\0\0archive/data.pkl"), "not-safetensors", /PyTorch/],
  "a legacy checkpoint": [latin1("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20"), "not-safetensors", /PyTorch/],
  "another zip": [latin1("PK\x03\x04\x14\0\0\0\0\0\0\0notes.txt"), "not-safetensors", /zip archive/],
  "gzip": [gzipSync(rawFile({})), "not-safetensors", /gzip archive/],
  "noise": [latin1("\x01\x93\x17\xfe\x05\x99\x02\x81\x03\x04"), "not-safetensors", /unknown kind/],
  "half a length": [latin1("\x10\0\0"), "truncated", /8 bytes.* 3,.* 5 /],
  "half a header": [rawFile(`{"w":${W}}`, 2).subarray(0, 20), "truncated", /inside its header/],
  "a cut file whose length spells a pickle": [rawFile(`{"w":${W}}`.padEnd(0x280), 1), "truncated", /650 .* 649, so 1 /],
  "trailing bytes": [rawFile(`{"w":${W}}`, 9), "trailing-bytes", /63 .* 70, which is 7 /],
  "a header over the limit": [latin1("\x01\xe1\xf5\x05\0\0\0\0{"), "header-too-large", /100000001/],
  "a header of 2^64 - 1 bytes": [latin1("\xff".repeat(8) + "{}"), "header-too-large", /18446744073709551615/],
  "bad UTF-8": [rawFile(latin1(`{"\xff":${W}}`), 2), "invalid-header", /UTF-8/],
  "a byte-order mark": [rawFile("\ufeff{}"), "invalid-header", /JSON/],
  "NUL padding": [rawFile("{}\0\0"), "invalid-header", /NUL/],
  "text after the header": [rawFile("{} x"), "invalid-header", /expected the end/],
  "an array as header": [rawFile("[]"), "invalid-header", /expected '\{'/],
  "a trailing comma": [rawFile(`{"w":${W},}`, 2), "invalid-header", /JSON/],
  "a raw line break in a name": [rawFile(`{"a\nb":${W}}`, 2), "invalid-header", /control/],
  "a bad escape": [rawFile(`{"\\x":${W}}`, 2), "invalid-header", /escape/],
  "a lone surrogate": [rawFile(`{"\\udc00":${W}}`, 2), "invalid-header", /surrogate/],
  "a missing field": [rawFile({ w: { dtype: "U8", shape: [0] } }), "invalid-header", /"w" has no "data_offsets"/],
  "a repeated field": [rawFile(`{"w":{"dtype":"I8",${W.slice(1)}}`, 2), "invalid-header", /more than one "dtype"/],
  "three offsets": [
    rawFile({ w: { dtype: "U8", shape: [0], data_offsets: [0, 0, 0] } }),
    "invalid-header",
    /two whole numbers/,
  ],
  ...Object.fromEntries(["[2.0]", "[2e0]", "[-2]", "[02]", '["2"]', "[2,]", "2", "null", "[9007199254740993,0]"]
    .map((shape) => [`the shape ${shape}`, [withShape(shape), "invalid-header", /"w".*"shape"/]])),
  "deep nesting": [withExtra("[".repeat(100_000)), "invalid-header", /nests deeper/],
  "bad JSON in an unknown field": [withExtra("[1,tru]"), "invalid-header", /JSON/],
  "a name twice, spelled two ways": [rawFile(`{"w":${W},"\\u0077":${W}}`, 2), "duplicate-name", /"w"/],
  "metadata twice": [rawFile('{"__metadata__":null,"__metadata__":{}}'), "duplicate-name", /__metadata__/],
  "a metadata key twice": [rawFile('{"__metadata__":{"k":"1","k":"1"}}'), "duplicate-name", /"k"/],
  "a number in metadata": [rawFile({ __metadata__: { epochs: 3 } }), "invalid-metadata", /"epochs"/],
  "an array as metadata": [rawFile({ __metadata__: [] }), "invalid-metadata", /__metadata__/],
  "an unknown dtype": [rawFile({ w: entry("toString", [1], 0, 1) }, 1), "unsupported-dtype", /"w".*"toString"/],
  "a shape that outgrows its range": [withShape("[3]"), "invalid-layout", /"w".*3 bytes.*span 2/],
  "a product past 2^64": [withShape("[4294967296,4294967296,0]"), "invalid-layout", /2\^53/],
  "half a byte": [rawFile({ w: entry("F4", [3], 0, 2) }, 2), "invalid-layout", /1\.5 bytes/],
  "a backward range": [rawFile({ w: entry("U8", [0], 2, 0) }, 2), "invalid-layout", /span -2/],
  "a gap": [rawFile({ w: entry("U8", [1], 1, 2) }, 2), "invalid-layout", /1 bytes before.*"w"/],
  "an overlap": [rawFile({ a: entry("U8", [2], 0, 2), b: entry("U8", [2], 1, 3) }, 3), "invalid-layout", /"a" and "b"/],
  "an empty tensor inside another": [
    rawFile({ a: entry("U8", [2], 0, 2), b: entry("U8", [0], 1, 1) }, 2),
    "invalid-layout",
    /overlap/,
  ],
};

for (const [what, [bytes, code, message]] of Object.entries(REFUSED)) {
  test(`deserialize() refuses ${what}`, () => {
    assert.throws(() => deserialize(bytes), { name: "TensorfileError", code, message });
  });
}

test("deserialize() accepts what other writers make", () => {
  const header =
    ` \r\n{ "b" : { "data_offsets" : [ 2 , 3 ] , "note": {"a":[1.5e-3,null,"}"]}, "shape":[],"\\u0064type":"I8" },
    "__metadata__": null, "e": ${JSON.stringify(entry("F64", [2 ** 53 - 1, 0], 2, 2))}, "w": ${W} }\t`;
  const model = deserialize(rawFile(header, 3));
  assert.deepEqual([...model.keys()], ["b", "e", "w"]);
  assert.deepEqual({ ...model.metadata }, {});
  assert.deepEqual([...model.get("b").data], [7]);
  assert.deepEqual(model.info("e").shape, [2 ** 53 - 1, 0]);
  assert.equal(model.get("e").data.length, 0);
});

test("a valid file is not mistaken for what its length spells", () => {
  for (const length of [0x7b, 0x3c, 0x280, 0x8b1f]) assert.equal(deserialize(rawFile("{}".padEnd(length))).size, 0);
});

test("names and metadata keys that objects treat specially stay plain text", () => {
  const model = deserialize(rawFile(`{"__metadata__":{"__proto__":"x"},"__proto__":${W}}`, 2));
  assert.deepEqual(Object.entries(model.metadata), [["__proto__", "x"]]);
  assert.equal(model.metadata.toString, undefined);
  assert.throws(() => Object.assign(model.metadata, { added: "" }), TypeError);
  assert.throws(() => model.info("__proto__").shape.push(1), TypeError);
  assert.equal(model.has("constructor"), false);
});

test("messages escape text from the file", () => {
  const bytes = rawFile({ "\x1b[2J\x9b\u202e": entry("U8", [3], 0, 2) }, 2);
  assert.throws(() => deserialize(bytes), { message: /"\\u001b\[2J\\u009b\\u202e"/ });
});

test("serialize() orders by dtype, then by UTF-8 bytes, and sorts the metadata", () => {
  const byte = new Tensor("U8", [], new Uint8Array([1]));
  const bytes = serialize({ "😀": byte, "\uffff": byte, z: f32([1], [0]) }, { metadata: { b: "\n", 10: "", 9: "" } });
  const json = '{"__metadata__":{"10":"","9":"","b":"\\n"},"z":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},' +
    '"\uffff":{"dtype":"U8","shape":[],"data_offsets":[4,5]},"😀":{"dtype":"U8","shape":[],"data_offsets":[5,6]}}';
  assertSameBytes(bytes, rawFile(json + " ".repeat(-Buffer.byteLength(json) & 7), Buffer.from([0, 0, 0, 0, 1, 1])));
  assertSameBytes(serialize({}, { metadata: {} }), rawFile("{}      "));
});

test("serialize() refuses what could not be read back", () => {
  const w = f32([], [1]);
  assert.throws(() => serialize({ __metadata__: w }), { code: "invalid-header" });
  assert.throws(() => serialize({ "\ud800": w }), { code: "invalid-header" });
  assert.throws(() => serialize([["w", w], ["w", w]]), { code: "duplicate-name" });
  assert.throws(() => serialize({ w }, { metadata: { epochs: 3 } }), { code: "invalid-metadata" });
  assert.throws(() => serialize({ w }, { metadata: { big: "x".repeat(100_000_000) } }), { code: "header-too-large" });
  assert.throws(() => serialize({ w: [1] }), TypeError);
  assert.throws(() => serialize(Promise.resolve({ w })), /await/);
});

const text = fc.string({ unit: "binary", maxLength: 6 });
const tensor = fc.tuple(fc.constantFrom(...DTYPES), fc.array(fc.nat(4), { maxLength: 3 }))
  .filter(([dtype, shape]) => Number.isInteger(byteLengthOf(dtype, shape)))
  .chain(([dtype, shape]) => {
    const length = byteLengthOf(dtype, shape);
    return fc.uint8Array({ minLength: length, maxLength: length }).map((bytes) => new Tensor(dtype, shape, bytes));
  });
const named = (value) => fc.uniqueArray(fc.tuple(text, value), { selector: ([name]) => name, maxLength: 5 });

test("any model survives a round trip, in any order", () => {
  fc.assert(
    fc.property(named(tensor), named(text), (tensors, metadata) => {
      const bytes = serialize(tensors, { metadata });
      const model = deserialize(bytes);
      assertSameTensors(model, tensors);
      assert.deepEqual(new Map(Object.entries(model.metadata)), new Map(metadata));
      assertSameBytes(serialize(tensors.toReversed(), { metadata: metadata.toReversed() }), bytes);
      assertSameBytes(serialize(deserialize(bytes)), bytes);
    }),
    SEEDED,
  );
});

test("a mutated header is refused with a TensorfileError, or read as JSON.parse reads it", () => {
  const edit = fc.tuple(fc.nat(), fc.nat(2), fc.constantFrom("", ...'{}[]":,\\ 0129.e-u\0\xff', "null", '"shape"'));
  let accepted = 0;
  fc.assert(
    fc.property(
      named(tensor),
      named(text),
      fc.array(edit, { minLength: 1, maxLength: 2 }),
      (tensors, metadata, edits) => {
        const file = Buffer.from(serialize(tensors, { metadata }));
        const end = 8 + file.readUInt32LE(0);
        const json = edits.reduce((json, [place, length, insert]) => {
          const at = place % (json.length + 1);
          return json.slice(0, at) + insert + json.slice(at + length);
        }, file.toString("latin1", 8, end));
        // Padding makes it long enough for the kernel.
        const [model, padded] = [json, json + " ".repeat(2 ** 17)].map((json) => {
          try {
            return deserialize(rawFile(latin1(json), file.subarray(end)));
          } catch (error) {
            assert(error instanceof TensorfileError, String(error));
          }
        });
        if (!model) return assert(!padded);
        assertSameTensors(padded, model);
        accepted++;
        const { __metadata__, ...entries } = JSON.parse(latin1(json).toString());
        assert.deepEqual(Object.entries(model.metadata), Object.entries(__metadata__ ?? {}));
        assertSameTensors(
          model,
          Object.entries(entries).map((
            [name, { dtype, shape, data_offsets: [from, to] }],
          ) => [name, new Tensor(dtype, shape, file.subarray(end + from, end + to))]),
        );
      },
    ),
    { ...SEEDED, numRuns: 5000 },
  );
  assert(accepted > 100);
});

/** Entries with many forms, in each order of their fields that the kernel takes. */
function manyRows(count) {
  let end = 0;
  return Array.from({ length: count }, (_, i) => {
    const shape = [i % 1700, ...Array(i % 3).fill(1)];
    const dtype = i % 2 ? "U8" : "BOOL";
    const form = i % 5 ? { dtype, shape } : { shape, dtype };
    const place = { data_offsets: [end, end + shape[0]] };
    end += shape[0];
    return [`${"é[o}".repeat(i % 41)}n${i}`, i % 7 ? { ...form, ...place } : { ...place, ...form }];
  });
}

const SPELLINGS = {
  "compact": (value) => JSON.stringify(value),
  "as Python writes it": (value) => JSON.stringify(value).replace(/[:,]/g, "$& "),
  "indented": (value) => JSON.stringify(value, null, "\t\r ").replaceAll(",", " ,"),
};

function rowsOf({ list, formAt, offsets }) {
  return list.map((name, row) => {
    const { dtype, shape } = formAt(row);
    return [name, { dtype, shape, data_offsets: [offsets[2 * row], offsets[2 * row + 1]] }];
  });
}

for (const [spelling, spell] of Object.entries(SPELLINGS)) {
  const membersOf = (rows) => spell(Object.fromEntries(rows)).slice(1, -1).trim();

  test(`the kernel takes all of a short or a long header that is ${spelling}`, () => {
    for (const count of [3, 9000]) {
      const rows = manyRows(count);
      const text = membersOf(rows);
      const run = matchEntries(Buffer.from(`${text} }  `));
      assert.deepEqual([rowsOf(run), run.byteLength], [rows, Buffer.byteLength(text)]);
      assert.deepEqual(rows.map(([name]) => run.names.indexOf(name)), [...rows.keys()]);
      for (const name of ["a\\n", "a\n"]) {
        assert.equal(matchEntries(Buffer.from(`${text},"${name}":${W}}`)).byteLength, run.byteLength, name);
      }
      for (const ending of ["", ",}", "} }", "}\0"]) {
        assert.throws(() => scanHeader(Buffer.from(`{${text}${ending}`), { listing: {}, dataOffset: 0 }), {
          code: "invalid-header",
        });
      }
      for (const name of ["absent", "x".repeat(1e6), 1]) assert.equal(run.names.indexOf(name), -1);
    }
  });

  test(`metadata and unusual entries may lie anywhere in a header that is ${spelling}`, () => {
    const odd = '"a\\n":{"dtype":"U8","data_offsets":[0,0],"shape":[0]}';
    const metadata = '"__metadata__":{"o":"[1]"}';
    for (const count of [7, 9000]) {
      const rows = manyRows(count);
      const [front, back] = [rows.slice(0, count / 2), rows.slice(count / 2)];
      const scan = (...members) => scanHeader(Buffer.from(`{${members}}`), { listing: {}, dataOffset: 0 });
      const { entries: { columns }, metadata: read } = scan(membersOf(front), odd, metadata, membersOf(back));
      const between = ["a\n", { dtype: "U8", shape: [0], data_offsets: [0, 0] }];
      assert.deepEqual(rowsOf({ ...columns, list: columns.names.list }), [...front, between, ...back]);
      assert.deepEqual({ ...read }, { o: "[1]" });
      assert.throws(() => scan(membersOf(rows), odd, membersOf(rows.slice(0, 1))), { code: "duplicate-name" });
      assert.throws(() => scan(membersOf(rows), `"__metadata__":${W}`), { code: "invalid-metadata" });
      for (const members of [[metadata, ` ${membersOf(rows)}`], [membersOf(rows), metadata]]) {
        assert.equal(scan(...members).entries.columns.offsets instanceof Float64Array, count > 7);
      }
    }
  });
}

test("the kernel leaves every fault to the scanner", () => {
  const faults = [
    ...["[2.0]", "[2e0]", "[-0]", "[02]", "[9007199254740993]", '["2"]', "[2,]", "[1 2]"].map((to) => ["[2]", to]),
    ...["[0]", "[0,2,]", "[0,2,4]", "[00,2]", "[0,\v2]", "[0,\u00a02]", "[0,2"].map((to) => ["[0,2]", to]),
    ['"dtype":"U8",', ""],
    ['"U8"', '"U 8"'],
    ["[2]", '[2],"dtype":"U8"'],
    ["{", '{"data_offsets":[],'],
    ["}", ',"data_offsets":[]}'],
    ["{", '{"x":1,'],
  ];
  for (const padding of [0, 2 ** 18]) {
    const match = (entry) => matchEntries(Buffer.from(`"w":${entry}}${" ".repeat(padding)}`));
    assert.deepEqual(match(W).list, ["w"]);
    for (const [from, to] of faults) assert.equal(match(W.replace(from, to)), undefined, to);
  }
});

test("names of any length and alphabet are read right all through a long header in an unusual spelling", () => {
  const letters = fc.constantFrom("a", "b", " ", "~", "\x7f", '"', "\\", "\n", "é", "\ufeff", "\ufffd", "😀");
  const name = fc.oneof(
    { weight: 300, arbitrary: fc.nat(400).map((length) => "n".repeat(length)) },
    { weight: 1, arbitrary: fc.constant("n".repeat(20_000)) },
    { weight: 3, arbitrary: fc.string({ unit: letters }) },
  );
  fc.assert(
    fc.property(fc.array(name, { minLength: 300, maxLength: 500 }), (stems) => {
      const names = stems.map((stem, i) => `${stem}.${i}`);
      const header = Object.fromEntries(names.map((name, i) => [name, entry("U8", [1], i, i + 1)]));
      assert.deepEqual([...deserialize(rawFile(JSON.stringify(header, null, 1), names.length)).keys()], names);
    }),
    { ...SEEDED, numRuns: 30 },
  );
});
