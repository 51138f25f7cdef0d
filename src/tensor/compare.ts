import { type Dtype, FACTS } from "../format/dtype.ts";
import { compute } from "./allocator.ts";
import { allocateFrame, BLOCK_ELEMENTS, type Frame, type Load, loadPadded, runSteps } from "./load.ts";
import { route } from "./routes.ts";
import { measuredAs, type Values } from "./statistics.ts";
import { workspace } from "./workspace.ts";

/** Two values are close if they differ by at most `absolute + relative * |right|`, as in NumPy's `isclose`. */
export interface Tolerance {
  readonly absolute: number;
  readonly relative: number;
  /** Measures blocks that are identical too, instead of skipping them. */
  readonly measuresAll?: boolean;
}

/** How two runs of values differ. NaN equals NaN. */
export interface Distance {
  /** Whether the dtypes and all bits agree. */
  identical: boolean;
  /** The largest and the sum of the finite differences. */
  max: number;
  sum: number;
  differing: number;
  /** Differences that involve a NaN or an infinity. */
  notFinite: number;
  beyondTolerance: number;
  /** Sums of squares: of each side's values, and of the differences. */
  leftSquares: number;
  rightSquares: number;
  squares: number;
  /** Whether those sums lack some identical blocks. */
  hasSkipped: boolean;
}

/** The distance between no values. */
export function noDistance(): Distance {
  return {
    identical: true,
    max: 0,
    sum: 0,
    differing: 0,
    notFinite: 0,
    beyondTolerance: 0,
    leftSquares: 0,
    rightSquares: 0,
    squares: 0,
    hasSkipped: false,
  };
}

/** Adds `more` to `total`. */
export function mergeDistances(total: Distance, more: Distance): void {
  total.identical &&= more.identical;
  total.max = Math.max(total.max, more.max);
  total.sum += more.sum;
  total.differing += more.differing;
  total.notFinite += more.notFinite;
  total.beyondTolerance += more.beyondTolerance;
  total.leftSquares += more.leftSquares;
  total.rightSquares += more.rightSquares;
  total.squares += more.squares;
  total.hasSkipped ||= more.hasSkipped;
}

/** Compares two sides that hold equally many elements, both complex or both real. */
export function compare(left: Values, right: Values, tolerance: Tolerance): Distance {
  return compute((allocator) => {
    const loaders = [left.loaderIn(allocator), right.loaderIn(allocator)];
    const a = allocateFrame(allocator, { elements: BLOCK_ELEMENTS }, loaders);
    const b = allocateFrame(allocator, { elements: BLOCK_ELEMENTS }, [a]);
    return () =>
      compareBlocks(
        { ...left, load: loaders[0].load, frame: a },
        { ...right, load: loaders[1].load, frame: b },
        tolerance,
      );
  });
}

/** One side of a comparison, ready to be loaded. */
interface Operand extends Values {
  readonly load: Load;
  readonly frame: Frame;
}

function compareBlocks(left: Operand, right: Operand, tolerance: Tolerance): Distance {
  const { kernels, results } = workspace();
  const a = left.frame;
  const b = right.frame;
  const leftType = measuredAs(left.dtype);
  const rightType = measuredAs(right.dtype);
  const leftBytes = FACTS[leftType].bits / 8;
  const rightBytes = FACTS[rightType].bits / 8;
  const total = noDistance();
  for (let first = 0; first * leftBytes < left.byteLength; first += BLOCK_ELEMENTS) {
    const count = Math.min(BLOCK_ELEMENTS, left.byteLength / leftBytes - first);
    loadPadded(left.load, a.first, left.byteOffset + first * leftBytes, count * leftBytes);
    loadPadded(right.load, b.first, right.byteOffset + first * rightBytes, count * rightBytes);
    if (!tolerance.measuresAll && leftType === rightType && kernels.sameBytes(a.first, b.first, count * leftBytes)) {
      total.hasSkipped = true;
      continue;
    }
    if (isWideInteger(leftType) && isWideInteger(rightType)) {
      mergeDistances(
        total,
        compareExactly(integersOf(a.first, leftType, count), integersOf(b.first, rightType, count), tolerance),
      );
      continue;
    }
    const lefts = runSteps(route(leftType, "F64"), a, count);
    const rights = runSteps(route(rightType, "F64"), b, count);
    kernels.differences(lefts, rights, count, tolerance.absolute, tolerance.relative, results.byteOffset);
    total.identical = false;
    total.max = Math.max(total.max, results[0]);
    total.sum += results[1];
    total.differing += results[2];
    total.notFinite += results[3];
    total.beyondTolerance += results[4];
    total.leftSquares += results[5];
    total.rightSquares += results[6];
    total.squares += results[7];
  }
  return total;
}

function isWideInteger(dtype: Dtype): boolean {
  return dtype === "I64" || dtype === "U64";
}

function integersOf(byteOffset: number, dtype: Dtype, count: number): ArrayLike<bigint> {
  const { buffer } = workspace().heap;
  return dtype === "I64" ? new BigInt64Array(buffer, byteOffset, count) : new BigUint64Array(buffer, byteOffset, count);
}

/** F64 would make neighbours past 2^53 equal. */
function compareExactly(
  left: ArrayLike<bigint>,
  right: ArrayLike<bigint>,
  { absolute, relative }: Tolerance,
): Distance {
  const total = { ...noDistance(), identical: false };
  for (let i = 0; i < left.length; i++) {
    total.leftSquares += Number(left[i]) ** 2;
    total.rightSquares += Number(right[i]) ** 2;
    if (left[i] === right[i]) continue;
    const distance = Math.abs(Number(left[i] - right[i]));
    total.max = Math.max(total.max, distance);
    total.sum += distance;
    total.squares += distance ** 2;
    total.differing++;
    if (distance > absolute + relative * Math.abs(Number(right[i]))) total.beyondTolerance++;
  }
  return total;
}
