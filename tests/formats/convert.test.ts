import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { open, save, serialize, TensorfileError } from "../../mod.ts";
import { convert, openCheckpoint } from "../../src/convert.ts";
import {
  call,
  checkpoint,
  COUNTING,
  dict,
  global,
  int,
  module,
  npy,
  object,
  raw,
  storage,
  tensor,
  text,
  tuple,
  zip,
} from "../checkpoints.ts";
import { assertSameBytes, CLI, counting, f32, MAPS, run, scratch, SEEDED, succeed, valuesOf } from "../support.ts";

const T = tensor([1], [1]);

/** The values and the summary of a checkpoint with these bytes. */
function read(bytes, options = {}) {
  using at = scratch();
  writeFileSync(at("c"), bytes, "latin1");
  using model = openCheckpoint(at("c"), options);
  const values = Object.fromEntries(
    Array.from(model, ([name, t]) => [name, t.dtype === "C64" ? [...t.data] : valuesOf(t)]),
  );
  return { values, names: Object.keys(values), ...model.summary };
}

test("offsets, strides and expanded views give the right values, stored or deflated", () => {
  const root = dict({
    row: tensor([2], [1], { offset: 4 }),
    transposed: tensor([3, 2], [1, 3]),
    column: tensor([2], [3], { offset: 1 }),
    expanded: tensor([2, 2, 2], [0, 1, 0], { offset: 2 }),
    windows: tensor([3, 2], [1, 1]),
    scalar: tensor([], [], { offset: 5 }),
    empty: tensor([0, 9], [9, 1], { offset: 99 }),
  });
  for (const deflate of [false, true]) {
    assert.deepEqual(read(checkpoint(root, {}, { deflate })).values, {
      row: [4, 5],
      transposed: [0, 3, 1, 4, 2, 5],
      column: [1, 4],
      expanded: [2, 2, 3, 3, 2, 2, 3, 3],
      windows: [0, 1, 1, 2, 2, 3],
      scalar: [5],
      empty: [],
    });
  }
});

test("a permuted tensor larger than one box is right, also when sliced and cast", async () => {
  using at = scratch();
  const [a, b, c] = [2, 3001, 3003];
  const source = counting("I32", [a * b * c]);
  writeFileSync(
    at("c"),
    checkpoint(tensor([a, c, b], [1, a, a * c], { from: storage("0", "Int") }), { "data/0": raw(source.bytes) }),
  );
  await convert(at("c"), at("out"));
  using converted = open(at("out"));
  using model = openCheckpoint(at("c"));
  const wrong = converted.get("tensor").data.findIndex((value, i) =>
    value !== Math.floor(i / b / c) + Math.floor(i / b) % c * a + i % b * a * c
  );
  assert.equal(wrong, -1);
  const specs = [1, [5, null, 2], [null, 9]];
  const part = await model.read({ slices: () => specs, dtype: () => "F64" });
  assertSameBytes(part.get("tensor").bytes, converted.get("tensor").slice(...specs).to("F64").bytes);
});

test("byte order and the lazy signs are applied", () => {
  const neg = dict({ neg: "\x88" });
  const complex = { from: storage("0", "ComplexFloat"), flags: dict({ conj: "\x88" }) };
  const root = dict({
    f: tensor([2], [1], { offset: 1, flags: neg }),
    c: tensor([2], [1], complex),
    i: tensor([3], [1], { from: storage("1", "Short"), flags: neg }),
  });
  const expected = { f: [-1, -2], c: [0, -1, 2, -3], i: [-256, 0, 3] };
  const shorts = Buffer.from(new Int16Array([256, 0, -3]).buffer);
  assert.deepEqual(read(checkpoint(root, { "data/1": raw(shorts) })).values, expected);
  const big = {
    byteorder: "big",
    "data/0": raw(Buffer.from(COUNTING, "latin1").swap32()),
    "data/1": raw(shorts.swap16()),
  };
  assert.deepEqual(read(checkpoint(root, big)).values, expected);
});

test("stored contiguous tensors are views of one mapping, and edits are saved", async () => {
  using at = scratch();
  writeFileSync(at("c"), checkpoint(dict({ a: T, b: tensor([2], [1], { offset: 4 }), t: tensor([2], [2]) })));
  using model = openCheckpoint(at("c"));
  assert.equal(model.get("a").bytes.buffer === model.get("b").bytes.buffer, MAPS);
  model.get("t").data[0] = 9;
  await save(at("out"), model.select({ names: ["t"] }));
  assertSameBytes(readFileSync(at("out")), serialize({ t: f32([2], [9, 2]) }, { metadata: { format: "pt" } }));
});

test("NumPy files are read in either order and byte order", () => {
  const fortran = npy(">f4", [2, 3], raw(Buffer.from(COUNTING, "latin1").swap32()), true);
  assert.deepEqual(read(fortran).values, { tensor: [0, 2, 4, 1, 3, 5] });
  const { values, others } = read(
    zip({ "a/b.npy": fortran, "flag.npy": npy("|b1", [], "\x01"), "notes.txt": "hi" }, { deflate: true }),
  );
  assert.deepEqual([values, others[0].path], [{ "a/b": [0, 2, 4, 1, 3, 5], flag: [1] }, "notes.txt"]);
  assert.throws(() => read(npy("<U3", [1], "")), { code: "unsupported-dtype", message: /strings/ });
  assert.throws(() => read(npy("<f4", [7], COUNTING)), { code: "corrupt-checkpoint" });
});

test("names are paths through dicts, lists and objects, and the rest is listed", () => {
  const { names, others } = read(
    checkpoint(
      dict({
        list: `](${T}N${T}e`,
        numbered: `}(K\x07${T}u`,
        ema: object("x.Ema", { shadow: T, decay: "K\x09" }),
        note: text("hi"),
      }),
    ),
  );
  assert.deepEqual(names, ["list.0", "list.2", "numbered.7", "ema.shadow"]);
  assert.deepEqual(others.map(({ path, what }) => `${path}=${what}`), ["list.1=None", "ema.decay=9", 'note="hi"']);
  assert.throws(() => read(checkpoint(dict({ "a.b": T, a: dict({ b: T }) }))), {
    code: "duplicate-name",
    message: /"a\.b"/,
  });
});

test("a module gives its state_dict, and lists its other tensors", () => {
  const { names, skipped, prefix } = read(
    checkpoint(
      module({}, {
        model: module({ weight: call("torch._utils._rebuild_parameter", T), bias: "N" }, {}, { cache: T }),
      }),
    ),
  );
  assert.deepEqual([names, skipped.map(({ path }) => path), prefix], [["model.weight"], ["model.cache"], undefined]);
});

test("one wrapper is dropped only if no tensor lies outside it", () => {
  assert.deepEqual(read(checkpoint(dict({ state_dict: dict({ model: dict({ w: T }) }), epoch: "K\x01" }))).names, [
    "model.w",
  ]);
  assert.deepEqual(read(checkpoint(dict({ model: T }))).names, ["model"]);
  assert.deepEqual(read(checkpoint(dict({ "module.w": T }))).names, ["module.w"]);
  const both = checkpoint(dict({ model: dict({ w: T }), optimizer: dict({ step: T }) }));
  assert.deepEqual([read(both).names, read(both).choices], [["model.w", "optimizer.step"], ["model", "optimizer"]]);
  assert.deepEqual(read(both, { select: "model" }).names, ["w"]);
  assert.throws(() => read(both, { select: "mod" }), { code: "tensor-not-found", message: /"model", "optimizer"/ });
});

test("a tensor that cannot be represented fails by name, unless it is skipped", () => {
  const cases = [
    [tensor([1], [1], { from: storage("0", "ComplexDouble") }), "unsupported-dtype"],
    [call("torch._utils._rebuild_sparse_tensor", "N", tuple(T, T)), "unsupported-checkpoint"],
    [call("torch._utils._rebuild_qtensor", storage("0", "QInt8")), "unsupported-checkpoint"],
    [call("mylib.dequantize", `](${T}e`), "unsupported-checkpoint"],
    [
      call("torch._tensor._rebuild_from_type_v2", global("x.f"), global("bnb.Params4bit"), ")", "N"),
      "unsupported-checkpoint",
    ],
  ];
  for (const [odd, code] of cases) {
    const bytes = checkpoint(dict({ fine: T, odd }));
    const { names, skipped } = read(bytes, { skipUnsupported: true });
    assert.throws(() => read(bytes), { code, message: /"odd"/ });
    assert.deepEqual([names, skipped.map(({ path }) => path)], [["fine"], ["odd"]]);
  }
});

test("cycles and repeated references do not blow up", () => {
  assert.deepEqual(read(checkpoint(`}q\0(${text("self")}h\0${text("w")}${T}u`)).names, ["w"]);
  const doubled = (seed) => seed + "2\x86".repeat(200);
  assert.deepEqual(read(checkpoint(dict({ laughs: doubled("]"), w: T }))).names, ["w"]);
  assert.throws(() => read(checkpoint(doubled(T))), { code: "unsupported-checkpoint", message: /limit/ });
  assert.deepEqual(read(checkpoint(dict({ deep: `N${"\x85".repeat(1e5)}`, w: T }))).names, ["w"]);
});

test("many objects that share one large state take no time of their own", () => {
  const state = `}q\0(${`${text("k")}N`.repeat(200_000)}u0${global("x.Y")}q\x010`;
  const objects = "h\x01)\x81h\0b".repeat(100_000);
  assert.deepEqual(read(checkpoint(state + dict({ objects: `](${objects}e`, w: T }))).names, ["w"]);
});

test("each limit is named when it is passed", () => {
  const zeros = { "data/0": "\0".repeat(1e5) };
  const cases = [
    [checkpoint(T + "\x85".repeat(600)), /nesting/],
    [checkpoint(`${"N0".repeat(10_000_001)}N`), /opcodes/],
    [checkpoint(tensor([1e6, 1e6], [0, 0])), /expanded/],
    [checkpoint(tensor(Array(65).fill(1), Array(65).fill(1))), /axes/],
    [checkpoint(T, zeros, { deflate: true, claims: { "archive/data/0": 2e9 } }), /inflated size/],
  ];
  for (const [bytes, message] of cases) assert.throws(() => read(bytes), { code: "unsupported-checkpoint", message });
  assert.throws(() => read(checkpoint(T, zeros, { deflate: true, claims: { "archive/data/0": 8 } })), {
    code: "corrupt-checkpoint",
  });
});

test("damage is corrupt-checkpoint, and leaves no output", async () => {
  using at = scratch();
  const good = checkpoint(tensor());
  const flipped = Buffer.from(good);
  flipped[good.indexOf(COUNTING, 0, "latin1") + 9] ^= 1;
  const twice = zip({ "a/data.pkl": `${T}.`, "a/DATA.pkl": "N.", "a/data/0": COUNTING });
  for (
    const bytes of [
      flipped,
      good.subarray(0, -30),
      twice,
      checkpoint(tensor([7])),
      checkpoint(tensor([1], [1], { from: storage("../x") })),
      checkpoint("R"),
    ]
  ) {
    writeFileSync(at("c"), bytes);
    assert.throws(() => openCheckpoint(at("c")), { code: "corrupt-checkpoint" });
    await assert.rejects(convert(at("c"), at("out")), { code: "corrupt-checkpoint" });
    assert.deepEqual(readdirSync(at()), ["c"]);
  }
  assert.equal(read(flipped, { checkCrcs: false }).names.length, 1);
});

test("a mutated checkpoint gives a model or a TensorfileError", () => {
  const array = `${call("numpy.core.multiarray._reconstruct")}${
    tuple(int(1), tuple(int(1)), call("numpy.dtype", text("u1")), "\x89", call("_codecs.encode", text("é")))
  }b`;
  const root = dict({
    m: module({ w: tensor([3, 2], [1, 3]) }, {}, { a: array }),
    array,
    o: call("collections.OrderedDict", `](](${text("k")}${T}ee`),
  });
  const mutate = (bytes, edits) =>
    edits.reduce(
      (out, [at, byte]) => out.fill(byte, at % out.length, at % out.length + 1),
      Buffer.from(bytes, "latin1"),
    );
  let opened = 0;
  fc.assert(
    fc.property(
      fc.nat(2),
      fc.array(fc.tuple(fc.nat(), fc.nat(255)), { minLength: 1, maxLength: 3 }),
      (layer, edits) => {
        const mutated = [
          () => mutate(checkpoint(root), edits),
          () => checkpoint(raw(mutate(root, edits))),
          () => mutate(npy("<f4", [2, 3], COUNTING), edits),
        ][layer]();
        try {
          read(mutated, { skipUnsupported: true });
          opened++;
        } catch (error) {
          assert(error instanceof TensorfileError, error.stack);
        }
      },
    ),
    { ...SEEDED, numRuns: 3000 },
  );
  assert(opened > 100);
});

test("the command converts a sharded folder, and accepts safetensors under any name", () => {
  using at = scratch();
  mkdirSync(at("in"));
  writeFileSync(at("in/a.bin"), checkpoint(dict({ a: tensor() })));
  writeFileSync(at("in/b.bin"), checkpoint(dict({ b: tensor() })));
  writeFileSync(at("in/pytorch_model.bin.index.json"), JSON.stringify({ weight_map: { a: "a.bin", b: "b.bin" } }));
  assert.equal(
    JSON.parse(
      succeed([...CLI, "convert", at("in"), "-o", at("out"), "--dtype", "F16", "--max-shard-size", "12", "--json"]),
    ).files.length,
    3,
  );
  using model = open(at("out"));
  const tensors = { a: counting("F16", [6]), b: counting("F16", [6]) };
  const expected = serialize(tensors, { metadata: { format: "pt" } });
  assertSameBytes(serialize(model), expected);
  writeFileSync(at("old.ckpt"), serialize(tensors));
  succeed([...CLI, "convert", at("old.ckpt"), "-o", at("new")]);
  assertSameBytes(readFileSync(at("new")), expected);
  writeFileSync(at("in/b.bin"), checkpoint(dict({ c: T })));
  assert.equal(
    JSON.parse(run([...CLI, "convert", at("in"), "-o", at("x"), "--json"]).stdout).error.code,
    "invalid-index",
  );
});

test("among many small members, and after a large one, the one that fails its CRC is named", () => {
  using at = scratch();
  const sizes = Array.from({ length: 400 }, (_, i) => i === 150 ? 200_000 : 300 + i);
  const marked = (size, i) => raw(new Float32Array(size).fill(1000 + i));
  const file = Buffer.from(checkpoint(
    dict(Object.fromEntries(sizes.map((size, i) => [`t${i}`, tensor([size], [1], { from: storage(`${i}`) })]))),
    Object.fromEntries(sizes.map((size, i) => [`data/${i}`, marked(size, i)])),
  ));
  writeFileSync(at("whole"), file);
  openCheckpoint(at("whole")).close();
  for (const i of [0, 1, 149, 150, 151, 273, 399]) {
    const bytes = Buffer.from(marked(sizes[i], i), "latin1");
    const damaged = Buffer.from(file);
    damaged[file.indexOf(bytes) + bytes.length - 1] ^= 1;
    writeFileSync(at("damaged"), damaged);
    assert.throws(() => openCheckpoint(at("damaged")), { message: new RegExp(`data/${i}" fails its CRC`) });
  }
});
