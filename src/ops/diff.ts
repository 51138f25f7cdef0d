import { collectAfter, countGarbage } from "../../ffi/garbage.ts";
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { runScan } from "../engine/scan.ts";
import { explain, UsageRangeError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { type Description, elementCount, frozenShape } from "../format/shape.ts";
import { type Part, resolve } from "../listing/part.ts";
import { inStoredOrder } from "../listing/read.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { type Distance, mergeDistances, noDistance } from "../tensor/compare.ts";
import { compareNames } from "./name_order.ts";

/** Roughly the memory that comparing one pair of tensors allocates and drops. */
const PAIR_GARBAGE_BYTES = 2 ** 11;

/** What counts as a difference. Without a tolerance, every bit does. */
export interface DiffOptions extends JobOptions {
  /** Values are close if they differ by at most `atol + rtol * |right|`, as in NumPy's `isclose`. NaN equals NaN. */
  readonly atol?: number;
  /** See `atol`. */
  readonly rtol?: number;
  /** Compares names, dtypes, shapes and metadata, and reads no data. */
  readonly headersOnly?: boolean;
  /** Lets tensors of different dtypes be equal if their values are. */
  readonly ignoreDtype?: boolean;
  /** Leaves the metadata out. */
  readonly ignoreMetadata?: boolean;
}

/** How the values of two tensors differ. A complex number counts as its two parts. */
export interface ValueDifference {
  /** All values. */
  readonly count: number;
  /** Those that are not equal. It can be 0 if only the sign of a zero or the bits of a NaN differ. */
  readonly differing: number;
  /** Those that are not close. */
  readonly beyondTolerance: number;
  /** Those whose difference is NaN or infinite. The figures below leave them out. */
  readonly notFinite: number;
  /** The largest absolute difference. */
  readonly max: number;
  /** The mean absolute difference. */
  readonly mean: number;
  /** The L2 norm of the differences over that of the left values. */
  readonly relativeError: number;
  /** The cosine similarity. It is NaN if one side is all zeros. */
  readonly cosine: number;
}

/** One tensor that is not the same in two models. */
export interface TensorDifference {
  /** Its name. */
  readonly name: string;
  /** Absent if the left model lacks it. */
  readonly left?: Description;
  /** Absent if the right model lacks it. */
  readonly right?: Description;
  /** Absent if the values were not compared. */
  readonly values?: ValueDifference;
  /** Whether the options excuse the difference. */
  readonly tolerated: boolean;
}

/** How two models differ. */
export interface Difference {
  /** Whether every difference is tolerated. */
  readonly equal: boolean;
  /** In natural order. */
  readonly tensors: readonly TensorDifference[];
  /** The keys whose values differ. */
  readonly metadata: readonly { readonly key: string; readonly left?: string; readonly right?: string }[];
}

/** Compares two models, whatever their sharding and the order of their tensors. */
export async function diff(left: ModelSource, right: ModelSource, options: DiffOptions = {}): Promise<Difference> {
  checkOptions("diff()", options, {
    ...JOB_OPTIONS,
    atol: true,
    rtol: true,
    headersOnly: true,
    ignoreDtype: true,
    ignoreMetadata: true,
  });
  const { atol, rtol, headersOnly, ignoreDtype, ignoreMetadata } = options;
  if (!((atol ?? 0) >= 0 && (rtol ?? 0) >= 0)) {
    throw new UsageRangeError("A tolerance must be a number that is not negative.");
  }
  const { catalog, parts: lefts } = contentsOf(left);
  const { catalog: other, parts: rights } = contentsOf(right);
  const tensors: TensorDifference[] = [];
  const names: string[] = [];
  const columns: [Part[], Part[]] = [[], []];
  const describe = describer();
  const judge = (name: string, a: Part, b: Part, distance?: Distance): void => {
    countGarbage(PAIR_GARBAGE_BYTES);
    const sameDtype = a.dtype === b.dtype;
    if (sameDtype && (distance?.identical ?? true)) return;
    const byValue = sameDtype ? atol !== undefined || rtol !== undefined : ignoreDtype === true;
    const values = distance && valuesOf(distance, a);
    const tolerated = byValue && !distance?.beyondTolerance;
    tensors.push({ name, left: describe(a), right: describe(b), values, tolerated });
  };
  let shared = 0;
  const ordered = inStoredOrder(lefts, catalog.files);
  for (let i = 0; i < ordered.names.length; i++) {
    const name = ordered.names[i];
    const a = ordered.parts[i];
    const b = rights.get(name);
    if (b) shared++;
    if (!b || !isComparable(a, b)) tensors.push({ name, left: describe(a), right: b && describe(b), tolerated: false });
    else if (headersOnly || a.byteLength === 0) judge(name, a, b, headersOnly ? undefined : noDistance());
    else {
      names.push(name);
      columns[0].push(a);
      columns[1].push(b);
    }
  }
  if (shared < rights.size) {
    for (const [name, b] of rights) {
      if (!lefts.has(name)) tensors.push({ name, right: describe(b), tolerated: false });
    }
  }

  collectAfter(names.length);
  const scan = (
    rows: readonly number[],
    measuresAll: boolean,
    onRow: (row: number, distance: Distance) => void,
  ): Promise<void> =>
    runScan<"compare">({
      columns: columns.map((parts) => rows.map((row) => resolve(parts[row]))),
      taskOf: (pieces) => ({
        kind: "compare",
        pieces,
        tolerance: { absolute: atol ?? 0, relative: rtol ?? 0, measuresAll },
      }),
      merge: mergeDistances,
      onRow: (i, distance) => onRow(rows[i], distance),
    }, measuresAll ? { signal: options.signal } : options);
  const judgeRow = (row: number, distance: Distance): void =>
    judge(names[row], columns[0][row], columns[1][row], distance);
  // The first pass skips the norms of blocks whose bytes are equal. A tensor that also has unequal blocks needs those
  // norms for its relative error, so it gets a second pass.
  const partly: number[] = [];
  try {
    await scan(
      [...names.keys()],
      false,
      (row, distance) => distance.hasSkipped && !distance.identical ? partly.push(row) : judgeRow(row, distance),
    );
    if (partly.length > 0) await scan(partly.sort((a, b) => a - b), true, judgeRow);
  } catch (error) {
    throw explain("compare", error, { label: `${catalog.label} with ${other.label}` });
  }
  tensors.sort((a, b) => compareNames(a.name, b.name));

  const keys = ignoreMetadata
    ? []
    : [...new Set([...Object.keys(left.metadata), ...Object.keys(right.metadata)])].sort();
  const metadata = keys.map((key) => ({ key, left: left.metadata[key], right: right.metadata[key] }))
    .filter((row) => row.left !== row.right);
  return { equal: metadata.length === 0 && tensors.every(({ tolerated }) => tolerated), tensors, metadata };
}

/** Describes tensors. Consecutive ones of the same dtype and shape share one object, which saves memory. */
function describer(): (tensor: Description) => Description {
  let last: Description | undefined;
  return ({ dtype, shape }) => {
    if (last?.dtype !== dtype || !isSameShape(last.shape, shape)) {
      last = Object.freeze({ dtype, shape: frozenShape(shape) });
    }
    return last;
  };
}

function isSameShape(left: readonly number[], right: readonly number[]): boolean {
  return left.length === right.length && left.every((length, axis) => length === right[axis]);
}

function isComparable(left: Description, right: Description): boolean {
  return (left.dtype === "C64") === (right.dtype === "C64") && isSameShape(left.shape, right.shape);
}

function valuesOf(
  { differing, beyondTolerance, notFinite, max, sum, leftSquares, rightSquares, squares }: Distance,
  { dtype, shape }: Description,
): ValueDifference {
  const count = elementCount(shape) * (dtype === "C64" ? 2 : 1);
  const mean = sum / Math.max(1, count - notFinite);
  const relativeError = squares && Math.sqrt(squares / leftSquares);
  const norms = Math.sqrt(leftSquares) * Math.sqrt(rightSquares);
  const cosine = norms > 0 ? Math.max(-1, Math.min(1, (leftSquares + rightSquares - squares) / 2 / norms)) : NaN;
  return { count, differing, beyondTolerance, notFinite, max, mean, relativeError, cosine };
}
