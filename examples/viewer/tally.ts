import type { Tensor } from "../../src/browser.ts";

const MAX_BINS = 96;
const FIRST_VALUES = 8;

/** The statistics and the histogram of a tensor that comes in pieces. */
export class Tally {
  count = 0;
  nans = 0;
  infinities = 0;
  zeros = 0;
  finite = 0;
  mean = 0;
  /** A 64-bit integer is a `bigint`, since a number would round it. */
  min: number | bigint = Infinity;
  max: number | bigint = -Infinity;
  readonly first: (number | bigint)[] = [];
  /** Bin `i` counts from `(firstBin + i) * width`. The width is a power of two, so bins merge exactly as it grows. */
  bins: number[] = [];
  firstBin = 0;
  width = 0;
  #squares = 0;

  get std(): number {
    return Math.sqrt(this.#squares / this.finite);
  }

  add(piece: Tensor): void {
    const { count, nans, infinities, zeros, min, max, mean, std } = piece.stats();
    const finite = count - nans - infinities;
    // A complex number counts as its two parts.
    const values = piece.dtype === "C64" ? piece.data : piece.to("F64").data;
    const wide = piece.dtype === "I64" || piece.dtype === "U64" ? piece.data : undefined;
    if (this.count === 0) this.first.push(...(wide ?? values).subarray(0, FIRST_VALUES));
    this.count += count;
    this.nans += nans;
    this.infinities += infinities;
    this.zeros += zeros;
    if (finite === 0) return;

    const shift = mean - this.mean;
    const share = finite / (this.finite + finite);
    this.#squares += std * std * finite + shift * this.finite * share * shift;
    this.mean += shift * share;
    this.finite += finite;
    for (const value of wide ?? [min, max]) {
      if (value < this.min) this.min = value;
      if (value > this.max) this.max = value;
    }
    this.#widen(/^(I|U|BOOL)/.test(piece.dtype) ? 1 : Number.MIN_VALUE);
    const { bins, firstBin, width } = this;
    for (let i = 0; i < values.length; i++) {
      if (Number.isFinite(values[i])) bins[Math.floor(values[i] / width) - firstBin]++;
    }
  }

  #widen(leastWidth: number): void {
    const [min, max] = [Number(this.min), Number(this.max)];
    // The last bound keeps the numbers of the bins exact.
    const least = Math.max(leastWidth, this.width, max / MAX_BINS - min / MAX_BINS, Math.abs(max) / 2 ** 44);
    const width = 2 ** Math.ceil(Math.log2(least));
    const firstBin = Math.floor(min / width);
    const bins = Array<number>(Math.floor(max / width) - firstBin + 1).fill(0);
    this.bins.forEach((count, i) =>
      bins[Math.max(0, Math.floor((this.firstBin + i) * (this.width / width)) - firstBin)] += count
    );
    Object.assign(this, { bins, firstBin, width });
  }
}
