// What operations cache in the heap, and what happens when that memory is shared or too small.
import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { test } from "node:test";
import { Allocator, compute } from "../../src/tensor/allocator.ts";
import { scaledByBlocks } from "../../src/tensor/block_scales.ts";
import { evaluate, evaluateInto, heapBytesOf } from "../../src/tensor/evaluate.ts";
import { bytesAt, concatOf, sliceOf } from "../../src/tensor/expression.ts";
import { loaderOf, readerOf } from "../../src/tensor/load.ts";
import { readFrom } from "../../src/tensor/read.ts";
import { regionOfSpecs, wholeRegion } from "../../src/tensor/region.ts";
import { withSlidingWindow } from "../../src/tensor/sliding_window.ts";
import { matrixProduct, weightedSum, withRowLengths } from "../../src/tensor/sums.ts";
import { transposed } from "../../src/tensor/view.ts";
import { USUAL_HEAP_BYTES, workspace } from "../../src/tensor/workspace.ts";

function leafOf(shape, valueAt) {
  const values = new Float32Array(shape.reduce((a, b) => a * b)).map((_, i) => valueAt(i));
  return bytesAt(new Uint8Array(values.buffer), 0, { dtype: "F32", shape, byteLength: values.byteLength });
}

function valuesOf(expression, inputOf = (source) => source) {
  const values = new Float32Array(expression.byteLength / 4);
  evaluateInto(new Uint8Array(values.buffer), expression, 0, inputOf);
  return values;
}

/** The elements at `indices`, each loaded by itself from one layout of the whole. */
function pick(expression, indices) {
  return compute((allocator) => {
    const range = { start: 0, end: expression.byteLength };
    const read = readerOf(evaluate(expression, range, { inputOf: (source) => source, allocator }), allocator);
    const value = new Float32Array(1);
    return () =>
      indices.map((index) => {
        read(new Uint8Array(value.buffer), 4 * index);
        return value[0];
      });
  });
}

test("the inputs of a concatenation cache in the same memory, and none trusts what it left there", () => {
  const matrix = (first) => leafOf([4, 4], (i) => first + i);
  const zeros = leafOf([4, 4], () => 0);
  const identity = leafOf([4, 4], (i) => Number(i % 5 === 0));
  const cachers = {
    "a box": (first) => transposed(matrix(first)),
    "a tile": (first) => weightedSum([[matrix(first), 1], [zeros, 1]]),
    "a factor": (first) => matrixProduct({ up: identity, down: matrix(first), scale: 1 }, zeros),
  };
  for (const [what, make] of Object.entries(cachers)) {
    const joined = concatOf([make(100), make(200)], 0);
    assert.deepEqual(pick(joined, [5, 21, 5, 0, 16, 15]), [105, 205, 105, 100, 200, 115], what);
    assert.equal(heapBytesOf(concatOf([make(1), make(2), make(3)], 0)), heapBytesOf(joined), what);
  }
});

test("a shared operation is right for a reader that runs ahead, falls behind or jumps", () => {
  const count = 500_000;
  const shared = weightedSum([[leafOf([count], (i) => i), 1], [leafOf([count], () => 0), 1]]);
  const shifted = (by) => sliceOf(shared, regionOfSpecs([count], [[by, by + 300_000]]));
  for (const distance of [0, 1, 50_000, 131_071, 131_073, 200_000]) {
    const sum = weightedSum([[shifted(distance), 1], [shifted(0), 2]]);
    assert(valuesOf(sum).every((value, i) => value === 3 * i + distance), `${distance} apart`);
    const indices = [299_999, 0, 150_000, 149_999, 18_000];
    assert.deepEqual(pick(sum, indices), indices.map((i) => 3 * i + distance));
  }
});

test("a sliding window gives what it still holds, and loads again what it has overwritten", () => {
  const bytes = Uint8Array.from({ length: 250 }, (_, i) => i);
  const loads = [];
  const input = (target, byteOffset) => {
    loads.push([byteOffset, byteOffset + target.length]);
    readFrom(bytes, target, byteOffset);
  };
  compute((allocator) => {
    const read = readerOf(withSlidingWindow(loaderOf(input), 64, allocator), allocator);
    return () => {
      for (const [start, end] of [[0, 50], [40, 100], [36, 90], [35, 40], [38, 200], [136, 210], [211, 220]]) {
        const target = new Uint8Array(end - start);
        read(target, start);
        assert.deepEqual(target, bytes.subarray(start, end));
      }
    };
  });
  assert.deepEqual(loads, [[0, 50], [50, 100], [35, 40], [40, 200], [200, 210], [211, 220]]);
});

test("a chain of blends, as of DoRA at half strength, reads its base once", () => {
  for (const [rows, columns] of [[700, 500], [70, 20_000]]) {
    const base = leafOf([rows, columns], (i) => 1 + i % 7);
    const factors = { up: leafOf([rows, 1], (i) => i % 3), down: leafOf([1, columns], (i) => i % 2), scale: 1 };
    const lengths = leafOf([rows], () => 100);
    const blend = (before) =>
      weightedSum([[before, 0.5], [withRowLengths(matrixProduct(factors, before), lengths), 0.5]]);
    let chained = weightedSum([[base, 1], [leafOf([rows, columns], () => 0), 1]]);
    let stepwise = base;
    for (let i = 0; i < 12; i++) {
      chained = blend(chained);
      stepwise = { ...base, source: new Uint8Array(valuesOf(blend(stepwise)).buffer) };
    }
    let readBytes = 0;
    const values = valuesOf(chained, (source) => (target, byteOffset) => {
      if (source === base.source) readBytes += target.length;
      readFrom(source, target, byteOffset);
    });
    assert.equal(Buffer.compare(new Uint8Array(values.buffer), stepwise.source), 0);
    assert.equal(readBytes, base.byteLength);
  }
});

test("the heap grows by a tile for each adapter, and not by its factor", () => {
  const form = (shape) => bytesAt(null, 0, { dtype: "F32", shape, byteLength: 4 * shape[0] * shape[1] });
  const merged = (count, rank, columns) => {
    let weight = form([8192, columns]);
    for (let i = 0; i < count; i++) {
      weight = matrixProduct({ up: form([8192, rank]), down: form([rank, columns]), scale: 1 }, weight);
    }
    return weight;
  };
  assert(heapBytesOf(merged(4, 128, 14_336)) < USUAL_HEAP_BYTES);
  assert(heapBytesOf(merged(48, 256, 28_672)) < 2 ** 28);
});

test("a computation that outgrows the heap starts again in a larger one, and leaves the usual one in use", () => {
  const usual = workspace();
  const heapsSeen = [];
  const blocks = compute((outer) => {
    const kept = outer.keep(1000).address;
    return () => {
      heapsSeen.push(workspace().heap.length);
      return compute((inner) => {
        const { address, scratchEnd } = inner.scratch(USUAL_HEAP_BYTES);
        const innerKept = inner.keep(1000).address;
        return () => [address, scratchEnd, innerKept, innerKept + 1000, kept, kept + 1000, workspace().heap.length];
      });
    };
  });
  assert.deepEqual(blocks, blocks.toSorted((a, b) => a - b));
  assert.deepEqual(heapsSeen, [USUAL_HEAP_BYTES, blocks.at(-1)]);
  assert.equal(workspace(), usual);
  assert.equal(new Allocator().keptBytes, 0);
});

test("any slice of codes gets the scales of its own blocks", () => {
  const shape = [3, 10, 21];
  const blocks = { shape: [3, 3, 4], blockShape: [1, 4, 6] };
  const codes = leafOf(shape, (i) => 1 + i % 11);
  const scales = leafOf(blocks.shape, (i) => 1 + i);
  const overflow = { saturate: false, name: "w" };
  const factorAt = (i) => 1 + Math.floor(i / 210) * 12 + Math.floor(i % 210 / 21 / 4) * 4 + Math.floor(i % 21 / 6);
  const expected = leafOf(shape, (i) => (1 + i % 11) * factorAt(i));
  const outers = [[null, null], [1, [3, 9]], [[null, null, -1], 7]];
  for (const last of [null, 13, [6, 20], [4, 17], [5, 7], [1, null, 4], [null, null, -1], [3, 3]]) {
    for (const outer of outers) {
      const region = regionOfSpecs(shape, [...outer, last]);
      const decoded = scaledByBlocks(sliceOf(codes, region), { scales, blocks, region, overflow });
      assert.deepEqual(valuesOf(decoded), valuesOf(sliceOf(expected, region)), JSON.stringify([outer, last]));
    }
  }
});

test("a product of a code and a scale that F32 cannot hold is refused, or saturated", () => {
  const codes = leafOf([1, 3], (i) => [-448, 1, Infinity][i]);
  const options = { scales: leafOf([1], () => 2 ** 126), blocks: { shape: [1, 1], blockShape: [1, 3] } };
  const decode = (saturate) =>
    valuesOf(scaledByBlocks(codes, { ...options, region: wholeRegion([1, 3]), overflow: { saturate, name: "w" } }));
  assert.throws(() => decode(false), { code: "out-of-range", tensor: "w" });
  assert.deepEqual([...decode(true)], [-(2 - 2 ** -23) * 2 ** 127, 2 ** 126, Infinity]);
});
