import { type Dtype, FACTS } from "../format/dtype.ts";
import { type Allocator, compute } from "./allocator.ts";
import { allocateFrame, BLOCK_ELEMENTS, type Frame, type HeapLoader, type Load, loadPadded, runSteps } from "./load.ts";
import { route } from "./routes.ts";
import { workspace } from "./workspace.ts";

/** A summary of a tensor's values, computed in F64. A complex number counts as its two parts. */
export interface Statistics {
  /** All values, finite or not. */
  readonly count: number;
  /** The least finite value. This and the next three are NaN if there is none. */
  readonly min: number;
  /** The greatest finite value. */
  readonly max: number;
  /** The mean of the finite values. */
  readonly mean: number;
  /** Their standard deviation, dividing by their number, as NumPy does. */
  readonly std: number;
  /** How many values are NaN. */
  readonly nans: number;
  /** How many are infinite, with either sign. */
  readonly infinities: number;
  /** How many are zero, with either sign. */
  readonly zeros: number;
}

/** Statistics in a form that can be merged. */
export interface Moments {
  finite: number;
  min: number;
  max: number;
  mean: number;
  /** The sum of squared deviations from the mean. */
  squares: number;
  nans: number;
  infinities: number;
  zeros: number;
}

/** The moments of no values. */
export function noMoments(): Moments {
  return { finite: 0, min: Infinity, max: -Infinity, mean: 0, squares: 0, nans: 0, infinities: 0, zeros: 0 };
}

/** Adds `more` to `total`, by the pairwise update of Chan, Golub and LeVeque. */
export function mergeMoments(total: Moments, more: Moments): void {
  total.nans += more.nans;
  total.infinities += more.infinities;
  if (more.finite === 0) return;
  const shift = more.mean - total.mean;
  const share = more.finite / (total.finite + more.finite);
  total.squares += more.squares + shift * total.finite * share * shift;
  total.mean += shift * share;
  total.finite += more.finite;
  total.min = Math.min(total.min, more.min);
  total.max = Math.max(total.max, more.max);
  total.zeros += more.zeros;
}

/** The real type that values of `dtype` are measured as. */
export function measuredAs(dtype: Dtype): Dtype {
  return dtype === "C64" ? "F32" : dtype;
}

/** Whole elements in a range of some bytes. */
export interface Values {
  /** Prepares to load them. */
  loaderIn(allocator: Allocator): HeapLoader;
  readonly dtype: Dtype;
  readonly byteOffset: number;
  readonly byteLength: number;
}

/** Measures some values. */
export function measure(values: Values): Moments {
  return compute((allocator) => {
    const loader = values.loaderIn(allocator);
    const frame = allocateFrame(allocator, { elements: BLOCK_ELEMENTS }, [loader]);
    return () => measureBlocks(values, loader.load, frame);
  });
}

function measureBlocks({ dtype, byteOffset, byteLength }: Values, load: Load, frame: Frame): Moments {
  const { kernels, results } = workspace();
  const steps = route(measuredAs(dtype), "F64");
  const elementBytes = FACTS[measuredAs(dtype)].bits / 8;
  const total = noMoments();
  for (let done = 0; done < byteLength; done += BLOCK_ELEMENTS * elementBytes) {
    const count = Math.min(BLOCK_ELEMENTS, (byteLength - done) / elementBytes);
    loadPadded(load, frame.first, byteOffset + done, count * elementBytes);
    const address = runSteps(steps, frame, count);
    kernels.moments(address, count, results.byteOffset);
    let finite = count;
    let nans = 0;
    if (!Number.isFinite(results[2])) {
      finite = kernels.keepFinite(address, count, results.byteOffset);
      nans = results[0];
      if (finite > 0) kernels.moments(address, finite, results.byteOffset);
    }
    const min = results[0];
    const max = results[1];
    const mean = results[2];
    const squares = results[3];
    const zeros = results[4];
    mergeMoments(total, { finite, min, max, mean, squares, nans, infinities: count - finite - nans, zeros });
  }
  return total;
}

/** The public form of `moments`. */
export function toStatistics({ finite, min, max, mean, squares, nans, infinities, zeros }: Moments): Statistics {
  const count = finite + nans + infinities;
  if (finite === 0) return { count, min: NaN, max: NaN, mean: NaN, std: NaN, nans, infinities, zeros };
  return { count, min, max, mean, std: Math.sqrt(squares / finite), nans, infinities, zeros };
}
