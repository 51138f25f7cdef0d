// Every kind of delta on every way that a base stores a layer, against the same sums in plain JavaScript.
import assert from "node:assert/strict";
import { test } from "node:test";
import { deserialize, open, serialize, Tensor } from "../../mod.ts";
import { applySteps } from "../../src/compute/adapters/apply_steps.ts";
import { decodedInputOf, derive, rounded } from "../../src/compute/derive.ts";
import { contentsOf } from "../../src/model/model_source.ts";
import { saveModel } from "../../src/ops/mod.ts";
import { eagerPool, onWorkers } from "../engine/jobs.ts";
import { assertSameTensors, f32, scratch } from "../support.ts";

const countOf = (shape) => shape.reduce((a, b) => a * b, 1);
const tabulate = (count, make) => Float64Array.from({ length: count }, (_, i) => make(i));

let seed = 1;
function random(...shape) {
  const values = tabulate(countOf(shape), () => {
    seed = seed * 48271 % 2147483647;
    return seed / 2 ** 30 - 1;
  });
  return f32(shape, Array.from(values));
}

function sum(count, term) {
  let total = 0;
  for (let i = 0; i < count; i++) total += term(i);
  return total;
}

const dense = (...shape) => ({ kind: "dense", values: random(...shape) });
const lowRank = ([outputs, ...inner], rank = 3) => ({
  kind: "lowRank",
  up: random(outputs, rank),
  down: random(rank, ...inner),
});
const tucker = ([outputs, inputs, ...kernel]) => ({
  kind: "lowRank",
  up: random(outputs, 2, ...kernel.map(() => 1)),
  mid: random(2, 3, ...kernel),
  down: random(3, inputs),
});
const hadamard = (...factors) => ({ kind: "hadamard", factors });
const kronecker = (...factors) => ({ kind: "kronecker", factors });
const blockOf = ([outputs, inputs, ...kernel]) => [outputs / 2, inputs / 3, ...kernel];
const flattened = ([outputs, ...inner]) => [outputs, countOf(inner)];

/** Each makes a delta for a layer whose outputs are a multiple of 2, and whose inputs are one of 3. */
const KINDS = {
  "a difference": (shape) => dense(...shape),
  "LoRA": (shape) => lowRank(shape, 5),
  "Tucker": tucker,
  "LoHa": (shape) => hadamard(lowRank(flattened(shape)), lowRank(flattened(shape), 1)),
  "LoHa of Tucker": (shape) => hadamard(tucker(shape), tucker(shape)),
  "LoKr": (shape) => kronecker(dense(2, 3), dense(...blockOf(shape))),
  "LoKr of products": (shape) => kronecker(lowRank([2, 3], 1), lowRank(flattened(blockOf(shape)))),
  "LoKr of Tucker": (shape) => kronecker(dense(2, 3), tucker(blockOf(shape))),
};

/** A function from an output and a column to the element of `delta` there. */
function elementOf(delta, shape) {
  const [, columns] = flattened(shape);
  if (delta.kind === "dense") return (row, column) => delta.values.data[row * columns + column];
  if (delta.kind === "hadamard") {
    const [left, right] = delta.factors.map((factor) => elementOf(factor, shape));
    return (row, column) => left(row, column) * right(row, column);
  }
  if (delta.kind === "kronecker") {
    const left = elementOf(delta.factors[0], [2, 3]);
    const right = elementOf(delta.factors[1], blockOf(shape));
    const [height, width] = flattened(blockOf(shape));
    return (row, column) =>
      left(Math.floor(row / height), Math.floor(column / width)) * right(row % height, column % width);
  }
  const [up, down, mid] = [delta.up.data, delta.down.data, delta.mid?.data];
  const [upRank, rank] = [delta.up.shape[1], delta.down.shape[0]];
  if (!mid) return (row, column) => sum(rank, (k) => up[row * rank + k] * down[k * columns + column]);
  const taps = columns / shape[1];
  return (row, column) =>
    sum(
      upRank,
      (p) =>
        sum(rank, (q) =>
          up[row * upRank + p] * mid[(p * rank + q) * taps + column % taps] *
          down[q * shape[1] + Math.floor(column / taps)]),
    );
}

/** For each output of a layer, the name of its tensor and a function from a column to the index there. */
function placesOf(pieces, base) {
  return pieces.flatMap(({ target, expert, isTransposed, outputs }) => {
    const [height, width] = flattened(base[target].shape.slice(expert === undefined ? 0 : 1));
    const first = (expert ?? 0) * height * width;
    const [start, end] = outputs ?? [0, isTransposed ? width : height];
    return Array.from({ length: end - start }, (_, i) => {
      const row = start + i;
      return [target, (column) => first + (isTransposed ? column * width + row : row * width + column)];
    });
  });
}

/** The values of `base` after `changes`, each of which has the `shape` of its layer. */
function expectedOf(base, changes) {
  const values = Object.fromEntries(Object.entries(base).map(([name, { data }]) => [name, Float64Array.from(data)]));
  for (const { pieces, shape, delta, scale, magnitude, strength = 1 } of changes) {
    const [rows, columns] = flattened(shape);
    const places = placesOf(pieces, base);
    const element = elementOf(delta, shape);
    const sums = places.map(([name, at], row) =>
      tabulate(columns, (i) => values[name][at(i)] + scale * element(row, i))
    );
    const taps = columns / shape[1];
    let factorOf = () => 1;
    if (magnitude?.axis === "outputs") {
      const norms = sums.map((row) => Math.sqrt(sum(columns, (i) => row[i] ** 2)));
      factorOf = (row) => magnitude.values.data[row] / norms[row];
    } else if (magnitude) {
      const norms = tabulate(
        shape[1],
        (i) => Math.sqrt(sum(rows, (row) => sum(taps, (k) => sums[row][i * taps + k] ** 2))),
      );
      factorOf = (_, column) => magnitude.values.data[Math.floor(column / taps)] / norms[Math.floor(column / taps)];
    }
    places.forEach(([name, at], row) => {
      for (let i = 0; i < columns; i++) {
        values[name][at(i)] += strength * (sums[row][i] * factorOf(row, i) - values[name][at(i)]);
      }
    });
  }
  return values;
}

/** `value` with each tensor in it replaced by what `replace` gives. */
function mapTensors(value, replace) {
  if (value instanceof Tensor) return replace(value);
  if (Array.isArray(value)) return value.map((member) => mapTensors(member, replace));
  if (typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, member]) => [key, mapTensors(member, replace)]));
}

/** `changes` with their tensors in one file, as an adapter has them. */
function withExpressions(changes) {
  const tensors = [];
  mapTensors(changes, (tensor) => tensors.push(tensor));
  const { parts } = contentsOf(deserialize(serialize({ ...tensors })));
  return mapTensors(changes, (tensor) => parts.get(String(tensors.indexOf(tensor))));
}

async function merged(model, changes, dtype) {
  const input = decodedInputOf(model);
  const { catalog: adapter } = contentsOf(model);
  const steps = withExpressions(changes).map(({ strength = 1, ...change }) => ({
    change: { from: "a", ...change },
    strength,
    adapter,
  }));
  await applySteps(input, steps);
  for (const [name, value] of dtype ? input.values : []) {
    input.values.set(name, { ...value, expression: rounded(value.expression, dtype, name) });
  }
  return derive(input.values, { base: input, notes: [] });
}

function assertClose(actual, expected, what) {
  assert.equal(actual.length, expected.length, what);
  const at = expected.findIndex((value, i) => !(Math.abs(actual[i] - value) <= 2e-5 * (1 + Math.abs(value))));
  assert.equal(at, -1, `${what}: ${actual[at]} at ${at} should be ${expected[at]}`);
}

async function check(base, changes, what) {
  const result = await merged(deserialize(serialize(base)), changes);
  const tensors = await result.read();
  for (const [name, expected] of Object.entries(expectedOf(base, changes))) {
    assert.deepEqual(tensors.get(name).shape, base[name].shape, what);
    assertClose(tensors.get(name).data, expected, what);
  }
  return { result, tensors };
}

const magnitudesOf = ([outputs, inputs]) => [
  undefined,
  { axis: "outputs", values: random(outputs, 1) },
  { axis: "inputs", values: random(1, inputs) },
];

/** The shape of a layer, the shapes of the base's tensors, and the layer's pieces. */
const LAYOUTS = {
  "a matrix": [[14, 27], { w: [14, 27] }, [{}]],
  "a narrow matrix": [[2, 3], { w: [2, 3] }, [{}]],
  "a 1-D convolution": [[6, 9, 5], { w: [6, 9, 5] }, [{}]],
  "a 2-D convolution": [[10, 6, 3, 2], { w: [10, 6, 3, 2] }, [{}]],
  "a 3-D convolution": [[4, 3, 1, 2, 2], { w: [4, 3, 1, 2, 2] }, [{}]],
  "a transposed matrix": [[14, 27], { w: [27, 14] }, [{ isTransposed: true }]],
  "some rows": [[6, 9], { w: [17, 9] }, [{ outputs: [5, 11] }]],
  "some columns": [[10, 9], { w: [9, 17] }, [{ outputs: [5, 15], isTransposed: true }]],
  "swapped halves": [[10, 9], { w: [10, 9] }, [{ outputs: [5, 10] }, { outputs: [0, 5] }]],
  "separate tensors": [[12, 9], { w: [7, 9], k: [9, 2], v: [3, 9] }, [{}, { target: "k", isTransposed: true }, {
    target: "v",
  }]],
  "an expert": [[6, 9], { w: [4, 6, 9] }, [{ expert: 2 }]],
  "part of a transposed expert": [[6, 9], { w: [3, 9, 11] }, [{ expert: 0, isTransposed: true, outputs: [4, 10] }]],
};

for (const [layout, [shape, shapes, parts]] of Object.entries(LAYOUTS)) {
  test(`each kind of delta is right on ${layout}, with DoRA along either axis`, async () => {
    const base = Object.fromEntries(Object.entries(shapes).map(([name, own]) => [name, random(...own)]));
    const pieces = parts.map((part) => ({ target: "w", ...part }));
    const all = [];
    for (const [kind, make] of Object.entries(KINDS)) {
      for (const magnitude of magnitudesOf(shape)) {
        const change = { pieces, shape, delta: make(shape), scale: 0.7, magnitude };
        await check(base, [change], `${kind}, ${magnitude?.axis}`);
        all.push({ ...change, strength: 0.3 });
      }
    }
    await check(base, all.filter(({ magnitude }) => !magnitude), "all at once");
    await check(base, all.slice(3, 12), "in turn with DoRA");
  });
}

test("changes to overlapping parts of one tensor add up", async () => {
  const on = (piece, shape, make = lowRank) => ({
    pieces: [{ target: "w", ...piece }],
    shape,
    delta: make(shape),
    scale: 2,
  });
  await check({ w: random(12, 9) }, [
    on({ outputs: [0, 4] }, [4, 9]),
    on({}, [12, 9]),
    on({ outputs: [2, 8] }, [6, 9], KINDS.LoKr),
    on({ isTransposed: true, outputs: [1, 3] }, [2, 12]),
    on({ outputs: [8, 12] }, [4, 9], KINDS.LoHa),
  ], "a matrix");
  await check({ w: random(3, 4, 9) }, [
    on({ expert: 2 }, [4, 9]),
    on({ expert: 0 }, [4, 9]),
    on({}, [3, 4, 9], KINDS["a difference"]),
    on({ expert: 2, outputs: [1, 3] }, [2, 9]),
  ], "a stack");
  await check({ w: random(9) }, [on({ outputs: [3, 6] }, [3], KINDS["a difference"])], "a bias");
});

test("large layers are the same in one piece, in slices, and in chunks on threads", async () => {
  const shape = [614, 333];
  const base = { stack: random(5, 90, 333) };
  const changes = [0, 1, 3, 4].map((expert) => (
    { pieces: [{ target: "stack", expert }], shape: [90, 333], delta: lowRank([90, 333]), scale: 1 }
  ));
  for (const [i, kind] of ["LoRA", "LoHa", "LoKr", "LoKr of products"].entries()) {
    const isTransposed = i % 2 === 1;
    base[kind] = random(...isTransposed ? shape.toReversed() : shape);
    const pieces = [{ target: kind, isTransposed }];
    changes.push({
      pieces,
      shape,
      delta: KINDS[kind](shape),
      scale: 1,
      magnitude: magnitudesOf(shape)[2 - (i + 1 >> 1) % 2],
    });
    changes.push({ pieces, shape, delta: lowRank(shape, 9), scale: 1 }, {
      pieces,
      shape,
      delta: lowRank(shape),
      scale: -1,
    });
  }
  const { result, tensors } = await check(base, changes, "whole");
  for (const [name, tensor] of tensors) {
    const specs = [[1, -1, 2], [7, 80]];
    assert.deepEqual(
      (await result.select({ names: [name], slices: { [name]: specs } }).read()).get(name).data,
      tensor.slice(...specs).data,
    );
  }
  using at = scratch();
  using _ = await eagerPool();
  const narrow = await merged(deserialize(serialize(base)), changes, "BF16");
  await onWorkers("saving", () => saveModel(at("out.safetensors"), narrow));
  using saved = open(at("out.safetensors"), { mmap: false });
  assertSameTensors(await saved.read(), new Map(Array.from(tensors, ([name, tensor]) => [name, tensor.to("BF16")])));
});

test("DoRA along columns follows a later edit of the base, and leaves a column of zeros", async () => {
  const model = deserialize(serialize({ w: f32([2, 2], [3, 0, 4, 0]) }));
  const delta = { kind: "dense", values: f32([2, 2], [0, 0, 0, 0]) };
  const change = {
    pieces: [{ target: "w" }],
    delta,
    scale: 1,
    magnitude: { axis: "inputs", values: f32([1, 2], [10, 7]) },
  };
  const result = await merged(model, Array(40).fill(change));
  assertClose((await result.read()).get("w").data, [6, 0, 8, 0], "at first");
  const once = await merged(model, [change]);
  model.get("w").data.set([0, 1, 2, 0]);
  assertClose((await once.read()).get("w").data, [0, 7, 10, 0], "after the edit");
});

test("a replacement may be for some rows, and the rows of an F64 base that nothing changes keep their precision", async () => {
  const w = f32([3, 1], [1, 2, 3]).to("F64");
  w.data[0] = 0.1;
  const result = await merged(deserialize(serialize({ w })), [
    { pieces: [{ target: "w", outputs: [1, 3] }], delta: { kind: "dense", values: f32([2, 1], [1, 1]) }, scale: 1 },
    { pieces: [{ target: "w", outputs: [2, 3] }], replacement: f32([1, 1], [8]) },
    { pieces: [{ target: "head" }], replacement: f32([1], [5]), mayResize: true },
  ]);
  assert.deepEqual([...result.get("w").data, ...result.get("head").data], [0.1, 3, 9, 5]);
});

test("a change that does not fit is refused with both shapes", async () => {
  const model = deserialize(serialize({ w: random(4, 6), conv: random(4, 6, 3), ids: random(4, 6).to("I32") }));
  const misfit = /its tensor "a" gives .*, which does not fit "\w+", /;
  for (
    const [piece, change, message = misfit] of [
      [{}, { delta: dense(6, 4) }, /gives F32 \[6, 4\], which does not fit "w", F32 \[4, 6\]/],
      [{}, { delta: { ...lowRank([4, 6]), up: random(4, 2) } }],
      [{}, { delta: lowRank([4, 6], 0) }],
      [{}, { delta: lowRank([4, 2, 3]) }],
      [{}, { delta: hadamard(lowRank([4, 6]), lowRank([4, 5])) }],
      [{}, { delta: kronecker(dense(3, 2), dense(1, 3)) }],
      [{}, { delta: kronecker(dense(2, 2), dense(3, 2)) }],
      [{}, { delta: lowRank([4, 6]), magnitude: { axis: "inputs", values: random(1, 4) } }],
      [{}, { replacement: random(5, 6) }],
      [{ target: "conv" }, { delta: tucker([4, 6, 2]) }],
      [{ target: "conv" }, { delta: lowRank([4, 3, 6]) }],
      [{ target: "ids" }, { delta: lowRank([4, 6]) }],
      [{ outputs: [0, 2] }, { delta: lowRank([4, 6]) }, /where its layer is F32 \[2, 6\]/],
      [{ outputs: [2, 6] }, { delta: lowRank([4, 6]) }, /needs the outputs from 2 to 6, and "w" is \[4, 6\]/],
      [{ target: "conv", expert: 4 }, { delta: lowRank([6, 3]) }, /needs a stack with the expert 4/],
      [{ target: "conv", isTransposed: true }, { delta: lowRank([6, 4]) }, /needs a transposed matrix/],
      [{ target: "head" }, { replacement: random(1) }, /has no "head"/],
    ]
  ) await assert.rejects(merged(model, [{ pieces: [{ target: "w", ...piece }], scale: 1, ...change }]), message);
});
