import assert from "node:assert/strict";
import { test } from "node:test";
import { Measurement } from "../../examples/viewer/measurement.ts";
import { DTYPES } from "../../mod.ts";
import { noise, valuesOf } from "../support.ts";

test("the viewer's measurement of pieces is that of the whole tensor, in every dtype", () => {
  for (const dtype of DTYPES) {
    const whole = dtype === "F64" ? noise("F32", [4000]).to("F64") : noise(dtype, [4000]);
    const measurement = new Measurement();
    for (const range of [[0, 4], [4, 8], [8, 4000]]) measurement.add(whole.slice(range));
    const { statistics, histogram, min, max } = measurement;
    const { mean, std, ...exact } = whole.stats();
    for (const [key, value] of Object.entries(exact)) assert.equal(statistics[key], value, `${key} of ${dtype}`);
    assert.deepEqual([Number(min), Number(max)], [exact.min, exact.max], dtype);
    assert(Math.abs(statistics.mean - mean) + Math.abs(statistics.std - std) <= 1e-9 * std, dtype);
    const bins = histogram.bins.map(() => 0);
    for (const value of (dtype === "C64" ? [...whole.data] : valuesOf(whole)).filter(Number.isFinite)) {
      bins[Math.floor(value / histogram.width) - histogram.firstBin]++;
    }
    assert.deepEqual(histogram.bins, bins, dtype);
  }
});
