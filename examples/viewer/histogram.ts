const MAX_BINS = 96;

/** A histogram that is built in one pass, with no range known beforehand. */
export class Histogram {
  /** Bin `i` counts from `(firstBin + i) * width`. The width is a power of two, so bins merge exactly as it grows. */
  bins: number[] = [];
  firstBin = 0;
  width = 0;

  /** Makes the bins cover `min` to `max`, which include all that has been counted. */
  widen(min: number, max: number, leastWidth: number): void {
    // The last bound keeps a value divided by the width among the integers that a double holds exactly.
    const least = Math.max(leastWidth, this.width, max / MAX_BINS - min / MAX_BINS, Math.abs(max) / 2 ** 44);
    const width = 2 ** Math.ceil(Math.log2(least));
    const firstBin = Math.floor(min / width);
    const bins = Array<number>(Math.floor(max / width) - firstBin + 1).fill(0);
    for (const [i, count] of this.bins.entries()) {
      const merged = Math.floor((this.firstBin + i) * (this.width / width));
      bins[Math.max(0, merged - firstBin)] += count;
    }
    Object.assign(this, { bins, firstBin, width });
  }

  /** Counts the finite ones among `values`, which the bins must cover. */
  add(values: ArrayLike<number>): void {
    const { bins, firstBin, width } = this;
    for (let i = 0; i < values.length; i++) {
      if (Number.isFinite(values[i])) bins[Math.floor(values[i] / width) - firstBin]++;
    }
  }
}
