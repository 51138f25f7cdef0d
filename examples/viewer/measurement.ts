import { combineStatistics, type Statistics, type Tensor } from "../../src/browser.ts";
import { Histogram } from "./histogram.ts";

const FIRST_VALUES = 8;

/** The statistics, the histogram and the first values of a tensor that comes in pieces. */
export class Measurement {
  statistics: Statistics = combineStatistics([]);
  /** The range of the finite values. For 64-bit integers these are `bigint`s, since `statistics` rounds them. */
  min: number | bigint = Infinity;
  max: number | bigint = -Infinity;
  readonly first: (number | bigint)[] = [];
  readonly histogram = new Histogram();

  add(piece: Tensor): void {
    const added = piece.stats();
    // A complex number counts as its two parts.
    const values = piece.dtype === "C64" ? piece.data : piece.to("F64").data;
    const wideIntegers = piece.dtype === "I64" || piece.dtype === "U64" ? piece.data : undefined;
    if (this.statistics.count === 0) this.first.push(...(wideIntegers ?? values).subarray(0, FIRST_VALUES));
    this.statistics = combineStatistics([this.statistics, added]);
    if (Number.isNaN(added.min)) return;

    for (const value of wideIntegers ?? [added.min, added.max]) {
      if (value < this.min) this.min = value;
      if (value > this.max) this.max = value;
    }
    const isInteger = /^(I|U|BOOL)/.test(piece.dtype);
    this.histogram.widen(Number(this.min), Number(this.max), isInteger ? 1 : Number.MIN_VALUE);
    this.histogram.add(values);
  }
}
