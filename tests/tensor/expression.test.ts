// Random nested expressions, against a plain model of them: a shape and a list of numbers.
import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { mappedReader, planStaging, readRanges } from "../../src/engine/ranges.ts";
import { deferred, resolve } from "../../src/listing/part.ts";
import { scaledByBlocks } from "../../src/tensor/block_scales.ts";
import { evaluateInto, needs, simplify } from "../../src/tensor/evaluate.ts";
import { castOf, concatOf, sliceOf } from "../../src/tensor/expression.ts";
import { regionOfSpecs, wholeRegion } from "../../src/tensor/region.ts";
import { stridedAt } from "../../src/tensor/strides.ts";
import { matrixProduct, weightedSum } from "../../src/tensor/sums.ts";
import { reshaped, strided, transposed } from "../../src/tensor/view.ts";
import { assertSameBytes, SEEDED } from "../support.ts";

const ARRAYS = {
  I8: Int8Array,
  I16: Int16Array,
  F16: Float16Array,
  I32: Int32Array,
  F32: Float32Array,
  F64: Float64Array,
};
const DTYPES = Object.keys(ARRAYS);
const widthOf = (dtype) => ARRAYS[dtype].BYTES_PER_ELEMENT;
const countOf = (shape) => shape.reduce((a, b) => a * b, 1);
const formOf = (dtype, shape) => ({ dtype, shape, byteLength: countOf(shape) * widthOf(dtype) });

/** The value of `valueAt` for each index of `shape`, in row-major order. */
function tabulate(shape, valueAt) {
  const index = shape.map(() => 0);
  return Array.from({ length: countOf(shape) }, () => {
    const value = valueAt(index);
    for (let axis = shape.length - 1; axis >= 0 && ++index[axis] === shape[axis]; axis--) index[axis] = 0;
    return value;
  });
}

const at = ({ expression: { shape }, values }, index) =>
  values[index.reduce((flat, i, axis) => flat * shape[axis] + i, 0)];

/** As a saturating cast rounds. */
function round(dtype, value) {
  const most = { I8: 127, I16: 32767, I32: 2 ** 31 - 1, F16: 65504 }[dtype] ?? Infinity;
  return ARRAYS[dtype].of(Math.min(most, Math.max(dtype[0] === "I" ? -most - 1 : -most, value)))[0];
}

/** Each gives an expression of `dtype` and `shape` with its values. `random(n)` is a whole number below `n`. */
const MAKERS = {
  leaf(dtype, shape, { random }) {
    const strides = shape.map(() => 0);
    const order = [...shape.keys()].sort(() => random(3) > 0 ? 1 : -1);
    let size = 1;
    let first = random(9);
    for (const axis of order.toReversed()) {
      const step = size * [1, 1, 1, 2, 0][random(5)] + [0, 0, 0, 3, size > 8 && shape[axis] < 99 ? 2100 : 0][random(5)];
      strides[axis] = random(6) === 0 ? -step : step;
      if (strides[axis] < 0) first += step * (shape[axis] - 1);
      size += step * (shape[axis] - 1);
    }
    const seed = random(1000);
    const stored = new ARRAYS[dtype](size + 9).map((_, i) => (i * 7919 + seed) % 201 / 2 - 50);
    const source = new Uint8Array(stored.buffer);
    const width = widthOf(dtype);
    return {
      expression: stridedAt(source, first * width, formOf(dtype, shape), strides.map((stride) => stride * width)),
      values: tabulate(shape, (index) => stored[index.reduce((sum, i, axis) => sum + i * strides[axis], first)]),
    };
  },

  cast(dtype, shape, { random, make }) {
    const { expression, values } = make(DTYPES[random(DTYPES.length)], shape);
    return {
      expression: castOf(expression, dtype, { saturate: true }),
      values: values.map((value) => round(dtype, value)),
    };
  },

  slice(dtype, shape, { random, make }) {
    const outer = [];
    const specs = shape.map((count) => {
      const step = [1, 1, 2, -1][random(4)];
      const low = random(3);
      const high = low + (count - 1) * Math.abs(step);
      outer.push(high + 1 + random(3));
      return step > 0 ? [low, high + 1, step] : [high, low > 0 ? low - 1 : null, step];
    });
    const dropped = shape.length < 3 && random(2) ? random(shape.length + 1) : -1;
    if (dropped >= 0) [outer, specs].forEach((list, i) => list.splice(dropped, 0, 2 - i));
    const input = make(dtype, outer);
    const valueAt = (index) => {
      const full = dropped < 0 ? index : index.toSpliced(dropped, 0, 0);
      return at(input, specs.map((spec, axis) => axis === dropped ? spec : spec[0] + full[axis] * spec[2]));
    };
    return { expression: sliceOf(input.expression, regionOfSpecs(outer, specs)), values: tabulate(shape, valueAt) };
  },

  concat(dtype, shape, { random, make }) {
    const axis = random(shape.length);
    const cut = random(shape[axis]);
    if (cut === 0) return make(dtype, shape);
    const [left, right] = [cut, shape[axis] - cut].map((length) => make(dtype, shape.with(axis, length)));
    return {
      expression: { kind: "concat", ...formOf(dtype, shape), axis, inputs: [left.expression, right.expression] },
      values: tabulate(
        shape,
        (index) => index[axis] < cut ? at(left, index) : at(right, index.with(axis, index[axis] - cut)),
      ),
    };
  },

  scale(dtype, shape, { random, make }) {
    const blockShape = shape.map((length) => 1 + random(random(2) ? 4 : length));
    const blocks = { blockShape, shape: shape.map((length, axis) => Math.ceil(length / blockShape[axis])) };
    const codes = make(["I8", "F16", "F32"][random(3)], shape);
    const factors = make("F32", blocks.shape);
    const product = scaledByBlocks(codes.expression, {
      scales: factors.expression,
      blocks,
      region: wholeRegion(shape),
      overflow: { saturate: true },
    });
    const factorAt = (index) => at(factors, index.map((i, axis) => Math.floor(i / blockShape[axis])));
    return {
      expression: castOf(product, dtype, { saturate: true }),
      values: tabulate(shape, (index) => round(dtype, Math.fround(at(codes, index) * factorAt(index)))),
    };
  },

  view(dtype, shape, { random, make }) {
    if (shape.length < 2 || random(3) === 0) {
      const { expression, values } = make(dtype, [countOf(shape) + random(3)]);
      return { expression: reshaped(expression, shape), values: values.slice(0, countOf(shape)) };
    }
    const swap = (list) => [...list.slice(0, -2), list.at(-1), list.at(-2)];
    const input = make(dtype, swap(shape));
    return { expression: transposed(input.expression), values: tabulate(shape, (index) => at(input, swap(index))) };
  },

  sum(dtype, shape, { make }) {
    const [left, right] = [make("I16", shape), make("F16", shape)];
    return {
      expression: castOf(weightedSum([[left.expression, 2], [right.expression, -0.5]]), dtype, { saturate: true }),
      values: left.values.map((value, i) => round(dtype, Math.fround(2 * value - 0.5 * right.values[i]))),
    };
  },

  product(dtype, shape, { random, make }) {
    const rank = 1 + random(3);
    const columns = countOf(shape.slice(1));
    const [base, up, down] = [make("I8", shape), make("I8", [shape[0], rank]), make("I8", [rank, columns])];
    const valueOf = (value, i) =>
      value +
      0.25 * [...Array(rank).keys()].reduce((sum, k) =>
          sum + at(up, [Math.floor(i / columns), k]) * at(down, [k, i % columns]), 0);
    return {
      expression: castOf(
        matrixProduct({ up: up.expression, down: down.expression, scale: 0.25 }, base.expression),
        dtype,
        { saturate: true },
      ),
      values: base.values.map((value, i) => round(dtype, valueOf(value, i))),
    };
  },

  reinterpret(dtype, shape, { make }) {
    const { expression, values } = make(dtype, shape);
    return {
      expression: { kind: "reinterpret", ...formOf(dtype, shape), inputs: [expression], negated: true },
      values: values.map((value) => ARRAYS[dtype].of(-value)[0]),
    };
  },
};

function checkRandomExpression(seed, shape, mostDepth) {
  const random = (n) => {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    return Math.floor(seed / 2 ** 32 * n);
  };
  const makerAt = (depth) => (dtype, shape) => {
    const kinds = depth < mostDepth ? Object.keys(MAKERS) : ["leaf"];
    return MAKERS[kinds[random(kinds.length)]](dtype, shape, { random, make: makerAt(depth + 1) });
  };
  const dtype = DTYPES[random(DTYPES.length)];
  const { expression, values } = makerAt(0)(dtype, shape);
  const expected = new Uint8Array(ARRAYS[dtype].from(values).buffer);
  const first = random(values.length);
  const [start, end] = [first, first + 1 + random(values.length - first)].map((element) => element * widthOf(dtype));

  const whole = new Uint8Array(expected.length);
  evaluateInto(whole, expression, 0, (source) => source);
  assertSameBytes(whole, expected, "the bytes of the whole");

  // With only what `needs` asks for at hand, any other read throws.
  const wanted = new Map();
  needs(expression, { start, end }, ({ source }, start, end) => {
    assert(0 <= start && start < end && end <= source.length);
    wanted.set(source, wanted.get(source) ?? []).get(source).push({ start, end });
  });
  const { byteLength, maps } = planStaging(wanted);
  const staged = new Uint8Array(byteLength);
  const part = new Uint8Array(end - start);
  for (const [source, map] of maps) readRanges(source, map, staged);
  evaluateInto(
    part,
    simplify(expression),
    start,
    (source) => mappedReader(staged, maps.get(source) ?? { starts: [], places: [0] }),
  );
  assertSameBytes(part, expected.subarray(start, end), "the bytes of a part");
}

test("a nested expression gives the values of its plain model, from just the ranges that it needs", () => {
  const shape = fc.array(fc.integer({ min: 1, max: 7 }), { minLength: 1, maxLength: 3 });
  fc.assert(fc.property(fc.nat(), shape, (seed, shape) => checkRandomExpression(seed, shape, 3)), {
    ...SEEDED,
    numRuns: 1500,
  });
});

test("so does one that is larger than a block, a window and a tile", () => {
  const shape = fc.constantFrom([280, 260], [70_001], [3, 96, 128], [9000, 5]);
  fc.assert(fc.property(fc.nat(), shape, (seed, shape) => checkRandomExpression(seed, shape, 2)), {
    ...SEEDED,
    numRuns: 16,
  });
});

test("a slice of a cast needs, and converts, only its own elements", () => {
  const values = new Float32Array(40_000).fill(1e9).fill(2, 3000, 3002).fill(3, 23_000, 23_002);
  const ranges = [];
  const leaf = { ...formOf("F32", [2, 20_000]), source: new Uint8Array(values.buffer), byteOffset: 0 };
  const part = sliceOf(castOf(leaf, "F16", { saturate: false }), regionOfSpecs(leaf.shape, [null, [3000, 3002]]));
  needs(part, { start: 0, end: 8 }, (_, start, end) => ranges.push([start, end]));
  assert.deepEqual(ranges, [[12_000, 12_008], [92_000, 92_008]]);
  const result = new Float16Array(4);
  evaluateInto(new Uint8Array(result.buffer), part, 0, (source) => source);
  assert.deepEqual([...result], [2, 2, 3, 3]);
});

test("reordering the long rows of a computed matrix computes each of them once", () => {
  const [heads, half, columns] = [3, 64, 2048];
  const shape = [2 * heads * half, columns];
  const values = Float32Array.from({ length: shape[0] * columns }, (_, i) => i);
  const bytes = new Uint8Array(values.buffer);
  const leaf = { ...formOf("F32", shape), source: bytes, byteOffset: 0 };
  const doubled = weightedSum([[leaf, 1], [{ ...leaf, source: bytes.slice() }, 1]]);
  const paired = strided(doubled, [heads, half, 2, columns], [2 * half * columns, columns, half * columns, 1]);
  const result = new Float32Array(values.length);
  let readBytes = 0;
  evaluateInto(new Uint8Array(result.buffer), paired, 0, (source) => (target, byteOffset) => {
    if (source === bytes) readBytes += target.length;
    target.set(source.subarray(byteOffset, byteOffset + target.length));
  });

  const rowFor = (row) => row - row % (2 * half) + (row % 2) * half + (row % (2 * half) >> 1);
  const expected = values.map((_, i) => 2 * (rowFor(Math.floor(i / columns)) * columns + i % columns));
  assertSameBytes(new Uint8Array(result.buffer), new Uint8Array(expected.buffer), "the paired rows");
  assert.equal(readBytes, bytes.length);
});

test("one expert of a computed stack is resolved without the others", () => {
  const resolved = [];
  const form = formOf("F32", [1, 2]);
  const experts = [0, 1, 2, 3].map((index) =>
    deferred(form, () => {
      resolved.push(index);
      return { ...form, source: new Uint8Array(Float32Array.of(index, -index).buffer), byteOffset: 0 };
    })
  );
  const stack = castOf(concatOf(experts, 0), "F16", { saturate: false });
  const expert = resolve(sliceOf(stack, regionOfSpecs(stack.shape, [2])));
  const result = new Float16Array(2);
  evaluateInto(new Uint8Array(result.buffer), expert, 0, (source) => source);
  assert.deepEqual([...result], [2, -2]);
  assert.deepEqual(resolved, [2]);
});
